"""Watches over GPUs while they are claimed: their use, faults, idleness and intruders.

A job's monitor is a process of the hooks' user, so the job can neither end it nor speak for it.
For a user's own claim, the holder runs the same loop.
"""
