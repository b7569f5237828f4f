"""Lets a job start: with its limits, its variables, its holder and its monitor."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.base.errors import ConfinementError, GpuClaimError, StateError
from gpuclaim.base.text import comma_list, printable
from gpuclaim.claims import confined_jobs, log, shares
from gpuclaim.claims.allocation import Allocation, D
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.holders import launch
from gpuclaim.monitor import launch as monitors
from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import NO_GPUS
from gpuclaim.schedulers.adapter import Adapter, Execution, Limits


class Admission:
    """The last steps of a prolog that has succeeded."""

    def __init__(
        self, adapter: Adapter, execution: Execution, ledger: Ledger[JobClaim], config: Config
    ) -> None:
        self._adapter, self._execution = adapter, execution
        self._ledger, self._config = ledger, config
        self._passed_on: tuple[Mapping[str, str], Limits] = NO_GPUS, Limits()

    @property
    def names_by_uuid(self) -> bool:
        return "-" in self._passed_on[0]["CUDA_VISIBLE_DEVICES"]

    def name_by_uuid(self) -> None:
        """Turns the indices of a job that has been admitted into UUIDs."""
        variables, limits = self._passed_on
        if not self.names_by_uuid:
            uuids = variables["GPUCLAIM_UUIDS"]
            self._pass_on({**variables, "CUDA_VISIBLE_DEVICES": uuids}, "", limits)

    def plan(self, job: JobClaim) -> JobClaim:
        """Returns the job, with the cgroup that it is to get. Its claim will name that too."""
        is_off = self._config.confine is False or not self._execution.can_be_confined
        if is_off and self._config.confine:
            log.write(job, "not confined by gpuclaim, since the scheduler makes its own cgroups")
        if is_off and not confined_jobs.exist():
            return job
        from gpuclaim.lifecycle import confining

        confining.remove_abandoned(self._config.kill_leftovers)
        if is_off:
            return job
        confining.undo(job)  # A prolog may be run twice for one job.
        with self._unless_impossible(job):
            planned = confining.plan(job)
            if confining.may_be_undone(planned):
                if not self._config.confine:
                    raise ConfinementError("systemd would undo it", "run `gpuclaim doctor`")
                self._execution = self._execution._replace(may_escape=True)
            return planned
        return job

    @contextlib.contextmanager
    def _unless_impossible(self, job: JobClaim) -> Iterator[None]:
        """Lets the job go on unconfined if the block cannot confine it, unless the site insists."""
        try:
            yield
        except ConfinementError as error:
            if self._config.confine:
                raise
            from gpuclaim.lifecycle import confining

            confining.undo(job)
            log.write(job, f"runs unconfined, since {error}")

    def admit(self, claim: JobClaim, tried: Allocation[JobClaim, D], warning: str = "") -> None:
        """Lets the job start on the GPUs of its claim."""
        config, gpus = self._config, tried.decision.gpus
        limits = self._confine(claim, gpus)._replace(cpus=self._bind_cpus(claim, gpus))
        needs_uuids = self._execution.needs_uuids or (limits.cgroup and self._execution.may_escape)
        device_ids = "uuids" if needs_uuids else config.device_ids
        variables = tried.variables(device_ids, confined=bool(limits.cgroup))
        variables.update(shares.variables(claim, self._adapter.has_variable))
        self._pass_on(variables, warning, limits)
        numbers = comma_list(gpu.label for gpu in gpus)
        log.write(claim, f"claimed gpus={numbers} uuids={comma_list(claim.uuids)}")
        if warning:
            log.write(claim, f"warning: {warning}")
        try:
            if orders := monitors.orders_for(claim, gpus, config):
                monitors.start(self._ledger, claim, orders, self._adapter.client_variables())
        except (GpuClaimError, OSError) as error:
            log.write(claim, f"monitor: not started: {error}")
        # A context would take its memory out of a share, or tie up MPS.
        backend = "none" if claim.shared else config.holder
        try:
            launch.start(self._ledger, claim, gpus, config._replace(holder=backend))
        except (GpuClaimError, OSError) as error:
            log.write(claim, f"holder: not started: {error}")
        self._watch_if_unconfined(claim, limits)
        self._arrange_epilog(claim)

    def admit_without_claim(self, job: JobClaim, event: str, warning: str = "") -> None:
        """Lets the job start with no GPUs of our choosing, and logs the `event`."""
        limits = self._confine(job, ())
        if limits.cgroup:
            self._pass_on(NO_GPUS, warning, limits)
            self._arrange_epilog(job)
        else:
            # Such a job needs nothing of the state folder, so a fault there must not stop it.
            with contextlib.suppress(StateError):
                self._pass_on(NO_GPUS, warning, limits)
        log.write(job, event)
        self._watch_if_unconfined(job, limits)

    def _watch_if_unconfined(self, job: JobClaim, limits: Limits) -> None:
        """Has the node's free GPUs watched, if the job could open them."""
        execution = self._execution
        is_confined = execution.is_confined_already or (limits.cgroup and not execution.may_escape)
        if self._config.record_usage and not is_confined and device_files.has_nvidia_files():
            with contextlib.suppress(GpuClaimError, OSError):
                variables = self._adapter.client_variables()
                monitors.start_for_node(monitors.FREE_GPUS, [job.scheduler], variables)

    def _pass_on(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        self._passed_on = variables, limits
        self._adapter.admit(variables, printable(warning), limits)

    def _confine(self, job: JobClaim, gpus: Sequence[Gpu]) -> Limits:
        """Only the job's owner is confined. The prolog stays outside, and so does the holder."""
        if job.details.cgroup:
            from gpuclaim.lifecycle import confining

            with self._unless_impossible(job):
                return Limits(job.details.cgroup, confining.apply(job, gpus))
        return Limits()

    def _bind_cpus(self, job: JobClaim, gpus: Sequence[Gpu]) -> list[int]:
        """Returns the CPUs to which the job has been bound, if any. It can run without that."""
        if not self._config.bind_cpus or not (cores := self._execution.cores_to_bind):
            return []
        from gpuclaim.confinement import cpus

        try:
            return cpus.bind(job.owner.pid, gpus, cores)
        except OSError as error:
            log.write(job, f"not bound to its GPUs' CPUs: {error}")
            return []

    def _arrange_epilog(self, job: JobClaim) -> None:
        if self._execution.epilog != "runs":
            from gpuclaim.lifecycle import late_epilog

            with contextlib.suppress(OSError):
                is_only_epilog = self._execution.epilog == "none"
                late_epilog.start(job, is_only_epilog, self._adapter.client_variables())
