"""Warns the owner of idle GPUs, and ends a job whose GPUs have all been idle for too long."""

import os
import random
import signal
import time
from collections.abc import Callable, Collection, Mapping

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import ProcessId
from gpuclaim.base.text import comma_list
from gpuclaim.base.units import format_duration
from gpuclaim.claims import log
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.config import Config
from gpuclaim.monitor import idle_command, idle_rule
from gpuclaim.monitor.idle_rule import IdlePeriod, Limit
from gpuclaim.monitor.owner import Owner
from gpuclaim.schedulers.control import JobFacts
from gpuclaim.schedulers.running_job import SUPERVISOR_COMMAND

_LONGEST_PAUSE = 60.0
# Another host's note is current for two of its pauses, and this long for its sampling.
_NOTE_DELAY = 15.0
_TIME_TO_SAVE = 30.0


class IdleWarnings:
    """Says once of each GPU that it has been idle for `idle_warning`."""

    def __init__(self, claim: AnyClaim, labels: Mapping[str, str], owner: Owner) -> None:
        self._claim, self._labels, self._owner = claim, labels, owner
        self._warned: set[str] = set()
        self.ended_after: int | None = None
        """For how many seconds the job had been idle, once it is being ended for that."""

    def is_suspended(self) -> bool:
        """Whether the time that passes now is not to count as idle."""
        return bool(self._owner.seems_suspended())

    def look(self, idle: Mapping[str, float], settings: Config) -> None:
        """Does what is due. `idle` has the seconds for which each GPU has done nothing."""
        if (due := self._unwarned(idle, settings)) and not self._claim.parents:
            self._warned.update(due)
            seconds, (gpus, have) = min(idle[uuid] for uuid in due), self._name(due)
            them = "them" if due[1:] else "it"
            text = f"{gpus} {have} been idle for {format_duration(seconds)}"
            advice = (
                f"If this job no longer needs {them}, please end it, or ask for fewer next time."
            )
            self._say("warning", text, advice, due, seconds, settings)

    def _unwarned(self, idle: Mapping[str, float], settings: Config) -> list[str]:
        after = settings.idle_warning
        return [uuid for uuid in idle if after and idle[uuid] >= after and uuid not in self._warned]

    def _name(self, uuids: Collection[str]) -> tuple[str, str]:
        """Returns such as ("GPUs 0,1 of node1", "have")."""
        which = f"{comma_list(self._labels[uuid] for uuid in uuids)} of {os.uname().nodename}"
        return (f"GPUs {which}", "have") if len(uuids) > 1 else (f"GPU {which}", "has")

    def _say(
        self,
        event: str,
        text: str,
        advice: str,
        uuids: Collection[str],
        seconds: float,
        settings: Config,
    ) -> None:
        """Tells the owner. Of a job, the log and the site's own command hear too."""
        self._owner.tell(message := f"{text}. {advice}")
        self._owner.deliver()
        if isinstance(self._claim, JobClaim):
            log.write(self._claim, f"idle {event}: {text}")
            gpus = [self._labels[uuid] for uuid in uuids]
            idle_command.run(settings.idle_command, self._claim, event, message, gpus, seconds)


class IdleJob(IdleWarnings):
    """Also applies `idle_limit`. It asks the scheduler nothing while the job's GPUs work."""

    def __init__(
        self, claim: JobClaim, labels: Mapping[str, str], owner: Owner, save: Callable[[], None]
    ) -> None:
        super().__init__(claim, labels, owner)
        self._job, self._control, self._save = claim, schedulers.control_for(claim), save
        self._next_question = Deadline(0)
        self._last_warning: float | None = None
        self._saving: tuple[ProcessId, Deadline] | None = None
        self._complaint = ""
        self._seems_suspended: bool | None = False
        self._said_suspended: bool | None = None
        """The scheduler's last answer. It decides, since a job can stop its own processes."""

    def is_suspended(self) -> bool:
        self._seems_suspended = self._owner.seems_suspended()
        if self._seems_suspended is False and not self._said_suspended:
            self._said_suspended = None
        return bool(self._seems_suspended if self._said_suspended is None else self._said_suspended)

    def look(self, idle: Mapping[str, float], settings: Config) -> None:
        now = time.time()
        here = IdlePeriod(now - min(idle.values()), now)
        try:
            if self.ended_after is not None:
                self._end_once_saved()
                return
            if self._has_question(here, settings) or self._unwarned(idle, settings):
                # A job's hosts should not all write their notes at once.
                self._next_question = Deadline(_pause(settings) * random.uniform(0.5, 1))
                self._said_suspended = None
                facts = self._control.facts()
                self._said_suspended = facts.is_suspended
                self._apply_limit(here, facts, settings)
        except SchedulerError as error:
            # The job goes on. Should it stay idle, it gets a new warning.
            if self.ended_after is not None:
                self.ended_after = self._last_warning = self._saving = None
                self._owner.tell("this job goes on, since its scheduler did not end it.")
            if settings.idle_limit and str(error) != self._complaint:
                self._complaint = str(error)
                log.write(self._job, f"cannot apply idle_limit for now: {error}")
        if not self._said_suspended:
            super().look(idle, settings)

    def _has_question(self, here: IdlePeriod, settings: Config) -> bool:
        if self._next_question.left:
            return False
        limit = _limit(settings)
        is_in_doubt = self._seems_suspended is None and here.seconds >= _pause(settings)
        is_near_limit = bool(limit and here.seconds >= limit.warns_after)
        return bool(self._said_suspended or self._seems_suspended) or is_in_doubt or is_near_limit

    def _apply_limit(self, here: IdlePeriod, facts: JobFacts, settings: Config) -> None:
        limit = _limit(settings)
        if not limit or facts.is_suspended or idle_rule.is_exempt(self._job.user, facts, settings):
            self._last_warning = None
        elif not facts.is_first_host:
            if here.seconds >= limit.warns_after:
                self._control.leave_note(here.as_note())
        elif period := idle_rule.of_whole_job(here, facts.notes.values()):
            is_current = here.until - period.until < 2 * _pause(settings) + _NOTE_DELAY
            step = limit.step(period, self._last_warning) if is_current else None
            gpus, have = self._name(self._labels)
            subject = "all this job's GPUs have" if facts.notes else f"{gpus} {have}"
            text = f"{subject} been idle for {format_duration(period.seconds)}"
            if step == "warn":
                self._last_warning = time.time()
                self._warned.update(self._labels)
                grace = format_duration(limit.grace)
                advice = f"Unless it uses a GPU, the job will be ended in {grace}."
                self._say("last_warning", text, advice, self._labels, period.seconds, settings)
            elif step == "end":
                self.ended_after = round(period.seconds)
                self._save()  # The job's supervisor reads the reason there, and so does the epilog.
                advice = "The job is being ended, since that is this site's limit."
                try:
                    self._say("end", text, advice, self._labels, period.seconds, settings)
                finally:
                    self._begin_end()

    def _begin_end(self) -> None:
        """A job from `gpuclaim submit` gets time to save, and to record why it ends."""
        first = self._owner.first_process()
        if (
            first
            and SUPERVISOR_COMMAND in first.read("cmdline")
            and not self._control.warns_before_end
        ):
            first.id.kill(signal.SIGTERM)
            self._saving = first.id, Deadline(_TIME_TO_SAVE)
        else:
            self._control.end()

    def _end_once_saved(self) -> None:
        if self._saving and self._saving[0].alive() and not self._saving[1].left:
            self._saving = None
            self._control.end()


def _limit(settings: Config) -> Limit | None:
    return Limit(settings.idle_limit, settings.idle_warning) if settings.idle_limit else None


def _pause(settings: Config) -> float:
    """Returns the seconds between two questions to the scheduler."""
    times = filter(None, (settings.idle_after, settings.idle_warning, settings.idle_limit))
    return min(min(times) / 10, _LONGEST_PAUSE)
