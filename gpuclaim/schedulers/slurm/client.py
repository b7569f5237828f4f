"""Submits and follows a user's Slurm jobs."""

import contextlib
import os
import re
import shutil
import time

from gpuclaim import config
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.client import BatchClient, ListedJob, SubmittedJob
from gpuclaim.schedulers.directives import Directive
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.job_spec import MAX_TASK, JobSpec
from gpuclaim.schedulers.liveness import daemons
from gpuclaim.schedulers.slurm import directives, gres, hostlist, kinds, programs, watch
from gpuclaim.schedulers.slurm.conf import usual_path
from gpuclaim.schedulers.slurm.watch import SlurmWatch
from gpuclaim.schedulers.watch import Watch

_DAY = 86_400
_OF_A_JOB = """
    CUDA_VISIBLE_DEVICES ENVIRONMENT GPU_DEVICE_ORDINAL PMI_* PMIX_* ROCR_VISIBLE_DEVICES SLURM_*
    SLURMD_* SRUN_DEBUG ZE_AFFINITY_MASK
"""
_OF_THE_USER = """
    SLURM_ACCOUNT SLURM_CLUSTERS SLURM_CONF SLURM_CONF_SERVER SLURM_JWT SLURM_MPI_TYPE
    SLURM_PARTITION SLURM_QOS SLURM_TIME_FORMAT
"""


class SlurmClient(BatchClient):
    """sbatch, squeue and scancel."""

    name, title, example = "slurm", "Slurm", "srun --gres=gpu:N"
    prefix = "#SBATCH"
    checks_success = True

    def is_set_up(self) -> bool:
        has_conf = "SLURM_CONF" in os.environ or os.path.exists(usual_path())
        return has_conf and bool(shutil.which("sbatch"))

    def may_be_set_up(self) -> bool:
        # Slurm may keep its configuration anywhere, and a login node is no place to run the job.
        # With a configuration, scontrol names the controller even if that is down.
        if not (shutil.which("sbatch") and shutil.which("scontrol")):
            return False
        return "Slurmctld" in programs.run("scontrol", "ping").stdout

    def gpu_hosts(self) -> list[str]:
        rows = map(str.split, programs.output("sinfo", "-haN", "--format=%n %G").splitlines())
        ours = {"gpu", config.load_leniently()[0].slurm_gres}
        offering = (host for host, listed in rows if ours & {g.name for g in gres.parse(listed)})
        return list(dict.fromkeys(offering))

    def former_gpu_hosts(self, since: float, until: float) -> dict[str, bool]:
        """A node that is under repair may be in no partition, or no longer in Slurm at all."""
        described = programs.output("scontrol", "-ao", "show", "nodes")
        nodes = re.findall(r"(?m)^NodeName=(\S+) .*? Gres=(\S+) .*?NodeHostName=(\S+)", described)
        hosts, ours = (
            {node: host for node, _, host in nodes},
            {"gpu", config.load_leniently()[0].slurm_gres},
        )
        present = (host for _, listed, host in nodes if ours & {g.name for g in gres.parse(listed)})
        used = (hosts.get(node, node) for node in _nodes_of_gpu_jobs(since, until))
        return dict.fromkeys(present, False) | dict.fromkeys(used, True)

    def queue_names(self) -> set[str]:
        return set(programs.output("sinfo", "-ha", "--format=%R").split())

    def project_names(self) -> set[str]:
        listed = programs.output("sacctmgr", "-nP", "show", "account", "format=account")
        return set(listed.splitlines())

    def hosts_in(self, group: str) -> list[str]:
        listed = programs.output("sinfo", "-hN", f"--partition={group}", "--format=%n")
        return list(dict.fromkeys(listed.split()))

    def template_variables(self, spec: JobSpec, site: Config) -> dict[str, object]:
        log = spec.log_pattern.replace("%", "%%").replace("{task}", "%a")
        return {"log": log.replace("{job}", "%A" if spec.array else "%j")}

    def gpu_options(self, spec: JobSpec, site: Config) -> list[str]:
        return kinds.request(spec, site)

    def read_directives(self, script: str, site: Config) -> list[Directive]:
        return directives.read(script, site)

    def default_directives(self, site: Config) -> list[Directive]:
        return directives.defaults(site)

    def finished(self, script: str) -> str:
        return directives.with_one_gres(script)

    def submit_command(self, wait: bool) -> list[str]:
        return ["sbatch", "--parsable"]

    def follow(self, submission: SubmittedJob, spec: JobSpec, wait: bool) -> Watch:
        return SlurmWatch(submission.job, spec.array or (), submission.cluster, time.time())

    def watch(self, job: str) -> Watch:
        return SlurmWatch(job)

    def watch_again(self, submission: Submission) -> Watch:
        tasks = submission.task_numbers
        return SlurmWatch(submission.id, tasks, submission.sent_to, submission.submitted)

    def cluster(self) -> str | None:
        with contextlib.suppress(SchedulerError):
            return programs.setting("ClusterName").strip()
        return None

    def my_jobs(self) -> list[ListedJob]:
        return watch.my_jobs(config.load_leniently()[0])

    def variables_of_enclosing_job(self) -> set[str]:
        if "SLURM_JOB_ID" not in os.environ:
            return set()
        return environment.matching(_OF_A_JOB.split()) - set(_OF_THE_USER.split())

    def variables_against(self, script: str) -> set[str]:
        return directives.variables_against(script)

    def job_named(self, name: str) -> str | None:
        found = programs.output("squeue", "-ah", f"--name={name}", "--format=%F")
        return next(iter(found.split()), None)

    def array_limit(self) -> int:
        settings = programs.configuration()
        # MaxArraySize bounds the index, and ours start at 1.
        limits = [int(size) - 1 for size in settings.get("MaxArraySize", ())]
        parameters = ",".join(settings.get("SchedulerParameters", ()))
        limits += map(int, re.findall(r"max_array_tasks=([0-9]+)", parameters))
        if (limit := min(limits, default=MAX_TASK)) < 1:
            raise SchedulerError("this Slurm takes no job arrays (MaxArraySize)")
        return limit

    def after(self, job: str) -> str:
        return f"--dependency=afterany:{job}"

    def on_this_host(self) -> list[str]:
        node = node_name()
        listed = programs.output("sinfo", "-haN", f"--nodes={node}", "--format=%P %a")
        partitions = re.findall(r"(?m)^(\S+) up$", listed)
        # A star marks the default partition.
        if not partitions or any(name.endswith("*") for name in partitions):
            return [f"--nodelist={node}"]
        return [f"--nodelist={node}", f"--partition={comma_list(partitions)}"]


def configured_name() -> str | None:
    """Returns the name that slurm.conf gives this host, if it has a line for it."""
    return next(iter(programs.output("scontrol", "show", "aliases").split()), None)


def running_slurmds() -> list[Process]:
    return daemons("slurmd")


def node_name() -> str:
    """Returns this node's name as Slurm knows it."""
    if name := configured_name():
        return name
    # A dynamic node goes by slurmd's -N, or else by its host's name.
    for slurmd in running_slurmds():
        if option := re.search(r"\0-[a-zA-Z]*N\0?([^\0]+)", slurmd.read("cmdline")):
            return option[1]
    return os.uname().nodename.partition(".")[0]


def _nodes_of_gpu_jobs(since: float, until: float) -> list[str]:
    """Only the accounts know, and only if they track gres/gpu."""
    start, end = (
        time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(min(max(moment, _DAY), time.time())))
        for moment in (since, until)
    )
    period = f"--starttime={start}", f"--endtime={end}"
    try:
        jobs = programs.output("sacct", "-aXnP", *period, "--format=NodeList,AllocTRES")
    except SchedulerError as error:
        if programs.has_no_accounts(error):
            return []
        raise
    used = set(re.findall(r"(?m)^(\S+)\|.*gres/(?:gpu|shard)", jobs))
    return sorted({node for nodes in used for node in hostlist.expand(nodes)})
