"""Starts a user's job script on this machine. The job's id is its pid."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from typing import IO

from gpuclaim.base import children, quoting
from gpuclaim.base.errors import RequestError
from gpuclaim.base.processes import Process
from gpuclaim.config import Config
from gpuclaim.schedulers.client import Client, Submitted
from gpuclaim.schedulers.job_spec import JobSpec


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
        # Under -m, a file in the job's folder could shadow a standard module.
        script = os.path.join(os.path.dirname(sys.executable), "gpuclaim")
        return {
            "log": "".join(variables.get(part) or quoting.word(part) for part in parts),
            "gpuclaim": [script] if os.path.exists(script) else children.module_command("gpuclaim"),
        }

    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        memory = spec.min_memory and f"{spec.min_memory}M"
        values = {"--model": spec.model, "--min-memory": memory, "--slice": spec.slice}
        options = [f"{name} {quoting.word(str(value))}" for name, value in values.items() if value]
        return [*options, "--share"] if spec.share else options

    def submit(self, script: IO[bytes], wait: bool, cleanup: contextlib.ExitStack) -> Submitted:
        # The script has no name on disk, so nothing is left to clean up.
        process = subprocess.Popen(
            ["bash", f"/dev/fd/{script.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[script.fileno()],
            start_new_session=True,
        )
        return process, str(process.pid)

    def cancel(self, job: str) -> None:
        children.kill_group(int(job))

    def has_job(self, job: str) -> bool:
        process = Process.find(int(job))
        return bool(process and not process.ended)
