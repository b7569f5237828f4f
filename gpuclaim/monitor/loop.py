"""The monitor's one loop: it samples a claim's GPUs, and acts on what it sees."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from gpuclaim import config, schedulers
from gpuclaim.base import files
from gpuclaim.base.text import describe_exception
from gpuclaim.claims import log, usage
from gpuclaim.claims.folder import RecordFolder
from gpuclaim.claims.record import AnyClaim, JobClaim, UserClaim
from gpuclaim.claims.usage import Usage
from gpuclaim.config import Config
from gpuclaim.monitor.faults import FaultWatch
from gpuclaim.monitor.idleness import IdleJob, IdleWarnings
from gpuclaim.monitor.intruders import IntruderWatch
from gpuclaim.monitor.launch import MonitorOrders
from gpuclaim.monitor.owner import Owner
from gpuclaim.monitor.sampling import samples
from gpuclaim.monitor.shares import SharedUse
from gpuclaim.node.nvml.monitor import Load, WatchedGpu

_LONGEST_INTERVAL, _LONGEST_WHEN_SHARED = 5.0, 1.0


def create_files(
    folder: RecordFolder[JobClaim] | RecordFolder[UserClaim], claim: AnyClaim
) -> list[int]:
    """Returns a descriptor for each file in which the monitor is to keep what it sees."""
    descriptors = []
    for path in folder.paths("usage", claim.id):
        with contextlib.suppress(OSError):
            descriptors.append(files.create(path))
    return descriptors


class _Settings:
    """The configuration as it is now, so that a new limit or exemption reaches running jobs."""

    def __init__(self) -> None:
        self._version: object = ()
        self._settings = Config()

    def read(self) -> Config:
        version = None
        with contextlib.suppress(OSError):
            status = os.stat(config.PATH)
            version = status.st_ino, status.st_ctime_ns, status.st_size
        if version != self._version:
            settings, mistake = config.load_leniently()
            # While the file has a mistake, the last settings hold, but no job is ended as idle.
            self._version = version
            self._settings = self._settings._replace(idle_limit=None) if mistake else settings
        return self._settings


class Monitor:
    """Watches one claim, and keeps writing what it has seen to the descriptors in `outputs`."""

    def __init__(
        self,
        claim: AnyClaim,
        orders: MonitorOrders,
        gpus: Mapping[str, WatchedGpu],
        outputs: Sequence[int],
    ) -> None:
        self._claim, self._gpus, self._outputs = claim, gpus, outputs
        self._owner = owner = Owner(claim, orders.output)
        self._faults = FaultWatch(claim, orders, gpus, owner)
        self._intruders = IntruderWatch(claim, gpus, owner)
        self._shared = {
            uuid: SharedUse(claim, uuid, gpu, owner)
            for uuid, gpu in gpus.items()
            if uuid in orders.shared_memory
        }
        self._idleness = (
            IdleJob(claim, orders.labels, owner, self._save)
            if isinstance(claim, JobClaim)
            else IdleWarnings(claim, orders.labels, owner)
        )
        self._control = (
            schedulers.control_for(claim)
            if isinstance(claim, JobClaim) and claim.gives_way_on_other_hosts
            else None
        )
        self._settings = _Settings()
        self._errors: set[type] = set()
        self._totals: dict[str, Usage] = {}
        self._is_suspended, self._length = False, 0

    def run(self, is_over: threading.Event) -> None:
        """Samples until the claim `is_over`, and then takes a last look."""

        def pause(seconds: float) -> None:
            if not is_over.wait(seconds):
                with self._logging_errors():
                    self._is_suspended = self._idleness.is_suspended()

        readers = {uuid: functools.partial(self._load, uuid) for uuid in self._gpus}
        interval = _LONGEST_WHEN_SHARED if self._shared else _LONGEST_INTERVAL
        for self._totals in samples(readers, interval, pause):
            is_last = is_over.is_set()
            with self._logging_errors():
                self._faults.look()
            if is_last:
                break
            self._act(self._settings.read())
        self._save()
        if not isinstance(self._claim, JobClaim):  # A job's epilog says what is left to say.
            self._owner.deliver()

    def _act(self, settings: Config) -> None:
        if self._control:
            with self._logging_errors():
                self._control.give_way_if_asked()
        with self._logging_errors():
            self._intruders.look(settings.ignore_processes)
        self._save()
        if self._owner.untold and self._owner.may_have_output():
            with self._logging_errors():
                self._owner.deliver()
            self._save()
        # A GPU that has never answered has no figure, and so is not idle.
        idle = {uuid: self._totals.get(uuid, Usage()).idle_seconds for uuid in self._claim.uuids}
        with self._logging_errors():
            self._idleness.look({uuid: seconds or 0 for uuid, seconds in idle.items()}, settings)
        for use in self._shared.values():
            with self._logging_errors():
                use.act_on_overrun(settings.kill_over_share)

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """A job runs for days, so one failure must not end its watch. Each kind is logged once."""
        try:
            yield
        except Exception as error:
            if isinstance(self._claim, JobClaim) and type(error) not in self._errors:
                log.write(self._claim, f"monitor: goes on after {describe_exception(error)}")
            self._errors.add(type(error))

    def _load(self, uuid: str) -> Load:
        load = Load()
        with self._logging_errors():
            load = (self._shared.get(uuid) or self._gpus[uuid]).load()
        return load._replace(is_not_idle=True) if self._is_suspended else load

    def _save(self) -> None:
        seen = {
            **{uuid: each._asdict() for uuid, each in self._totals.items()},
            usage.INTRUDERS: list(self._intruders.seen.values()),
            usage.FAULTS: self._faults.records(),
            usage.ENDED_AS_IDLE: self._idleness.ended_after,
        }
        # One write that covers the last, since the monitor may be killed at any moment.
        text = json.dumps(seen).ljust(self._length)
        self._length = len(text)
        for output in self._outputs:
            with contextlib.suppress(OSError):  # A full disk may have room next time.
                os.pwrite(output, text.encode(), 0)
