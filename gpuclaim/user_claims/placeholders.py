"""The contexts that `claim()` keeps in its own process, so that other tools see the GPUs as taken.

A GPU needs only one. A second costs memory, and in exclusive mode it cannot be made at all. So
each rank holds only its own part, and a script that starts ranks hands their GPUs over to them.
"""

import _thread
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence

from gpuclaim.base.errors import DriverError
from gpuclaim.claims.public_folder import peer_uid
from gpuclaim.claims.record import UserClaim
from gpuclaim.holders.backends import BACKENDS
from gpuclaim.node import cuda
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.withheld import Withheld
from gpuclaim.user_claims.ranks import Rank

Placeholder = str | Callable[[int], object] | None
_ALL_EXCLUSIVE = "exclusive"
_ANSWER_TIME = 10.0
_LONGEST_MESSAGE = 1 << 16


def make(
    placeholder: Placeholder,
    claim: UserClaim,
    gpus: Sequence[Gpu],
    rank: Rank | None,
    undo: contextlib.ExitStack,
) -> tuple[object, ...]:
    """Puts the placeholder on this process's part of the GPUs, and returns what each one gave."""
    ordinals: Sequence[int] = range(len(gpus))
    if rank and claim.launch:
        ordinals = rank.ordinals(len(gpus))
    remedy = ""
    if rank and claim.parents and ordinals:
        _ask(claim.parents[-1], [gpus[ordinal].uuid for ordinal in ordinals])
        if any(gpu.exclusive for gpu in gpus):
            remedy = "in exclusive mode, a script that starts ranks needs the default placeholder"
    if rank and claim.launch and len(gpus) > rank.size:
        # Nobody can tell how these ranks will divide the GPUs, and a wrong guess locks one out.
        ordinals = [ordinal for ordinal in ordinals if not gpus[ordinal].exclusive]
    if not placeholder:
        return ()
    made, contexts = [], _Contexts()
    undo.callback(contexts.release)
    for ordinal in ordinals:
        made.append(_make_one(placeholder, ordinal, gpus[ordinal], contexts, remedy))
    # Only the driver's contexts can be released from another thread.
    if placeholder == "driver" and len(made) > 1:
        with contextlib.suppress(OSError, RuntimeError):  # A sandbox may forbid sockets or threads.
            _hand_over_on_request(claim.id, contexts, undo)
    return tuple(made)


def ask_parent_to_step_aside() -> None:
    """Has a worker's parent drop the placeholders that would lock the worker out."""
    _ask(os.environ.get("GPUCLAIM_CLAIM", ""), [_ALL_EXCLUSIVE])


class _Contexts:
    """The way to release each placeholder. Any thread may do so, and each is released once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: list[tuple[Gpu, Callable[[], object]]] = []

    def add(self, gpu: Gpu, release: Callable[[], object]) -> None:
        self._held.append((gpu, release))

    def release(self, names: Sequence[str] | None = None) -> None:
        """Releases those that are named, or all of them."""
        with self._lock, contextlib.ExitStack() as releases:
            for gpu, release in list(self._held):
                if (
                    names is None
                    or gpu.uuid in names
                    or (gpu.exclusive and _ALL_EXCLUSIVE in names)
                ):
                    self._held.remove((gpu, release))
                    releases.callback(release)


def _make_one(
    placeholder: Placeholder, ordinal: int, gpu: Gpu, contexts: _Contexts, remedy: str
) -> object:
    """Puts the placeholder on CUDA's device `ordinal`, and checks that it is the claimed GPU."""
    if callable(placeholder):
        made = placeholder(ordinal)
        if cuda.count_if_started() is not None:
            cuda.check_identity(ordinal, gpu.identity)
        return made
    cuda.check_identity(ordinal, gpu.identity)
    try:
        context = BACKENDS[str(placeholder)](ordinal)
    except Exception as error:  # Each back end has errors of its own.
        if not gpu.exclusive:
            Withheld.by_user().add_if_broken([gpu.uuid])
        cause = f"the {placeholder} placeholder failed on {gpu.bus_id or gpu.uuid}: {error}"
        raise DriverError(cause, remedy) from error
    contexts.add(gpu, context.release)
    return context.handle


def _hand_over_on_request(claim_id: str, contexts: _Contexts, undo: contextlib.ExitStack) -> None:
    """Starts a thread that releases the contexts which a child of this user's asks for."""
    listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(_address(claim_id))
    listener.listen()
    undo.callback(listener.shutdown, socket.SHUT_RDWR)  # That ends the thread.

    def serve() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as child, contextlib.suppress(OSError, DriverError):
                    if peer_uid(child) == os.geteuid():
                        child.settimeout(_ANSWER_TIME)
                        contexts.release(child.recv(_LONGEST_MESSAGE).decode("latin1").split())

    listener.settimeout(None)  # The program may have set a default.
    # The program must not notice the thread: it takes no signals, and `threading` does not list it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(serve, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ask(claim_id: str, names: Sequence[str]) -> None:
    """Returns once the claim's owner has released those placeholders, or at once if it has none."""
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as owner,
    ):
        owner.settimeout(_ANSWER_TIME)
        owner.connect(_address(claim_id))
        owner.send(" ".join(names).encode())
        owner.recv(1)


def _address(claim_id: str) -> str:
    return f"\0gpuclaim-placeholders/{claim_id}"
