"""Takes snapshots of the node through a child process, which is abandoned if the driver hangs."""

import contextlib
import json
import os
import signal
from collections.abc import Collection
from typing import Any

from gpuclaim.base import children
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, DriverStartingError, ProbeError, Problem
from gpuclaim.node import warm_up
from gpuclaim.node.gpus import HIDDEN, Gpu, GpuProcess, Instance, in_pci_order
from gpuclaim.node.probe_fork import Child, fork_child
from gpuclaim.node.withheld import Withheld

# A snapshot that takes longer than this starts the warm-up.
_SLOW = 4.0
# Once one GPU has answered, the next gets this long, and some more for each that may be waking.
_TIMEOUT, _TIME_TO_WAKE = 4.0, 10.0
_HUNG = Problem(
    "it does not answer the driver", "look for Xid errors in dmesg, then reset it or reboot"
)
_WAKING_ADVICE = "try again in a minute, and run nvidia-persistenced to avoid the wait"
_WAKING = Problem(
    "it may still be waking", f"{_WAKING_ADVICE}; if it lasts, look for Xid errors in dmesg"
)


class Probe:
    """Asks the driver about the node's GPUs, through a child process.

    The child starts at once, so that its imports overlap the caller's work. It leaves the driver
    alone until it is asked something.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._abandoned: list[int] = []
        self._unread = b""
        self._waking = False
        """The last answer was late, perhaps only because the GPUs are still waking."""
        self._start()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def snapshot(self, deadline: Deadline, only: Collection[str] = ()) -> tuple[Gpu, ...]:
        """Returns every GPU in reach in PCI order, each followed by its MIG instances.

        With `only`, it waits for just those UUIDs.
        """
        allowed, slow = deadline.left, Deadline(_SLOW)
        count: int | None = None
        answered: dict[int, Gpu] = {}
        instances: list[Gpu] = []
        # A GPU that hangs must not cost every snapshot the time that waking would take.
        time_to_wake = 0.0 if self._waking else _TIME_TO_WAKE
        self._waking = False
        self._send(b"s")
        while len(answered) != count and not _includes([*answered.values(), *instances], only):
            # The driver may wake all the silent GPUs for others before it answers us for any.
            extra_time = time_to_wake * (count - len(answered)) if count else 0.0
            message = self._next_of_snapshot(answered.values(), slow, extra_time, deadline)
            if not message:
                break
            if "gpu" in message:
                gpu = decode(message["gpu"])
                answered[gpu.number] = gpu
                instances += map(decode, message.get("instances", ()))
            count = message.get("count", count)
        if len(answered) != count:
            self._stop()
        if count is None:
            raise self._silence(allowed)
        fault = _WAKING if self._waking else _HUNG
        silent = Gpu(0, fault=fault, cuda_may_skip=True)
        gpus = (answered.get(index, silent) for index in range(count))
        node = in_pci_order([*(gpu for gpu in gpus if gpu.fault != HIDDEN), *instances])
        return Withheld.by_root().applied_to(node)

    def links(self, deadline: Deadline) -> dict[str, dict[str, int]]:
        """Returns how well each two GPUs are linked, by bus id, as far as the driver says."""
        return dict(self._ask(b"l", deadline).get("links", {}))

    def driver_version(self, deadline: Deadline) -> str | None:
        version: str | None = self._ask(b"v", deadline).get("version")
        return version

    def wait_until_ready(self, deadline: Deadline) -> None:
        """Waits for the child to have started, so that a snapshot waits only for the driver."""
        self._ask(b"r", deadline)

    def kill(self) -> None:
        """Kills the child. Unlike the other methods, any thread may call this."""
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _next_of_snapshot(
        self, answered: Collection[Gpu], slow: Deadline, extra_time: float, deadline: Deadline
    ) -> dict[str, Any] | None:
        """Returns the snapshot's next message, or None once waiting is no longer worthwhile."""
        timeout = deadline.within(_TIMEOUT) if answered else deadline
        message = self._receive(timeout.within(slow.left))
        if not message:
            waking = _may_be_asleep(answered) and warm_up.start()
            if waking and answered:
                timeout = deadline.within(timeout.left + extra_time)
            message = self._receive(timeout)
            self._waking = waking and not message
        if message and "error" in message:
            self._stop()
            raise (ProbeError if message.get("own_fault") else DriverError)(*message["error"])
        return message

    def _silence(self, seconds: float) -> DriverError:
        silence = f"the NVIDIA driver gave no answer in {seconds:.0f} s"
        if self._waking:
            return DriverStartingError(f"{silence}, and may still be starting", _WAKING_ADVICE)
        return DriverError(silence, "if `nvidia-smi` hangs too, reboot")

    def _ask(self, question: bytes, deadline: Deadline) -> dict[str, Any]:
        """Asks a question that has one answer. Returns an empty one if it comes too late."""
        self._send(question)
        if not (answer := self._receive(deadline)):
            self._stop()
        return answer or {}

    def _send(self, question: bytes) -> None:
        if self._pid is None:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # The missing answer will show it.
            os.write(self._requests, question)

    def _receive(self, deadline: Deadline) -> dict[str, Any] | None:
        while b"\n" not in self._unread:
            if not children.wait_readable(self._answers, deadline):
                return None
            if not (chunk := os.read(self._answers, 1 << 16)):
                self._stop()
                raise ProbeError("the GPU probe died", "is its memory limited (h_vmem, ulimit -v)?")
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def _start(self) -> None:
        self._unread = b""
        try:
            self._pid, self._requests, self._answers = self._launch()
        except OSError as error:
            raise ProbeError(f"the GPU probe failed: it cannot start ({error})") from None

    def _launch(self) -> Child:
        command = children.module_command("gpuclaim.node.probe_child")
        (child_input, questions), (answers, child_output) = os.pipe(), os.pipe()
        try:
            pid = children.spawn(command, os.environ, (child_input, child_output, None))
        except OSError:
            os.close(questions)
            os.close(answers)
            raise
        finally:
            os.close(child_input)
            os.close(child_output)
        return pid, questions, answers

    def _stop(self) -> None:
        if self._pid is None:
            return
        os.close(self._requests)
        os.close(self._answers)
        self.kill()
        self._reap(self._pid)
        self._pid = None

    def _reap(self, pid: int) -> None:
        # A child stuck inside the kernel outlasts SIGKILL.
        self._abandoned.append(pid)
        timeout = Deadline(2)
        while self.stuck and pid in self._abandoned and timeout.pause(0.0005):
            pass

    @property
    def stuck(self) -> int:
        """How many abandoned children have still not ended."""
        self._abandoned = list(filter(_still_runs, self._abandoned))
        return len(self._abandoned)


class ForkedProbe(Probe):
    """A hook's probe, whose children are forked. It takes over the `first`."""

    def __init__(self, first: Child) -> None:
        self._unused = [first]
        super().__init__()

    def _launch(self) -> Child:
        return self._unused.pop() if self._unused else fork_child()

    def _reap(self, pid: int) -> None:
        """Does nothing: the child is reaped when this process ends."""


def take_snapshot(seconds: float) -> tuple[Gpu, ...]:
    """Returns one snapshot, for a caller that needs no more."""
    with Probe() as probe:
        return probe.snapshot(Deadline(seconds))


def is_still_waking(node: Collection[Gpu]) -> bool:
    """Whether a snapshot lacks GPUs that may only be slow to start."""
    return any(gpu.fault == _WAKING for gpu in node)


def is_silent(gpu: Gpu) -> bool:
    """Whether it has only failed to answer in time."""
    return gpu.fault in (_HUNG, _WAKING)


def _includes(gpus: Collection[Gpu], uuids: Collection[str]) -> bool:
    """Whether there are any `uuids`, and all are among the GPUs."""
    return bool(uuids) and {gpu.uuid for gpu in gpus}.issuperset(uuids)


def _may_be_asleep(answered: Collection[Gpu]) -> bool:
    """Whether the other GPUs may lack persistence mode, to judge by those that have answered."""
    modes = {gpu.persistent for gpu in answered}
    return False in modes or True not in modes


def _still_runs(child: int) -> bool:
    try:
        return not os.waitpid(child, os.WNOHANG)[0]
    except ChildProcessError:
        return False


def decode(fields: list[Any]) -> Gpu:
    """Returns the GPU of which this is the JSON."""
    gpu = Gpu(*fields)
    gpu = gpu._replace(
        fault=gpu.fault and Problem(*gpu.fault),
        warnings=tuple(Problem(*each) for each in gpu.warnings),
        instance=gpu.instance and Instance(*gpu.instance),
        capability=gpu.capability and (gpu.capability[0], gpu.capability[1]),
    )
    if gpu.processes is None:
        return gpu
    return gpu._replace(processes=tuple(GpuProcess(*process) for process in gpu.processes))
