"""What Slurm's controller knows of each node's GPUs: their types, their jobs, and any drain."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.availability import CLAIMED, FREE, UNAVAILABLE
from gpuclaim.config import Config
from gpuclaim.schedulers.client import parse_time
from gpuclaim.schedulers.slurm import gres, hostlist, programs
from gpuclaim.schedulers.slurm.controller import GRANT_LINE
from gpuclaim.schedulers.slurm.gres import Gres
from gpuclaim.status.schema import SILENT, ClaimEntry, GpuEntry, RemoteStatus

_FIELDS = "NodeList:|,NodeHost:|,StateComplete:|,Gres:|,GresUsed:|,Reason:"
_SHARED = ("shard", "mps")
_UNKNOWN = """
    uuid bus_id compute_capability memory_total_mib memory_used_mib memory_free_mib
    utilization_percent power_watts temperature_celsius advice unhealthy idle_seconds processes
""".split()


class _Grant(NamedTuple):
    claim: ClaimEntry
    resource: Gres


def read(settings: Config, deadline: Deadline) -> list[RemoteStatus]:
    """Asks once for all the nodes, and once for all the jobs."""
    nodes = programs.output("sinfo", "-haN", f"--Format={_FIELDS}", deadline=deadline)
    jobs = programs.output("scontrol", "-ad", "show", "job", deadline=deadline)
    return parse(nodes, jobs, settings)


def parse(nodes: str, jobs: str, settings: Config) -> list[RemoteStatus]:
    grants, hosts = defaultdict(list), {}
    for node, grant in _grants(jobs):
        grants[node].append(grant)
    name = settings.slurm_gres or "gpu"
    for row in (line.split("|", 5) for line in nodes.splitlines() if line.count("|") >= 5):
        node, host, state, offered, used, reason = (field.strip() for field in row)
        if node in hosts or not (types := gres.types_of(name, gres.parse(offered))):
            continue
        status: RemoteStatus = {"host": host, "gpus": [], "queue": [], "error": None}
        if re.search(r"not_responding|\*|unknown", state) and "powered_down" not in state:
            status["error"] = f"{SILENT}: Slurm does not hear from it"
        else:
            is_out = re.search(r"\b(down|drain|drng|fail|inval|maint)", state)
            why = f"Slurm has the node as {state}: {reason}" if is_out else None
            status["gpus"] = _gpus(
                name, types, grants[node], gres.parse(used.replace(":(null)", "")), why
            )
        hosts[node] = status
    return [{**status, "source": "slurm"} for status in hosts.values()]


def _grants(jobs: str) -> Iterator[tuple[str, _Grant]]:
    for job in re.split(r"(?m)^(?=JobId=)", jobs):
        state = re.search(r"(?m)^   JobState=(RUNNING|SUSPENDED|COMPLETING|CONFIGURING)\b", job)
        if not (state and (head := re.match(r"JobId=([0-9]+)( Array\S+ Array\S+)?", job))):
            continue
        user = re.search(r"(?m)^   UserId=([^(\s]+)", job)
        began = parse_time("".join(re.findall(r"(?m)^   StartTime=(\S+)", job)[:1]))
        claim: ClaimEntry = {
            "scheduler": "slurm",
            "job": head[1],
            "pid": None,
            "command": None,
            "user": user[1] if user else None,
            "age_seconds": max(0, int(time.time() - began)) if began else None,
            "shared": False,
            "nested": False,
        }
        if head[2]:
            claim["shown_as"] = "_".join(re.findall(r"=(\S+)", head[2]))
        for nodes, listed in re.findall(GRANT_LINE, job):
            for resource in gres.parse(listed):
                own: ClaimEntry = {**claim, "shared": resource.name in _SHARED}
                yield from ((node, _Grant(own, resource)) for node in hostlist.expand(nodes))


def _gpus(
    name: str, types: list[str], grants: list[_Grant], used: list[Gres], why_out: str | None
) -> list[GpuEntry]:
    """Returns the node's GPUs, in Slurm's order. Jobs that are hidden from this user have some."""
    claims: dict[int, list[ClaimEntry]] = defaultdict(list)

    def of_type(resource: Gres) -> list[int]:
        return [n for n, kind in enumerate(types) if resource.type in ("", kind)]

    def places(resource: Gres, count: int) -> Sequence[int]:
        """A GRES that Slurm only counts has no places, so it is given the next of its type."""
        vacant = [n for n in of_type(resource) if n not in claims and resource.name == name]
        return resource.numbers or vacant[: max(0, count)]

    for claim, resource in (each for each in grants if each.resource.name in (name, *_SHARED)):
        for place in places(resource, resource.amount):
            claims[place].append(claim)
    for resource in (each for each in used if each.name in (name, *_SHARED)):
        shown = (claims.get(n) for n in of_type(resource))
        whole = sum(bool(each and not each[0]["shared"]) for each in shown)
        for place in places(resource, resource.amount - whole):
            claims.setdefault(place, [])
    return [_gpu(n, kind, claims.get(n), why_out) for n, kind in enumerate(types)]


def _gpu(index: int, kind: str, claims: list[ClaimEntry] | None, why_out: str | None) -> GpuEntry:
    first = claims[0] if claims else None
    names = (f"job {each.get('shown_as') or each['job']} ({each['user']})" for each in claims or ())
    taken = f"claimed by {' and '.join(names) or 'a job that Slurm does not show you'}"
    return {
        **dict.fromkeys(_UNKNOWN),  # type: ignore[typeddict-item]
        "index": index,
        "model": kind or None,
        "short_model": kind or None,
        "state": UNAVAILABLE if why_out else FREE if claims is None else CLAIMED,
        "reason": why_out or (None if claims is None else taken),
        "warnings": [],
        "job": first and first["job"],
        "user": first and first["user"],
        "age_seconds": first and first["age_seconds"],
        "idle": False,
        "intruders": [],
        "claims": claims or [],
    }
