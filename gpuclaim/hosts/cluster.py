"""The status of a cluster's hosts, from its scheduler if that has it, and otherwise over ssh."""

import contextlib
import time
from collections.abc import Sequence

from gpuclaim import config, schedulers
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import printable, short_host
from gpuclaim.base.units import format_duration, parse_duration
from gpuclaim.hosts import names, remote, slurm_view
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.sge import published
from gpuclaim.status import publishing
from gpuclaim.status.schema import SILENT, RemoteStatus

_TOO_OLD = 600
Known = dict[str, RemoteStatus | None]
"""Each GPU host's status, or None if only the host itself can tell."""


def survey(lists: Sequence[str], timeout: str, only_ssh: bool) -> list[RemoteStatus]:
    """Asks the scheduler about groups. A host that is named is asked itself, if ssh works."""
    words, seconds = names.split(lists), checked("timeout", parse_duration, timeout)
    if only_ssh:
        return remote.survey(names.expand(lists), timeout)
    if not all(word.startswith("@") for word in words):
        return _ssh_first(names.expand(lists), timeout, seconds)
    known = _from_scheduler(seconds)
    hosts = list(known) if words == [names.ALL] and known else names.expand(lists)
    by_name = {short_host(host): status for host, status in known.items()}
    others = [host for host in hosts if not by_name.get(short_host(host))]
    asked = dict(zip(others, remote.survey(others, timeout), strict=True)) if others else {}
    return [by_name.get(short_host(host)) or asked[host] for host in hosts]


def _ssh_first(hosts: list[str], timeout: str, seconds: float) -> list[RemoteStatus]:
    answers, by_name = remote.survey(hosts, timeout), {}
    if any(answer["error"] for answer in answers):
        with contextlib.suppress(GpuClaimError):
            found = _from_scheduler(seconds).items()
            by_name = {short_host(host): each for host, each in found if each and each["gpus"]}
    return [by_name.get(short_host(a["host"]), a) if a["error"] else a for a in answers]


def _from_scheduler(seconds: float) -> Known:
    if not isinstance(client := schedulers.client_for(None), BatchClient):
        return {}
    settings, deadline = config.load_leniently()[0], Deadline(seconds)
    if client.name == "slurm":
        return {each["host"]: each for each in slurm_view.read(settings, deadline)}
    hosts = published.read(settings.complex, deadline)
    is_clear = all(host.has_gpus for host in hosts.values())
    offering = set() if is_clear else set(map(short_host, client.gpu_hosts()))
    return {
        name: of_published(name, host)
        for name, host in hosts.items()
        if host.has_gpus or short_host(name) in offering
    }


def of_published(name: str, host: published.Host) -> RemoteStatus | None:
    """Returns what the host's sensor has last reported, with its ages as of now."""

    def without_gpus(error: str) -> RemoteStatus:
        return {"host": name, "gpus": [], "queue": [], "error": error, "source": "sensor"}

    if not host.is_up:
        return without_gpus(f"{SILENT}: qmaster does not hear from its execd")
    if not (publication := publishing.unpack(host)):
        return None
    if (age := max(0, int(time.time() - publication.time))) > _TOO_OLD:
        return without_gpus(f"{SILENT}: its sensor last looked {format_duration(age)} ago")
    if not (status := publication.status):
        return without_gpus(printable(publication.error or "its sensor has no figures"))
    for device in publishing.devices(status):
        for entry in (device, *device["claims"]):
            if entry["age_seconds"] is not None:
                entry["age_seconds"] += age
    return {**status, "host": name, "age_seconds": age, "error": None, "source": "sensor"}
