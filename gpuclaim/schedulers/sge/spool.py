"""A job's spool folder, read without believing anything that its submitter can set.

The hook's own environment is no guide. Grid Engine overwrites variables such as SGE_ROOT, but the
shepherd reads lines 10,000 bytes at a time, so the tail of a long value can set them again.
"""

import contextlib
import os
import re
from collections.abc import Mapping

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.processes import Process


class Spool:
    """The folder in which execd keeps the files of the shepherd's job."""

    def __init__(self, shepherd: Process, launcher: Process) -> None:
        try:
            self.folder = os.readlink(f"/proc/{shepherd.id.pid}/cwd")
        except PermissionError:
            self.folder = _verified(launcher.environment().get("SGE_JOB_SPOOL_DIR", ""), shepherd)
        self.job_and_task = os.path.basename(self.folder)
        if not re.fullmatch(r"[0-9]+\.[0-9]+", self.job_and_task):
            raise SchedulerError(f"{self.folder} is not the spool folder of a job")
        self._config = self._lines("config")

    @property
    def group_id(self) -> int | None:
        """The group that marks the job's processes. It comes ahead of any text of the user's."""
        match = re.fullmatch(r"add_grp_id=([1-9][0-9]*)", self._config[0])
        return int(match[1]) if match else None

    @property
    def owner(self) -> str | None:
        """The job's user, or None if in doubt: a newline in an argument adds a line to the file."""
        owners = _values(self._config, "job_owner")
        return owners.pop() if len(owners) == 1 else None

    @property
    def is_array_task(self) -> bool:
        return bool(_values(self._config, "ja_task_id") - {"0"})

    def slots_by_host(self) -> list[int]:
        """Returns the job's slots on each of its hosts, starting with this one, the master."""
        slots: dict[str, int] = {}
        with contextlib.suppress(FileNotFoundError):
            for host, count, *_ in filter(None, map(str.split, self._lines("pe_hostfile"))):
                slots[host] = slots.get(host, 0) + int(count)
        return list(slots.values()) or [1]

    def variable(self, name: str) -> str | None:
        """Returns a variable of the job's, as execd wrote it."""
        values = _values(self._lines("environment"), name)
        if len(values) > 1:
            raise RequestError(f"the job's own variables imitate {name}; submit it without them")
        return values.pop() if values else None

    def set_variables(self, variables: Mapping[str, str]) -> None:
        """Adds to the job's environment. The last line for a name wins, over both -v and -V."""
        lines = "".join(f"{name}={value}\n" for name, value in variables.items())
        try:
            files.append(f"{self.folder}/environment", lines)
        except OSError as error:
            raise RequestError(
                f"cannot add to {self.folder}/environment: {error.strerror}. The prolog must run "
                "as root@ or as the admin user, with room in the spool and under the job's h_fsize"
            ) from None

    def _lines(self, name: str) -> list[str]:
        return files.read_text(f"{self.folder}/{name}").split("\n")


def _values(lines: list[str], key: str) -> set[str]:
    return {line.partition("=")[2] for line in lines if line.startswith(f"{key}=")}


def _verified(claimed: str, shepherd: Process) -> str:
    """Returns the folder that a variable names, if it is provably this shepherd's.

    A hook that is not root may not look into the shepherd, and has only that variable to go by.
    """
    folder = files.resolve_protected(claimed)
    with contextlib.suppress(OSError):
        if folder and files.read_text(f"{folder}/pid").strip() == str(shepherd.id.pid):
            return folder
    raise RequestError(
        f"{claimed!r} is not this job's spool folder, or others can write to it. "
        "The hooks must run as root@ or as the owner of the spool"
    )
