"""Finds all that a process has started, whatever became of the processes in between.

A child can close its descriptors, clear its environment, leave its session and lose its parent.
It keeps its resource limits, which anyone can read in /proc. Linux has long ignored the limit on
file locks, so that number can serve as a family's mark.
"""

import contextlib
import hashlib
import re
import resource
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId

_RLIMIT_LOCKS = 10
_BITS = 31
_MASK = (1 << _BITS) - 1
_MOST_LOOKS = 20


class Family(NamedTuple):
    """The processes that have one mark.

    A claim's mark and a trial's take half of the number each, so a process can have both.
    """

    mark: int
    shift: int

    @staticmethod
    def of_claim(claim_id: str) -> "Family":
        return Family(_mark_for(claim_id), 0)

    @staticmethod
    def of_trial(supervisor: ProcessId) -> "Family":
        return Family(_mark_for(f"{supervisor.pid} {supervisor.start}"), _BITS)

    def join(self) -> "Family":
        """Marks this process and its later children. Returns the family that it has left.

        Where the site has a hard limit on file locks, no mark fits, and every family stays empty.
        """
        soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
        marks = 0 if soft == resource.RLIM_INFINITY else soft
        if hard == resource.RLIM_INFINITY:
            changed = marks & ~(_MASK << self.shift) | self.mark << self.shift
            resource.setrlimit(_RLIMIT_LOCKS, (changed or hard, hard))
        return self._replace(mark=marks >> self.shift & _MASK)

    def has(self, pid: int) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
            if marks := re.search(rb"Max file locks +([0-9]+)", file.read()):
                return int(marks[1]) >> self.shift & _MASK == self.mark
        return False

    def members(self) -> list[Process]:
        """Returns those that run, and that this user may see."""
        seen, found = set[int](), list[Process]()
        # A member may fork and end while we look, so newcomers are looked at too.
        for _ in range(_MOST_LOOKS):
            if not (new := [pid for pid in processes.pids() if pid not in seen]):
                break
            seen.update(new)
            found += processes.among(filter(self.has, new))
        return found


def _mark_for(name: str) -> int:
    """Returns a number that is too large to be mistaken for a real limit."""
    digest = hashlib.blake2b(name.encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big") & _MASK | 1 << _BITS - 1
