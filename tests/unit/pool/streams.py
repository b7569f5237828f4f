"""A model of CUDA's ordering: deferred streams, events, and who has touched which memory.

Each stream has a vector clock, which says how far into every other stream it has waited. A race
is therefore found when the work is issued, whichever order it would have run in.
"""

import collections
import threading

import numpy as np


class WrongDeviceError(Exception):
    pass


class MissingEventError(Exception):
    pass


class EarlyFreeError(Exception):
    pass


class CUDARuntimeError(RuntimeError):
    @property
    def status(self):
        return self.args[0]


Access = collections.namedtuple("Access", "stream tick values writes")


def merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Machine:
    def __init__(self, count):
        self.count = count
        self.lock = threading.RLock()
        self.thread = ThreadState()
        self.host_clock = {}
        self.null_streams = [Stream(self, device) for device in range(count)]
        self.touched_devices = set()
        self.early_frees = []
        self.peers = collections.defaultdict(set)
        self.lossy = set()  # The (sender, receiver) pairs whose direct copies vanish.
        self.live = 0
        self.reset_counts()

    def reset_counts(self):
        self.sent, self.received = collections.Counter(), collections.Counter()
        self.uploaded = self.downloaded = self.pageable = self.pinned_buffers = 0
        self.peak = self.live

    def set_device(self, device):
        self.touched_devices.add(device)
        self.thread.device = device

    def enable_peer_access(self, device, peer):
        """Returns whether it was off. As without NVSwitch, a device may have eight peers."""
        with self.lock:
            if peer in self.peers[device]:
                return False
            if 8 in (len(self.peers[device]), len(self.peers[peer])):
                raise CUDARuntimeError(711)
            self.peers[device].add(peer)
            self.peers[peer].add(device)
            return True

    def stream(self):
        device = self.thread.device
        return self.thread.streams.get(device) or self.null_streams[device]

    def require_device(self, device):
        if device != self.thread.device:
            raise WrongDeviceError(f"device {device} used while {self.thread.device} is current")

    def launch(self, work, reads=(), writes=()):
        with self.lock:
            stream = self.stream()
            accesses = [(array, False) for array in reads] + [(array, True) for array in writes]
            for array, writing in accesses:
                array.block.check(stream, array.values, writing)
            stream.push(work)
            for array, writing in accesses:
                array.block.accesses.append(Access(stream, stream.issued, array.values, writing))


class ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}
        self.entered = collections.defaultdict(list)


class Block:
    """An allocation. As in CuPy, a dead one is at once free for reuse on its own stream."""

    def __init__(self, machine, size):
        self.machine, self.size, self.stream = machine, size, machine.stream()
        self.accesses = []
        with machine.lock:
            machine.live += size
            machine.peak = max(machine.peak, machine.live)
            inherited, self.stream.freed = self.stream.freed, []
            if not all(self.stream.follows(access) for access in inherited):
                raise EarlyFreeError("memory was reused while another stream still needed it")

    def check(self, stream, values, writing):
        host = self.machine.host_clock
        self.accesses = [seen for seen in self.accesses if host.get(seen.stream, 0) < seen.tick]
        for seen in self.accesses:
            conflicts = (writing or seen.writes) and not stream.follows(seen)
            if conflicts and np.shares_memory(values, seen.values):
                raise MissingEventError(f"device {stream.device} did not wait for another stream")

    def __del__(self):
        with self.machine.lock:
            self.machine.live -= self.size
            pending = [seen for seen in self.accesses if not self.stream.follows(seen)]
            self.stream.freed += pending
            self.machine.early_frees += [
                seen for seen in pending if seen.stream.device != self.stream.device
            ]


class Event:
    def __init__(self, stream):
        self.stream, self.tick, self.clock = stream, stream.issued, dict(stream.clock)

    def synchronize(self):
        with self.stream.machine.lock:
            self.stream.run_until(self.tick)
            merge(self.stream.machine.host_clock, self.clock)


class Stream:
    """Nothing runs until the host waits for it. No stream waits for the null stream unasked."""

    def __init__(self, machine, device):
        self.machine, self.device = machine, device
        self.queue = collections.deque()
        self.issued = 0
        self.clock = {}
        self.freed = []

    def push(self, work):
        self.queue.append(work)
        self.issued += 1
        self.clock[self] = self.issued

    def run_until(self, tick):
        while self.issued - len(self.queue) < tick:
            self.queue.popleft()()

    def follows(self, access):
        clocks = self.clock, self.machine.host_clock
        return any(clock.get(access.stream, 0) >= access.tick for clock in clocks)

    def record(self):
        self.machine.require_device(self.device)
        with self.machine.lock:
            return Event(self)

    def wait_event(self, event):
        with self.machine.lock:
            merge(self.clock, event.clock)
            self.push(lambda: event.stream.run_until(event.tick))

    def synchronize(self):
        with self.machine.lock:
            Event(self).synchronize()

    def use(self):
        self.machine.require_device(self.device)
        self.machine.thread.streams[self.device] = self

    def __enter__(self):
        self.use()
        self.machine.thread.entered[self.device].append(self)
        return self

    def __exit__(self, *_):
        self.machine.require_device(self.device)
        entered = self.machine.thread.entered[self.device]
        entered.pop()
        self.machine.thread.streams[self.device] = entered[-1] if entered else None
