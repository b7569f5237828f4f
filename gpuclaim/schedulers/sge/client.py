"""Submits and follows a user's Grid Engine jobs."""

import contextlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from xml.etree import ElementTree

from gpuclaim import config
from gpuclaim.base import commands
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.config import Config
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.job_spec import MAX_TASK, JobSpec
from gpuclaim.schedulers.sge import cell, qconf, resources, shapes

_MOST_REASONS = 4


class SgeClient(BatchClient):
    """qsub, qstat and qdel."""

    name, title, example = "sge", "Grid Engine", "qsub -l gpu=N"
    abort_notice = "Unable to run job"

    def is_set_up(self) -> bool:
        # A qsub would prove nothing: PBS and Slurm both ship one.
        has_cell = "SGE_ROOT" in os.environ or os.path.exists(f"{cell.common_folder()}/act_qmaster")
        return has_cell and bool(shutil.which("qconf"))

    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        if found := re.search(r"[$:,]", spec.log_pattern):
            raise RequestError(
                f"log: Grid Engine gives {found[0]!r} a meaning of its own in a path"
            )
        shape = shapes.choose(spec)
        kinds = _consumables(spec, site.complex) if spec.nodes * shape.slots > 1 else {}
        if spec.nodes > 1 and (spec.slice or spec.share):
            raise RequestError(
                "nodes: Grid Engine gives a slice or a share on the first node alone"
            )
        if spec.nodes > 1 and spec.gpus and kinds.get(site.complex) == "JOB":
            raise RequestError(
                f"nodes: {site.complex} is counted per job, so Grid Engine gives GPUs on the first "
                "node alone. An admin can count it per slot, by setting its `consumable` to YES "
                "with `qconf -mc`"
            )
        per_slot = {name for name, kind in kinds.items() if kind == "YES"}
        whole = 0 if spec.slice or spec.share else spec.gpus
        # Rounded down, so that the shares never add up to more than the node has.
        share = f"{whole * 10**9 // shape.slots / 10**9:.9f}".rstrip("0").rstrip(".")
        memory_shares = shape.slots if "mem_free" in per_slot else 1
        return {
            "shape": shape,
            "log": spec.log_pattern.replace("{job}", "$JOB_ID").replace("{task}", "$TASK_ID"),
            "gpu_request": share if site.complex in per_slot else whole,
            "memory_request": math.ceil((spec.memory or 0) / memory_shares),
        }

    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        requests = resources.requests(spec, site)
        with contextlib.suppress(SchedulerError):  # A script may be rendered away from its cell.
            defined = qconf.complexes()
            for name in (name for name in requests if name not in defined):
                parts = [each for each in defined if resources.consumable(each, site)]
                raise RequestError(
                    f"this cell cannot give {spec.describe_gpus()}, since it has no {name}. "
                    f"It offers {', '.join(parts) or 'no GPUs'}; `gpuclaim install sge` adds "
                    "what its hosts have"
                )
        return [f"-l {name}={value}" for name, value in requests.items()]

    def why_never(self, spec: JobSpec, render: Callable[[JobSpec], str]) -> str | None:
        # Grid Engine's check ignores load values such as mem_free, and so fails a job that asks
        # for any. The GPUs are to blame only if the job passes without them.
        spec = spec._replace(memory=None)
        if not (reasons := _why_no_queue(render(spec))):
            return None
        no_gpus = f"-l {config.load().complex}=0"
        if _why_no_queue(
            render(spec.without_gpus()._replace(directives=(*spec.directives, no_gpus)))
        ):
            return None
        return f"no host can ever give {spec.describe_gpus()}: {reasons}"

    def submit_command(self, wait: bool) -> list[str]:
        return ["qsub", "-terse", *(["-sync", "y"] if wait else [])]

    def cancel(self, job: str) -> None:
        commands.run(["qdel", job])

    def has_job(self, job: str) -> bool:
        return bool(_listed("state", "JB_job_number", job))

    def find_job(self, name: str) -> str | None:
        return next(iter(_listed("JB_job_number", "JB_name", name)), None)

    def why_stuck(self, job: str) -> str | None:
        states = _listed("state", "JB_job_number", job)
        if states and all("E" in state for state in states):
            return f"job {job} is in error state; see `qstat -j {job}`"
        return None

    def array_limit(self) -> int:
        return int(qconf.show("-sconf").get("max_aj_tasks", 0)) or MAX_TASK

    def after(self, job: str) -> str:
        return f"-hold_jid {job}"

    def on_this_host(self) -> list[str]:
        return [f"-l hostname={os.uname().nodename}"]


def _consumables(spec: JobSpec, gpu_complex: str) -> dict[str, str]:
    """Returns how each resource is counted. YES multiplies a request by the number of slots."""
    stated = {gpu_complex: qconf.CONSUMABLE[spec.consumable]} if spec.consumable else {}
    try:
        return {**{c.name: c.consumable for c in qconf.complexes().values()}, **stated}
    except SchedulerError as error:
        if spec.gpus and not stated:
            raise RequestError(
                f"consumable: say whether {gpu_complex} is counted per 'job' or per 'slot', "
                f"since qconf cannot ({error})"
            ) from None
        return stated


def _why_no_queue(script: str) -> str | None:
    """Returns Grid Engine's first reasons, if the job could not run even on an empty cluster."""
    directives = "".join(line for line in script.splitlines(keepends=True) if line.startswith("#"))
    with tempfile.NamedTemporaryFile() as file:
        file.write(os.fsencode(directives))
        file.flush()
        done = commands.run(["qsub", "-terse", "-h", "-w", "v", file.name])
    if job := re.match(r"[0-9]+(?=[.\s])", done.stdout):  # A site's JSV may undo `-w v`.
        commands.run(["qdel", job[0]])
    if not done.returncode:
        return None
    reasons = list(dict.fromkeys(re.findall(r"cannot run (.*)", done.stderr)))
    return "; ".join(f"not {reason}" for reason in reasons[:_MOST_REASONS]) or "no queue fits it"


def _listed(field: str, key: str, value: str) -> list[str]:
    """Returns `field` from each row of qstat's list in which `key` has this value."""
    try:
        rows = ElementTree.fromstring(commands.output("qstat", "-xml", "-u", "*")).iter("job_list")
    except ElementTree.ParseError as error:
        raise SchedulerError(f"qstat's list of jobs cannot be read: {error}") from None
    return [row.findtext(field, "") for row in rows if row.findtext(key) == value]
