"""A look at the GPUs that this process could claim."""

from gpuclaim.claims.availability import FREE, Standing
from gpuclaim.local.claimant import Claimant
from gpuclaim.local.request import Request


def standings() -> list[Standing]:
    with Claimant(Request(0)) as claimant:
        return claimant.survey()


def free_indices() -> list[int]:
    return [standing.gpu.number for standing in standings() if standing.state == FREE]
