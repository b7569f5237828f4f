"""Slurm: its adapter, witnesses and client, and what they read and ask."""
