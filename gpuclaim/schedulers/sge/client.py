"""Submits and follows a user's Grid Engine jobs."""

import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable

from gpuclaim import config
from gpuclaim.base import files
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.config import Config
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.client import BatchClient, ListedJob, SubmittedJob, environment_for_job
from gpuclaim.schedulers.directives import Directive, in_effect
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.job_spec import MAX_TASK, JobSpec
from gpuclaim.schedulers.sge import (
    accounts,
    cell,
    directives,
    job_states,
    published,
    qconf,
    queues,
    resources,
    saved_environment,
    shapes,
    trial_jobs,
)
from gpuclaim.schedulers.sge.request import PER_JOB, PER_SLOT
from gpuclaim.schedulers.sge.watch import SgeWatch, SyncWatch
from gpuclaim.schedulers.watch import Watch

_MOST_REASONS = 4
_OF_A_JOB = """
    ARC CUDA_VISIBLE_DEVICES ENVIRONMENT JOB_ID JOB_NAME JOB_SCRIPT NHOSTS NQUEUES NSLOTS PE
    PE_HOSTFILE QUEUE REQNAME REQUEST RESTARTED SGE_ACCOUNT SGE_BINDING SGE_CKPT_* SGE_CWD_PATH
    SGE_HGR_* SGE_JOB_SPOOL_DIR SGE_O_* SGE_STD*_PATH SGE_TASK_* TMP TMPDIR
"""


class SgeClient(BatchClient):
    """qsub, qstat and qdel."""

    name, title, example = "sge", "Grid Engine", "qsub -l gpu=N"
    prefix = "#$"

    def is_set_up(self) -> bool:
        # A qsub would prove nothing: PBS and Slurm both ship one.
        return bool(cell.master_name() and shutil.which("qconf"))

    def gpu_hosts(self) -> list[str]:
        return list(dict.fromkeys(host for _, host in queues.with_gpus(config.load_leniently()[0])))

    def former_gpu_hosts(self, since: float, until: float) -> dict[str, bool]:
        name = config.load().complex
        present = {host: False for host, each in published.read(name).items() if each.has_gpus}
        return present | dict.fromkeys(accounts.hosts_of_gpu_jobs(name, since, until), True)

    def queue_names(self) -> set[str]:
        return {queue for queue, _ in queues.instances("*")}

    def project_names(self) -> set[str]:
        return set(qconf.lines("-sprjl"))

    def hosts_in(self, group: str) -> list[str]:
        return queues.hosts(f"*@@{group}")

    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        if found := re.search(r"[$:,]", spec.log_pattern):
            raise RequestError(
                f"log: Grid Engine gives {found[0]!r} a meaning of its own in a path"
            )
        shape = shapes.choose(spec)
        kinds = _counted_per(spec, site.complex) if spec.nodes * shape.slots > 1 else {}
        if spec.nodes > 1 and spec.requeue and spec.array:
            raise RequestError(
                "requeue: Grid Engine cannot requeue an array's tasks on several nodes"
            )
        if spec.nodes > 1 and (spec.slice or spec.share):
            raise RequestError(
                "nodes: Grid Engine gives a slice or a share on the first node alone"
            )
        if spec.nodes > 1 and spec.gpus and kinds.get(site.complex) == PER_JOB:
            raise RequestError(
                f"nodes: {site.complex} is counted per job, so Grid Engine gives GPUs on the first "
                "node alone. An admin can count it per slot, by setting its `consumable` to YES "
                "with `qconf -mc`"
            )
        per_slot = {name for name, kind in kinds.items() if kind == PER_SLOT}
        whole = 0 if spec.slice or spec.share else spec.gpus
        # Rounded down, so that the shares never add up to more than the node has.
        share = f"{whole * 10**9 // shape.slots / 10**9:.9f}".rstrip("0").rstrip(".")
        memory_shares = shape.slots if "mem_free" in per_slot else 1
        defaults = directives.defaults(site)
        return {
            "shape": shape,
            "has_default_gpus": site.complex_default
            or any(each.key == site.complex for each in defaults),
            "log": spec.log_pattern.replace("{job}", "$JOB_ID").replace("{task}", "$TASK_ID"),
            "gpu_request": share if site.complex in per_slot else whole,
            "memory_request": math.ceil((spec.memory or 0) / memory_shares),
            "environment_header": saved_environment.HEADER,
            "public_variables": sorted(environment_for_job().keys() & saved_environment.PUBLIC),
        }

    def read_directives(self, script: str, site: Config) -> list[Directive]:
        return directives.read(script, site)

    def default_directives(self, site: Config) -> list[Directive]:
        return directives.defaults(site)

    def check_directives(
        self, spec: JobSpec, site: Config, wanted: list[Directive], merged: list[Directive]
    ) -> None:
        """Refuses a `-pe` whose slots would multiply the GPUs or the memory."""
        planned = [each.value for each in in_effect(wanted, "cpus")]
        other = [each for each in in_effect(merged, "cpus") if each.value not in planned]
        asked = {site.complex: spec.gpus, "mem_free": spec.memory}
        if not other or not any(asked.values()) or not cell.master_name():
            return
        kinds = _counted_per(spec, site.complex)
        if multiplied := [name for name in asked if asked[name] and kinds.get(name) == PER_SLOT]:
            raise RequestError(
                f"`{other[0].text}`, from a directive, a template or sge_request, would multiply "
                f"{' and '.join(multiplied)} by its slots",
                "ask for them with --cpus and --pe instead",
            )

    def save_environment(self, spec: JobSpec, is_rendered: bool) -> str:
        log_folder = os.path.dirname(files.absolute(spec.log_pattern))
        return saved_environment.save(environment_for_job(), log_folder, is_rendered)

    def variables_against(self, script: str) -> set[str]:
        # A template of the user's own may pass variables with -V.
        is_saved = "\n#$ -ac gpuclaim=" in script
        return saved_environment.hidden_from_qsub() if is_saved else set()

    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        return [f"-l {name}={value}" for name, value in resources.requests(spec, site).items()]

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
        if re.search(rf"({'|'.join(resources.ATTRIBUTES)})[=)]", reasons):
            reasons += (
                ". A host with several models offers no model, and only its least memory and "
                "capability, until an admin runs `gpuclaim install sge --queue-per-model`"
            )
        return f"no host can ever give {spec.describe_gpus()}: {reasons}"

    def submit_command(self, wait: bool) -> list[str]:
        # With `-b y` among the user's defaults, qsub would not read the script.
        return ["qsub", "-terse", "-b", "n", *(["-sync", "y"] if wait else [])]

    def follow(self, submission: SubmittedJob, spec: JobSpec, wait: bool) -> Watch:
        if spec.nodes > 1 and spec.requeue:  # Its tasks are only its runs.
            submission = submission._replace(tasks=())
        if not wait:
            return SgeWatch(submission.job, submission.tasks, spec.limit, time.time())
        return SyncWatch(submission, spec.limit)

    def watch(self, job: str) -> Watch:
        return SgeWatch(job)

    def watch_again(self, submission: Submission) -> Watch:
        tasks = submission.task_numbers
        return SgeWatch(submission.id, tasks, submission.time_limit, submission.submitted)

    def cluster(self) -> str:
        return cell.identity()

    def my_jobs(self) -> list[ListedJob]:
        return job_states.my_jobs(config.load_leniently()[0].complex)

    def variables_of_enclosing_job(self) -> set[str]:
        is_in_job = "JOB_ID" in os.environ and "SGE_TASK_ID" in os.environ
        return environment.matching(_OF_A_JOB.split()) if is_in_job else set()

    def job_named(self, name: str) -> str | None:
        return job_states.find(name)

    def array_limit(self) -> int:
        if qconf.is_denied():
            return trial_jobs.array_limit()
        return int(qconf.show("-sconf").get("max_aj_tasks", 0)) or MAX_TASK

    def after(self, job: str) -> str:
        return f"-hold_jid {job}"

    def on_this_host(self) -> list[str]:
        return [f"-l hostname={os.uname().nodename}"]


def _counted_per(spec: JobSpec, gpu_complex: str) -> dict[str, str | None]:
    """Returns how each resource is counted. PER_SLOT multiplies a request by the job's slots."""
    must_ask = spec.gpus and not spec.consumable
    kinds: dict[str, str | None] = {}
    try:
        if not qconf.is_denied():
            kinds = {each.name: each.counted_per for each in qconf.complexes().values()}
        elif must_ask or spec.memory:
            kinds = trial_jobs.counted_per(["mem_free", *([gpu_complex] if must_ask else [])])
    except SchedulerError as error:
        if must_ask:
            raise RequestError(
                f"consumable: say whether {gpu_complex} is counted per 'job' or per 'slot', "
                f"since Grid Engine cannot be asked ({error})"
            ) from None
    return {**kinds, gpu_complex: spec.consumable} if spec.consumable else kinds


def _why_no_queue(script: str) -> str | None:
    """Returns Grid Engine's first reasons, if the job could not run even on an empty cluster."""
    directives = "".join(line for line in script.splitlines(keepends=True) if line.startswith("#"))
    with tempfile.NamedTemporaryFile() as file:
        file.write(os.fsencode(directives))
        file.flush()
        objections = trial_jobs.verify("-b", "n", file.name)
    if objections is None:
        return None
    reasons = list(dict.fromkeys(re.findall(r"cannot run (.*)", objections)))
    return "; ".join(f"not {reason}" for reason in reasons[:_MOST_REASONS]) or "no queue fits it"
