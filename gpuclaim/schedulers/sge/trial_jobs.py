"""Learns what qconf would tell, on a host where that is denied. Each question uses up a job id."""

import contextlib
import re
from collections.abc import Sequence

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import client, environment
from gpuclaim.schedulers.job_spec import MAX_TASK
from gpuclaim.schedulers.sge import qstat_xml, request, saved_environment

_NO_JOB = ("-N", "gpuclaim-trial", "-o", "/dev/null", "-j", "y", "-m", "n", "-b", "y", "true")
# The user's defaults in .sge_request apply to these jobs too, and may have `-now y`.
_HELD = ("qsub", "-terse", "-h", "-now", "n")
_MOST_SLOTS = 1024


def _variables() -> dict[str, str]:
    return environment.without(saved_environment.hidden_from_qsub())


def verify(*arguments: str) -> str | None:
    """Returns qsub's objections to a job, or None if that could run on an empty cluster."""
    done = commands.run([*_HELD, "-w", "v", *arguments], _variables())
    if job := re.match(r"[0-9]+(?=[.\s])", done.stdout):  # A site's JSV may undo `-w v`.
        commands.run(["qdel", job[0]])
    return done.stderr if done.returncode else None


def counted_per(names: Sequence[str]) -> dict[str, str | None]:
    """Returns how each resource is counted, such as PER_SLOT. A held job's record tells that."""
    wishes = [word for name in names for word in ("-l", f"{name}=1")]
    with contextlib.ExitStack() as cleanup:
        # No option undoes a default of `-sync y`, so qsub may not end.
        command = [*_HELD, "-w", "n", *wishes, *_NO_JOB]
        job = client.start_submission(command, cleanup, environment=_variables()).job
        cleanup.callback(commands.run, ["qdel", job])
        shown = qstat_xml.decode(commands.output("qstat", "-j", job, "-xml")).requests
    if missing := set(names) - {each.name for each in shown}:
        raise SchedulerError(f"{', '.join(missing)} is only a shortcut; set `complex` to its name")
    return {each.name: request.COUNTED_PER.get(each.consumable.lower()) for each in shown}


def parallel_environments() -> list[str]:
    """Returns their names, which Grid Engine gives as it refuses a job too large for any."""
    objections = verify("-pe", "*", "9999999", *_NO_JOB) or ""
    return list(dict.fromkeys(re.findall(r'PE "([^"]+)"', objections)))


def allows(name: str, slots: str, instance: str = "*") -> bool:
    """Whether a job could have that many slots in the parallel environment, or that range."""
    return verify("-pe", name, slots, "-q", instance, *_NO_JOB) is None


def slots_per_host(name: str, instance: str) -> int | None:
    """Returns how many slots the environment gives there, or None if that is not fixed."""
    low, high = 1, _MOST_SLOTS
    if allows(name, "1", instance):
        high = 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if allows(name, f"1-{middle}", instance) else (middle + 1, high)
    return low if low < _MOST_SLOTS and not allows(name, f"{low + 1}-", instance) else None


def array_limit() -> int:
    limit = re.search(r"more than ([0-9]+) tasks", verify("-t", f"1-{MAX_TASK}", *_NO_JOB) or "")
    return int(limit[1]) if limit else MAX_TASK
