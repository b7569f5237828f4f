"""Checks the jobs that a new one is to come after."""

from gpuclaim.base.errors import RequestError
from gpuclaim.jobs import remembering
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import ENDED, Watch


def resolve(job: JobSpec, client: Client) -> tuple[JobSpec, dict[str, str]]:
    """Returns the job without the earlier ones that have succeeded, and the others' records.

    A scheduler would take a job that it has forgotten for a success, or refuse the new one.
    """
    awaited, records = [], {}
    for earlier in job.after:
        known = remembering.find(client.name, earlier)
        if not known and not client.checks_success:
            raise RequestError(
                f"after: gpuclaim has not submitted a {client.title} job {earlier} of yours here, "
                "so nothing would tell whether it succeeds"
            )
        if not _has_succeeded(known.watch() if known else client.watch(earlier)):
            awaited.append(earlier)
            records.update({earlier: known.record.path} if known else {})
    asked = job.asked if awaited else job.asked - {"after"}
    return job._replace(after=tuple(awaited), asked=asked), records


def _has_succeeded(watch: Watch) -> bool:
    """Returns False while the job may yet succeed, and raises RequestError if it cannot."""
    if watch.ask_state() != ENDED:
        return False
    watch.waits_for_accounts = False
    result = watch.ask_result()
    if result and result.status == 0:
        return True
    cause = result.cause if result else "has ended"
    raise RequestError(f"after: job {watch.job} {cause}, so this one would not run")
