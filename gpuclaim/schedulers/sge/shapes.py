"""Finds the parallel environment that gives a job its cores, on one node or on several."""

import contextlib
import grp
import os
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.sge import qconf, queues, trial_jobs

_USUAL = "smp"
_ON_ONE_HOST = "$pe_slots"


class Shape(NamedTuple):
    """A parallel environment, and the slots that it gives on each node."""

    name: str
    slots: int


def choose(job: JobSpec) -> Shape:
    """Finds the parallel environment, or raises a RequestError that says how to make one."""
    wanted = job.parallel_environment
    if job.nodes == 1 and (wanted or job.cpus == 1):
        return Shape(wanted, job.cpus)
    try:
        if qconf.is_denied():
            names = [wanted] if wanted else trial_jobs.parallel_environments()
            fitting = _shape_by_trial
        else:
            names, fitting = [wanted] if wanted else qconf.lines("-spl"), _shape_by_settings
        shapes = [shape for name in names if (shape := fitting(name, job))]
    except SchedulerError as error:
        if wanted or job.nodes == 1:  # qsub will say so if there is none of that name.
            return Shape(wanted or _USUAL, job.cpus)
        raise RequestError(
            f"parallel_environment: name one whose allocation_rule is the job's cpus, {job.cpus}, "
            f"since qconf cannot list them ({error})"
        ) from None
    if not shapes and job.nodes == job.fewest_cpus == 1:
        return Shape("", 1)
    if not shapes:
        raise RequestError(_how_to_make_one(job))
    return min(
        shapes, key=lambda s: (s.slots < job.cpus, abs(s.slots - job.cpus), s.name != _USUAL)
    )


def _shape_by_settings(name: str, job: JobSpec) -> Shape | None:
    """Returns the parallel environment's shape, if this user can run the job in it."""
    settings = qconf.show("-sp", name)
    rule = settings["allocation_rule"]
    if job.nodes == 1 and rule == _ON_ONE_HOST:
        rule = str(job.cpus)
    if not rule.isdecimal() or (job.nodes > 1 and settings["control_slaves"] != "TRUE"):
        return None
    if int(rule) < job.fewest_cpus or int(rule) * job.nodes > int(settings["slots"]):
        return None
    user = processes.user_name(os.getuid())
    # qselect heeds the queues' lists of users, but not the parallel environment's.
    allowed, barred = settings["user_lists"], settings["xuser_lists"]
    if _is_listed(user, barred) or not (allowed == "NONE" or _is_listed(user, allowed)):
        return None
    return Shape(name, int(rule)) if len(_instances(name, job)) >= job.nodes else None


def _shape_by_trial(name: str, job: JobSpec) -> Shape | None:
    """Returns the same without qconf. Only the prolog can then find `control_slaves` to be off."""
    if len(instances := _instances(name, job)) < job.nodes:
        return None
    if job.nodes == 1 and (name == _USUAL or _stays_on_one_host(name, job.cpus)):
        return Shape(name, job.cpus)
    slots = trial_jobs.slots_per_host(name, instances[0])
    return Shape(name, slots) if slots and slots >= job.fewest_cpus else None


def _stays_on_one_host(name: str, slots: int) -> bool:
    """Whether the environment gives that many slots, and never more than one host has."""
    too_many = queues.most_slots(hosts=queues.hosts("*", "-pe", name)) + 1
    return trial_jobs.allows(name, str(slots)) and not trial_jobs.allows(name, f"{too_many}-")


def _instances(name: str, job: JobSpec) -> list[str]:
    """Returns a queue instance for each host on which this user can have the environment."""
    user = processes.user_name(os.getuid())
    found = queues.instances(job.queue or "*", "-pe", name, "-U", user)
    return list({host: f"{queue}@{host}" for queue, host in found}.values())


def _is_listed(user: str, access_lists: str) -> bool:
    """Whether one of the lists names the user, or their primary group."""
    own = {user}
    with contextlib.suppress(KeyError):
        own.add(f"@{grp.getgrgid(os.getgid()).gr_name}")
    names = set(access_lists.replace(",", " ").split()) - {"NONE"}
    return any(own & set(qconf.show("-su", name)["entries"].split(",")) for name in names)


def _how_to_make_one(job: JobSpec) -> str:
    if job.nodes == 1:
        return (
            f"cpus: no parallel environment gives you {job.cpus} slots on one node. An admin makes "
            f"one with `qconf -ap {_USUAL}`, setting `allocation_rule {_ON_ONE_HOST}` and "
            f"`slots 9999`, and adds it to a queue with `qconf -aattr queue pe_list {_USUAL} QUEUE`"
        )
    name, wanted = f"per-node-{job.cpus}", job.parallel_environment
    subject = f"{wanted} does not give" if wanted else "there is none that gives"
    return (
        f"parallel_environment: {subject} you {job.nodes} nodes with {job.cpus} slots on each. "
        f"An admin makes one with `qconf -ap {name}`, setting `allocation_rule {job.cpus}`, "
        "`control_slaves TRUE` and `slots 9999`, and adds it to a queue of enough hosts with "
        f"`qconf -aattr queue pe_list {name} QUEUE`"
    )
