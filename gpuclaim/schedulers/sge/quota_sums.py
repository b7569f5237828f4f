"""Adds up a user's GPUs, slices and shares within a quota, which Grid Engine cannot.

The installer gives a rule that has gpu=1 the matching limits, such as gpu_share=4. Grid Engine
checks each alone. The prolog checks that the used parts of them all come to no more than one.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import OverQuotaError
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import resources
from gpuclaim.schedulers.sge.spool import Spool


class Use(NamedTuple):
    """How much of one limit is used, with the job that is starting."""

    quota: str
    rule: str
    users: tuple[str, ...]
    resource: str
    used: float
    limit: float


def check(
    spool: Spool,
    user: str,
    summed: Collection[str],
    config: Config,
    environment: Mapping[str, str],
    deadline: Deadline,
) -> None:
    """Raises OverQuotaError if the job exceeds one of the `summed` rules, or SchedulerError."""
    where = spool.own_queue
    scope = ["-P", spool.project, "-pe", spool.parallel_environment]
    scope += ["-q", where.queue, "-h", where.host]

    def ask(users: str) -> Iterator[Use]:
        command = ["qquota", "-xml", "-u", users, *scope]
        return parse(commands.output(*command, environment=environment, deadline=deadline))

    # Asked for one user, qquota misses the rules that name one of their Unix groups.
    own = {(use.quota, use.rule, use.users) for use in ask(user)}
    uses = [u for u in ask("*") if u.users == (user,) or (u.quota, u.rule, u.users) in own]
    if excess := first_excess(uses, summed, config):
        raise OverQuotaError(excess)


def parse(document: str) -> Iterator[Use]:
    """Reads what `qquota -xml` prints. It lists only the limits of which something is used."""
    for entry in document.split("<qquota_rule name='")[1:]:
        quota, _, rule = entry.partition("'")[0].partition("/")
        users = tuple(re.findall(r"<users>([^<]*)<", entry))
        pattern = r"resource='([^']*)' limit='([0-9.]+)[^']*' value='([0-9.]+)"
        for resource, limit, used in re.findall(pattern, entry):
            yield Use(quota, rule, users, resource, float(used), float(limit))


def first_excess(uses: Collection[Use], summed: Collection[str], config: Config) -> str | None:
    """Describes a rule whose limits, taken together, are exceeded. A set's first rule counts."""
    rules = {use.quota: use.rule for use in reversed(list(uses))}
    for quota, rule in rules.items():
        if quota not in summed and f"{quota}/{rule}" not in summed:
            continue
        own = (use for use in uses if (use.quota, use.rule) == (quota, rule) and use.limit)
        parts = {use.resource: use for use in own if resources.consumable(use.resource, config)}
        if len(parts) > 1 and sum(use.used / use.limit for use in parts.values()) > 1 + 1e-6:
            listed = " and ".join(f"{u.used:g} of {u.limit:g} {u.resource}" for u in parts.values())
            return f"the job would use {listed}, which together exceed the quota {quota}/{rule}"
    return None
