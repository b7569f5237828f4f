"""Keeps a job to its GPUs and their CPUs. It knows processes and devices, and no scheduler."""
