"""Starts and follows a user's job script on this machine. The job's id is its pid."""

import contextlib
import os
import re
import subprocess
from typing import IO

from gpuclaim.base import processes, quoting
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.units import MIB, format_capability, format_size
from gpuclaim.config import Config
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.local.watch import LocalWatch, process_of
from gpuclaim.schedulers.watch import Watch


class LocalClient(Client):
    """The client for a machine with no scheduler."""

    name = title = "local"

    def may_be_set_up(self) -> bool:
        return True

    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        _refuse_what_is_not_here(spec)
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
        _refuse_more_than_there_is(spec)
        stale = environment.matching(environment.OF_A_SCRIPT) | environment.of_enclosing_launch()
        variables = environment.without(stale)
        # The script has no name on disk, so nothing is left to clean up.
        process = subprocess.Popen(
            ["bash", f"/dev/fd/{script.fileno()}"],
            env={**variables, environment.LOCAL_JOB: os.urandom(8).hex()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[script.fileno()],
            start_new_session=True,
        )
        child = processes.Process.find(process.pid)
        watch = LocalWatch(str(process.pid), child.id if child else None, spec.array or range(0))
        watch.reap(process)
        return watch

    def watch(self, job: str) -> Watch:
        raise SchedulerError(f"there is no record of a local job {job} on this machine")

    def watch_again(self, submission: Submission) -> Watch:
        return LocalWatch(submission.id, process_of(submission), submission.task_numbers)

    def cluster(self) -> str:
        return os.uname().nodename


def _refuse_what_is_not_here(spec: JobSpec) -> None:
    if spec.nodes > 1:
        raise RequestError("nodes: without a scheduler there is only this one")
    for option in sorted(spec.asked & {"queue", "directives"}):
        raise RequestError(
            f"{option}: it is for a scheduler, and this job would run on this machine"
        )


def _refuse_more_than_there_is(spec: JobSpec) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (spec.memory or 0) * MIB > memory:
        raise RequestError(f"memory: this machine has only {format_size(memory)}")
    if spec.fewest_cpus > (cores := len(os.sched_getaffinity(0))):
        raise RequestError(f"cpus: this machine has only {cores} for you")
