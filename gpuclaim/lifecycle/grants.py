"""Checks the GPUs that a scheduler has chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.claims.availability import Rules, Standing, assess, explain
from gpuclaim.claims.record import Record
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.protocol import DRAIN, IGNORE, REFUSE, WARN, Grant


class Check(NamedTuple):
    gpus: list[Gpu]
    rivals: list[Record]
    """Claims that may not stand beside this one."""
    findings: list[tuple[Standing, str]]
    """Each GPU that is not in order, with what the site wants done about it."""

    @property
    def passes(self) -> bool:
        return not self.rivals and not self.calls_for(REFUSE, DRAIN)

    def calls_for(self, *actions: str) -> bool:
        return any(action in actions for _, action in self.findings)

    def explain(self, *actions: str) -> str:
        wanted = actions or (WARN, REFUSE, DRAIN)
        return explain(standing for standing, action in self.findings if action in wanted)


def check(grant: Grant, node: Sequence[Gpu], claims: Sequence[Record], rules: Rules) -> Check:
    gpus = grant.select(node)
    rivals: list[Record] = []
    findings = []
    for standing in assess(gpus, claims, rules):
        conflicting = [c for c in standing.claims if not (c.shared and grant.shared)]
        rivals += [claim for claim in conflicting if claim not in rivals]
        if standing.unfitness:
            findings.append((standing, grant.on_unhealthy))
        elif conflicting:
            findings.append((standing, REFUSE))
        elif standing.in_use and not standing.claims and grant.on_busy != IGNORE:
            findings.append((standing, grant.on_busy))
    return Check(gpus, rivals, findings)
