"""gpuclaim.submit(): hands a rendered script to a scheduler, or starts it here."""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import files, interrupts
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    ConfigError,
    DriverError,
    NotEnoughGpusError,
    RequestError,
    SchedulerError,
)
from gpuclaim.base.units import MIB, format_capability, parse_duration
from gpuclaim.jobs import rendering, spec, waiting
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.jobs.waiting import Follower
from gpuclaim.schedulers.client import BatchClient, Client, NotTakenError
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import Watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger("gpuclaim")

_watches: dict[tuple[str, str], Watch] = {}
"""By scheduler and id. They are kept here so that a Job stays a tuple of four plain values."""


class Job(NamedTuple):
    """A job that has been submitted."""

    id: str
    """The scheduler's id, or the pid of a local job."""
    scheduler: str
    log: str
    """The file with the job's output. An array's still holds {task}."""
    status: int | None = None
    """The exit status, if `submit` has waited for the job."""

    def wait(self, timeout: float | str | None = None) -> int:
        """Waits for the job's end. Returns its exit status, which is 0 only if it succeeded.

        Raises TimeoutError after `timeout`, SchedulerError if the job will never start, and
        UnknownEndingError if the scheduler cannot say how it has ended.
        """
        if self.status is not None:
            return self.status
        if "{task}" in self.log and (self.scheduler, self.id) not in _watches:
            # A scheduler keeps no trace of a queued task that is cancelled.
            raise SchedulerError(f"only the process that submitted array {self.id} knows its tasks")
        seconds = math.inf if timeout is None else checked("timeout", parse_duration, timeout)
        return waiting.wait(watch_of(self), Deadline(seconds))

    def cancel(self) -> None:
        """Ends the job, whether it is queued or running. For one that has ended it does nothing."""
        if self.status is None:
            watch_of(self).cancel()


def watch_of(job: Job) -> Watch:
    known = _watches.get((job.scheduler, job.id))
    return known or schedulers.client_for(job.scheduler).watch(job.id)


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
    pattern, saved = files.absolute(job_spec.log_pattern), []

    def save_environment() -> str:
        saved.append(client.save_environment(job_spec, is_rendered=False))
        return saved[0]

    def remove_environment() -> None:
        for path in saved:
            files.remove(path)

    refuse_if_impossible(job_spec, client)
    _make_log_folder(pattern)
    follower = Follower(pattern) if wait else None
    with tempfile.TemporaryFile() as script_file, contextlib.ExitStack() as cleanup:
        try:
            script_file.write(os.fsencode(rendering.script(job_spec, client, save_environment)))
            script_file.seek(0)
            with interrupts.postponed():
                watch = client.submit(script_file, job_spec, wait, cleanup)
                job = Job(watch.job, client.name, pattern.replace("{job}", watch.job))
                if not wait:
                    _watches[client.name, job.id] = watch
                announce(job)
        except (ConfigError, NotTakenError):
            remove_environment()
            raise
        if wait:
            job = job._replace(status=waiting.wait(watch, Deadline(math.inf), follower))
            remove_environment()
        return job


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


def refuse_if_impossible(job: JobSpec, client: Client) -> None:
    if not job.gpus:
        return
    if isinstance(client, BatchClient):
        reason = client.why_never(job, lambda variant: rendering.script(variant, client))
    else:
        reason = _why_never_here(job)
    if reason:
        raise RequestError(reason)


def _why_never_here(job: JobSpec) -> str | None:
    from gpuclaim.user_claims import request
    from gpuclaim.user_claims.claimant import Claimant

    memory = job.min_memory and job.min_memory * MIB
    least = job.min_capability and format_capability(job.min_capability)
    wish = request.parse(
        job.gpus, memory, job.model, share=job.share, slice=job.slice, min_capability=least
    )
    try:
        with contextlib.suppress(DriverError), Claimant(wish):  # The job will tell of the driver.
            return None
    except NotEnoughGpusError as error:
        return str(error)
    return None
