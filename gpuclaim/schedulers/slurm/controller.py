"""The few things that gpuclaim asks of slurmctld. Each call can take until its deadline."""

import os
import re
from collections.abc import Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.slurm import hostlist


class Controller:
    """Asks slurmctld through the scontrol and squeue that are on `search_path`."""

    def __init__(self, conf_path: str, search_path: str) -> None:
        self._environment = {"SLURM_CONF": conf_path} if os.path.exists(conf_path) else {}
        self._search_path = search_path

    def granted(self, job: str, node: str, deadline: Deadline) -> dict[str, int]:
        """Returns how much of each GRES the job has on the node."""
        description = self._run(deadline, "scontrol", "-d", "show", "job", job)
        # The id that an array or a heterogeneous job goes by shows all of its parts.
        if re.match(rf"JobId=[0-9]+ (Array|Het)JobId={job} ", description):
            parts = self._run(deadline, "squeue", "-ahr", f"--jobs={job}", "--format=%A %T %i")
            if not (part := re.search(rf"(?m)^{job} (?!PENDING)\S+ (\S+)$", parts)):
                raise SchedulerError("slurmctld no longer knows the job")
            description = self._run(deadline, "scontrol", "-d", "show", "job", part[1])
        return read_grant(description, node)

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        """Returns the claims whose jobs have left their node, or none if there is no answer."""
        ended = []
        try:
            for node in {claim.marks.get("node") for claim in claims}:
                where = [f"--nodelist={node}"] if node else []
                jobs = self._run(deadline, "squeue", "-ah", *where, "--format=%A").split()
                ended += [c for c in claims if c.marks.get("node") == node and c.job not in jobs]
        except SchedulerError:
            return []
        return ended

    def requeue(self, job: str, reason: str, deadline: Deadline) -> None:
        self._run(
            deadline, "scontrol", "update", f"JobId={job}", f"AdminComment=gpuclaim: {reason}"
        )
        self._run(deadline, "scontrol", "requeue", job)

    def drain(self, node: str, reason: str, deadline: Deadline) -> None:
        change = (f"NodeName={node}", "State=DRAIN", f"Reason=gpuclaim: {reason}")
        self._run(deadline, "scontrol", "update", *change)

    def _run(self, deadline: Deadline, program: str, *arguments: str) -> str:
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
            raise SchedulerError(f"{program} failed: {done.stderr.strip()}")
        return done.stdout


def read_grant(description: str, node: str) -> dict[str, int]:
    """Returns how much of each GRES `scontrol -d show job` says that the job has on `node`.

    A job's name, comment or path is printed raw and may look exactly like a line of the grant.
    It cannot remove the real line, so a forgery either agrees with that or gives itself away.
    """
    lines = re.findall(
        r"(?m)^     Nodes=(\S{1,65536}) CPU_IDs=\S* Mem=\S* GRES=(\S*)$", description
    )
    grants = {gres for nodes, gres in lines if hostlist.contains(nodes, node)}
    if not grants:
        raise SchedulerError(f"scontrol shows no share of {node} for the job")
    if len(grants) > 1:
        raise RequestError("the job's name, comment or path imitates Slurm's record of its GRES")
    counts: dict[str, int] = {}
    for entry in re.findall(r"(?:[^,(]|\([^()]*\))+", grants.pop()):
        # gpu:a100:2(IDX:0-1), claim:a100(CNT:2) or claim:2
        label = entry.partition("(")[0]
        amount = re.search(r"\(CNT:([0-9]+)", entry) or re.search(r":([0-9]+)$", label)
        name = label.partition(":")[0]
        counts[name] = counts.get(name, 0) + (int(amount[1]) if amount else 1)
    return counts
