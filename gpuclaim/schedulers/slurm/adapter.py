"""The prolog's and epilog's view of a Slurm job.

A Prolog that fails drains the node, and its output reaches no user. So it always succeeds, and
leaves a verdict for hooks/gpuclaim-task-prolog to carry out.
"""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, StateError
from gpuclaim.base.processes import Process
from gpuclaim.claims.folder import explained, make_protected
from gpuclaim.claims.need import Need
from gpuclaim.claims.paths import HOOKS_FOLDER
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.node.names import select_named
from gpuclaim.schedulers.adapter import IGNORE, Adapter, Demand, SchedulerChoice, Select
from gpuclaim.schedulers.slurm import devices
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.schedulers.slurm.witness import HAS_EXTERN_STEP


class SlurmAdapter(Adapter):
    """A job as its hooks' variables show it. The Prolog's launcher is the claim's owner."""

    def __init__(self, daemon: Process, launcher: Process) -> None:
        # Slurm gives its hooks none of the submitter's variables.
        self._variables = variables = launcher.environment()
        self.node, self._granted = variables["SLURMD_NODENAME"], variables.get("SLURM_JOB_GPUS")
        job, user = variables["SLURM_JOB_ID"], variables.get("SLURM_JOB_USER")
        self.job = JobClaim("slurm", job, launcher.id, user=user)
        conf_path = variables.get("SLURM_CONF", DEFAULT_PATH)
        self._conf = SlurmConf(conf_path, self.node)
        self._controller = Controller(conf_path, _search_path(daemon))
        self._verdict_path = f"{HOOKS_FOLDER}/jobs/slurm-{job}"

    def demand(self, config: Config, deadline: Deadline) -> Demand:
        if not self._granted and not config.slurm_gres:
            return Demand(self.job, Need(0))
        marks = {"node": self.node, HAS_EXTERN_STEP: self._conf.has_extern_step}
        job = self.job._replace(marks=marks)
        if self._granted:
            return Demand(job, self._read_choice(self._granted, config, deadline))
        counts = self._controller.granted(job.job, self.node, deadline)
        return Demand(job, Need(counts.get(config.slurm_gres or "", 0)))

    def _read_choice(self, indices: str, config: Config, deadline: Deadline) -> SchedulerChoice:
        mps = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in self._variables
        return SchedulerChoice(
            self._selector([int(index) for index in indices.split(",")]),
            shared=mps or self._has_shards(deadline),
            overrides_ledger=True,
            on_busy=IGNORE if mps else config.slurm_on_busy,  # The MPS server stays on its GPU.
            on_unhealthy=config.slurm_on_unhealthy,
            drain=functools.partial(self._controller.drain, self.node),
        )

    def _selector(self, indices: list[int]) -> Select:
        """Returns the way to find the GPUs that the job's CUDA will open."""
        visible = self._variables.get("CUDA_VISIBLE_DEVICES", "")
        if "MIG-" in visible:
            return lambda node: []  # Slurm alone looks after MIG instances.
        if visible.startswith("GPU-"):
            return functools.partial(select_named, visible.split(","))
        if not self._conf.constrains_devices:
            return functools.partial(devices.by_cuda_index, indices)
        minors, autodetect = self._conf.device_minors, self._conf.autodetect
        return functools.partial(devices.by_device_file, indices, minors, autodetect)

    def _has_shards(self, deadline: Deadline) -> bool:
        """Whether the job may have only a shard. To a Prolog, that looks just like a whole GPU."""
        if not self._conf.offers_shards:
            return False
        with contextlib.suppress(RuntimeError):
            return "shard" in self._controller.granted(self.job.job, self.node, deadline)
        return True

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        ours = [claim for claim in claims if claim.scheduler == self.job.scheduler]
        return self._controller.ended(ours, deadline)

    def admit(self, variables: Mapping[str, str], warning: str = "") -> None:
        lines = [f"warn gpuclaim: warning: {warning}"] if warning else []
        for name, value in variables.items():
            # A list for the whole job would undo Slurm's subsets for each step and task.
            if not (self._granted and name == "CUDA_VISIBLE_DEVICES"):
                lines.append(f"export {name}={value}")
        self._write_verdict("adopted" if self._granted else "chosen", lines)

    def requeue(self, reason: str, deadline: Deadline) -> int | None:
        # Only batch jobs can be requeued, and not all of those. The others meet the refusal.
        status = self.refuse(reason)
        try:
            self._controller.requeue(self.job.job, reason, deadline)
        except SchedulerError:
            return None
        return status

    def refuse(self, reason: str) -> int:
        with contextlib.suppress(StateError):
            self._write_verdict("refused", [f"print gpuclaim: {reason}. The job does not start."])
        return 0

    def owns(self, claim: JobClaim) -> bool:
        # Slurm never has two runs of a job on a node, so an earlier run's claim is ours too.
        return (claim.scheduler, claim.job) == (self.job.scheduler, self.job.job)

    def clean_up(self) -> None:
        files.remove(self._verdict_path)

    def _write_verdict(self, verdict: str, lines: list[str]) -> None:
        make_protected(HOOKS_FOLDER, "jobs")
        with explained(HOOKS_FOLDER):
            files.replace(self._verdict_path, "\n".join([verdict, *lines]) + "\n")


def _search_path(daemon: Process) -> str:
    """Returns a PATH, since hooks get none. Slurm's clients usually lie beside its daemons."""
    with contextlib.suppress(OSError):
        prefix = os.path.dirname(os.path.dirname(os.readlink(f"/proc/{daemon.id.pid}/exe")))
        return f"{prefix}/bin:{files.SYSTEM_PATH}"
    return files.SYSTEM_PATH
