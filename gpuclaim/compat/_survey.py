"""A look at the GPUs that this process could claim."""

from gpuclaim.claims.availability import FREE
from gpuclaim.user_claims.claimant import within_reach

standings = within_reach


def free_indices() -> list[int]:
    return [status.gpu.number for status in within_reach() if status.state == FREE]
