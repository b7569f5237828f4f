"""gpuclaim.submit(): hands a rendered script to a scheduler, or starts it here."""

import contextlib
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

from gpuclaim.base import files, interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.jobs import rendering, spec, systems
from gpuclaim.jobs.following import Follower
from gpuclaim.jobs.spec import JobOptions, JobSpec
from gpuclaim.jobs.systems import SCHEDULERS, System

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger("gpuclaim")

_OUTPUT_INTERVAL, _STUCK_INTERVAL = 0.2, 10.0


class Job(NamedTuple):
    id: str
    """The scheduler's id, or the pid of a local job."""
    scheduler: str
    log: str
    """The file with the job's output. An array's still holds {task}."""
    status: int | None = None
    """The exit status, if the job was waited for."""


def submit(
    command: Sequence[str] = (),
    *,
    scheduler: str | None = None,
    wait: bool = False,
    **options: "Unpack[JobOptions]",
) -> Job:
    """Submits what `render` gives. `wait` copies the job's output to sys.stdout until it ends."""
    return send_for_user(spec.parse(command, options), systems.named(scheduler), wait)


def send_for_user(
    job_spec: JobSpec,
    system: System,
    wait: bool,
    announce: Callable[[Job], object] = lambda job: None,
) -> Job:
    """Like `send`, and after Ctrl-C it says which job goes on."""
    sent: list[Job] = []

    def remember(job: Job) -> None:
        sent.append(job)
        announce(job)

    try:
        return send(job_spec, system, remember, wait)
    except KeyboardInterrupt:
        for job in sent:
            log.warning("gpuclaim: job %s goes on; its output is in %s", job.id, job.log)
        raise


def send(
    job_spec: JobSpec, system: System, announce: Callable[[Job], object], wait: bool = False
) -> Job:
    """`announce` hears of the job even if Ctrl-C comes while it is being handed over."""
    job_spec = job_spec._replace(log=job_spec.log_pattern)
    script, pattern = rendering.script(job_spec, system), files.absolute(job_spec.log_pattern)
    _make_log_folder(pattern)
    follower = Follower(pattern) if wait else None
    with tempfile.TemporaryFile() as script_file, contextlib.ExitStack() as cleanup:
        script_file.write(os.fsencode(script))
        script_file.seek(0)
        with interrupts.postponed():
            if scheduler := SCHEDULERS.get(system.name):
                client, job_id = _queue(scheduler.submit_command(wait), script_file, cleanup)
            else:
                client, job_id = _start_here(script_file)
            job = Job(job_id, system.name, pattern.replace("{job}", job_id))
            announce(job)
        return job._replace(status=_follow(job, client, follower)) if follower else job


def _make_log_folder(pattern: str) -> None:
    """Without it, Grid Engine puts the job in error, and Slurm fails it without a word."""
    folder = os.path.dirname(pattern)
    if "{job}" in folder or "{task}" in folder:
        raise RequestError("log: {job} and {task} may only be in the file's name")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise RequestError(f"log: cannot make {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise RequestError(f"log: cannot write in {folder}")


def _queue(
    command: list[str], script: IO[bytes], cleanup: contextlib.ExitStack
) -> tuple["subprocess.Popen[bytes]", str]:
    # Into a pipe, a waiting qsub would not print the job's id until the job had ended.
    reader, terminal = os.openpty()
    try:
        client = subprocess.Popen(
            command, stdin=script, stdout=terminal, stderr=terminal, start_new_session=True
        )
    except OSError as error:
        os.close(reader)
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        os.close(terminal)
    # Any gentler signal would make a waiting qsub delete the job.
    cleanup.callback(client.wait)
    cleanup.callback(client.kill)
    try:
        return client, _read_job_id(_lines(reader), command[0])
    except KeyboardInterrupt:
        log.warning("gpuclaim: %s was cut short, and may have submitted the job", command[0])
        raise


def _read_job_id(lines: Iterator[bytes], program: str) -> str:
    said = b""
    for line in lines:  # Warnings may come first.
        if match := re.fullmatch(rb"([0-9]+)([.;]\S*)?\s*", line):
            # qsub reports on each task of an array, and would stop if nobody read that.
            threading.Thread(target=deque, args=(lines, 0), daemon=True).start()
            return match[1].decode()
        said += line
    reason = " ".join(said.decode(errors="replace").split())
    raise SchedulerError(f"{program} did not take the job: {reason}")


def _lines(terminal: int) -> Iterator[bytes]:
    with open(terminal, "rb") as file, contextlib.suppress(OSError):  # Its end is an error.
        yield from file


def _start_here(script: IO[bytes]) -> tuple["subprocess.Popen[bytes]", str]:
    """The script has no name on disk, so nothing is left to clean up."""
    process = subprocess.Popen(
        ["bash", f"/dev/fd/{script.fileno()}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[script.fileno()],
        start_new_session=True,
    )
    return process, str(process.pid)


def _follow(job: Job, client: "subprocess.Popen[bytes]", follower: Follower) -> int:
    scheduler, next_check = SCHEDULERS.get(job.scheduler), Deadline(_STUCK_INTERVAL / 2)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            client.wait(_OUTPUT_INTERVAL)
        stuck = False
        if scheduler and client.returncode is None and not next_check.left:
            next_check, stuck = Deadline(_STUCK_INTERVAL), _is_stuck(scheduler, job)
        # Read after asking, or the job's last words could be missed.
        sys.stdout.write(follower.read(job.id, last=stuck or client.returncode is not None))
        sys.stdout.flush()
        if stuck:
            raise SchedulerError(f"job {job.id} is in error state; see `qstat -j {job.id}`")
        if (status := client.returncode) is not None:
            return status if status >= 0 else 128 - status


def _is_stuck(scheduler: systems.Scheduler, job: Job) -> bool:
    with contextlib.suppress(SchedulerError):
        return scheduler.is_stuck(job.id)
    return False
