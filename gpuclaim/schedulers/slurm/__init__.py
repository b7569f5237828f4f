"""Slurm: the parts that schedulers/__init__.py lists, and what they read and ask."""
