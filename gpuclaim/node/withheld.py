"""GPUs that are out of service because CUDA has made no context on them: a file each, by UUID.

Root's word holds for the node. Without hooks a user keeps a list too, for their own claims alone.
A GPU returns as soon as a context can be made again, and a reboot voids the list.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import Problem
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.node.gpus import NO_CONTEXT, RESET, Gpu

VERSION = 1
CHECK_TIME = 15.0
# A try may leave a process stuck in the driver, so they come ever less often.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0


def fault(error: str) -> Problem:
    return Problem(f"{NO_CONTEXT} ({error})", RESET)


class Withheld:
    """The list in one folder. A file's modification time is that of its last try."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @staticmethod
    def by_root() -> "Withheld":
        return Withheld(f"{RUNTIME_FOLDER}/withheld")

    @staticmethod
    def by_user() -> "Withheld":
        return Withheld(files.state_folder("withheld"))

    def add(self, uuid: str, problem: Problem) -> None:
        """Withholds the GPU, or raises OSError."""
        if not self._folder.startswith(f"{RUNTIME_FOLDER}/"):
            files.make_private_folder(self._folder)
        files.make_folder(self._folder)
        record = {"version": VERSION, "boot": processes.boot_id(), "time": time.time()}
        files.replace(f"{self._folder}/{uuid}", json.dumps({**record, "cause": problem.cause}))

    def add_those_without_context(self, problems: Mapping[str, Problem]) -> None:
        """Withholds those of the GPUs, by UUID, whose fault the driver itself would not show."""
        for uuid, problem in problems.items():
            if problem.cause.startswith(NO_CONTEXT):
                with contextlib.suppress(OSError):
                    self.add(uuid, problem)

    def add_if_broken(self, uuids: Iterable[str]) -> None:
        """Tries GPUs on which a placeholder has failed, and withholds those that fail again.

        None may be in exclusive mode, where a sound GPU refuses a second context.
        """
        from gpuclaim.node import context_check

        errors = context_check.errors([Gpu(0, uuid) for uuid in uuids], Deadline(CHECK_TIME))
        self.add_those_without_context({uuid: fault(why) for uuid, why in errors.items() if why})

    def applied_to(self, node: Sequence[Gpu]) -> tuple[Gpu, ...]:
        """Returns the GPUs, with a fault for each that is withheld and has no other."""
        causes = {uuid: cause for uuid, (cause, _) in self._read().items()}
        return tuple(
            gpu._replace(fault=gpu.fault or Problem(causes[gpu.uuid], RESET))
            if gpu.uuid in causes
            else gpu
            for gpu in node
        )

    def retry(
        self,
        node: Sequence[Gpu],
        deadline: Deadline,
        at_once: bool = False,
        may_try: Callable[[Gpu], bool] = lambda gpu: True,
    ) -> list[Gpu]:
        """Tries the withheld GPUs whose turn has come, and returns those that are back."""
        since = {uuid: when for uuid, (_, when) in self._read().items()}
        listed = [g for g in node if g.uuid in since and str(g.fault).startswith(NO_CONTEXT)]
        sound = [gpu for gpu in listed if _has_given_context(gpu, since[gpu.uuid])]
        untried = (gpu for gpu in listed if gpu not in sound and may_try(gpu))
        if due := [gpu for gpu in untried if self._take_turn(gpu.uuid, since[gpu.uuid], at_once)]:
            from gpuclaim.node import context_check

            errors = context_check.errors(due, deadline)
            sound += [gpu for gpu in due if errors.get(gpu.uuid) == ""]
        for gpu in sound:
            files.remove(f"{self._folder}/{gpu.uuid}")
        return sound

    def _take_turn(self, uuid: str, since: float, at_once: bool) -> bool:
        pause = min(_SHORTEST_PAUSE + abs(time.time() - since) / 10, _LONGEST_PAUSE)
        with contextlib.suppress(OSError):
            if at_once or abs(time.time() - os.stat(f"{self._folder}/{uuid}").st_mtime) > pause:
                os.utime(f"{self._folder}/{uuid}")
                return True
        return False

    def _read(self) -> dict[str, tuple[str, float]]:
        """Returns why and since when each GPU is withheld."""
        found, names = {}, []
        with contextlib.suppress(OSError):
            names = os.listdir(self._folder)
        for name in names:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads(files.read_bytes(f"{self._folder}/{name}"))
                if (stored["version"], stored["boot"]) == (VERSION, processes.boot_id()):
                    found[name] = (str(stored["cause"]), float(stored["time"]))
        return found


def _has_given_context(gpu: Gpu, since: float) -> bool:
    """Whether it lists a process that has started since then."""
    found = processes.among(process.pid for process in gpu.processes or ())
    return any(time.time() - process.age > since for process in found)
