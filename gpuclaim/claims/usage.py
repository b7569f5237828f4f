"""What a holder has measured. It runs as the job's owner, so only bounded numbers are taken."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from gpuclaim.base.text import counted
from gpuclaim.base.units import MIB, format_duration, format_size
from gpuclaim.claims.record import AnyClaim

_MOST_MIB, _MOST_WATTS = 1 << 24, 10_000


class Usage(NamedTuple):
    """How one GPU has been used under a claim. None means unknown."""

    sampled_seconds: float | None = None
    utilization_percent: float | None = None
    peak_memory_mib: float | None = None
    energy_joules: float | None = None
    idle_seconds: float | None = None
    """For how long, up to the last sample, the GPU has done nothing."""


def decode(content: bytes, claim: AnyClaim, now: float) -> dict[str, Usage]:
    """Returns the usage of each of the claim's GPUs. A missing or impossible figure is None."""
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        stored = None
    seconds = max(0.0, now - (claim.created or now)) + 1
    limits = (seconds, 100, _MOST_MIB, _MOST_WATTS * seconds, seconds)
    return {uuid: _bounded(_field(stored, uuid), limits) for uuid in claim.uuids}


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


def _field(stored: object, key: str) -> Any:
    return stored.get(key) if isinstance(stored, dict) else None


def _bounded(figures: object, limits: tuple[float, ...]) -> Usage:
    values = (_field(figures, name) for name in Usage._fields)
    return Usage(
        *(
            round(value, 1) if type(value) in (int, float) and 0 <= value <= limit else None
            for value, limit in zip(values, limits, strict=True)
        )
    )
