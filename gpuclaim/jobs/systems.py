"""How each scheduler, or the lack of one, takes a job."""

import logging
import math
import os
import re
import shutil
import sys
from typing import Protocol

from gpuclaim.base import children, commands, quoting
from gpuclaim.base.checks import checked, one_of
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.jobs.spec import MAX_TASK, JobSpec
from gpuclaim.schedulers.sge import qconf


class System(Protocol):
    name: str

    def variables(self, spec: JobSpec, gpu_complex: str) -> dict[str, object]:
        """What its template needs beyond the job itself."""


class Scheduler(System, Protocol):
    def submit_command(self, wait: bool) -> list[str]:
        """It reads the script on standard input, and prints the job's id first."""

    def has_job(self, job: str) -> bool: ...

    def find_job(self, name: str) -> str | None:
        """The id of a job that has this name, and has not ended."""

    def is_stuck(self, job: str) -> bool:
        """Whether the job will go no further by itself, although a waiting client waits on."""

    def array_limit(self) -> int: ...

    def after(self, job: str) -> str:
        """The directive that holds a job until `job` has ended."""

    def on_this_host(self) -> str:
        """The directive that sends a job here."""


class GridEngine:
    name = "sge"

    def variables(self, spec: JobSpec, gpu_complex: str) -> dict[str, object]:
        if found := re.search(r"[$:,]", spec.log_pattern):
            raise RequestError(
                f"log: Grid Engine gives {found[0]!r} a meaning of its own in a path"
            )
        per_slot = self._per_slot(spec, gpu_complex)
        # Rounded down, so that the shares never add up to more than the node has.
        share = f"{spec.gpus * 10**9 // spec.cpus / 10**9:.9f}".rstrip("0").rstrip(".")
        memory_shares = spec.cpus if "mem_free" in per_slot else 1
        return {
            "log": spec.log_pattern.replace("{job}", "$JOB_ID").replace("{task}", "$TASK_ID"),
            "gpu_request": share if gpu_complex in per_slot else spec.gpus,
            "memory_request": math.ceil((spec.memory or 0) / memory_shares),
        }

    def _per_slot(self, spec: JobSpec, gpu_complex: str) -> set[str]:
        """The resources that are multiplied by the number of slots."""
        if spec.cpus == 1:
            return set()
        try:
            names = {c.name for c in qconf.complexes().values() if c.consumable == "YES"}
        except SchedulerError as error:
            if spec.gpus and not spec.consumable:
                raise RequestError(
                    f"consumable: say whether {gpu_complex} is counted per 'job' or per 'slot', "
                    f"since qconf cannot ({error})"
                ) from None
            names = set()
        stated = {"slot": names | {gpu_complex}, "job": names - {gpu_complex}}
        return stated.get(spec.consumable or "", names)

    def submit_command(self, wait: bool) -> list[str]:
        return ["qsub", "-terse", *(["-sync", "y"] if wait else [])]

    def has_job(self, job: str) -> bool:
        return bool(self._states(job))

    def find_job(self, name: str) -> str | None:
        return next((job for job, named, _ in self._listing() if named == name), None)

    def is_stuck(self, job: str) -> bool:
        states = self._states(job)
        return bool(states) and all("E" in state for state in states)

    def _states(self, job: str) -> list[str]:
        return [state for listed, _, state in self._listing() if listed == job]

    def _listing(self) -> list[tuple[str, str, str]]:
        """Each job's id, name and state."""
        row = r"(?s)<JB_job_number>([0-9]+)<.*?<JB_name>([^<]*)<.*?<state>(\w+)<"
        return re.findall(row, commands.output("qstat", "-xml", "-u", "*"))

    def array_limit(self) -> int:
        return int(qconf.show("-sconf").get("max_aj_tasks", 0)) or MAX_TASK

    def after(self, job: str) -> str:
        return f"-hold_jid {job}"

    def on_this_host(self) -> str:
        return f"-l hostname={os.uname().nodename}"


class Slurm:
    name = "slurm"

    def variables(self, spec: JobSpec, gpu_complex: str) -> dict[str, object]:
        log = spec.log_pattern.replace("%", "%%").replace("{task}", "%a")
        return {"log": log.replace("{job}", "%A" if spec.array else "%j")}

    def submit_command(self, wait: bool) -> list[str]:
        return ["sbatch", "--parsable", *(["--wait"] if wait else [])]

    def has_job(self, job: str) -> bool:
        return job in commands.output("squeue", "-ah", "--format=%F").split()

    def find_job(self, name: str) -> str | None:
        found = commands.output("squeue", "-ah", f"--name={name}", "--format=%F")
        return next(iter(found.split()), None)

    def is_stuck(self, job: str) -> bool:
        return False

    def array_limit(self) -> int:
        settings = commands.output("scontrol", "show", "config")
        # MaxArraySize bounds the index, and ours start at 1.
        limits = [int(size) - 1 for size in re.findall(r"MaxArraySize\s*=\s*([0-9]+)", settings)]
        limits += map(int, re.findall(r"max_array_tasks=([0-9]+)", settings))
        if (limit := min(limits, default=MAX_TASK)) < 1:
            raise SchedulerError("this Slurm takes no job arrays (MaxArraySize)")
        return limit

    def after(self, job: str) -> str:
        return f"--dependency=afterany:{job}"

    def on_this_host(self) -> str:
        return f"--nodelist={self.node_name()}"

    @staticmethod
    def node_name() -> str:
        aliases = commands.output("scontrol", "show", "aliases").split()
        return aliases[0] if aliases else os.uname().nodename.partition(".")[0]


class Local:
    name = "local"

    def variables(self, spec: JobSpec, gpu_complex: str) -> dict[str, object]:
        idle = {"queue": spec.queue, "memory": spec.memory, "cpus": spec.cpus > 1}
        if ignored := [
            name for name, given in {**idle, "directives": spec.directives}.items() if given
        ]:
            message = "gpuclaim: without a scheduler, these have no effect: %s"
            logging.getLogger("gpuclaim").warning(message, ", ".join(ignored))
        variables = {"{job}": '"$job_id"', "{task}": '"$GPUCLAIM_TASK"'}
        parts = filter(None, re.split(r"(\{job\}|\{task\})", spec.log_pattern))
        # Under -m, a file in the job's folder could shadow a standard module.
        script = os.path.join(os.path.dirname(sys.executable), "gpuclaim")
        command = [script] if os.path.exists(script) else children.module_command("gpuclaim")
        return {
            "log": "".join(variables.get(part) or quoting.word(part) for part in parts),
            "gpuclaim": command,
        }


SCHEDULERS: dict[str, Scheduler] = {"sge": GridEngine(), "slurm": Slurm()}
SYSTEMS: dict[str, System] = {**SCHEDULERS, "local": Local()}


def named(name: str | None) -> System:
    return SYSTEMS[detect() if name is None else checked("scheduler", one_of(*SYSTEMS), name)]


def cancel(system: str, job: str) -> None:
    if system == "local":
        children.kill_group(int(job))
    else:
        commands.run(["qdel" if system == "sge" else "scancel", job])


def detect() -> str:
    """A client program alone proves nothing: PBS and Slurm both ship a qsub."""
    slurm = bool(shutil.which("sbatch")) and (
        "SLURM_CONF" in os.environ
        or any(map(os.path.exists, ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")))
    )
    sge = bool(shutil.which("qconf")) and (
        "SGE_ROOT" in os.environ or os.path.exists("/var/lib/gridengine/default/common/act_qmaster")
    )
    if slurm and sge:
        raise RequestError("scheduler: both Slurm and Grid Engine are set up here; name one")
    # Slurm may keep its configuration anywhere, and a login node is no place to run the job.
    return "sge" if sge else "slurm" if shutil.which("sbatch") else "local"
