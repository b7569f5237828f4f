"""What a holder has seen of others' processes on a claim's GPUs."""

import json
from typing import NamedTuple

from gpuclaim.base.text import printable
from gpuclaim.claims.record import AnyClaim

KEY = "intruders"
"""Where they are in the holder's file of usage."""
MOST = 16
"""How many are kept for one claim."""
_LONGEST_TEXT = 64


class Intrusion(NamedTuple):
    """One process on one GPU. What the holder could not find out is None."""

    uuid: str
    pid: int
    name: str | None
    user: str | None
    job: str | None
    seen_seconds: int = 0
    """From the first sample that showed it to the last."""

    def describe(self) -> str:
        """Returns text such as "pid 4242 (python, bob, job 7)"."""
        details = (self.name, self.user or "another user", self.job and f"job {self.job}")
        return printable(f"pid {self.pid} ({', '.join(filter(None, details))})")


def decode(content: bytes, claim: AnyClaim) -> list[Intrusion]:
    """Returns those that are well formed. The holder runs as the job's user, and may lie."""
    try:
        stored = [Intrusion(*fields) for fields in json.loads(content)[KEY][:MOST]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return [each for each in stored if each.uuid in claim.uuids and _is_bounded(each)]


def _is_bounded(intrusion: Intrusion) -> bool:
    numbers = (intrusion.pid, intrusion.seen_seconds)
    texts = (intrusion.name, intrusion.user, intrusion.job)
    return all(type(number) is int and 0 <= number < 1 << 31 for number in numbers) and all(
        text is None or (type(text) is str and len(text) <= _LONGEST_TEXT) for text in texts
    )
