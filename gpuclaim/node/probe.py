"""Takes snapshots of the node through a child process, which is abandoned if the driver hangs."""

import contextlib
import json
import os
import signal
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import Gpu, GpuProcess, in_pci_order

# Once one GPU has answered, the next gets this long. Waking a GPU takes up to 3 s.
_PATIENCE = 4.0
_SILENT = "it does not answer the driver; look for Xid errors in dmesg, then reset it or reboot"


class Probe:
    """The child starts at once, so that its imports overlap the caller's work. It leaves the
    driver alone until a snapshot is asked for."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._abandoned: list[int] = []
        self._start()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def snapshot(self, deadline: Deadline, only: Collection[str] = ()) -> tuple[Gpu, ...]:
        """Every GPU, in PCI order. With `only`, it need not wait for more than those UUIDs."""
        allowed = deadline.left
        count, answered = None, {}
        for message in self._ask(b"s", deadline):
            if "error" in message:
                self._stop()
                raise DriverError(message["error"])
            if "gpu" in message:
                gpu = _decode(message["gpu"])
                answered[gpu.number] = gpu
            count = message.get("count", count)
            if len(answered) == count:
                break
            if only and {gpu.uuid for gpu in answered.values()}.issuperset(only):
                break
        if len(answered) != count:
            self._stop()
        if count is None:
            raise DriverError(
                f"the NVIDIA driver gave no answer in {allowed:.0f} s; if `nvidia-smi` hangs too, "
                "reboot, and if it is only slow, run nvidia-persistenced"
            )
        silent = Gpu(0, fault=_SILENT, cuda_may_skip=True)
        return in_pci_order([answered.get(index, silent) for index in range(count)])

    def links(self, deadline: Deadline) -> dict[str, dict[str, int]]:
        """How well each two GPUs are linked, by bus id. Nothing if the driver does not say."""
        answer = next(self._ask(b"l", deadline), {})
        if "links" not in answer:
            self._stop()
        return dict(answer.get("links", {}))

    def _ask(self, question: bytes, deadline: Deadline) -> Iterator[dict[str, Any]]:
        if self._pid is None:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # The missing answer will show it.
            os.write(self._requests, question)
        patience, pending = deadline, b""
        while commands.wait_readable([self._answers], patience):
            if not (chunk := os.read(self._answers, 1 << 16)):
                self._stop()
                raise DriverError("the GPU probe died; is its memory limited (h_vmem, ulimit -v)?")
            *lines, pending = (pending + chunk).split(b"\n")
            for message in map(json.loads, lines):
                yield message
                if "gpu" in message:
                    patience = deadline.within(_PATIENCE)

    def _start(self) -> None:
        child_input, self._requests = os.pipe()
        self._answers, child_output = os.pipe()
        self._pid = self._launch(child_input, child_output)
        os.close(child_input)
        os.close(child_output)

    def _launch(self, child_input: int, child_output: int) -> int:
        command = commands.module_command("gpuclaim.node.probe_child")
        return commands.spawn(command, os.environ, (child_input, child_output, None))

    def _stop(self) -> None:
        if self._pid is None:
            return
        os.close(self._requests)
        os.close(self._answers)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._reap(self._pid)
        self._pid = None

    def _reap(self, pid: int) -> None:
        # A child stuck inside the kernel outlasts SIGKILL.
        self._abandoned.append(pid)
        patience = Deadline(2)
        while self.stuck and pid in self._abandoned and patience.pause(0.0005):
            pass

    @property
    def stuck(self) -> int:
        """How many abandoned children have still not ended."""
        self._abandoned = list(filter(_still_runs, self._abandoned))
        return len(self._abandoned)


class ForkedProbe(Probe):
    """Saves an interpreter's start. Only for a short-lived process with one thread and no CUDA."""

    def _launch(self, child_input: int, child_output: int) -> int:
        if pid := os.fork():
            return pid
        try:
            os.dup2(child_input, 0)
            os.dup2(child_output, 1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            _skip_ctypes_util()
            from gpuclaim.node import probe_child

            probe_child.serve()
        finally:
            os._exit(0)

    def _reap(self, pid: int) -> None:
        """The child is reaped when this process ends."""


def _still_runs(child: int) -> bool:
    try:
        return not os.waitpid(child, os.WNOHANG)[0]
    except ChildProcessError:
        return False


def _skip_ctypes_util() -> None:
    """pynvml imports its find_library and never calls it, which costs a tenth of a hook's time."""
    stand_in = types.ModuleType("ctypes.util")
    stand_in.__dict__["find_library"] = lambda name: None
    sys.modules.setdefault("ctypes.util", stand_in)


def _decode(fields: list[Any]) -> Gpu:
    gpu = Gpu(*fields)
    if gpu.processes is None:
        return gpu
    return gpu._replace(processes=tuple(GpuProcess(*process) for process in gpu.processes))
