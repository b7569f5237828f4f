"""gpuclaim.claim(): GPUs for the calling process."""

import contextlib
import os
import threading
from typing import Any

from gpuclaim.base import interrupts
from gpuclaim.base.checks import checked, one_of
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import comma_list
from gpuclaim.holders.backends import BACKENDS
from gpuclaim.node import containers, cuda
from gpuclaim.node.names import NO_GPUS
from gpuclaim.user_claims import placeholders, ranks, repeats
from gpuclaim.user_claims import request as requests
from gpuclaim.user_claims.claimant import Claimant, HeldClaim
from gpuclaim.user_claims.placeholders import Placeholder
from gpuclaim.user_claims.request import Names, Request


class _ThisProcess:
    """This process's one claim. It is the same for all threads, as CUDA_VISIBLE_DEVICES is."""

    def __init__(self) -> None:
        self.one_at_a_time = threading.Lock()
        self.last_uuids: tuple[str, ...] = ()
        self.claims: list[Claim] = []
        """Keeps the placeholders alive. A worker may have its parent's claim before its own."""


_process = _ThisProcess()


def _start_afresh() -> None:
    """Lets a forked child make a claim of its own, inside the parent's that it keeps alive."""
    global _process
    _process = _ThisProcess()


os.register_at_fork(after_in_child=_start_afresh)


class Claim:
    """GPUs that are this process's until `release` or the end of a `with` block.

    Failing those, they are kept until it and all that it has started since have ended.
    """

    indices: tuple[int, ...] = ()
    """The GPUs as `gpuclaim status` numbers them. To CUDA they are 0, 1, ... in this order.

    A MIG instance has the index of its GPU.
    """
    uuids: tuple[str, ...] = ()
    placeholders: tuple[Any, ...] = ()
    """What the placeholder returned for each GPU. A rank has only those on its own part."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._pid = undo, os.getpid()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<gpuclaim.Claim of GPUs {list(self.indices)}>"

    def release(self) -> None:
        """Gives the GPUs back and restores the environment. Calling it again does nothing."""
        if os.getpid() == self._pid:
            self.placeholders = ()
            self._undo.close()


def claim(
    count: int = 1,
    *,
    min_memory: int | str | None = None,
    min_capability: float | str | None = None,
    model: str | None = None,
    include: Names | None = None,
    exclude: Names | None = None,
    policy: str | None = None,
    wait: bool | float | str | None = None,
    share: bool = False,
    slice: str | None = None,
    placeholder: Placeholder = "driver",
) -> Claim:
    """Claims `count` GPUs and shows CUDA only those. Call it before anything starts CUDA.

    The ranks of one launch that ask for several GPUs share one claim on each host.

    Args:
        min_memory: Free memory that each GPU must have, such as "20G".
        min_capability: The least CUDA compute capability, such as 8.0.
        model: Text in the model's full name, or a pattern for its short name: "h100|a100".
        include: Choose only among these GPUs: indices, ranges such as "0-2", UUIDs or bus ids.
        exclude: Never choose these.
        policy: "pci", "memory" or "topology". The default is the site's, normally "pci".
        wait: How long to queue, such as "2h", or True for as long as it takes.
        share: Make up a shortfall with the least-loaded GPUs, and let others do so with these.
            Where the site has set GPUs aside for sharing, book an equal share of one of those.
        slice: Take one MIG instance of this profile, such as "1g.10gb", and no whole GPU.
        placeholder: What puts a context on each GPU: "driver", "pycuda", "torch", "cupy",
            "tensorflow", a function of the CUDA device number, or None.

    Raises:
        NotEnoughGpusError: Too few GPUs are free. The message says who has each.
        RequestError: An argument is wrong, this process has a claim, or CUDA has started.
        DriverError: There is no working driver, or a placeholder failed.
    """
    request = requests.parse(
        count,
        min_memory,
        model,
        include,
        exclude,
        policy,
        wait,
        share,
        slice=slice,
        min_capability=min_capability,
    )
    if isinstance(placeholder, str) or not (placeholder is None or callable(placeholder)):
        placeholder = checked("placeholder", one_of(*BACKENDS, "none"), placeholder)
    process, undo = _process, contextlib.ExitStack()
    made, repeated = Claim(undo), repeats.repeated_claim(request.need.gpu_count)
    parents_claim = repeated if repeats.is_spawned_worker() else None
    if not parents_claim and not process.one_at_a_time.acquire(blocking=False):
        raise RequestError(
            "this process already has a claim, or is making one; gpuclaim.current() returns it, "
            "and gpuclaim.release() ends it"
        )
    try:
        if parents_claim:
            made.indices, made.uuids = tuple(parents_claim.indices), tuple(parents_claim.uuids)
            placeholders.ask_parent_to_step_aside()
        else:
            undo.callback(process.one_at_a_time.release)
            placeholder = None if placeholder == "none" else placeholder
            _fill(made, undo, request, placeholder, repeats_parent=bool(repeated))
            _set_environment(repeats.variables(made.indices, made.uuids), undo)
        process.claims.append(made)
        undo.callback(process.claims.remove, made)
    except BaseException:
        undo.close()
        raise
    return made


def current() -> Claim | None:
    """Returns the claim that this process has made and not yet released, if there is one."""
    return next(reversed(_process.claims), None)


def release() -> None:
    """Releases this process's claim, if it has one."""
    if made := current():
        made.release()


def _fill(
    made: Claim,
    undo: contextlib.ExitStack,
    request: Request,
    placeholder: Placeholder,
    repeats_parent: bool,
) -> None:
    """Claims the GPUs and enters them in `made`. `undo` learns how to take back each step."""
    cuda_sees = _gpus_fixed_by_cuda(request.need.gpu_count)
    if request.need.gpu_count == 0:
        _set_environment(containers.within(os.environ, NO_GPUS), undo)
        return

    rank = ranks.find(os.environ)
    launch = ranks.launch_for(request.need, rank, repeats_parent)

    def on_granted(held: HeldClaim) -> None:
        undo.callback(held.release)
        with interrupts.postponed():
            undo.callback(held.start_keeper())
        _set_environment(containers.within(os.environ, held.variables), undo)
        gpus = held.gpus
        if cuda_sees:
            gpus = sorted(gpus, key=lambda gpu: cuda_sees.index(gpu.uuid))
        made.indices = tuple(gpu.number for gpu in gpus)
        made.uuids = _process.last_uuids = tuple(gpu.uuid for gpu in gpus)
        made.placeholders = placeholders.make(placeholder, held.claim, gpus, rank, undo)

    need = request.need._replace(cuda_bound_to=cuda_sees)
    with Claimant(request._replace(need=need), ranks=launch) as claimant:
        claimant.acquire(on_granted)


def _gpus_fixed_by_cuda(count: int) -> tuple[str, ...]:
    """Returns the UUIDs with which CUDA has started here, or none if it has not started.

    CUDA reads the environment once. After that, only the same GPUs can be claimed again.
    """
    if (seen := cuda.count_if_started()) is None:
        return ()
    if seen == count == len(_process.last_uuids):
        return _process.last_uuids
    remedy = "call gpuclaim.claim() before anything uses a GPU, torch.cuda.is_available() included"
    if _process.last_uuids:
        remedy = f"it can only claim {comma_list(_process.last_uuids)} again, all of them"
    raise RequestError(f"CUDA has already started in this process, and cannot be moved; {remedy}")


def _set_environment(variables: dict[str, str], undo: contextlib.ExitStack) -> None:
    for name, value in variables.items():
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = value
