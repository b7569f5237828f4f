"""What a claim's monitor has measured and seen. A user can write that file, so all is bounded."""

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import MIB, format_duration, format_size
from gpuclaim.claims.faults import KINDS, VERDICTS, Fault
from gpuclaim.claims.record import AnyClaim

INTRUDERS, FAULTS, ENDED_AS_IDLE = "intruders", "faults", "ended_as_idle"
"""Keys in the monitor's file. Every other key is a UUID."""
MOST_INTRUDERS, MOST_FAULTS = 16, 64
_MOST_MIB, _MOST_WATTS, _LONGEST_TEXT, _LONGEST_CAUSE = 1 << 24, 10_000, 64, 200


class Usage(NamedTuple):
    """How one GPU has been used under a claim. None means unknown."""

    sampled_seconds: float | None = None
    utilization_percent: float | None = None
    peak_memory_mib: float | None = None
    energy_joules: float | None = None
    idle_seconds: float | None = None
    """For how long, up to the last sample, the GPU has done nothing."""


class IntruderRecord(NamedTuple):
    """One process on one GPU. What the monitor could not find out is None."""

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


def decode(content: bytes, claim: AnyClaim, now: float) -> dict[str, Usage]:
    """Returns the usage of each of the claim's GPUs. A missing or impossible figure is None."""
    seconds = max(0.0, now - (claim.created or now)) + 1
    limits = Usage(seconds, 100, _MOST_MIB, _MOST_WATTS * seconds, seconds)._asdict()

    def bounded(uuid: str) -> Usage:
        stored = _read(content, uuid, dict[str, int | float | None]) or {}
        known = {key: stored[key] for key in limits if stored.get(key) is not None}
        possible = ((key, n) for key, n in known.items() if 0 <= n <= limits[key])
        # A GPU that was hardly used must not seem unused.
        return Usage(**{key: round(n, 1) or round(n, 5) for key, n in possible})

    return {uuid: bounded(uuid) for uuid in claim.uuids}


def decode_intruders(content: bytes, claim: AnyClaim) -> list[IntruderRecord]:
    stored: list[IntruderRecord] = _read(content, INTRUDERS, list[IntruderRecord]) or []
    return [
        each
        for each in stored[:MOST_INTRUDERS]
        if each.uuid in claim.uuids
        and all(0 <= number < 1 << 31 for number in (each.pid, each.seen_seconds))
        and all(len(text or "") <= _LONGEST_TEXT for text in (each.name, each.user, each.job))
    ]


def decode_faults(content: bytes, claim: AnyClaim) -> list[Fault]:
    stored: list[Fault] = _read(content, FAULTS, list[Fault]) or []
    return [
        each
        for each in stored[:MOST_FAULTS]
        if each.uuid in claim.uuids
        and (each.kind in KINDS and each.blame in VERDICTS)
        and all(0 <= number < 1 << 40 for number in (each.time, each.xid or 0, each.times))
        and len(each.label + each.cause) <= _LONGEST_CAUSE
    ]


def decode_idle_end(content: bytes) -> int | None:
    """Returns for how many seconds the job had been idle, if the monitor is ending it for that."""
    seconds: int | None = _read(content, ENDED_AS_IDLE, int)
    return seconds


def summary(subject: str, usages: Collection[Usage], seconds: float) -> str:
    """Returns two lines on how the subject, such as "job 7", used its GPUs."""
    rates = [u.utilization_percent for u in usages if u.utilization_percent is not None]
    peaks = [u.peak_memory_mib for u in usages if u.peak_memory_mib is not None]
    energies = [u.energy_joules for u in usages if u.energy_joules is not None]
    rate = f"{sum(rates) / len(rates):.0f}%" if rates else "unknown"
    peak = format_size(int(max(peaks)) * MIB) if peaks else "unknown"
    energy = f"{sum(energies) / 3600:.1f} Wh" if energies else "unknown"
    return (
        f"gpuclaim: {subject} had {counted(len(usages), 'GPU')} for {format_duration(seconds)}\n"
        f"gpuclaim: mean utilisation {rate}, peak memory {peak}, energy {energy}"
    )


def _read(content: bytes, key: str, kind: Any) -> Any:
    """Returns one part of the monitor's file, or None if that is missing or damaged."""
    import msgspec  # It is slow to import, and a prolog seldom comes here.

    with contextlib.suppress(ValueError, KeyError, RecursionError, msgspec.DecodeError):
        part = msgspec.json.decode(content, type=dict[str, msgspec.Raw])[key]
        return msgspec.json.decode(part, type=kind)
    return None
