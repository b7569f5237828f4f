"""Installing gpuclaim on Slurm, and checking the cluster."""
