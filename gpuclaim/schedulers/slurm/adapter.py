"""The prolog's and epilog's view of a Slurm job.

A Prolog that fails drains the node, and its output reaches no user. So it always succeeds, and
leaves a status file for hooks/gpuclaim-task-prolog to carry out.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, SetUpError, StateError
from gpuclaim.base.processes import Process
from gpuclaim.claims import log
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim, SchedulerDetails
from gpuclaim.config import Config
from gpuclaim.node import device_files
from gpuclaim.schedulers.adapter import (
    DRAIN,
    IGNORE,
    REFUSE,
    WARN,
    Adapter,
    CannotRequeueError,
    Demand,
    Execution,
    Limits,
    SchedulerChoice,
)
from gpuclaim.schedulers.slurm import gres, task_files
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf
from gpuclaim.schedulers.slurm.controller import REASON_PREFIX, Controller
from gpuclaim.schedulers.slurm.liveness import SlurmLiveness

if TYPE_CHECKING:
    from gpuclaim.schedulers.slurm.slurmd import Slurmd

LINEAR_HIDES_GPUS = "select/linear grants no GPU's device, so ConstrainDevices hides them all"


class SlurmAdapter(Adapter):
    """A job as its hooks' variables show it. The Prolog's script is the claim's owner."""

    def __init__(self, daemon: Process, script: Process, config: Config) -> None:
        # Slurm gives its hooks none of the submitter's variables.
        self._variables = variables = script.environment()
        self.node, self._granted = variables["SLURMD_NODENAME"], variables.get("SLURM_JOB_GPUS")
        job, user = variables["SLURM_JOB_ID"], variables.get("SLURM_JOB_USER")
        self.job = JobClaim("slurm", job, script.id, user=user)
        conf_path = variables.get("SLURM_CONF", DEFAULT_PATH)
        self._conf, self._daemon, self._config = SlurmConf(conf_path, self.node), daemon, config
        self._controller = Controller(conf_path, _search_path(daemon))

    def demand(self, deadline: Deadline) -> Demand:
        config = self._config
        is_linear = not (self._granted or config.slurm_gres) and self._grants_whole_nodes(deadline)
        _mark_linear(is_linear)
        if not (self._granted or config.slurm_gres or is_linear):
            return Demand(self.job, Need(0), Execution(is_confined_already=self._is_confined()))
        details = SchedulerDetails(
            node=self.node,
            contained=self._conf.has_extern_step,
            sluid=self._variables.get("SLURM_JOB_SLUID"),
            project=self._variables.get("SLURM_JOB_ACCOUNT"),
            queue=self._variables.get("SLURM_JOB_PARTITION"),
            fraction=self._fraction(deadline) if self._granted else None,
        )
        job = self.job._replace(details=details)
        # Under PrologFlags=RunInJob the hooks are part of the job, and can be killed with it.
        execution = Execution(
            epilog="runs" if self._daemon.name == "slurmd" else "may be killed",
            is_confined_already=self._is_confined(),
        )
        if self._granted:
            return Demand(job, self._read_choice(details, deadline), execution, self._drain)
        types = self._counted_types(config, deadline)
        if types:
            with contextlib.suppress(SchedulerError):
                self._reach_slurmd(deadline)
        drains = config.slurm_on_unhealthy in (None, DRAIN) and bool(types) and _has_gpus()
        return Demand(job, _need(types, config), execution, self._drain if drains else None)

    def _is_confined(self) -> bool:
        """A count-only GRES has no device files for Slurm to deny."""
        with contextlib.suppress(SchedulerError):
            return not self._config.slurm_gres and self._conf.constrains_devices
        return False

    def _grants_whole_nodes(self, deadline: Deadline) -> bool:
        """Whether this is a GPU node under select/linear, which grants no job any device."""
        with contextlib.suppress(SchedulerError):
            if self._conf.select_type in ("", "select/linear") and self._conf.offers("gpu"):
                is_linear = self._conf.select_type or self._controller.version(deadline) < (23, 11)
                return bool(is_linear) and device_files.has_nvidia_files()
        return False

    def _counted_types(self, config: Config, deadline: Deadline) -> list[str]:
        """Returns the type of each GPU that Slurm has only counted, and gpuclaim is to choose."""
        job = self.job.job
        if config.slurm_gres:
            return gres.types_of(
                config.slurm_gres, self._controller.granted(job, self.node, deadline)
            )
        types = gres.types_of("gpu", self._controller.requested(job, deadline))
        if types and self._conf.constrains_devices:
            raise SetUpError(f"{LINEAR_HIDES_GPUS}; have an admin set SelectType=select/cons_tres")
        return types

    def _read_choice(self, details: SchedulerDetails, deadline: Deadline) -> SchedulerChoice | None:
        """Returns Slurm's choice, or None if that has no NVIDIA GPU or instance."""
        from gpuclaim.schedulers.slurm.grant import Grant

        config = self._config
        by_uuid = config.device_ids == "uuids"
        grant = Grant(self._variables, self._conf, self._controller, self._reach_slurmd, by_uuid)
        if not grant.may_be_ours(deadline):
            return None
        mps = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in self._variables
        return SchedulerChoice(
            grant.select,
            shared=details.fraction is not None,
            overrides_ledger=True,
            still_runs=self._still_runs,
            on_busy=IGNORE if mps else config.slurm_on_busy,  # The MPS server stays on its GPU.
            on_unhealthy=config.slurm_on_unhealthy or DRAIN,
            on_mismatch=config.slurm_on_unhealthy or REFUSE,
            # Slurm would grant a drained GPU to job after job.
            on_drained=WARN if config.slurm_on_unhealthy == WARN else DRAIN,
        )

    def _reach_slurmd(self, deadline: Deadline) -> "Slurmd":
        """Returns the node's slurmd, and leaves the job's cgroups for that daemon's.

        Under PrologFlags=RunInJob a Prolog starts inside them. There it would see only some GPUs,
        and its holder would use up the job's memory.
        """
        from gpuclaim.schedulers.slurm.slurmd import Slurmd

        if self._daemon.name == "slurmd":
            slurmd = Slurmd(self._daemon, self._conf, self._controller)
        else:
            # A busy slurmd may answer too late, and the node would be probed from within the job.
            slurmd = Slurmd.only_one(self._conf, self._controller) or Slurmd.find(
                self._conf, self._controller, deadline
            )
            slurmd.take_in_this_process()
        slurmd.spare_its_memory()
        return slurmd

    def _fraction(self, deadline: Deadline) -> float | None:
        """Returns the job's part of a GPU that it shares, or None. To a Prolog it looks whole."""
        if (percent := self._variables.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")) is not None:
            return min(1.0, int(percent) / 100) if percent.isdecimal() else 1.0
        if not self._conf.offers("shard"):
            return None
        with contextlib.suppress(RuntimeError):
            granted = self._controller.granted(self.job.job, self.node, deadline)
            if not (shards := next((each for each in granted if each.name == "shard"), None)):
                return None
            if not (per_gpu := float(shards.per_device)):
                total, gpus = (
                    self._controller.offered(self.node, name, deadline) for name in ("shard", "gpu")
                )
                per_gpu = total / max(1, gpus)
            return min(1.0, shards.amount / max(1, len(shards.numbers)) / max(1, per_gpu))
        return 1.0

    def labelled(self, claim: JobClaim, deadline: Deadline) -> JobClaim:
        # Slurm tells its hooks no job's name, and older releases no account.
        with contextlib.suppress(SchedulerError):
            labels: dict[str, Any] = self._controller.labels(claim.job, deadline)
            return claim._replace(details=claim.details._replace(**labels))
        return claim

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        ours = [claim for claim in claims if claim.scheduler == self.job.scheduler]
        return self._controller.ended(ours, deadline)

    def client_variables(self) -> dict[str, str]:
        return self._controller.variables

    def has_failed(self) -> bool | None:
        status = self._variables.get("SLURM_JOB_EXIT_CODE")  # Older releases do not tell.
        return None if status is None else status != "0"

    def drain_for_fault(self, reason: str, deadline: Deadline) -> bool:
        if not self._granted or self._config.slurm_on_unhealthy not in (None, DRAIN):
            return False
        return self._drain(reason, deadline)

    def _drain(self, reason: str, deadline: Deadline) -> bool:
        """An admin's own reason stays, since a drain of gpuclaim's may be lifted again."""
        earlier = self._controller.why_out_of_service(self.node, deadline)
        if is_free := not earlier or earlier.startswith(REASON_PREFIX):
            self._controller.drain(self.node, reason, deadline)
        return is_free

    def _still_runs(self, claim: JobClaim) -> bool:
        return claim.scheduler == self.job.scheduler and bool(SlurmLiveness().find_daemon(claim))

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        lines = [f"warn gpuclaim: warning: {warning}"] if warning else []
        # A list for the whole job would undo Slurm's subsets for each step and task.
        left_alone = ["CUDA_VISIBLE_DEVICES"] if self._granted else []
        # A site's script may run our TaskProlog unseen. The claim counts on its changing nothing.
        unseen = bool(self._granted) and not self._conf.runs_task_prolog
        if unseen:
            left_alone.append("CUDA_DEVICE_ORDER")
        lines += [f"export {name}={v}" for name, v in variables.items() if name not in left_alone]
        self._write_status("adopted" if self._granted and not unseen else "chosen", lines)

    def is_array_task(self, deadline: Deadline) -> bool:
        with contextlib.suppress(SchedulerError):
            return "_" in self._controller.names([self.job.job], deadline).get(self.job.job, "")
        return False

    def requeue(self, reason: str, needs_other_hosts: bool, deadline: Deadline) -> int:
        # Only batch jobs can be requeued, and not all of those. The others fail.
        self._write_failure(reason)
        try:
            self._controller.requeue(self.job.job, reason, self._conf.requeue_delay, deadline)
        except SchedulerError:
            raise CannotRequeueError from None
        return 0

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        self._write_failure(reason)
        with contextlib.suppress(SchedulerError):
            if not self._conf.runs_task_prolog:
                log.write(self.job, "with no TaskProlog of gpuclaim's, it may start all the same")
        return 0

    def owns(self, claim: JobClaim) -> bool:
        # Slurm never has two runs of a job on a node, so an earlier run's claim is ours too.
        return (claim.scheduler, claim.job) == (self.job.scheduler, self.job.job)

    def clean_up(self) -> None:
        task_files.remove(task_files.of_job(self.job.job))

    def _write_failure(self, reason: str) -> None:
        with contextlib.suppress(StateError):
            self._write_status("refused", [f"print gpuclaim: {reason}. The job does not start."])

    def _write_status(self, status: str, lines: list[str]) -> None:
        task_files.write(task_files.of_job(self.job.job), "\n".join([status, *lines]) + "\n")


def _has_gpus() -> bool:
    """Whether the node has any. slurm.conf may give a count-only GRES to one that has none."""
    if device_files.has_nvidia_files():
        return True
    from gpuclaim.node.presence import has_gpu_on_bus

    return has_gpu_on_bus()


def _mark_linear(is_linear: bool) -> None:
    """Tells the hooks' scripts that gpuclaim chooses the GPUs, for when Python cannot run."""
    with contextlib.suppress(StateError):
        if is_linear:
            task_files.write("slurm-linear", "")
        else:
            task_files.remove("slurm-linear")


def _need(types: Sequence[str], config: Config) -> Need:
    """Returns the need for a count-only GRES. Its types may be the names of models."""
    need = Need(len(types))
    if not (types and all(types)):
        return need
    from gpuclaim.schedulers.slurm.labels import gib_in_type, model_of

    names = tuple(model_of(kind, config) for kind in types)
    if not all(names):
        return need
    # A GPU has somewhat less memory than its name says.
    size = int(0.85 * (min(map(gib_in_type, types)) << 30))
    guess = need._replace(patterns=("|".join(names),), counted_models=names, min_size=size)
    return need._replace(guess=guess)


def _search_path(daemon: Process) -> str:
    """Returns a PATH, since hooks get none. Slurm's clients usually lie beside its daemons."""
    with contextlib.suppress(OSError):
        prefix = os.path.dirname(os.path.dirname(os.readlink(f"/proc/{daemon.id.pid}/exe")))
        return f"{prefix}/bin:{files.SYSTEM_PATH}"
    return files.SYSTEM_PATH
