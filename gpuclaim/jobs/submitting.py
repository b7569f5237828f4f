"""gpuclaim.submit(): hands a rendered script to a scheduler, or starts it here."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import files, interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.jobs import feasibility, rendering, spec
from gpuclaim.jobs.following import Follower
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_spec import JobSpec

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger("gpuclaim")

_OUTPUT_INTERVAL, _STUCK_INTERVAL = 0.2, 10.0


class Job(NamedTuple):
    """A job that has been submitted."""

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
    return send_for_user(spec.parse(command, options), schedulers.client_for(scheduler), wait)


def send_for_user(
    job_spec: JobSpec,
    client: Client,
    wait: bool,
    announce: Callable[[Job], object] = lambda job: None,
) -> Job:
    """Does what `send` does, and after Ctrl-C says which job goes on."""
    sent: list[Job] = []

    def remember(job: Job) -> None:
        sent.append(job)
        announce(job)

    try:
        return send(job_spec, client, remember, wait)
    except KeyboardInterrupt:
        for job in sent:
            log.warning("gpuclaim: job %s goes on; its output is in %s", job.id, job.log)
        raise


def send(
    job_spec: JobSpec, client: Client, announce: Callable[[Job], object], wait: bool = False
) -> Job:
    """Renders and submits the job. `announce` hears of it even if Ctrl-C comes meanwhile."""
    job_spec = job_spec._replace(log=job_spec.log_pattern)
    script, pattern = rendering.script(job_spec, client), files.absolute(job_spec.log_pattern)
    feasibility.check(job_spec, client)
    _make_log_folder(pattern)
    follower = Follower(pattern) if wait else None
    with tempfile.TemporaryFile() as script_file, contextlib.ExitStack() as cleanup:
        script_file.write(os.fsencode(script))
        script_file.seek(0)
        with interrupts.postponed():
            process, job_id = client.submit(script_file, wait, cleanup)
            job = Job(job_id, client.name, pattern.replace("{job}", job_id))
            announce(job)
        return job._replace(status=_follow(job, client, process, follower)) if follower else job


def _make_log_folder(pattern: str) -> None:
    """Makes the log's folder. Without it, a scheduler fails the job and may not say why."""
    folder = os.path.dirname(pattern)
    if "{job}" in folder or "{task}" in folder:
        raise RequestError("log: {job} and {task} may only be in the file's name")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise RequestError(f"log: cannot make {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise RequestError(f"log: cannot write in {folder}")


def _follow(job: Job, client: Client, process: subprocess.Popen[bytes], follower: Follower) -> int:
    """Copies the job's output until `process` ends with it, and returns the job's exit status."""
    next_check = Deadline(_STUCK_INTERVAL / 2)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_OUTPUT_INTERVAL)
        status, stuck = process.returncode, None
        if status is None and not next_check.left:
            next_check = Deadline(_STUCK_INTERVAL)
            with contextlib.suppress(SchedulerError):
                stuck = client.why_stuck(job.id)
        # Read after asking, or the job's last words could be missed.
        sys.stdout.write(follower.read(job.id, last=bool(stuck) or status is not None))
        sys.stdout.flush()
        if stuck:
            raise SchedulerError(stuck)
        if status == 0 and client.was_aborted():
            log.warning("gpuclaim: job %s was deleted, or one of its tasks was killed", job.id)
            return 1
        if status is not None:
            return status if status >= 0 else 128 - status
