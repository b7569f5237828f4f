"""The doctor's checks of the holder: its back end makes a context, and the driver lists it."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from gpuclaim import schedulers
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.base import children, commands, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import comma_list
from gpuclaim.base.units import MIB
from gpuclaim.claims.availability import FREE, WHOLE, Rules, assess
from gpuclaim.claims.record import AnyClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.holders import backends, contexts, launch
from gpuclaim.node.gpus import Gpu, GpuProcess, cards, with_uuids
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.adapter import DRAIN, REFUSE
from gpuclaim.user_claims.claimant import HeldClaim

_INTERVAL = 0.05
_REPORT = "report this with --json"


def examine(
    held: HeldClaim, node: Sequence[Gpu], probe: Probe, settings: Config
) -> Iterator[Finding]:
    """Starts a holder on the claim's one GPU, and kills it. The caller releases the claim."""
    (gpu,) = held.gpus
    if gpu.exclusive or gpu.processes is None:
        cause = "it is in exclusive mode" if gpu.exclusive else "the driver lists no processes"
        remedy = "none is needed, but other tools will not see this GPU's claims"
        yield Finding("holder", WARNING, f"GPU {gpu.label}: not tried, as {cause}", remedy)
        return
    backend = "auto" if settings.holder == "none" else settings.holder
    settings = settings._replace(holder=backend, holder_steps_aside=False)
    yield from _HolderCheck(held, probe, settings).run(node)


class _HolderCheck:
    """Starts one holder, watches the driver list it, and kills it."""

    def __init__(self, held: HeldClaim, probe: Probe, settings: Config) -> None:
        self._held, self._probe, self._settings = held, probe, settings
        (self._gpu,) = held.gpus

    def run(self, node: Sequence[Gpu]) -> Iterator[Finding]:
        """Yields what the holder cost, and whatever went wrong with it."""
        ledger, claim = self._held.ledger, self._held.claim
        earlier = set(self._listed())  # A desktop's daemon, or the holder of an enclosing job.
        began = time.monotonic()
        launch.start(ledger, claim, [self._gpu], self._settings, self._driver_wait())
        holder = ledger.holder_of(claim)
        logged = ledger.log_of(claim)
        # A holder that has failed tests the GPU, so the driver may list a process all the same.
        if launch.FAILURE_MESSAGE in logged:
            yield self._finding(FAULT, f"the holder failed: {logged[-300:]}", _REPORT)
            return
        listed = self._wait_until(lambda pids: bool(pids - earlier))
        if not holder or not listed.keys() - earlier:
            said = f": {logged[-300:]}" if logged else ""
            level = WARNING if contexts.MPS_MESSAGE in logged else FAULT
            yield self._finding(level, f"the driver never listed the holder{said}", _REPORT)
            return
        # In a container, the driver may list it under the host's pid.
        pid = holder.pid if holder.pid in listed else max(listed.keys() - earlier)
        listed_after = time.monotonic() - began
        self._wait_for_first_sample()
        other_gpus = self._others_open(holder.pid, node)

        began = time.monotonic()
        holder.kill()
        if pid in self._wait_until(lambda pids: pid not in pids):
            yield self._finding(FAULT, "the driver still lists the holder after its end", _REPORT)
            return
        yield self._costs(listed[pid], listed_after, time.monotonic() - began)
        if pid != holder.pid:
            message = f"the driver lists the holder as pid {pid}, not as {holder.pid}"
            yield self._finding(WARNING, message, "in a container, share the host's pids")
        if other_gpus:
            message = f"the holder also keeps GPUs {comma_list(other_gpus)} open"
            yield self._finding(WARNING, message, "reset a GPU only while no job runs on the node")

    def _listed(self) -> dict[int, GpuProcess]:
        """Returns the GPU's processes, by pid."""
        node = self._probe.snapshot(self._driver_wait())
        return {p.pid: p for gpu in with_uuids(node, [self._gpu.uuid]) for p in gpu.processes or ()}

    def _wait_until(self, condition: Callable[[set[int]], bool]) -> dict[int, GpuProcess]:
        """Returns the GPU's processes, once their pids meet the condition or the time is up."""
        timeout = Deadline(self._settings.deadline / 2)
        while True:
            listed = self._listed()
            if condition(set(listed)) or not timeout.pause(_INTERVAL):
                return listed

    def _wait_for_first_sample(self) -> None:
        """Waits until the holder has started NVML, and so has opened all that it will open."""
        ledger, claim = self._held.ledger, self._held.claim
        timeout = Deadline(self._settings.deadline / 2 if self._settings.record_usage else 0)
        while not ledger.folder.read_part("usage", claim.id) and timeout.pause(_INTERVAL):
            pass

    def _others_open(self, pid: int, node: Sequence[Gpu]) -> list[int]:
        """Returns the indices of the other GPUs whose device files the process has open."""
        minors = set()
        for name in files.list_folder(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if device := re.search(r"/dev/nvidia(\d+)$", os.readlink(f"/proc/{pid}/fd/{name}")):
                    minors.add(int(device[1]))
        return [gpu.number for gpu in cards(node) if gpu.minor in minors - {self._gpu.minor}]

    def _costs(self, holder: GpuProcess, listed_after: float, gone_after: float) -> Finding:
        """Returns the finding with the holder's memory and timings."""
        mib = None if holder.memory is None else holder.memory // MIB
        memory = "an unknown amount of memory" if mib is None else f"{mib} MiB"
        message = (
            f"the holder was listed after {listed_after:.2f} s with {memory}, "
            f"and had gone {gone_after:.2f} s after it was killed"
        )
        details = {
            "gpu": self._gpu.number,
            "backend": self._settings.holder,
            "listed_after_seconds": listed_after,
            "gone_after_seconds": gone_after,
            "context_mib": mib,
        }
        return self._finding(OK, message)._replace(details=details)

    def _finding(self, level: str, message: str, remedy: str | None = None) -> Finding:
        return Finding("holder", level, f"GPU {self._gpu.label}: {message}", remedy)

    def _driver_wait(self) -> Deadline:
        return Deadline(self._settings.driver_wait)


def examine_backend(node: Sequence[Gpu], settings: Config) -> Finding:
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
    whole = (s.gpu for s in statuses if s.state == FREE and s.allocation_type == WHOLE)
    free = [gpu for gpu in whole if not gpu.exclusive]
    return free[-1] if free else None


def _try(backend: str, gpu: Gpu | None, deadline: Deadline) -> str | None:
    """Returns what went wrong, if anything did."""
    command = children.module_command(backends.__name__, backend)
    variables = environment.without({"CUDA_VISIBLE_DEVICES"})
    if gpu:
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    try:
        done = commands.run(command, variables, deadline, name=backend)
    except GpuClaimError as error:
        return str(error)
    return (done.stderr.strip().splitlines() or ["it crashed"])[-1] if done.returncode else None
