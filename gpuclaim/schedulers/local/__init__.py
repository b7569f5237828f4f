"""No scheduler: a job runs on this machine, under `gpuclaim run`."""
