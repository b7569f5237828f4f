"""Supervises a job: sees that it may run, runs it, requeues it, and records its ending."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import msgspec

from gpuclaim import schedulers
from gpuclaim.base import files, parenting
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.parenting import say
from gpuclaim.jobs.supervisor import gpus
from gpuclaim.jobs.supervisor.clock import GRACE, GRACE_BEFORE_REQUEUE, Clock
from gpuclaim.jobs.supervisor.running import Command, LimitPolicy
from gpuclaim.jobs.supervisor.signals import Signals
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.job_records import JobRecord, Run
from gpuclaim.schedulers.local.watch import process_of
from gpuclaim.schedulers.watch import OUT_OF_TIME, JobResult

_SCRIPT = 3
"""The descriptor from which the command reads the job's script."""
_LOST = JobResult(1, "was killed, or lost one of its nodes")


class SupervisorOptions(NamedTuple):
    """The options of `gpuclaim supervise`. Queued scripts have them, so they have to stay."""

    scheduler: str
    record: str | None
    after: Sequence[str]
    """The records of the jobs that must have succeeded."""
    time: int | None
    grace: int | None
    requeue: int
    requeue_on_fault: int
    """Like `requeue`, but only after a failure on a faulty GPU."""
    nodes: int
    awaits_gpus: bool
    """The job begins only once its `gpuclaim run` has them."""
    has_parts: bool
    """A launcher starts `supervise_part` on each node."""


def supervise(words: Sequence[str], options: SupervisorOptions) -> NoReturn:
    """Runs the job, and ends as it does."""
    status = _Supervisor(options).run(words)
    parenting.end_as(status)


def supervise_part(words: Sequence[str], scheduler: str) -> NoReturn:
    """Runs one node's part of a job, and warns it by the first node's clock."""
    job, requeues = schedulers.running_job_for(scheduler), "GPUCLAIM_REQUEUE" in os.environ
    parenting.adopt_orphans()
    signals, clock = Signals(), Clock.of_first_node(job)
    command = Command(job, signals, LimitPolicy(clock, _warnings(requeues), cuts_off=requeues))
    status = command.run(words, {})
    signals.close()
    if command.is_out_of_time and not command.stopped:
        # The first part to fail ends the others, which may still be saving.
        time.sleep(max(0, clock.cut_off - time.time()))
        status = OUT_OF_TIME.status or 1
    elif status and not command.stopped:
        gpus.pass_on_fault()
    parenting.end_as(status)


def _warnings(requeues: bool) -> Sequence[int]:
    # Programs that were written for submitit or `sbatch --signal` handle only the second.
    return (signal.SIGTERM, signal.SIGUSR1) if requeues else (signal.SIGTERM,)


class _Supervisor:
    def __init__(self, options: SupervisorOptions) -> None:
        self._options = options
        self._job = schedulers.running_job_for(options.scheduler, options.nodes, options.requeue)
        self._record = JobRecord(options.record) if options.record else None
        if options.requeue and not options.record:  # A rendered script has to count its runs too.
            with contextlib.suppress(OSError):
                name = f"0-{options.scheduler}-{self._job.id()}-{self._job.task()}"
                self._record = JobRecord.create(name)
        self._fault: JobResult | None = None
        """How the run before this one has failed, if that was on a faulty GPU of this machine."""
        self._earlier = earlier = self._record.run(self._job.task()) if self._record else None
        self._run = Run(number=earlier.number + 1, requeues=earlier.requeues) if earlier else Run()

    def run(self, words: Sequence[str]) -> int:
        """Returns the status with which this process is to end."""
        if number := self._job.queued_run_number():
            self._run = msgspec.structs.replace(self._run, requeues=number - 1)
            if number > 1 and not self._is_wanted(number):
                self._job.delete_later_runs()
                return 1
        if self._record:
            self._record.reopen()
        if refusal := self._why_not():
            say(f"the job {refusal.reason}")
            return self._end(refusal, 1)
        parenting.adopt_orphans()
        with contextlib.closing(Signals()) as signals:
            while (status := self._run_once(words, signals)) is None:
                self._run = Run(number=self._run.number + 1, requeues=self._run.requeues)
        return status

    def _is_wanted(self, number: int) -> bool:
        """Whether the run before this one has reached its limit, or was this one's own."""
        if not (earlier := self._earlier) or earlier.has_ended:
            return False
        if earlier.status is None and earlier.requeues < number - 1:
            self._run = msgspec.structs.replace(earlier, has_ended=True)
            self._note(_LOST)
            return False
        return True

    def _why_not(self) -> JobResult | None:
        """Waits for any earlier local jobs. Returns why this job must not run, if it must not."""
        if not self._note(None) and self._options.requeue and self._job.kills_at_limit:
            return JobResult(
                1, f"did not run, since its node cannot count its runs; {files.SHARE_STATE}"
            )
        for earlier in map(JobRecord, self._options.after):
            if not (submission := earlier.submission()):
                return JobResult(
                    1, f"did not run, since its node lacks {earlier.path}; {files.SHARE_STATE}"
                )
            if process := process_of(submission):
                process.sleep_until_gone()
            if not earlier.has_succeeded():
                return watch.not_run_after(submission.id)
        return None

    def _run_once(self, words: Sequence[str], signals: Signals) -> int | None:
        """Returns the status with which to end, or None to run the job again here."""
        options = self._options
        clock = Clock(self._job, grace=self._grace())
        policy = LimitPolicy(
            clock,
            warnings=() if options.has_parts else _warnings(bool(options.requeue)),
            cuts_off=bool(options.requeue) or not self._job.kills_at_limit,
            on_start=lambda: self._begin(clock),
            record_if_killed=self._note,
        )
        command = Command(self._job, signals, policy)
        variables = {"GPUCLAIM_RUN": str(self._run.number)}
        if options.requeue:
            variables["GPUCLAIM_REQUEUE"] = str(options.requeue)
        if not options.awaits_gpus:
            self._begin(clock)
        if self._run.requeues < options.requeue and not self._job.kills_at_limit:
            _keep_script()
        if options.has_parts:
            variables |= clock.variables()
            variables |= {gpus.FAULT_FILE: self._fault_path} if self._fault_path else {}
        status = command.run(words, variables)
        if command.stopped:
            # To Grid Engine, the command's own status may mean "run me again".
            is_idle = watch.is_about_gpus(command.stopped)
            return self._end(command.stopped, 1 if is_idle else status or 1)
        if command.is_out_of_time:
            status = OUT_OF_TIME.status or 1
            return self._requeue_or_end(OUT_OF_TIME, status, "at its time limit", options.requeue)
        status = self._job.safe_status(status)
        result = watch.of_process(status)
        if fault := self._find_fault(command, result):
            self._fault = watch.on_faulty_gpu(result.status, fault)
            say(f"the job {self._fault.reason}")
            most = max(options.requeue, options.requeue_on_fault)
            return self._requeue_or_end(self._fault, status, "after a GPU's fault", most)
        # With no sound GPU left, a local job does not get to run again.
        return self._end(result if self._run.host else self._fault or result, status)

    def _requeue_or_end(self, result: JobResult, status: int, why: str, most: int) -> int | None:
        if self._run.requeues < most:
            try:
                return self._requeue(why, most)
            except SchedulerError as error:
                say(f"cannot requeue the job: {error}")
        return self._end(result, status)

    @property
    def _fault_path(self) -> str:
        return self._record.fault_path(self._job.task()) if self._record else ""

    def _find_fault(self, command: Command, result: JobResult) -> str:
        """Returns the fault of a GPU on which the job has failed, on any of its nodes."""
        if not result.status:
            return ""
        self._note(result)  # The check takes a few seconds, in which the job may be killed.
        elsewhere = gpus.take_fault(self._fault_path) if self._options.has_parts else ""
        return elsewhere or gpus.find_fault(command.own_gpus())

    def _grace(self) -> float:
        options = self._options
        usual = GRACE_BEFORE_REQUEUE if options.requeue else GRACE
        # Under a scheduler it comes out of the limit, and a short job keeps most of its time.
        most = (options.time or 0) / 4 if self._job.kills_at_limit else usual
        return options.grace or min(usual, most)

    def _begin(self, clock: Clock) -> None:
        options = self._options
        # Slurm's own warning leaves no time to requeue, and makes a launcher kill its ranks.
        is_ours = (
            not self._job.warns_at_limit or options.requeue or options.grace or options.has_parts
        )
        if options.time and is_ours:
            clock.start(options.time)
        self._run = msgspec.structs.replace(self._run, host=os.uname().nodename)
        self._note(None)

    def _requeue(self, why: str, most: int) -> int | None:
        count = self._run.requeues + 1
        self._run = msgspec.structs.replace(self._run, requeues=count, host="")
        not_run_again = JobResult(1, f"was requeued {why}, and left the queue before it ran")
        if not self._note(not_run_again) and self._job.kills_at_limit:
            raise SchedulerError("its runs cannot be counted, so it might never end")
        say(f"the job is requeued {why} ({count} of {most})")
        return self._job.requeue()

    def _note(self, result: JobResult | None) -> bool:
        """Records the run, with how the job has ended if nothing follows. Says if that worked."""
        status, reason = result or (None, "")
        run = msgspec.structs.replace(self._run, status=status, reason=reason)
        with contextlib.suppress(OSError):
            if self._record:
                self._record.save_run(self._job.task(), run)
                return True
        return False

    def _end(self, result: JobResult, status: int) -> int:
        """Records the job's ending, and returns the status."""
        self._run = msgspec.structs.replace(self._run, has_ended=True)
        self._note(result)
        self._job.delete_later_runs()
        if self._record and not self._options.record:
            self._record.remove()
        return status


def _keep_script() -> None:
    """Moves the script from its pipe to a file, from which each run can read it."""
    with tempfile.TemporaryFile() as copy, open(f"/dev/fd/{_SCRIPT}", "rb") as script:
        copy.write(script.read())
        copy.flush()
        os.dup2(copy.fileno(), _SCRIPT)
