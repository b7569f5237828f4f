"""A monitor's dealings with qmaster. Hosts leave their notes in the job's context."""

import os
import re

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.text import short_host
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.control import ANSWER_TIME, NOTE, JobControl, JobFacts
from gpuclaim.schedulers.sge import job_files, preemption
from gpuclaim.schedulers.sge.qmaster import RemoteJob


class SgeControl(JobControl):
    """It needs a submit host, as the installer makes each GPU host, and a manager such as root."""

    def __init__(self, claim: JobClaim) -> None:
        super().__init__(claim)
        self._number, _, self._task = claim.job.partition(".")
        self._old_request: str | None = None

    def facts(self) -> JobFacts:
        if not (rows := self._remote().rows(self.claim.user)):
            raise SchedulerError("qstat does not list the job")
        return JobFacts(
            is_suspended=any(re.search("[sST]", row.get("state", "")) for row in rows),
            queues={row["queue_name"].partition("@")[0] for row in rows},
            project=rows[0].get("JB_project", ""),
            is_first_host=not self.claim.details.job_folder,
            notes=self._notes(),
        )

    def leave_note(self, note: str) -> None:
        host = self.claim.details.node or os.uname().nodename
        self._remote().set_context(self._name_for(host), note)

    def give_way_if_asked(self) -> None:
        request = self._remote().context().get(preemption.request_key(self.claim.job), "")
        # The first that is seen may have been meant for an earlier run.
        if self._old_request not in (None, request) and request:
            preemption.displace(self.claim, preemption.cause_in(request), Deadline(ANSWER_TIME))
        self._old_request = request

    def end(self) -> None:
        task = [] if self.claim.shown_as else ["-t", self._task]
        commands.output("qdel", self._number, *task, deadline=Deadline(ANSWER_TIME))

    def output_file(self) -> str | None:
        own = (group.output for group in job_files.read_all() if group.job == self.claim.job)
        return next(filter(None, own), None)

    def _notes(self) -> dict[str, str]:
        if not (others := self.claim.details.other_hosts):
            return {}
        pairs = self._remote().context()
        return {host: pairs.get(self._name_for(host), "") for host in others.split(",")}

    def _remote(self) -> RemoteJob:
        return RemoteJob(self.claim.job, Deadline(ANSWER_TIME))

    def _name_for(self, host: str) -> str:
        """An array has one context for all its tasks."""
        return f"{NOTE}.{self._task}.{short_host(host)}"
