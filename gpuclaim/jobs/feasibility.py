"""Refuses a job whose GPUs no host could ever give. It would otherwise wait for ever."""

import contextlib

from gpuclaim.base.errors import DriverError, NotEnoughGpusError, RequestError
from gpuclaim.base.units import MIB
from gpuclaim.jobs import rendering
from gpuclaim.schedulers.client import BatchClient, Client
from gpuclaim.schedulers.job_spec import JobSpec


def check(job: JobSpec, client: Client) -> None:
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
    wish = request.parse(job.gpus, memory, job.model, share=job.share, slice=job.slice)
    try:
        with contextlib.suppress(DriverError), Claimant(wish):  # The job will tell of the driver.
            return None
    except NotEnoughGpusError as error:
        return str(error)
    return None
