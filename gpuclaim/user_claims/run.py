"""gpuclaim run: claims GPUs, then becomes the command, so that nothing stands between the two."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpuclaim.base import processes
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims import shares
from gpuclaim.config import Config
from gpuclaim.node import containers
from gpuclaim.node.names import NO_GPUS
from gpuclaim.user_claims.claimant import Claimant, HeldClaim
from gpuclaim.user_claims.request import Request

HAS_ITS_GPUS = signal.SIGURG
"""A process that does not expect this signal ignores it."""


def exec_with_gpus(
    command: Sequence[str],
    request: Request,
    holder: str | None,
    summary: bool = False,
    notify: int | None = None,
) -> NoReturn:
    """Claims the GPUs and replaces this process with the command, or raises OSError.

    The process `notify` is told that the wait is over.
    """
    variables = NO_GPUS
    if request.need.gpu_count:
        with Claimant(request, label=os.path.basename(command[0])) as claimant:
            config = claimant.config._replace(holder=holder or claimant.config.holder)
            held = claimant.acquire(lambda held: _start_holder(held, config))
        held.start_keeper()
        variables = held.variables
        _append_to_errors()
        for fd in held.descriptors:
            os.set_inheritable(fd, True)
    if notify:
        os.kill(notify, HAS_ITS_GPUS)
    become(command, containers.within(os.environ, variables), summary, request.need.share)


def become(
    command: Sequence[str], variables: Mapping[str, str], summary: bool, is_shared: bool = False
) -> NoReturn:
    """Replaces this process with the command, or raises OSError. A summary needs a parent."""
    if "LC_CTYPE" not in processes.current().environment():  # Python has set it.
        os.environ.pop("LC_CTYPE", None)
    environment = {**os.environ, **variables}
    if summary:
        from gpuclaim.user_claims.summary import fork

        fork(environment, is_shared or bool(environment.get(shares.VARIABLE)))
    # Undo what Python did at its own start.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As in a shell, a script needs no #! line.
    os.execve("/bin/sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]], environment)


def _append_to_errors() -> None:
    """Keeps the command from writing over the holder's warnings, if standard error is a file."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(2, fcntl.F_SETFL, fcntl.fcntl(2, fcntl.F_GETFL) | os.O_APPEND)


def _start_holder(held: HeldClaim, config: Config) -> None:
    """Starts the holder through a short-lived child, since a command may wait for all children."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        held.start_holder(config)
    except (GpuClaimError, OSError) as error:
        print(f"gpuclaim: the holder did not start: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)
