"""Reaches a claim's owner, through the job's own output."""

import contextlib
import functools
import os
import pwd
import re
import time
from typing import Any

from gpuclaim import schedulers
from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.confinement import cgroups

_WRITE_TIME, _TIME_TO_START = 5.0, 10.0
_LONGEST_PAUSE = 60.0
_MOST_UNTOLD = 100


class Owner:
    """A claim's user and processes. Messages wait until there is a way to show them."""

    def __init__(self, claim: AnyClaim, output: str | None, first: Process | None = None) -> None:
        self._claim, self._output, self._first = claim, output, first
        self._began = time.monotonic()
        self._next_search = self._next_delivery = Deadline(0)
        self.untold: list[str] = []

    @property
    def uid(self) -> int:
        return int(self._identity.get("user", os.getuid()))

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        """What makes a program of root's run as the job's user. Raises KeyError without one."""
        if not isinstance(self._claim, JobClaim) or os.geteuid():
            return {}
        user = pwd.getpwnam(self._claim.user or "")
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}

    def tell(self, message: str) -> None:
        if len(self.untold) < _MOST_UNTOLD:
            self.untold.append(message)
        self._next_delivery = self._next_search = Deadline(0)

    def deliver(self) -> None:
        """Shows the messages that are waiting, if it can."""
        if self.untold and not self._next_delivery.left:
            if self._write("".join(f"gpuclaim: {message}\n" for message in self.untold)):
                self.untold = []
            self._next_delivery = self._pause()

    def may_have_output(self) -> bool:
        """Slurm empties a job's output file as the job starts, so a message must come later."""
        has_waited = time.monotonic() > self._began + _TIME_TO_START
        return bool(self._output or has_waited or self.first_process())

    def first_process(self) -> Process | None:
        """Returns the oldest of the claim's processes that belong to its user, as it is now."""
        now = self._first and Process.find(self._first.id.pid)
        if now and self._first and now.id == self._first.id and not now.ended:
            return now
        # An allocation may have no process for days, and a search reads all of /proc.
        if self._first or not self._next_search.left:
            self._first, self._next_search = self._search(), self._pause()
        return self._first

    def seems_suspended(self) -> bool | None:
        """Returns None if this host cannot tell. Grid Engine stops only the master's processes."""
        is_master = not (isinstance(self._claim, JobClaim) and self._claim.details.job_folder)
        if not (is_master and (first := self.first_process())):
            return None
        return first.state == "T" or cgroups.is_frozen(first)

    def _pause(self) -> Deadline:
        return Deadline(min((time.monotonic() - self._began) / 10, _LONGEST_PAUSE))

    def _search(self) -> Process | None:
        claim = self._claim
        if not isinstance(claim, JobClaim):
            return Process.find(claim.owner.pid) if claim.owner.alive() else None
        liveness = schedulers.liveness_for(claim.scheduler)
        own = (p for p in liveness.suspects(claim) if liveness.belongs_to(claim, p))
        users = (process for process in own if process.uid == self.uid)
        return min(users, key=lambda process: (process.id.start, process.id.pid), default=None)

    def _write(self, text: str) -> bool:
        """Tries the job's own error file, then its first process, and then its scheduler."""
        claim = self._claim
        control = schedulers.control_for(claim) if isinstance(claim, JobClaim) else None
        if self._append(self._output, text):
            return True
        with contextlib.suppress(SchedulerError):
            if control and self._append(control.output_file(), text):
                return True
        if self._append(self._standard_error(), text):
            return True
        with contextlib.suppress(SchedulerError):
            return bool(control and control.notify(text.strip()))
        return False

    def _standard_error(self) -> str | None:
        """Returns its path, unless a message there would be discarded or written over."""
        if first := self.first_process():
            with contextlib.suppress(OSError, IndexError):
                path = f"/proc/{first.id.pid}/fd/2"
                flags = int(re.findall(r"flags:\s*([0-7]+)", first.read("fdinfo/2"))[0], 8)
                is_kept = flags & os.O_APPEND or not os.path.isfile(path)
                return path if is_kept and os.readlink(path) != os.devnull else None
        return None

    def _append(self, path: str | None, text: str) -> bool:
        """Adds to a file that exists. The user has chosen it, so that is done with their rights."""
        if not path or path == os.devnull:
            return False
        command = ["dd", f"of={path}", "oflag=append,nonblock,noctty", "conv=notrunc,nocreat"]
        command += ["bs=64K", "iflag=fullblock"]
        with (
            contextlib.suppress(OSError, ValueError, SchedulerError),
            open(os.memfd_create("message"), "w+b") as message,
        ):
            message.write(text.encode(errors="replace"))
            message.seek(0)
            variables, deadline = {"PATH": os.defpath}, Deadline(_WRITE_TIME)
            done = commands.run(command, variables, deadline, stdin=message, **self._identity)
            return not done.returncode
        return False
