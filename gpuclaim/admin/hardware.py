"""gpuclaim doctor --hardware: checks on each free GPU what gpuclaim assumes of the driver."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence

from gpuclaim.admin import holder_check
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, GpuClaimError, NotEnoughGpusError, RequestError
from gpuclaim.claims.availability import SHARE, GpuStatus
from gpuclaim.claims.need import Need
from gpuclaim.config import Config
from gpuclaim.node import cuda_view
from gpuclaim.node.gpus import SPLIT, Gpu
from gpuclaim.node.probe import Probe
from gpuclaim.user_claims.claimant import Claimant, HeldClaim, within_reach
from gpuclaim.user_claims.request import Request

_PACKAGES = ("gpuclaim", "nvidia-ml-py", "pycuda", "torch", "cupy-cuda12x", "cupy-cuda13x")
_IN_A_JOB = "run it in a job: `gpuclaim submit --gpus N --wait -- gpuclaim doctor --hardware`"


def examine(node: Sequence[Gpu], start_seconds: float, settings: Config) -> Iterator[Finding]:
    """Yields the findings. `node` took `start_seconds` to read; it is empty if that failed."""
    yield _versions(node, settings)
    if node:
        message = f"starting the driver and reading every GPU took {start_seconds:.2f} s"
        gpus = list(map(_describe, node))
        yield Finding("driver start", OK, message, details={"seconds": start_seconds, "gpus": gpus})
    try:
        yield from _try_free_gpus(node, settings)
    except RequestError as error:
        yield Finding("hardware", FAULT, f"no GPU was tried: {error}", _IN_A_JOB)
    except GpuClaimError as error:
        yield Finding(
            "hardware", FAULT, f"the check stopped: {error}", "mend that, and run it again"
        )


def _describe(gpu: Gpu) -> dict[str, object]:
    texts = {"fault": gpu.fault and str(gpu.fault), "warnings": list(map(str, gpu.warnings))}
    return {**gpu._replace(processes=None)._asdict(), **texts}


def _versions(node: Sequence[Gpu], settings: Config) -> Finding:
    versions = {"Linux": os.uname().release, "Python": platform.python_version()}
    if node:
        with Probe() as probe:
            versions["driver"] = probe.driver_version(Deadline(settings.driver_wait)) or "unknown"
    for name in _PACKAGES:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    message = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Finding("versions", OK, message, details=versions)


def _try_free_gpus(node: Sequence[Gpu], settings: Config) -> Iterator[Finding]:
    """Tries CUDA and a holder on each GPU that can be claimed, and names the others."""
    tried = False
    statuses = (
        {status.gpu.uuid: status for status in within_reach(with_instances=True)} if node else {}
    )
    for gpu in (gpu for gpu in node if gpu.fault != SPLIT):
        status = statuses.get(gpu.uuid)
        if not status:
            yield _not_tried(gpu, str(gpu.fault or "it cannot be claimed from here"))
        elif reason := status.reason():
            yield _not_tried(gpu, reason)
        else:
            try:
                yield from _try(status, node, settings)
                tried = True
            except NotEnoughGpusError as error:  # Someone else has taken it meanwhile.
                yield _not_tried(gpu, str(error))
    if not tried:
        yield Finding("hardware", FAULT, "no GPU was tried", "free a GPU, or mend the faults above")


def _not_tried(gpu: Gpu, reason: str) -> Finding:
    message = f"GPU {gpu.label} was not tried: {reason}"
    return Finding("hardware", WARNING, message, "run this again when you can claim it")


def _try(status: GpuStatus, node: Sequence[Gpu], settings: Config) -> list[Finding]:
    """Claims the GPU, as any user would, for as long as its checks take."""
    kind = status.allocation_type
    need = Need(1, include=(status.gpu.uuid,), allocation_type=kind, share=kind == SHARE)
    with Claimant(Request(need), label="gpuclaim doctor") as claimant:
        held = claimant.acquire(lambda held: None)
        try:
            cuda = _check_cuda(held, settings)
            if cuda.level == FAULT or need.share:  # A share's holder has no context.
                return [cuda]
            return [cuda, *holder_check.examine(held, node, claimant.probe, settings)]
        finally:
            held.release()


def _check_cuda(held: HeldClaim, settings: Config) -> Finding:
    """Starts CUDA with the variables that a job would get, and compares what it sees with NVML."""
    (gpu,) = held.gpus
    visible = f"CUDA_VISIBLE_DEVICES={held.variables['CUDA_VISIBLE_DEVICES']}"
    try:
        view = cuda_view.ask(held.variables, Deadline(settings.driver_wait))
        if difference := _difference(view, gpu):
            return Finding(
                "cuda",
                FAULT,
                f"GPU {gpu.label}: with {visible}, CUDA sees {difference}",
                'try device_ids = "uuids", and report this with --json',
                _details(view, gpu),
            )
        # Only now is it certain that a context will land on the claimed GPU.
        timed = cuda_view.ask(held.variables, Deadline(settings.driver_wait), with_context=True)
    except DriverError as error:
        remedy = "see `nvidia-smi -q`; an NVSwitch board also needs nvidia-fabricmanager"
        return Finding("cuda", FAULT, f"GPU {gpu.label}: {error}", remedy)
    message = (
        f"GPU {gpu.label}: with {visible}, CUDA sees it alone; CUDA starts in "
        f"{timed.start_seconds:.2f} s, and a context takes {timed.context_seconds:.2f} s"
    )
    return Finding("cuda", OK, message, details=_details(timed, gpu))


def _details(view: cuda_view.CudaView, gpu: Gpu) -> dict[str, object]:
    return {"gpu": gpu.number, **view._asdict(), "devices": [d._asdict() for d in view.devices]}


def _difference(view: cuda_view.CudaView, gpu: Gpu) -> str | None:
    """Says what CUDA sees, unless that is this GPU alone."""
    if len(view.devices) == 1:
        (seen,) = view.devices
        # A GPU that NVML gives no bus id can be compared only by its UUID.
        # CUDA's UUIDs all begin with GPU-, where NVML's may begin with MIG-.
        if seen.uuid[4:] == gpu.uuid[4:] and gpu.bus_id in ("", seen.bus_id):
            return None
    found = [f"{d.uuid or 'no UUID'} at {d.bus_id or 'no bus id'}" for d in view.devices]
    return f"{' and '.join(found) or 'no GPU'}, not {gpu.uuid} at {gpu.bus_id or 'no bus id'}"
