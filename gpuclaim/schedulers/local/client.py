"""Starts and follows a user's job script on this machine. The job's id is its pid."""

import contextlib
import logging
import math
import os
import re
import signal
import subprocess
import threading
from typing import IO

from gpuclaim.base import processes, quoting
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.units import format_capability
from gpuclaim.config import Config
from gpuclaim.schedulers import environment, watch
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import (
    CANCELLED,
    ENDED,
    OUT_OF_TIME,
    RUNNING,
    JobResult,
    JobState,
    Watch,
)

_KILL_TIME = 5.0
_TASK_FAILED = 123  # As xargs says it.


class LocalClient(Client):
    """The client for a machine with no scheduler."""

    name = title = "local"

    def may_be_set_up(self) -> bool:
        return True

    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        if spec.nodes > 1:
            raise RequestError("nodes: without a scheduler there is only this one")
        given = {"queue": spec.queue, "memory": spec.memory, "cpus": spec.fewest_cpus > 1}
        if ignored := [key for key, on in {**given, "directives": spec.directives}.items() if on]:
            message = "gpuclaim: without a scheduler, these have no effect: %s"
            logging.getLogger("gpuclaim").warning(message, ", ".join(ignored))
        variables = {"{job}": '"$job_id"', "{task}": '"$GPUCLAIM_TASK"'}
        parts = filter(None, re.split(r"(\{job\}|\{task\})", spec.log_pattern))
        return {"log": "".join(variables.get(part) or quoting.word(part) for part in parts)}

    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        memory = spec.min_memory and f"{spec.min_memory}M"
        values = {"--model": spec.model, "--min-memory": memory, "--slice": spec.slice}
        values["--min-capability"] = spec.min_capability and format_capability(spec.min_capability)
        options = [f"{name} {quoting.word(str(value))}" for name, value in values.items() if value]
        return [*options, "--share"] if spec.share else options

    def submit(
        self, script: IO[bytes], spec: JobSpec, wait: bool, cleanup: contextlib.ExitStack
    ) -> Watch:
        # The script has no name on disk, so nothing is left to clean up.
        process = subprocess.Popen(
            ["bash", f"/dev/fd/{script.fileno()}"],
            env=environment.without(
                environment.matching(environment.OF_A_SCRIPT) | environment.of_enclosing_launch()
            ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[script.fileno()],
            start_new_session=True,
        )
        return LocalWatch(process, spec)

    def watch(self, job: str) -> Watch:
        raise SchedulerError(f"only the process that submitted local job {job} can follow it")


class LocalWatch(Watch):
    """Follows the job's first process, which leads a session."""

    def __init__(self, process: subprocess.Popen[bytes], spec: JobSpec) -> None:
        super().__init__(str(process.pid))
        self._process, self._is_array = process, bool(spec.array)
        self._limit, self._was_cancelled = Deadline(spec.time or math.inf), False
        self._ending: JobResult | None = None
        threading.Thread(target=self._wait, daemon=True).start()

    def has_ended_for_sure(self) -> bool:
        return bool(self._ending)

    def ask_state(self) -> JobState:
        return ENDED if self._ending else RUNNING

    def ask_result(self) -> JobResult | None:
        return self._ending

    def cancel(self) -> None:
        if not self._ending:
            self._was_cancelled = True
            _kill_session(self._process.pid)

    def _wait(self) -> None:
        status = self._process.wait()
        if self._was_cancelled:
            self._ending = CANCELLED
        elif status in (OUT_OF_TIME.status, -signal.SIGKILL) and not self._limit.left:
            self._ending = OUT_OF_TIME
        elif status == _TASK_FAILED and self._is_array:
            self._ending = JobResult(status, "ended, but not all of its tasks succeeded")
        else:
            self._ending = JobResult(status) if status >= 0 else watch.killed_by(-status)


def _kill_session(leader: int) -> None:
    """Kills all of a job. Its process group would not do, since `timeout` makes another."""
    timeout = Deadline(_KILL_TIME)
    while timeout.left and (members := [p.id for p in processes.running() if _is_in(p, leader)]):
        processes.kill_all(members, timeout)


def _is_in(process: processes.Process, session: int) -> bool:
    with contextlib.suppress(OSError):
        return os.getsid(process.id.pid) == session
    return False
