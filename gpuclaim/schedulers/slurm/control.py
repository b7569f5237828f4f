"""A monitor's dealings with slurmctld. Nodes leave their notes in the job's AdminComment."""

import re
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.control import ANSWER_TIME, NOTE, JobControl, JobFacts
from gpuclaim.schedulers.slurm import hostlist
from gpuclaim.schedulers.slurm.conf import usual_path
from gpuclaim.schedulers.slurm.controller import REASON_PREFIX, Controller

_SEPARATOR = "\x1f"


class _Row(NamedTuple):
    """A job as squeue lists it. The account comes last, since it may be any text of the user's."""

    id: str
    name: str
    state: str
    partition: str
    nodes: str
    whole_job: str
    comment: str
    account: str


_FIELDS = "JobID JobArrayID State Partition NodeList HetJobID admin_comment Account".split()


class SlurmControl(JobControl):
    """It needs root, or Slurm's own user."""

    warns_before_end = True

    def facts(self) -> JobFacts:
        row = self._row()
        first, *others = hostlist.expand(row.nodes)
        notes = dict(re.findall(rf"{NOTE}\.(\S+)=(\S+)", row.comment))
        return JobFacts(
            is_suspended=row.state != "RUNNING",
            queues=[row.partition],
            project=row.account,
            is_first_host=first == self._node,
            notes={node: notes.get(node, "") for node in others},
            has_other_parts=row.whole_job.isdecimal(),
        )

    def leave_note(self, note: str) -> None:
        """Two nodes may overwrite each other. A note is then old or missing, but never false."""
        row, name = self._row(), f"{NOTE}.{self._node}="
        kept = re.sub(rf" ?{re.escape(name)}\S+", "", row.comment.removeprefix("(null)"))
        comment = f"{kept} {name}{note}".strip()
        self._run("scontrol", "update", f"JobId={row.name}", f"AdminComment={comment}")

    def end(self) -> None:
        self._run("scancel", self._row().name)

    def output_file(self) -> str | None:
        shown = self._controller().describe(self.claim.job, Deadline(ANSWER_TIME))
        fields = dict(re.findall(r"(?m)^   (StdErr|StdOut|BatchHost)=(.+)$", shown))
        # scontrol fills in the rest of the pattern.
        path = fields.get("StdErr") or fields.get("StdOut", "")
        path = re.sub("%[nt]", "0", path.replace("%N", fields.get("BatchHost", "")))
        return path if path.startswith("/") else None

    def notify(self, text: str) -> bool:
        self._run("scontrol", "notify", self.claim.job, text)
        return True

    def drain_reason(self) -> str | None:
        reason = self._controller().why_out_of_service(self._node, Deadline(ANSWER_TIME)) or ""
        return reason if reason.startswith(REASON_PREFIX) else None

    def undrain(self) -> None:
        self._controller().undrain(self._node, Deadline(ANSWER_TIME))

    @property
    def _node(self) -> str:
        return self.claim.details.node or ""

    def _row(self) -> _Row:
        """An array's last task has the whole array's id, by which squeue lists all its tasks."""
        fields = f":{_SEPARATOR},".join(_FIELDS) + ":"
        listed = self._run("squeue", "-ah", f"--jobs={self.claim.job}", f"--Format={fields}")
        for line in listed.split("\n"):
            words = line.split(_SEPARATOR, len(_FIELDS) - 1)
            row = _Row(*words) if len(words) == len(_FIELDS) else None
            if row and row.id == self.claim.job and row.nodes:
                return row
        raise SchedulerError("squeue does not list the job")

    def _run(self, *command: str) -> str:
        return self._controller().run(Deadline(ANSWER_TIME), *command)

    def _controller(self) -> Controller:
        return Controller.on_path(usual_path())
