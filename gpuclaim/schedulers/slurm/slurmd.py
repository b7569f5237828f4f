"""This node's slurmd: its list of devices, and where our processes lie among its cgroups."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import NotEnoughGpusError, SchedulerError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.base.processes import Process
from gpuclaim.confinement.cgroups import VERSION_2, folders_of
from gpuclaim.schedulers.liveness import daemons, is_daemon
from gpuclaim.schedulers.slurm import devices
from gpuclaim.schedulers.slurm.conf import SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.schedulers.slurm.devices import Device

_KEPT_ANSWER = f"{RUNTIME_FOLDER}/slurm-devices"
# All that `slurmd -G` gets of the daemon's environment. systemd's variables would mislead it.
_PASSED_ON = ("SLURM_CONF", "LD_LIBRARY_PATH")
_ENTER = 'echo $$ >"$0/cgroup.procs" && export INVOCATION_ID=gpuclaim; exec "$@"'


class Slurmd:
    """The running daemon."""

    def __init__(self, process: Process, conf: SlurmConf, controller: Controller) -> None:
        self._process, self._conf, self._controller = process, conf, controller

    @staticmethod
    def find(conf: SlurmConf, controller: Controller, deadline: Deadline) -> "Slurmd":
        """Returns the slurmd of this host, or raises SchedulerError."""
        process = Process.find(controller.slurmd_pid(deadline))
        if not process or not is_daemon(process, "slurmd"):
            raise SchedulerError("slurmd's process cannot be seen from here")
        return Slurmd(process, conf, controller)

    @staticmethod
    def only_one(conf: SlurmConf, controller: Controller) -> "Slurmd | None":
        """Returns it without asking, unless the host runs several.

        Its forks have its command line, and other Prologs may be running `slurmd -G`.
        """
        lines = ((process, process.read("cmdline")) for process in daemons("slurmd"))
        running = {process: line for process, line in lines if line and "\0-G\0" not in line}
        if len(set(running.values())) != 1:
            return None
        oldest = min(running, key=lambda process: (process.id.start, process.id.pid))
        return Slurmd(oldest, conf, controller)

    def devices(self, deadline: Deadline, keep: bool = True) -> list[Device]:
        """Returns the daemon's devices, in its order.

        Under AutoDetect, asking starts the driver. So with `keep`, the answer is stored for as long
        as this daemon runs with this configuration.
        """
        # `scontrol reconfigure` may leave the process as it is, so the files' age counts too.
        source = [*self._process.id, self._conf.changed_at]
        with contextlib.suppress(OSError, ValueError, LookupError):
            answer = json.loads(files.read_bytes(_KEPT_ANSWER))
            if answer["source"] == source:
                return devices.parse(answer["printed"])
        found = devices.parse(printed := self._ask(deadline))
        self._check_is_whole(found, deadline)
        if keep:
            with contextlib.suppress(OSError):
                files.make_folder(RUNTIME_FOLDER)
                files.replace(_KEPT_ANSWER, json.dumps({"source": source, "printed": printed}))
        return found

    def take_in_this_process(self) -> None:
        """Moves this process and its children into the daemon's cgroups."""
        _join_cgroups(self._process)

    def spare_its_memory(self) -> None:
        """Keeps this process, and so the holder, from counting against a MemSpecLimit."""
        is_dynamic_limit = "memspeclimit=" in self._process.read("cmdline").lower()
        if (self._conf.has_memory_limit or is_dynamic_limit) and self._conf.constrains_memory:
            leave_memory_limit(self._process)

    def _ask(self, deadline: Deadline) -> str:
        """Returns the lines of `slurmd -G` that describe devices."""
        from gpuclaim.base import commands

        try:
            folder = os.path.dirname(os.readlink(f"/proc/{self._process.id.pid}/exe"))
        except OSError:
            raise SchedulerError("only root can ask slurmd for its GPUs") from None
        # Without -D, 24.11.0 to 24.11.2 detach before they print.
        command = [f"{folder}/slurmd", "-D", "-G", "-N", self._conf.node, *self._dynamic_options()]
        variables = {**self._process.environment(), "SLURM_CONF": self._conf.path}
        environment = {name: variables[name] for name in _PASSED_ON if name in variables}
        # Without this, under auth/slurm up to 25.11.2 it takes the daemon's socket and leaves.
        environment["SLURM_CONFIG_FETCH"] = "1"
        with apart_from(self._process) as prefix:
            done = commands.run([*prefix, *command], environment, deadline, name="slurmd -G")
        lines = (done.stdout + done.stderr).splitlines()
        if done.returncode:
            raise SchedulerError(f"`slurmd -G` failed: {' '.join(lines[-2:])}")
        return "\n".join(line for line in lines if "Gres Name=" in line)

    def _dynamic_options(self) -> list[str]:
        """Returns the daemon's options that describe a node with no line in slurm.conf."""
        words = self._process.read("cmdline").split("\0")
        options = []
        for word, following in zip(words, [*words[1:], ""], strict=True):
            if word == "--conf":
                options += [word, following]
            elif word == "-Z" or word.startswith("--conf="):
                options.append(word)
        return options

    def _check_is_whole(self, found: list[Device], deadline: Deadline) -> None:
        """Raises if AutoDetect has missed a GPU, which would shift the numbers of the rest."""
        if not self._conf.autodetects:
            return
        with contextlib.suppress(SchedulerError):
            if len(found) < (offered := self._controller.offered(self._conf.node, "gpu", deadline)):
                raise NotEnoughGpusError(
                    f"slurmd now detects {len(found)} of the {offered} GPUs that Slurm offers; "
                    "see what `nvidia-smi` says"
                )


def _join_cgroups(slurmd: Process) -> None:
    """Moves this process and its children into the daemon's cgroups."""
    _move_to(set(folders_of(slurmd).values()) - set(folders_of(processes.current()).values()))


def leave_memory_limit(slurmd: Process) -> None:
    """Moves this process and its children beside the cgroup that has slurmd's memory limit."""
    folders = folders_of(slurmd)
    if limited := folders.get("memory") or folders.get(VERSION_2):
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
    scope, name = os.path.split(folders_of(slurmd).get(VERSION_2, ""))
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


def _move_to(folders: Iterable[str]) -> None:
    me = processes.current()
    relatives = processes.mentioning("stat", f" {me.id.pid} ")
    family = [me, *(process for process in relatives if process.parent == me.id.pid)]
    for folder in folders:
        for process in family:
            with contextlib.suppress(OSError):
                files.append(f"{folder}/cgroup.procs", str(process.id.pid))
