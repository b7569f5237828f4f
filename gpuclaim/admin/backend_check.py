"""The doctor's check that the holder's back end can make a context."""

import os
import sys
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.admin.findings import FAULT, OK, Finding
from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims.availability import FREE, WHOLE, Rules, assess
from gpuclaim.claims.record import AnyClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.holders import backends, contexts
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers import environment

_MAKE_CONTEXT = "from gpuclaim.holders.backends import BACKENDS; BACKENDS[{!r}](0)"
# Each of these starts CUDA through its back end, and makes no context.
_START = {
    "driver": "from gpuclaim.node import cuda; cuda.start()",
    "pycuda": "import pycuda.driver; pycuda.driver.init()",
    "torch": "import torch; torch.cuda.init()",
    "cupy": "import cupy; cupy.cuda.runtime.getDeviceCount()",
}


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
    return Finding("holder", OK, message if gpu else f"{message}; no GPU was free for a context")


def _spare_gpu(node: Sequence[Gpu], settings: Config) -> Gpu | None:
    """Returns the free GPU that the next job is least likely to get, if a holder could use one."""
    # Within a job or a claim, the free GPUs are not this process's to open.
    if "CUDA_VISIBLE_DEVICES" in os.environ or contexts.mps_is_running():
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
    program = _MAKE_CONTEXT.format(backend) if gpu else _START[backend]
    variables = environment.without({"CUDA_VISIBLE_DEVICES"})
    if gpu:
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    try:
        done = commands.run(
            [sys.executable, "-I", "-c", program], variables, deadline, name=backend
        )
    except GpuClaimError as error:
        return str(error)
    return (done.stderr.strip().splitlines() or ["it crashed"])[-1] if done.returncode else None
