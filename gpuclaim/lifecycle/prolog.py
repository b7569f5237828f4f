"""Gives a job its GPUs, or keeps it from starting."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    ConfigError,
    ConfinementError,
    DriverError,
    GpuClaimError,
    NotEnoughGpusError,
    OtherHostError,
    OverQuotaError,
    RequestError,
    SchedulerError,
    SetUpError,
    StateError,
)
from gpuclaim.base.text import printable
from gpuclaim.claims import allocation, log
from gpuclaim.claims.allocation import Allocation, D
from gpuclaim.claims.availability import BUSY, CLAIMED, FREE, Rules, assess, explain
from gpuclaim.claims.choice import Choice, choose
from gpuclaim.claims.ledger import FOUND_DEAD, TAKEN_BACK, Ledger
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.lifecycle import attempts, grants, node_faults
from gpuclaim.lifecycle.admission import Admission
from gpuclaim.node import hardware_faults
from gpuclaim.node.gpus import NO_CONTEXT, Gpu
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.adapter import (
    DRAIN,
    REFUSE,
    WARN,
    Adapter,
    CannotRequeueError,
    Demand,
    SchedulerChoice,
)

_RETRY_INTERVAL, _SCHEDULER_RETRY_INTERVAL = 0.25, 1.0
# A job that is over a quota would otherwise be sent again at once, and keep others from its GPUs.
_QUOTA_PAUSE, _LONGEST_QUOTA_PAUSE = 5, 120
_NOT_OURS = "was granted no NVIDIA GPU"
# The rest is kept for saying what went wrong.
_SHARE_FOR_WORK = 0.8
# One step that hangs must leave time for the others.
_STEP_SHARE_OF_WHOLE, _STEP_SHARE_OF_REST = 0.5, 0.75
_SHARE_FOR_LAST_TRY = 0.25


class _WorthWaitingError(NotEnoughGpusError):
    """A shortage that the scheduler could not know of. The job is never failed for it."""


def _why_drain(shortage: Choice) -> str:
    """Names the broken and drained GPUs, if they are what leaves the job short.

    The scheduler goes on counting them, and so would send job after job.
    """
    statuses = shortage.statuses
    node = [status.gpu for status in statuses]
    unclaimed = sum(status.state in (FREE, BUSY) for status in shortage.matching)
    if unclaimed >= shortage.need.gpu_count or any(map(hardware_faults.may_be_transient, node)):
        return ""
    offered = (status for status in statuses if status.is_offered)
    out = (
        s for s in offered if hardware_faults.is_broken(s.gpu) or s.gpu.card_uuid in s.rules.drained
    )
    lost = [f"the driver does not show {path}" for path in hardware_faults.lost_files(node)]
    return ". ".join(filter(None, [explain(out), *lost]))


def _has_broken_gpu(node: Sequence[Gpu]) -> bool:
    return any(map(hardware_faults.is_broken, node)) or bool(hardware_faults.lost_files(node))


class _Budget:
    """The deadlines of a prolog that has to be over by `end`."""

    def __init__(self, config: Config, end: Deadline) -> None:
        self._config, self.end = config, end
        self.work = end.within(_SHARE_FOR_WORK * end.left)

    def step(self) -> Deadline:
        """Returns the deadline for one question to the scheduler or the driver."""
        most = _STEP_SHARE_OF_WHOLE * self._config.deadline
        return self.work.within(min(most, _STEP_SHARE_OF_REST * self.work.left))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, and the alarm that ends a late hook. The block keeps its own time."""
        alarm, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            with self.end.not_counting(), self.work.not_counting():
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, alarm)

    def retries(self, seconds: float | None = None) -> Deadline:
        """Returns until when it is worth trying again: by default, for as long as `wait` says."""
        last_try = _SHARE_FOR_LAST_TRY * self._config.deadline
        return Deadline(min(seconds or self._config.wait, self.work.left - last_try))


class Prolog:
    """One run of the prolog, for one job."""

    def __init__(
        self,
        adapter: Adapter,
        ledger: Ledger[JobClaim],
        probe: Probe,
        config: Config,
        end: Deadline,
    ) -> None:
        self._adapter, self._ledger, self._probe = adapter, ledger, probe
        self._config, self._budget = config, _Budget(config, end)
        self._has_retried_gpus = False

    def run(self, mistake: ConfigError | None = None) -> int:
        """Claims the job's GPUs and lets it start, or requeues or fails it. Returns the status.

        With a `mistake` in the configuration, only a job that needs no GPU starts.
        """
        demand = Demand(self._adapter.job, None)
        try:
            demand = self._ask_scheduler()
            self._serve(demand, mistake)
            self._adapter.start(self._budget.work)
        except GpuClaimError as error:
            return self._requeue_or_fail(demand, mistake or error)
        attempts.forget(self._ledger.folder.root, demand.job)
        return 0

    def _ask_scheduler(self) -> Demand:
        """Returns what the job gets. A silent scheduler is asked again for a while."""
        retries = self._budget.retries()
        while True:
            try:
                return self._adapter.demand(self._budget.step())
            except SchedulerError:
                if not retries.pause(_SCHEDULER_RETRY_INTERVAL) or not retries.left:
                    raise

    def _serve(self, demand: Demand, mistake: ConfigError | None) -> None:
        """Admits the job with what it is to get, or raises."""
        admission = Admission(self._adapter, demand.execution, self._ledger, self._config)
        job, gpus = admission.plan(demand.job), demand.gpus
        if gpus is None or (isinstance(gpus, Need) and not gpus.gpu_count):
            event = _NOT_OURS if gpus is None else "asked for no GPU"
            despite = f", and starts despite {mistake}" if mistake else ""
            admission.admit_without_claim(job, event + despite)
        elif mistake:
            raise mistake
        elif isinstance(gpus, SchedulerChoice):
            self._adopt(demand._replace(job=job._replace(shared=gpus.shared)), gpus, admission)
        else:
            self._choose(demand._replace(job=job._replace(shared=gpus.share)), gpus, admission)
        if demand.claim_on_other_hosts:
            with self._budget.paused():
                by_uuid = demand.claim_on_other_hosts(admission.names_by_uuid)
            if by_uuid:
                admission.name_by_uuid()

    def _await_quota(self, check: Callable[[Deadline], None]) -> None:
        """Jobs that start together are over it together, so each gives up at another moment."""
        import random

        retries = Deadline(random.uniform(0, self._budget.retries().left))
        while True:
            try:
                return check(self._budget.step())
            except OverQuotaError:
                if not retries.pause(2 * _RETRY_INTERVAL):
                    raise

    def _choose(self, demand: Demand, need: Need, admission: Admission) -> None:
        """Admits the job on GPUs of gpuclaim's choosing, or raises if there are too few."""
        if demand.check_quota:
            self._await_quota(demand.check_quota)
        try:
            shortage = self._claim_free(demand, need, admission)
        except DriverError as error:
            if not hardware_faults.error_may_be_transient(error):
                self._drain(demand, str(error), is_broken=True)
            raise
        if not shortage:
            return
        unhealthy = [s for s in shortage.statuses if s.is_unhealthy_or_drained]
        if demand.drain and (reason := _why_drain(shortage)):
            self._drain(demand, reason, _has_broken_gpu([s.gpu for s in shortage.statuses]))
        if shortage.is_too_small:
            raise RequestError(shortage.explain())
        if not unhealthy and shortage.matching and all(s.state != BUSY for s in shortage.statuses):
            node_faults.note(self._ledger.folder.root, node_faults.OVERBOOKED)
        if sum(s.state in (FREE, CLAIMED) for s in shortage.matching) >= need.gpu_count:
            raise _WorthWaitingError(shortage.explain())  # Other jobs have them.
        if need.counted_models and (unhealthy or any(s.state == BUSY for s in shortage.matching)):
            # A model's queue stays open while it has anything left, so the sensor cannot hold the
            # job back as it would a plain one.
            raise _WorthWaitingError(shortage.explain())
        raise NotEnoughGpusError(shortage.explain())

    def _claim_free(self, demand: Demand, need: Need, admission: Admission) -> Choice | None:
        """Admits the job once enough GPUs are free. If they never are, returns the last choice."""

        def decide(node: Sequence[Gpu], others: Sequence[JobClaim]) -> Choice:
            statuses = assess(node, others, rules)
            meant = need.as_meant_on(statuses)._replace(prefers_one_model=True)
            choice = choose(meant, statuses, policy)
            if choice.gpus or not (demand.make_room and meant.counted_models):
                return choice
            # Nobody is displaced while free GPUs of another model would do.
            other = choose(meant._replace(counted_models=()), statuses, policy)
            return other if other.gpus else choice

        job, rules = demand.job, self._prepare()
        policy = Policy.named(self._config.policy, self._probe, self._budget.step())
        retries, outside_lock = self._budget.retries(), policy.choose_outside_lock
        known_alive: set[str] = set()  # Knowing that takes a search, so it is done only once.
        while not (tried := self._attempt(job, self._snapshot, decide, outside_lock)).claim:
            in_doubt = schedulers.in_doubt([c for c in tried.others if c.id not in known_alive])
            known_alive.update(c.id for c in tried.others if c not in in_doubt)
            if in_doubt and self._drop(self._adapter.ended(in_doubt, self._budget.step())):
                continue
            if demand.make_room and demand.make_room(tried.decision, self._budget.step()):
                retries = self._budget.retries(float("inf"))
            if not self._puts_gpu_back(tried.node) and not retries.pause(_RETRY_INTERVAL):
                return tried.decision
        admission.admit(tried.claim, tried)
        if passed_over := explain(s for s in tried.decision.statuses if s.state == BUSY):
            log.write(tried.claim, f"passed over {passed_over}")
        return None

    def _adopt(self, demand: Demand, choice: SchedulerChoice, admission: Admission) -> None:
        """Admits the job on the scheduler's GPUs, or applies the site's rules for faults."""
        job = demand.job
        try:
            failed = self._claim_granted(job, choice, admission)
        except (StateError, SchedulerError) as error:
            if not choice.overrides_ledger:
                raise
            self._take_back()
            admission.admit_without_claim(job, f"starts without a claim: {error}")
        except (DriverError, NotEnoughGpusError) as error:
            if (action := grants.action_for_error(choice, error)) == DRAIN:
                self._drain(demand, str(error), not isinstance(error, grants.MismatchError))
            if action != WARN:
                raise
            admission.admit_without_claim(
                job, f"starts without a claim: {error}", warning=str(error)
            )
        else:
            if failed and failed.calls_for(DRAIN):
                is_broken = any(map(hardware_faults.is_broken, failed.granted))
                self._drain(demand, failed.explain(DRAIN), is_broken)
            if failed:
                problems = failed.explain(WARN, REFUSE, DRAIN)
                raise NotEnoughGpusError(f"the granted GPUs fail their check. {problems}")

    def _claim_granted(
        self, job: JobClaim, choice: SchedulerChoice, admission: Admission
    ) -> grants.GrantCheck | None:
        """Admits the job once its GPUs pass their check. If they never do, returns the last one."""
        granted: list[Gpu] = []

        def snapshot() -> Sequence[Gpu]:
            node = self._snapshot()
            granted[:] = grants.find(choice, node, self._budget.step())
            return node

        def decide(node: Sequence[Gpu], others: Sequence[JobClaim]) -> grants.GrantCheck:
            # The node as `decide` is given it allows for claims that have just ended.
            now = {gpu.label: gpu for gpu in node}
            return grants.check(choice, [now[gpu.label] for gpu in granted], others, rules)

        rules, retries = self._prepare(), self._budget.retries()
        while not (tried := self._attempt(job, snapshot, decide)).claim:
            if not tried.decision.granted:
                admission.admit_without_claim(job, _NOT_OURS)
                return None
            stale = [c for c in tried.decision.conflicts if not choice.still_runs(c)]
            if choice.overrides_ledger and self._drop(stale):
                continue
            if not self._puts_gpu_back(tried.node) and not retries.pause(_RETRY_INTERVAL):
                return tried.decision
        admission.admit(tried.claim, tried, tried.decision.explain(WARN))
        return None

    def _prepare(self) -> Rules:
        """Gets the ledger ready, and returns the site's rules."""
        self._ledger.folder.prepare()
        self._take_back()  # A prolog may be run twice for one job.
        if node_faults.was_noted(root := self._ledger.folder.root, node_faults.HAS_EARLIER_JOBS):
            self._adapter.adopt_earlier_jobs(self._ledger, self._snapshot(), self._budget.work)
            node_faults.forget(root, node_faults.HAS_EARLIER_JOBS)  # Later ones have the hooks.
        return Rules.of_site(self._config)

    def _snapshot(self) -> Sequence[Gpu]:
        return self._probe.snapshot(self._budget.step())

    def _attempt(
        self,
        job: JobClaim,
        snapshot: Callable[[], Sequence[Gpu]],
        decide: Callable[[Sequence[Gpu], Sequence[JobClaim]], D],
        choose_outside_lock: bool = False,
    ) -> Allocation[JobClaim, D]:
        """Tries once to claim the GPUs that `decide` picks."""
        draft, deadline = job._replace(boot=processes.boot_id()), self._budget.work
        return allocation.attempt(
            self._ledger, snapshot, decide, draft, deadline, choose_outside_lock
        )

    def _puts_gpu_back(self, node: Sequence[Gpu]) -> bool:
        """Tries once whether a GPU that gave no context has been mended."""
        if self._has_retried_gpus or not any(str(g.fault).startswith(NO_CONTEXT) for g in node):
            return False
        from gpuclaim.monitor import recovery

        self._has_retried_gpus = True
        return recovery.retry_withheld(node, self._budget.step(), at_once=True)

    def _drain(self, demand: Demand, reason: str, is_broken: bool) -> None:
        """A node that is drained for broken hardware returns by itself once that is mended."""
        if demand.drain:
            from gpuclaim.lifecycle import health

            until_mended = () if is_broken else None
            health.drain_node(self._adapter, demand.drain, reason, self._budget.end, until_mended)

    def _drop(self, stale: Sequence[JobClaim]) -> bool:
        """Ends the stale claims, and returns whether there were any."""
        for claim in stale:
            self._ledger.end(claim, self._budget.work, FOUND_DEAD)
        return bool(stale)

    def _take_back(self) -> None:
        """Ends any claim that this job has already. One with another owner is an earlier run's."""
        with contextlib.suppress(GpuClaimError):
            for claim in filter(self._adapter.owns, self._ledger.read()):
                how = TAKEN_BACK if claim.owner == self._adapter.job.owner else FOUND_DEAD
                self._ledger.end(claim, self._budget.work, how)

    def _requeue_or_fail(self, demand: Demand, error: GpuClaimError) -> int:
        """Keeps the job from starting, and returns the exit status.

        A fault of the request fails the job. A fault of the node requeues it.
        """
        job, root = demand.job, self._ledger.folder.root
        self._take_back()
        if self._config.confine is not False:
            from gpuclaim.lifecycle import confining

            confining.undo(job)
        if isinstance(error, ConfinementError):
            node_faults.note(root, node_faults.CANNOT_CONFINE)
        reason = printable(str(error))
        if not isinstance(error, RequestError | OtherHostError | OverQuotaError):
            reason = f"on {self._adapter.node}, {reason}"
        if self._adapter.can_requeue and not isinstance(error, RequestError):
            numbering, is_last = self._count_attempt(error)
            if is_last:
                reason += numbering
            else:
                needs_other_hosts = bool(demand.claim_on_other_hosts)
                try:
                    status = self._adapter.requeue(
                        reason + numbering, needs_other_hosts, self._budget.end
                    )
                except CannotRequeueError as obstacle:
                    reason = "; ".join(filter(None, [reason, str(obstacle)]))
                else:
                    log.write(job, f"requeued: {reason}{numbering}")
                    return status
        log.write(job, f"failed: {reason}")
        attempts.forget(root, job)
        is_users_fault = isinstance(error, RequestError) and not isinstance(error, SetUpError)
        return self._adapter.fail(reason, is_users_fault)

    def _count_attempt(self, error: GpuClaimError) -> tuple[str, bool]:
        """Returns the attempt's number in words, and whether the job is now to fail."""
        root, job, limit = self._ledger.folder.root, self._adapter.job, self._config.max_rounds
        only_waits = isinstance(error, _WorthWaitingError | OtherHostError | OverQuotaError)
        try:
            number = attempts.count_one(root, job, only_waits)
            if isinstance(error, OverQuotaError):
                pause = min(_QUOTA_PAUSE * number, _LONGEST_QUOTA_PAUSE)
                self._adapter.postpone(pause, self._budget.end)
            if only_waits or (
                number >= limit and (self._is_array_task() or not attempts.count_failure(root, job))
            ):
                return f" (attempt {number})", False
            return f" (attempt {number} of {limit})", number >= limit
        except (GpuClaimError, OSError):
            # A job whose attempts cannot be counted would be requeued for ever.
            return "", not (only_waits or self._is_array_task())

    def _is_array_task(self) -> bool:
        """`max_rounds` does not apply to one, since the array's next task would meet the same."""
        return self._adapter.is_array_task(self._budget.end)
