"""Reads generic resources (GRES), in each of the ways that Slurm's programs and files list them."""

import re
from typing import NamedTuple

from gpuclaim.schedulers.slurm import hostlist

_AMOUNT = "[0-9]+[KMGTP]?"


class Gres(NamedTuple):
    """So much of one resource, such as gpu:a100:2."""

    name: str
    type: str
    amount: int
    numbers: tuple[int, ...] = ()
    """In a job's grant, the devices' places in the node's list."""
    per_device: int = 0
    """How many shards such a device has, if Slurm says."""


def parse(text: str) -> list[Gres]:
    """Reads a list such as gpu:a100:2(IDX:0-1),shard(CNT:2K) or gres/gpu=2."""
    found = []
    for label, remark in re.findall(r"([^,()\s]+)((?:\([^()]*\))*)(?:,|$)", text.strip()):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", label))
        if counted := re.search(rf"\(CNT:({_AMOUNT})", remark):
            amount = counted[1]
        else:
            amount = rest.pop() if rest and re.fullmatch(_AMOUNT, rest[-1]) else "1"
        places = re.search(r"\(IDX:([0-9,-]+)\)", remark)
        numbers = tuple(map(int, hostlist.expand(f"[{places[1]}]"))) if places else ()
        # Newer releases show each device's shards, as in (0/4,3/4).
        shards = re.findall(r"[(,]([0-9]+|-)/([0-9]+)", remark)
        used = {n: int(of) for n, (count, of) in enumerate(shards) if count not in ("0", "-")}
        per_device = max(used.values(), default=0)
        kind = ":".join(word for word in rest if word != "no_consume")
        found.append(Gres(name, kind, _number(amount), numbers or tuple(used), per_device))
    return found


def types_of(name: str, listed: list[Gres]) -> list[str]:
    """Returns the type of each unit of that resource. It may be ""."""
    return [each.type for each in listed if each.name == name for _ in range(each.amount)]


def _number(amount: str) -> int:
    """Returns 2048 for "2K". Slurm shortens multiples of 1024."""
    digits = amount.rstrip("KMGTP")
    return int(digits) << 10 * " KMGTP".index(amount[len(digits) :] or " ")
