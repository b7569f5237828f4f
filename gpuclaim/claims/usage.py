"""What a holder has measured. It runs as the job's owner, so only bounded numbers are taken."""

import json
from typing import Any, NamedTuple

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
