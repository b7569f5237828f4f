"""A job's spool folder, read without believing anything that its submitter can set.

The hook's own environment is no guide. Grid Engine overwrites variables such as SGE_ROOT, but the
shepherd reads lines 10,000 bytes at a time, so the tail of a long value can set them again.
"""

import contextlib
import functools
import os
import re
from collections.abc import Mapping

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError, SchedulerError, SetUpError
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import NO_PROJECT, JobClaim, SchedulerDetails
from gpuclaim.schedulers.sge.request import Granted

LOGIN_DAEMONS = ("qlogin_daemon", "rlogin_daemon", "rsh_daemon")
"""The settings that name what starts an interactive job or a task: `builtin`, or else an sshd."""


class Spool:
    """The folder in which execd keeps the files of the shepherd's job or task."""

    def __init__(self, shepherd: Process, script: Process) -> None:
        try:
            self.folder = os.readlink(f"/proc/{shepherd.id.pid}/cwd")
        except PermissionError:
            self.folder = _verified(script.environment().get("SGE_JOB_SPOOL_DIR", ""), shepherd)
        # A task's folder lies within its job's.
        parent = os.path.dirname(self.folder)
        self.job_folder = parent if _is_jobs_folder(parent) else self.folder
        if not _is_jobs_folder(self.job_folder):
            raise SchedulerError(f"{self.folder} is not the spool folder of a job")
        self.job_and_task = os.path.basename(self.job_folder)
        self._shepherd, self._config = shepherd, self._lines("config")

    def job(self, details: SchedulerDetails) -> JobClaim:
        """Returns the claim of this run, as yet without GPUs."""
        project = self._first("acct_project")
        project = NO_PROJECT if project.lower() in ("", "none") else project
        number = None if self.is_array_task else self.job_and_task.partition(".")[0]
        return JobClaim(
            "sge",
            self.job_and_task,
            self._shepherd.id,
            user=self.owner,
            details=details._replace(job_name=self._first("job_name"), project=project),
            shown_as=number,
        )

    @property
    def is_task(self) -> bool:
        """Whether `qrsh -inherit` has started this."""
        return self.folder != self.job_folder

    @property
    def group_id(self) -> int | None:
        """The group that marks the job's processes, if it has one."""
        number = self._first("add_grp_id")
        return int(number) if re.fullmatch(r"[1-9][0-9]*", number) else None

    @property
    def owner(self) -> str | None:
        """The job's user, or None if in doubt: a newline in an argument adds a line to the file."""
        owners = _values(self._config, "job_owner")
        return owners.pop() if len(owners) == 1 else None

    @property
    def is_array_task(self) -> bool:
        return bool(_values(self._config, "ja_task_id") - {"0"})

    @property
    def is_parallel(self) -> bool:
        return any(name.lower() != "none" for name in _values(self._config, "pe"))

    @property
    def has_shepherd_hook(self) -> bool:
        """Whether hooks/gpuclaim-shepherd has started this shepherd."""
        return bool(_values(self._config, "gpuclaim_task_hook"))

    @property
    def has_hooks(self) -> bool:
        """Whether gpuclaim has seen it start, by the shepherd hook or by a queue's prolog."""
        return self.has_shepherd_hook or "gpuclaim-" in " ".join(_values(self._config, "prolog"))

    @property
    def is_interactive(self) -> bool:
        return self._first("script_file") in ("INTERACTIVE", "QLOGIN", "QRLOGIN", "QRSH")

    @property
    def project(self) -> str:
        """It is "none" for a job without one."""
        return self._only("acct_project")

    @property
    def isolates_devices(self) -> bool:
        """Whether Open Cluster Scheduler keeps the job to some devices."""
        return any(_values(self._config, "devices_allow"))

    @property
    def gets_systemd_scope(self) -> bool:
        """Whether the job will be moved into a cgroup of Grid Engine's own making.

        Some flavours do that. If the shepherd does not know the key, a submitter has forged it.
        """
        keys = [k for k in ("enable_systemd", "use_systemd") if _values(self._config, k) == {"1"}]
        if not keys:
            return False
        path = f"/proc/{self._shepherd.id.pid}/exe"
        if self.is_task:  # The shepherd hook has yet to become the shepherd.
            execd = os.readlink(f"/proc/{self._shepherd.parent}/exe")
            path = f"{os.path.dirname(execd)}/sge_shepherd"
        with open(path, "rb") as program:
            return keys[0].encode() in program.read()

    @property
    def may_leave_cgroup(self) -> bool:
        """Whether some of the job may run outside the shepherd's cgroup, yet with its variables.

        sshd's PAM can move a session out, and only the shepherd hook moves tasks in.
        """
        daemons = {daemon.lower() for key in LOGIN_DAEMONS for daemon in _values(self._config, key)}
        return bool(daemons - {"builtin"}) or (self.is_parallel and not self.has_shepherd_hook)

    @property
    def has_binding(self) -> bool:
        """Whether Grid Engine has chosen cores for the job, as it does for `qsub -binding`."""
        chosen = _values(self._config, "binding") | _values(self._config, "binding_to_use")
        return bool(chosen - {"", "NULL", "NONE", "no_job_binding"})

    @property
    def most_slots(self) -> int:
        """The job's slots on this host, or more if its arguments imitate that setting."""
        counts = (re.fullmatch(r"[0-9]{1,9}", text) for text in _values(self._config, "host_slots"))
        return max([1, *(int(count[0]) for count in counts if count)])

    @property
    def parallel_environment(self) -> str:
        return self._only("pe")

    @property
    def slots_here(self) -> int:
        return int(self._only("host_slots"))

    @property
    def own_queue(self) -> Granted:
        """The queue of this job or task, with the slots that execd knows of on this host."""
        return Granted(self._only("host"), self.slots_here, self._only("queue"))

    @functools.cached_property
    def granted(self) -> list[Granted]:
        """A parallel job's queues, the master's first. Only the master host knows them."""
        with contextlib.suppress(FileNotFoundError):
            rows = filter(None, map(str.split, self._lines("pe_hostfile")))
            return [Granted(row[0], int(row[1]), row[2].partition("@")[0]) for row in rows]
        return []

    def variable(self, name: str) -> str | None:
        """Returns a variable of the job's, as execd wrote it."""
        values = _values(self._lines("environment"), name)
        if len(values) > 1:
            raise RequestError(f"the job's own variables imitate {name}; submit it without them")
        return values.pop() if values else None

    def variables(self) -> dict[str, str]:
        """Returns all the job's variables, of which any may be its submitter's."""
        return dict(line.partition("=")[::2] for line in self._lines("environment"))

    def set_variables(self, variables: Mapping[str, str]) -> None:
        """Adds to the job's environment. The last line for a name wins, over both -v and -V."""
        lines = "".join(f"{name}={value}\n" for name, value in variables.items())
        try:
            files.append(f"{self.folder}/environment", lines)
        except OSError as error:
            raise SetUpError(
                f"cannot add to {self.folder}/environment: {error.strerror}. The prolog must run "
                "as root@ or as the admin user, with room in the spool and under the job's h_fsize"
            ) from None

    def set_error_reason(self, line: str) -> None:
        """Writes what `qstat -j` will show, which is the first line of the shepherd's errors."""
        files.append(f"{self.folder}/error", f"{line}\n")

    def _first(self, key: str) -> str:
        """Returns a setting that comes before any text of the user's, or is only a label."""
        lines = (line for line in self._config if line.startswith(f"{key}="))
        return next(lines, "").partition("=")[2]

    def _only(self, key: str) -> str:
        """Returns a setting that comes after text of the user's, unless that imitates it."""
        if len(values := _values(self._config, key)) != 1:
            raise RequestError(f"the job's arguments or paths imitate {key}; take out the newlines")
        return values.pop()

    def _lines(self, name: str) -> list[str]:
        return files.read_text(f"{self.folder}/{name}").split("\n")


def _is_jobs_folder(path: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+\.[0-9]+", os.path.basename(path)))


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
