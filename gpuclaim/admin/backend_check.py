"""The doctor's check that the holder's back end can make a context."""

import os
import sys
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.admin.findings import FAULT, OK, Finding
from gpuclaim.base import children, commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims.availability import FREE, WHOLE, Rules, assess
from gpuclaim.claims.record import AnyClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.holders import backends, contexts, trial
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.adapter import DRAIN, REFUSE


def examine(node: Sequence[Gpu], settings: Config) -> Finding:
    """Has the back end make a context on a free GPU. With none to spare, it only has to start."""
    if settings.holder == "none":
        return Finding("holder", OK, "none")
    backend = backends.automatic() if settings.holder == "auto" else settings.holder
    gpu = _spare_gpu(node, settings)
    if problem := _try(backend, gpu, Deadline(settings.driver_wait)):
        failure = f"cannot make a context on GPU {gpu.label}" if gpu else "cannot start CUDA"
        remedy = f'install a build for this CUDA driver in {sys.prefix}, or set holder = "driver"'
        if backend == "driver":
            remedy = "see what `nvidia-smi` says"
        return Finding("holder", FAULT, f"{backend} {failure}: {problem}", remedy)
    message = backend
    if (settings.holder, backend) == ("auto", "driver"):
        message += ", since pycuda cannot be imported"
    if not gpu:
        message += "; it made no context, since no GPU can be spared"
    return Finding("holder", OK, message)


def _spare_gpu(node: Sequence[Gpu], settings: Config) -> Gpu | None:
    """Returns the free GPU that the next job is least likely to get, if a holder could use one."""
    # Within a job or a claim, the free GPUs are not this process's to open.
    if "CUDA_VISIBLE_DEVICES" in os.environ or contexts.mps_is_running():
        return None
    # Slurm may grant the GPU meanwhile, and its Prolog would take our context for a stranger's.
    if settings.slurm_on_busy in (REFUSE, DRAIN):
        return None
    try:
        claims: list[AnyClaim] = [*schedulers.job_ledger().live(), *UserLedger().live()]
    except GpuClaimError:
        return None
    statuses = assess(node, claims, Rules.of_site(settings))
    free = [s.gpu for s in statuses if s.state == FREE and s.form == WHOLE and not s.gpu.exclusive]
    return free[-1] if free else None


def _try(backend: str, gpu: Gpu | None, deadline: Deadline) -> str | None:
    """Returns what went wrong, if anything did."""
    command = children.module_command(trial.__name__, backend)
    variables = environment.without({"CUDA_VISIBLE_DEVICES"})
    if gpu:
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    try:
        done = commands.run(command, variables, deadline, name=backend)
    except GpuClaimError as error:
        return str(error)
    return (done.stderr.strip().splitlines() or ["it crashed"])[-1] if done.returncode else None
