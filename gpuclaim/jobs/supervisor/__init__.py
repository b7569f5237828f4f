"""`gpuclaim supervise`, under which a job's script runs its setup and its command.

It warns the job of its time limit, requeues it, and records how it has ended.
"""
