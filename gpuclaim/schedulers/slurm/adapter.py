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
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.config import Config
from gpuclaim.node.names import select_named
from gpuclaim.schedulers.protocol import IGNORE, Grant, Select
from gpuclaim.schedulers.slurm import devices
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller


class Slurm:
    exit_status = 0

    def __init__(self, daemon: Process, launcher: Process, ledger: Ledger) -> None:
        # Slurm gives its hooks none of the submitter's variables.
        self._variables = variables = launcher.environment()
        self._node, self._ledger, self._adopting = variables["SLURMD_NODENAME"], ledger, False
        job, user = variables["SLURM_JOB_ID"], variables.get("SLURM_JOB_USER")
        self.job = Record("slurm", job, launcher.id, user=user, node=self._node)
        conf_path = variables.get("SLURM_CONF", DEFAULT_PATH)
        self._conf = SlurmConf(conf_path, self._node)
        self._controller = Controller(conf_path, _search_path(daemon))

    def demand(self, config: Config, deadline: Deadline) -> int | Grant:
        indices = self._variables.get("SLURM_JOB_GPUS")
        if not indices and not config.slurm_gres:
            return 0
        self.job = self.job._replace(contained=self._conf.contains_jobs)
        if indices:
            self._adopting = True
            return self._read_grant([int(i) for i in indices.split(",")], config, deadline)
        granted = self._controller.granted(self.job.job, self._node, deadline)
        return granted.get(config.slurm_gres or "", 0)

    def _read_grant(self, indices: list[int], config: Config, deadline: Deadline) -> Grant:
        mps = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in self._variables
        return Grant(
            self._selector(indices),
            shared=mps or self._has_shards(deadline),
            binding=True,
            on_busy=IGNORE if mps else config.slurm_on_busy,  # The MPS server stays on its GPU.
            on_unhealthy=config.slurm_on_unhealthy,
        )

    def _selector(self, indices: list[int]) -> Select:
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
        """To a Prolog, a shard looks just like a whole GPU. In doubt, take it for a shard."""
        if not self._conf.offers_shards:
            return False
        with contextlib.suppress(RuntimeError):
            return "shard" in self._controller.granted(self.job.job, self._node, deadline)
        return True

    def ended(self, claims: Sequence[Record], deadline: Deadline) -> list[Record]:
        return self._controller.ended([c for c in claims if c.scheduler == "slurm"], deadline)

    def admit(self, variables: Mapping[str, str], warning: str = "") -> None:
        lines = [f"warn gpuclaim: warning: {warning}"] if warning else []
        for name, value in variables.items():
            # A list for the whole job would undo Slurm's subsets for each step and task.
            if not (self._adopting and name == "CUDA_VISIBLE_DEVICES"):
                lines.append(f"export {name}={value}")
        self._write_verdict("adopted" if self._adopting else "chosen", lines)

    def put_off(self, reason: str, deadline: Deadline) -> bool:
        # Only batch jobs can be requeued, and not all of those. The others meet the refusal.
        self.refuse(reason)
        try:
            self._controller.requeue(self.job.job, f"gpuclaim: {reason}", deadline)
        except SchedulerError:
            return False
        return True

    def refuse(self, reason: str) -> None:
        with contextlib.suppress(StateError):
            self._write_verdict("refused", [f"print gpuclaim: {reason}. The job does not start."])

    def drain(self, reason: str, deadline: Deadline) -> None:
        self._controller.drain(self._node, f"gpuclaim: {reason}", deadline)

    def owns(self, claim: Record) -> bool:
        """Slurm never has two runs of a job on a node, so an earlier run's claim is ours too."""
        return (claim.scheduler, claim.job) == ("slurm", self.job.job)

    def clean_up(self) -> None:
        files.remove(self._verdict_path)

    @property
    def _verdict_path(self) -> str:
        return f"{self._ledger.folder}/jobs/slurm-{self.job.job}"

    def _write_verdict(self, verdict: str, lines: list[str]) -> None:
        self._ledger.prepare("jobs")
        with self._ledger.explained():
            files.replace(self._verdict_path, "".join(f"{line}\n" for line in (verdict, *lines)))


def _search_path(daemon: Process) -> str:
    """Slurm gives its hooks no PATH. Its clients are usually installed beside its daemons."""
    with contextlib.suppress(OSError):
        prefix = os.path.dirname(os.path.dirname(os.readlink(f"/proc/{daemon.id.pid}/exe")))
        return f"{prefix}/bin:{files.SYSTEM_PATH}"
    return files.SYSTEM_PATH
