"""Hands out GPUs on Grid Engine, Slurm and shared workstations, and takes them back."""
