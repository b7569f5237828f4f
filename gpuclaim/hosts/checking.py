"""Verifies the GPUs for a run across hosts, and ranks them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from gpuclaim.base.checks import checked, optional, words
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import printable
from gpuclaim.base.units import MIB, format_size, parse_capability, parse_memory
from gpuclaim.claims.need import lack_of_capability
from gpuclaim.hosts import names, remote
from gpuclaim.node.names import parse_names
from gpuclaim.status.schema import GpuEntry


@dataclass(frozen=True)
class Rank:
    """A GPU's place in a run across hosts."""

    rank: int
    host: str
    index: int
    uuid: str | None


@dataclass(frozen=True)
class Check:
    """The result of `check`."""

    ranks: tuple[Rank, ...]
    """The GPUs that passed: by host in the order given, then by index."""
    shortfalls: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.shortfalls

    @property
    def world_size(self) -> int:
        return len(self.ranks)


def check(
    targets: Sequence[str],
    *,
    min_memory: int | str | None = None,
    min_capability: float | str | None = None,
    timeout: float | str = 20,
) -> Check:
    """Checks that the GPUs work, have `min_memory` free and `min_capability`, and ranks them.

    Each target is a host ("a", for all its GPUs) or a host with indices ("b:0,2" or "b:0-3").
    A group such as "@gpu" or a range such as "node[1-4]" may stand for the host.
    """
    needed = checked("min_memory", parse_memory, min_memory or 0)
    least = optional("min_capability", parse_capability, min_capability)
    parsed = map(_parse_target, checked("targets", words, targets))
    wanted = [(host, indices) for listed, indices in parsed for host in names.expand([listed])]
    ranks: list[Rank] = []
    shortfalls = []
    answers = remote.survey([host for host, _ in wanted], timeout)
    for (host, indices), answer in zip(wanted, answers, strict=True):
        gpus = {gpu["index"]: gpu for gpu in answer["gpus"]}
        if not gpus:
            shortfalls.append(f"{host}: {answer['error'] or 'it has no GPU'}")
            continue
        for index in sorted(indices or gpus):
            if problem := _shortfall(gpus.get(index), needed, least):
                shortfalls.append(printable(f"{host}: GPU {index}: {problem}"))
            else:
                ranks.append(Rank(len(ranks), host, index, gpus[index]["uuid"]))
    return Check(tuple(ranks), tuple(shortfalls))


def _parse_target(target: str) -> tuple[str, list[int]]:
    host, colon, listed = target.partition(":")
    if not colon or listed == "all":
        return host, []
    try:
        indices = list(map(int, parse_names([listed])))
    except ValueError:
        raise RequestError(f"{target!r} is not HOST or HOST:INDEX,INDEX or HOST:0-3") from None
    if len(set(indices)) < len(indices):
        raise RequestError(f"{target!r} names a GPU twice")
    return host, indices


def _shortfall(gpu: GpuEntry | None, needed: int, least: tuple[int, int] | None) -> str | None:
    """Says why the GPU fails the check, or returns None if it passes."""
    if gpu is None:
        return "there is no such GPU"
    if gpu["state"] == "unavailable":
        return str(gpu["reason"])
    if lack := lack_of_capability(_capability(gpu), least):
        return lack
    if (free := gpu["memory_free_mib"]) is None:
        return "its free memory is unknown" if needed else None
    if free * MIB < needed:
        return f"{format_size(free * MIB)} is free, and {format_size(needed)} is needed"
    return None


def _capability(gpu: GpuEntry) -> tuple[int, int] | None:
    with contextlib.suppress(ValueError):
        return parse_capability(gpu.get("compute_capability"))
    return None
