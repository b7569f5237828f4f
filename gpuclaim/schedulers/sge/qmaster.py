"""What a node may do to a running job. All of it works as root on a submit host."""

import contextlib
import os
import re
import time
from collections.abc import Mapping

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qstat_xml

TIME_TO_LEAVE_HOSTS = 20
"""An execd that is sent a job while it still reports that job's last run may never take it."""


class RemoteJob:
    """A job or an array's task, as qmaster has it. Any call may raise SchedulerError."""

    def __init__(
        self, job: str, deadline: Deadline, environment: Mapping[str, str] | None = None
    ) -> None:
        self._job, self._deadline, self._environment = job, deadline, environment
        self._number = job.partition(".")[0]

    def context(self) -> dict[str, str]:
        return qstat_xml.context(self._record())

    def rows(self, user: str | None) -> list[dict[str, str]]:
        """Returns qstat's row for each of the job's queues. A job's name may be no valid XML."""
        listing = self._run("qstat", "-xml", "-ext", "-g", "t", "-s", "a", "-u", user or "*")
        rows = (dict(re.findall(r"<(\w+)>([^<]*)<", row)) for row in listing.split("<job_list"))
        return [
            row
            for row in rows
            if f"{row.get('JB_job_number')}.{row.get('tasks', '1')}" == self._job
            and row.get("queue_name")
        ]

    def is_deleted(self, user: str | None) -> bool:
        """The site's defaults may hide a job from qstat's list, so its absence proves nothing."""
        if rows := self.rows(user):
            return any("d" in row.get("state", "") for row in rows)
        query = ["qstat", "-xml", "-j", self._number]
        return "<unknown_jobs" in commands.run(query, self._environment, self._deadline).stdout

    def set_context(self, name: str, value: str | None) -> None:
        self._alter(*(["-ac", f"{name}={value}"] if value else ["-dc", name]))

    def postpone(self, seconds: float) -> None:
        """Keeps the job, once it is back in the queue, from starting for at least that long."""
        start, planned = (
            time.time() + seconds,
            re.search("<JB_execution_time>([0-9]{1,10})<", self._record()),
        )
        if not planned or int(planned[1]) < start:
            self._alter("-a", time.strftime("%Y%m%d%H%M.%S", time.localtime(start)))

    def allow_return_to_hosts(self) -> None:
        """Call this before a parallel job that has several queue instances is requeued.

        qmaster would keep it off all but the first until they have reported its end, which they
        have done already. It skips that if the job names its parallel environment by a pattern. So
        "mpi" becomes "[m]pi". Then nothing keeps the job from coming back too soon, and staying in
        state Rt for good, so it is also postponed.
        """
        with contextlib.suppress(SchedulerError):  # The doctor warns of a JSV that forbids this.
            self.postpone(TIME_TO_LEAVE_HOSTS)
        record = self._record()
        name = record.partition("<JB_pe>")[2].partition("<")[0]
        if not name or re.search(r"[*?\[]", name):
            return
        listed = record.partition("<JB_pe_range>")[2].partition("</JB_pe_range>")[0]
        spans = re.findall(r"<RN_min>([0-9]+)</RN_min>\s*<RN_max>([0-9]+)", listed)
        try:
            self._alter("-pe", f"[{name[0]}]{name[1:]}", ",".join(map("-".join, spans)))
        except SchedulerError as error:
            if "jsv" not in str(error).lower():
                raise
            self._reschedule()

    def _reschedule(self) -> None:
        """Requeues the job at once, which only an admin host may do."""
        done = commands.run(["qmod", "-f", "-rj", self._job], self._environment, self._deadline)
        if "admin host" in done.stdout + done.stderr:
            raise ForbiddenError(
                "the cell's JSV keeps this host from requeueing a job that spans hosts",
                f"add pe to jsv_allowed_mod, or run `qconf -ah {os.uname().nodename}`",
            )

    def _record(self) -> str:
        return self._run("qstat", "-xml", "-j", self._number)

    def _alter(self, *options: str) -> None:
        self._run("qalter", *options, self._number)

    def _run(self, *command: str) -> str:
        return commands.output(*command, environment=self._environment, deadline=self._deadline)


class ForbiddenError(SchedulerError):
    """The cell's settings do not let this host do that."""
