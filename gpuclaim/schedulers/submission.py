"""Starts qsub or sbatch, and reads the job's id without waiting for the program to end."""

import contextlib
import logging
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from gpuclaim.base.errors import SchedulerError

# "7", from qsub "7.1-9:2" for an array, and from sbatch "7;NAME" for another cluster.
_JOB_ID = r"([0-9]+)(?:\.([0-9]+)-([0-9]+):([0-9]+)|\.\S*|;(\S+))?\s*"


class NotTakenError(SchedulerError):
    """qsub or sbatch has ended without submitting the job."""


class Submission(NamedTuple):
    """A run of qsub or sbatch that has printed the job's id."""

    job: str
    tasks: Sequence[int]
    """An array's, if the program has named them."""
    cluster: str
    """Empty unless the job went to another cluster."""
    process: subprocess.Popen[bytes]
    lines: Iterator[str]
    """What it goes on to print."""


def start(
    command: Sequence[str],
    cleanup: contextlib.ExitStack,
    script: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Submission:
    """Submits a job. If the program waits for that job, it is killed when `cleanup` is closed."""
    # Into a pipe, a waiting qsub would not print the job's id until the job had ended.
    reader, terminal = os.openpty()
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=script or subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            start_new_session=True,
        )
    except OSError as error:
        os.close(reader)
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        os.close(terminal)
    # Any gentler signal would make a waiting qsub delete the job.
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    lines = _lines(reader)
    try:
        job, first, last, step, cluster = _read_job_id(lines, command[0]).groups("")
    except KeyboardInterrupt:
        message = "gpuclaim: %s was cut short, and may have submitted the job"
        logging.getLogger("gpuclaim").warning(message, command[0])
        raise
    tasks = range(int(first), int(last) + 1, int(step)) if first else ()
    return Submission(job, tasks, cluster, process, lines)


def _read_job_id(lines: Iterator[str], program: str) -> re.Match[str]:
    said = []
    for line in lines:  # Warnings may come first.
        if match := re.fullmatch(_JOB_ID, line):
            return match
        said += line.split()
    raise NotTakenError(f"{program} did not take the job: {' '.join(said)}")


def _lines(terminal: int) -> Iterator[str]:
    # The end of a terminal's output is an error.
    with open(terminal, errors="replace") as file, contextlib.suppress(OSError):
        yield from file
