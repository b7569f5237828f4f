"""Starts a user's job script on this machine. The job's id is its pid."""

import contextlib
import logging
import re
import subprocess
from typing import IO

from gpuclaim.base import quoting
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.config import Config
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.local.watch import LocalWatch, kill_session
from gpuclaim.schedulers.watch import Watch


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
        options = [f"{name} {quoting.word(str(value))}" for name, value in values.items() if value]
        return [*options, "--share"] if spec.share else options

    def submit(
        self, script: IO[bytes], spec: JobSpec, wait: bool, cleanup: contextlib.ExitStack
    ) -> Watch:
        # The script has no name on disk, so nothing is left to clean up.
        process = subprocess.Popen(
            ["bash", f"/dev/fd/{script.fileno()}"],
            env=environment.without(environment.matching(environment.OF_A_SCRIPT)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[script.fileno()],
            start_new_session=True,
        )
        return LocalWatch(process, spec)

    def watch(self, job: str) -> Watch:
        raise SchedulerError(f"only the process that submitted local job {job} can follow it")

    def cancel(self, job: str) -> None:
        kill_session(int(job))

    def has_job(self, job: str) -> bool:
        process = Process.find(int(job))
        return bool(process and not process.ended)
