"""Where gpuclaim's processes lie among slurmd's cgroups. A move that fails is left out."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from gpuclaim.base import files, processes
from gpuclaim.base.processes import Process

_VERSION_2 = ""
_ENTER = 'echo $$ >"$0/cgroup.procs" && export INVOCATION_ID=gpuclaim; exec "$@"'


def join(slurmd: Process) -> None:
    """Moves this process and its children into the daemon's cgroups."""
    _move_to(set(_folders(slurmd).values()) - set(_folders(processes.current()).values()))


def leave_memory_limit(slurmd: Process) -> None:
    """Moves this process and its children beside the cgroup that has slurmd's memory limit."""
    folders = _folders(slurmd)
    if limited := folders.get("memory") or folders.get(_VERSION_2):
        beside = f"{os.path.dirname(limited)}/gpuclaim.holders"
        with contextlib.suppress(OSError):
            os.mkdir(beside)
        _move_to([beside])


@contextlib.contextmanager
def apart_from(slurmd: Process) -> Iterator[list[str]]:
    """Gives the words that keep a second slurmd out of the daemon's cgroup.

    Under cgroup v2, each slurmd lifts the limits of the cgroup that it settles in. All that were
    started by hand pick the same one, but one that has systemd's INVOCATION_ID stays where it is.
    """
    scope, name = os.path.split(_folders(slurmd).get(_VERSION_2, ""))
    if name != "slurmd" or not scope.endswith(".scope"):
        yield []
        return
    own = f"{scope}/gpuclaim.{os.getpid()}"
    with contextlib.suppress(OSError):
        os.mkdir(own)
    try:
        yield ["/bin/sh", "-c", _ENTER, own]
    finally:
        for folder, _, _ in os.walk(own, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _folders(process: Process) -> dict[str, str]:
    """Returns the folder of each of the process's cgroups, by its controllers."""
    lines = (line.split(":", 2) for line in process.read("cgroup").splitlines())
    return {
        controllers: os.path.normpath(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}")
        for _, controllers, path in lines
    }


def _move_to(folders: Iterable[str]) -> None:
    me = processes.current()
    relatives = processes.mentioning("stat", f" {me.id.pid} ")
    family = [me, *(process for process in relatives if process.parent == me.id.pid)]
    for folder in folders:
        for process in family:
            with contextlib.suppress(OSError):
                files.append(f"{folder}/cgroup.procs", str(process.id.pid))
