"""Forks the probe's child, which saves a hook the start of a second interpreter.

A hook does this before anything else, so that the child's slow imports overlap its own. Hence this
module imports next to nothing. It is only for a short-lived process with one thread and no CUDA.
"""

import os

Child = tuple[int, int, int]
"""A child's pid, and the pipes for its questions and its answers."""


def fork_child() -> Child:
    (child_input, questions), (answers, child_output) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(child_input)
        os.close(child_output)
        return pid, questions, answers
    try:
        os.dup2(child_input, 0)
        os.dup2(child_output, 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        from gpuclaim.node import probe_child

        probe_child.serve()
    finally:
        os._exit(0)
