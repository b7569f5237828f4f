"""What qselect and qhost tell of queues and hosts. Unlike qconf, they work on any submit host."""

import re

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import resources


def instances(pattern: str, *filters: str) -> list[tuple[str, str]]:
    """Returns each matching queue instance's queue and host. `filters` are options of qselect."""
    done = commands.run(["qselect", "-q", pattern, *filters])
    # It also fails when nothing matches.
    if re.search("denied|commlib|unable to", done.stderr):
        raise SchedulerError(f"qselect failed: {' '.join(done.stderr.split())}")
    names = done.stdout.split()
    return [(name.partition("@")[0], name.partition("@")[2]) for name in names if "@" in name]


def hosts(pattern: str, *filters: str) -> list[str]:
    return list(dict.fromkeys(host for _, host in instances(pattern, *filters)))


def most_slots(hosts: list[str]) -> int:
    """Returns the slots of the largest of these hosts, in all its queues."""
    shown = commands.output("qhost", "-q", "-xml").split("<host name='")[1:]
    own = (text for text in shown if text.partition("'")[0] in hosts)
    return max((sum(map(int, re.findall(r"'slots'>([0-9]+)", text))) for text in own), default=0)


def states_of_jobs(queue: str = "") -> list[str]:
    """Returns the states of the jobs that are on any host, or only of those in the queue.

    qstat's list would depend on the filters in ~/.sge_qstat.
    """
    shown = commands.run(["qhost", "-j", "-xml"]).stdout
    jobs = (dict(re.findall(r"name='(\w+)'>([^<]*)<", job)) for job in shown.split("<job ")[1:])
    return [j["job_state"] for j in jobs if queue in ("", j["qinstance_name"].partition("@")[0])]


def with_gpus(config: Config) -> list[tuple[str, str]]:
    """Returns the instances in which a job could get a GPU, a slice or a share, were all idle."""
    named = re.findall(r"<resourcevalue name='(gpu_[^']+)'", commands.output("qhost", "-F", "-xml"))
    ours = [
        name
        for name in dict.fromkeys([config.complex, *named])
        if resources.consumable(name, config)
    ]
    return list(dict.fromkeys(each for name in ours for each in instances("*", "-l", f"{name}=1")))
