"""Slurm: its adapter, JobLiveness and client, and what they read and ask."""
