"""What gpuclaim asks of Slurm's daemons. Each call can take until its deadline."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.text import comma_list
from gpuclaim.claims.record import NO_PROJECT, JobClaim
from gpuclaim.schedulers.slurm import gres, hostlist
from gpuclaim.schedulers.slurm.gres import Gres

REASON_PREFIX = "gpuclaim: "
"""Begins each reason that gpuclaim gives for a node or a job."""
GRANT_LINE = r"(?m)^     Nodes=(\S{1,65536}) CPU_IDs=\S* Mem=\S* GRES=(\S*)$"
"""Finds what a job has on some nodes, in what `scontrol -d show job` prints."""


class Controller:
    """Asks Slurm through the scontrol and squeue that are on `search_path`."""

    def __init__(self, conf_path: str, search_path: str) -> None:
        self._environment = {"SLURM_CONF": conf_path} if os.path.exists(conf_path) else {}
        self._search_path = search_path

    @staticmethod
    def on_path(conf_path: str) -> "Controller":
        """Returns one for a command that a person runs, which has a PATH."""
        return Controller(conf_path, os.environ.get("PATH", os.defpath))

    @property
    def variables(self) -> dict[str, str]:
        """The environment in which `on_path` gives this controller."""
        return {**self._environment, "PATH": self._search_path}

    def granted(self, job: str, node: str, deadline: Deadline) -> list[Gres]:
        return read_grant(self.describe(job, deadline), node)

    def requested(self, job: str, deadline: Deadline) -> list[Gres]:
        """Returns what the job has asked for on each node."""
        listed = self.run(deadline, "squeue", "-ah", f"--jobs={job}", "--format=%b")
        return gres.parse(listed.partition("\n")[0])

    def labels(self, job: str, deadline: Deadline) -> dict[str, str]:
        """Returns the job's `queue`, `project` and `job_name`, as a claim has them."""
        listed = self.run(
            deadline, "squeue", "-ah", "--states=all", f"--jobs={job}", "--format=%A %P\x1f%a\x1f%j"
        )
        if not (row := re.search(rf"(?m)^{job} (.*?)\x1f(.*?)\x1f(.*)", listed)):
            return {}
        project = NO_PROJECT if row[2] in ("", "(null)") else row[2]
        return {"queue": row[1], "project": project, "job_name": row[3]}

    def version(self, deadline: Deadline) -> tuple[int, ...]:
        """Returns the release of Slurm. This asks no daemon."""
        return read_version(self.run(deadline, "scontrol", "--version"))

    def names(self, jobs: Iterable[str], deadline: Deadline) -> dict[str, str]:
        """Returns what squeue calls each job that has started, such as "22_3" or "7+1"."""
        which = f"--jobs={comma_list(jobs)}"
        listed = self.run(deadline, "squeue", "-ah", which, "--format=%A %T %i")
        return dict(re.findall(r"(?m)^([0-9]+) (?!PENDING)\S+ (\S+)$", listed))

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        """Returns the claims whose jobs have left their node, or none if there is no answer."""
        ended = []
        try:
            for node in {claim.details.node for claim in claims}:
                where = [f"--nodelist={node}"] if node else []
                jobs = self.run(deadline, "squeue", "-ah", *where, "--format=%A").split()
                ended += [c for c in claims if c.details.node == node and c.job not in jobs]
        except SchedulerError:
            return []
        return ended

    def requeue(self, job: str, reason: str, delay: int, deadline: Deadline) -> None:
        """Sends the job back to the queue, for at least `delay` seconds."""
        # An array's last task has the id of the whole array, so a task has to go by its name.
        name = self._name(job, deadline)
        target = name if "_" in name else job
        comment = f"AdminComment={REASON_PREFIX}{reason}"
        self.run(deadline, "scontrol", "update", f"JobId={target}", comment)
        self.run(deadline, "scontrol", "requeue", target)
        with contextlib.suppress(SchedulerError):
            self.run(deadline, "scontrol", "update", f"JobId={target}", f"StartTime=now+{delay}")

    def offered(self, node: str, name: str, deadline: Deadline) -> int:
        """Returns how much of the GRES the node offers."""
        listed = gres.parse(self._of_node(node, deadline).get("Gres", ""))
        return sum(each.amount for each in listed if each.name == name)

    def why_out_of_service(self, node: str, deadline: Deadline) -> str | None:
        """Returns the reason for which the node is drained or down, if it is."""
        shown = self._of_node(node, deadline)
        # A node that has just been resumed keeps its old reason until it next answers.
        if not re.search("DRAIN|DOWN|FAIL", shown.get("State", "")):
            return None
        return re.sub(r" \[\S+@.*\]$", "", shown.get("Reason", "none was given"))

    def drain(self, node: str, reason: str, deadline: Deadline) -> None:
        change = (f"NodeName={node}", "State=DRAIN", f"Reason={REASON_PREFIX}{reason}")
        self.run(deadline, "scontrol", "update", *change)

    def undrain(self, node: str, deadline: Deadline) -> None:
        """Lifts a drain. Unlike RESUME, this leaves a node that is down as it is."""
        self.run(deadline, "scontrol", "update", f"NodeName={node}", "State=UNDRAIN")

    def slurmd_pid(self, deadline: Deadline) -> int:
        """Returns the pid of this host's slurmd."""
        shown = self.run(deadline, "scontrol", "show", "slurmd")
        if not (match := re.search(r"Slurmd PID\s*= ([0-9]+)", shown)):
            raise SchedulerError("no slurmd answers on this host")
        return int(match[1])

    def _of_node(self, node: str, deadline: Deadline) -> dict[str, str]:
        """Returns each line that scontrol shows of the node, by its first key."""
        shown = self.run(deadline, "scontrol", "-a", "show", "node", node)
        return dict(re.findall(r"(?m)^ +(\w+)=(.*?) *$", shown))

    def describe(self, job: str, deadline: Deadline) -> str:
        """Returns what `scontrol -d show job` prints for just this job."""
        description = self.run(deadline, "scontrol", "-d", "show", "job", job)
        # The id that an array or a heterogeneous job goes by shows all of its parts.
        if re.match(rf"JobId=[0-9]+ (Array|Het)JobId={job} ", description):
            return self.run(deadline, "scontrol", "-d", "show", "job", self._name(job, deadline))
        return description

    def _name(self, job: str, deadline: Deadline) -> str:
        if not (name := self.names([job], deadline).get(job)):
            raise SchedulerError("slurmctld no longer knows the job")
        return name

    def run(self, deadline: Deadline, program: str, *arguments: str) -> str:
        """Returns what one of Slurm's programs prints, or raises SchedulerError."""
        # Most hooks never ask the controller, and these two take long to import.
        import shutil

        from gpuclaim.base import commands

        if not (path := shutil.which(program, path=self._search_path)):
            raise SchedulerError(f"{program} is in none of {self._search_path}")
        try:
            done = commands.run([path, *arguments], self._environment, deadline)
        except SchedulerError as error:
            raise SchedulerError(f"{error}; check that slurmctld is up") from None
        if done.returncode:
            raise SchedulerError(f"{program} failed: {(done.stderr or done.stdout).strip()}")
        return done.stdout


def read_version(text: str) -> tuple[int, ...]:
    """Returns (22, 5) for "slurm 22.05.8", as `--version` prints it."""
    return tuple(map(int, re.findall(r"[0-9]+", text)[:2]))


def read_grant(description: str, node: str) -> list[Gres]:
    """Returns what `scontrol -d show job` says that the job has on `node`.

    A job's name, comment or path is printed raw and may look exactly like a line of the grant.
    It cannot remove the real line, so a forgery either agrees with that or gives itself away.
    """
    lines = re.findall(GRANT_LINE, description)
    grants = {listed for nodes, listed in lines if hostlist.contains(nodes, node)}
    if not grants:
        raise SchedulerError(f"scontrol shows no share of {node} for the job")
    if len(grants) > 1:
        raise RequestError("the job's name, comment or path imitates Slurm's record of its GRES")
    return gres.parse(grants.pop())
