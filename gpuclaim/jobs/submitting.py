"""gpuclaim.submit(): hands a rendered script to a scheduler, or starts it here."""

import contextlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpuclaim import schedulers
from gpuclaim.base import files, interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    ConfigError,
    DriverError,
    NotEnoughGpusError,
    RequestError,
)
from gpuclaim.base.units import MIB, format_capability
from gpuclaim.jobs import dependencies, mistakes, remembering, spec, waiting
from gpuclaim.jobs.job import Job, watches
from gpuclaim.jobs.rendering import Renderer
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.jobs.waiting import Follower
from gpuclaim.schedulers import job_records
from gpuclaim.schedulers.client import BatchClient, Client, NotTakenError
from gpuclaim.schedulers.job_records import JobRecord, Submission
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import Watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger("gpuclaim")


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
    mistakes.refuse(job_spec, client)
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
    job_spec: JobSpec,
    client: Client,
    announce: Callable[[Job], object],
    wait: bool = False,
    remember: bool = True,
) -> Job:
    """Renders and submits the job. `announce` hears of it even if Ctrl-C comes meanwhile."""
    job_spec, earlier = dependencies.resolve(job_spec._replace(log=job_spec.log_pattern), client)
    renderer = Renderer(job_spec, client)
    job_spec = renderer.job
    pattern, saved = files.absolute(job_spec.output), []

    def save_environment() -> str:
        saved.append(client.save_environment(job_spec, is_rendered=False))
        return saved[0]

    def remove_environment() -> None:
        for path in saved:
            files.remove(path)

    refuse_if_impossible(renderer, client)
    _make_log_folder(pattern)
    starts, cluster = Follower.ends_of_logs(pattern), client.cluster()
    record = _new_record(job_spec) if remember else None
    with tempfile.TemporaryFile() as script_file, contextlib.ExitStack() as cleanup:
        try:
            script = renderer.script(save_environment, record.path if record else None, earlier)
            script_file.write(os.fsencode(script))
            script_file.seek(0)
            with interrupts.postponed():
                watch = client.submit(script_file, job_spec, wait, cleanup)
                job = Job(watch.job, client.name, pattern.replace("{job}", watch.job))
                watch.record = record
                _save(watch, job, job_spec, cluster=cluster, log_starts=starts, after=earlier)
                if not wait:
                    watches[client.name, job.id] = watch
                announce(job)
        except (ConfigError, NotTakenError, RequestError):
            remove_environment()
            if record:
                record.remove()
            raise
        remembering.prune()
        if wait:
            status = waiting.wait(watch, Deadline(math.inf), Follower(pattern, starts))
            job = job._replace(status=status)
            remove_environment()
        return job


def _new_record(job: JobSpec) -> JobRecord | None:
    """Makes the job's record. A missing or full home does not keep a plain job from running."""
    try:
        return JobRecord.create()
    except OSError as error:
        cause = f"cannot keep a record of the job in {job_records.folder()}: {error.strerror}"
        if job.requeue:
            raise RequestError(f"requeue: {cause}", files.SHARE_STATE) from None
        log.warning("gpuclaim: %s; for `logs` and `--after`, %s", cause, files.SHARE_STATE)
        return None


def _save(watch: Watch, job: Job, job_spec: JobSpec, **details: Any) -> None:
    tasks = watch.tasks if isinstance(watch.tasks, range) else None
    submission = Submission(
        scheduler=job.scheduler,
        id=job.id,
        name=job_spec.name,
        submitted=time.time(),
        gpus=job_spec.gpus or job_spec.gpus_by_directive,
        nodes=job_spec.nodes,
        log=job.log,
        time_limit=job_spec.limit,
        tasks=(tasks.start, tasks.stop, tasks.step) if tasks else None,
        **(details | watch.details()),
    )
    try:
        if watch.record:
            watch.record.save_submission(submission)
    except OSError as error:
        log.warning("gpuclaim: cannot keep a record of job %s: %s", job.id, error.strerror)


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


def refuse_if_impossible(renderer: Renderer, client: Client) -> None:
    if not (job := renderer.job).gpus:
        return
    if isinstance(client, BatchClient):
        reason = client.why_never(job, renderer.draft)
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
