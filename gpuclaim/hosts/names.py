"""Turns what an admin types for some hosts into their names."""

import itertools
import re
from collections.abc import Iterable, Iterator

from gpuclaim import schedulers
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import short_host
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.slurm import hostlist

MAX_HOSTS = 1024
ALL = "@all"


def expand(
    lists: Iterable[str], scheduler: str | None = None, also_in_all: Iterable[str] = ()
) -> list[str]:
    """Returns each host once, from lists such as "node[1-4],@gpu".

    @NAME is a host group or a partition. @all is every host with GPUs, unless it is one of those.
    """
    each = (_hosts(word, scheduler, also_in_all if word == ALL else ()) for word in split(lists))
    found = itertools.chain.from_iterable(each)
    hosts = list(itertools.islice(found, MAX_HOSTS + 1))
    check(hosts)
    return list(dict.fromkeys(hosts))


def split(lists: Iterable[str]) -> list[str]:
    """Splits the lists at each comma that is not within a range."""
    return [word.strip() for text in lists for word in re.split(r",(?![0-9,-]*\])", text)]


def check(hosts: list[str]) -> None:
    """Raises RequestError if there are too many, or ssh could take one for anything but a host."""
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise RequestError(f"name from 1 to {MAX_HOSTS} hosts")
    for host in hosts:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", host, re.ASCII):
            raise RequestError(f"{host!r} is not a host's name")


def _hosts(word: str, scheduler: str | None, more: Iterable[str]) -> Iterator[str]:
    if re.fullmatch(r"@\w[\w.-]*", word, re.ASCII):
        return iter(_members(word[1:], scheduler, more))
    is_range = re.fullmatch(r"(?:[\w.@-]|\[[0-9,-]+\]){1,255}", word)
    return hostlist.expand(word) if is_range else iter([word])


def _members(group: str, scheduler: str | None, more: Iterable[str]) -> list[str]:
    client = schedulers.client_for(scheduler)
    if not isinstance(client, BatchClient):
        raise RequestError(f"@{group} needs a scheduler, and none is set up here; name the hosts")
    hosts = client.hosts_in(group) or (client.gpu_hosts() if group == "all" else [])
    known = set(map(short_host, hosts))
    hosts += {short_host(host): host for host in more if short_host(host) not in known}.values()
    if hosts:
        return hosts
    remedy = "none offers GPUs yet, so name them" if group == "all" else ""
    raise RequestError(f"{client.title} has no hosts in @{group}", remedy)
