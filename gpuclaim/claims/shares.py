"""What the owner of a share is told of it. A share is a booking, and nothing fences it in."""

from collections.abc import Callable, Mapping

from gpuclaim.base.units import MIB
from gpuclaim.claims.record import AnyClaim, Part
from gpuclaim.claims.usage import Usage

VARIABLE = "GPUCLAIM_SHARE_MIB"
# JAX and TensorFlow would take most of the GPU at once. Their limits are left alone, and so is
# PyTorch's: some versions fail on a setting that others need.
_TAKE_MEMORY_AS_NEEDED = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
FRAMEWORK_VARIABLES = tuple(_TAKE_MEMORY_AS_NEEDED)


def of(claim: AnyClaim) -> list[Part]:
    return [part for part in claim.parts if not part.profile]


def variables(claim: AnyClaim, is_set: Callable[[str], bool]) -> dict[str, str]:
    """Returns the claim's variables as to shares. A framework's that `is_set` already stays."""
    if not (shares := of(claim)):
        # A job may have brought the variable along from the one that submitted it.
        return {VARIABLE: ""} if not claim.parents and is_set(VARIABLE) else {}
    mib = min((share.memory or 0) // MIB for share in shares)
    asked = {name: value for name, value in _TAKE_MEMORY_AS_NEEDED.items() if not is_set(name)}
    return {VARIABLE: str(mib or ""), **asked}


def set_for_frameworks(environment: Mapping[str, str]) -> list[str]:
    """Returns the names of the frameworks' variables that a share has set there."""
    same = [n for n, value in _TAKE_MEMORY_AS_NEEDED.items() if environment.get(n) == value]
    return same if environment.get(VARIABLE) else []


def is_over(share: Part, used_mib: float | None) -> bool | None:
    """Whether so much memory is more than the share. None if either is unknown."""
    return None if share.memory is None or used_mib is None else used_mib > share.memory // MIB


def describe_overrun(share: Part, used_mib: float | None) -> str:
    return (
        f"{used_mib:.0f} MiB of GPU memory, more than its share of {(share.memory or 0) // MIB} MiB"
    )


def overruns(claim: AnyClaim, usage: Mapping[str, Usage]) -> list[str]:
    """Words the peak of each share that the claim has overrun."""
    peaks = ((share, usage.get(share.uuid, Usage()).peak_memory_mib) for share in of(claim))
    return [describe_overrun(share, peak) for share, peak in peaks if is_over(share, peak)]
