"""Extends the site's quotas to what gpuclaim adds: slices, shares and the copies of queues.

A rule with gpu=2 gets as many of each kind of slice or share as make two GPUs. The prolog then adds
them up, as gpuclaim/schedulers/sge/quota_sums.py describes.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.host_queues import amount
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.quota_sets import Rule
from gpuclaim.admin.sge.settings import ModelQueue, SiteQuota
from gpuclaim.base.errors import Problem
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import qconf, resources
from gpuclaim.schedulers.sge.resources import Offer


class SiteQuotas:
    """The plan for all the site's sets. `new_copies` has each planned copy's original."""

    def __init__(
        self,
        devices: Iterable[Offer],
        new_copies: Mapping[str, str],
        cell: Cell,
        config: Config,
        journal: Journal,
    ) -> None:
        self._cell, self._config, self._journal = cell, config, journal
        self._fractions = resources.fractions(devices, config)
        made = {s.queue: s.original for s in journal.entries if isinstance(s, ModelQueue)}
        self._copies: dict[str, list[str]] = {}
        for copy, original in {**made, **new_copies}.items():
            self._copies.setdefault(original, []).append(copy)
        self._settings = [SiteQuota(name) for name in cell.quotas if name not in quota_sets.OURS]
        self._planned = {each: list(self._extended(each)) for each in self._settings}

    def changes(self) -> list[Change]:
        planned = self._planned.items()
        return [Change(s, s.read(self._cell), quota_sets.as_text(rules)) for s, rules in planned]

    def summed(self) -> list[str]:
        """Returns SET/RULE for each rule that has limits of ours, which prologs must add up."""
        names = []
        for setting, rules in self._planned.items():
            sites = iter(quota_sets.from_text(self._journal.sites_value(setting, self._cell)))
            own = next(sites, None)
            for number, rule in enumerate(rules, 1):
                if own and rule.limits != own.limits:
                    names.append(f"{setting.name}/{rule.filters.get('name', number)}")
                if not SiteQuota.is_added(rule):  # An added rule comes before the one it copies.
                    own = next(sites, None)
        return names

    def escapes(self) -> Iterator[Problem]:
        """Names the rules that, as they are now, users can get round."""
        for setting in self._settings:
            if not self._is_enabled(setting):
                continue
            now = quota_sets.from_text(setting.read(self._cell))
            planned = self._planned[setting]
            if [rule.filters for rule in now] != [rule.filters for rule in planned]:
                yield Problem(f"jobs escape the quota {setting.name} in the queues for models")
            elif loose := dict.fromkeys(
                name
                for old, new in zip(now, planned, strict=True)
                for name, limit in new.limits.items()
                if name not in old.limits or amount(old.limits[name]) > amount(limit)
            ):
                yield Problem(f"jobs escape the quota {setting.name} with {' and '.join(loose)}")

    def obstacles(self) -> Iterator[Problem]:
        """Names the rules that cannot be extended."""
        for name, rule in self._gpu_rules():
            if missing := [part for part in self._fractions if part not in rule.limits]:
                yield Problem(
                    f"the quota {name} has a formula for {self._config.complex}, so it would not "
                    f"hold for {' and '.join(missing)}",
                    f"give that rule a limit for each, with `qconf -mrqs {name}`",
                )

    def unsummed(self) -> Iterator[Problem]:
        """Names the rules that qquota hides from the prolog."""
        for name, rule in self._gpu_rules() if self._fractions else ():
            if "!*" in (*rule.names("projects"), *rule.names("pes")):
                remedy = "put a rule for `*` before it, in place of its `!*`"
            elif not rule.is_for_each("users") and self._has_unix_groups(rule.names("users")):
                remedy = "list its users by name, not by Unix group"
            else:
                continue
            cause = f"the quota {name} limits GPUs, slices and shares each alone, but not their sum"
            yield Problem(cause, remedy)

    def _has_unix_groups(self, users: Collection[str]) -> bool:
        lists = (name[1:] for name in users if name.startswith("@"))
        return any("@" in qconf.show("-su", name).get("entries", "") for name in lists)

    def _is_enabled(self, setting: SiteQuota) -> bool:
        return self._cell.quotas[setting.name].is_enabled

    def _gpu_rules(self) -> Iterator[tuple[str, Rule]]:
        for setting in filter(self._is_enabled, self._settings):
            rules = self._planned[setting]
            yield from ((setting.name, r) for r in rules if self._gpu_limit(r) is not None)

    def _gpu_limit(self, rule: Rule) -> str | None:
        entry = self._cell.complexes.get(self._config.complex)
        names = (entry.name, entry.shortcut) if entry else ()
        return next((rule.limits[name] for name in names if name in rule.limits), None)

    def _extended(self, setting: SiteQuota) -> Iterator[Rule]:
        """Yields the site's rules as they are to be. Limits for kinds on other hosts stay."""
        now = quota_sets.from_text(setting.read(self._cell))
        now = [r for r in now if not SiteQuota.is_added(r)]
        sites = quota_sets.from_text(self._journal.sites_value(setting, self._cell))
        numbers = itertools.count(1)
        for present, rule in zip(now, sites, strict=True):
            gpus, limits = self._gpu_limit(rule), dict(rule.limits)
            if gpus and "$" not in gpus:
                parts = {**present.limits, **resources.parts_within(amount(gpus), self._fractions)}
                limits.update({name: n for name, n in parts.items() if name not in rule.limits})
            yield from self._with_copies(rule._replace(limits=limits), numbers)

    def _with_copies(self, rule: Rule, numbers: Iterator[int]) -> Iterator[Rule]:
        """Yields the rule so that it treats each queue's copies as it does the queue."""
        names, for_each = rule.names("queues"), rule.is_for_each("queues")
        for original, copies in self._copies.items() if names else ():
            if not rule.covers_queue(original):
                is_for_all = all(name == "*" or name.startswith("!") for name in names)
                names += [f"!{copy}" for copy in copies if is_for_all and rule.covers_queue(copy)]
            elif for_each:  # Each copy would have the whole limit again.
                name = f"{SiteQuota.ADDED}{next(numbers)}"
                named = rule._replace(filters={**rule.filters, "name": name})
                yield named.with_names("queues", [original, *copies], for_each=False)
            else:
                names += [c for c in copies if not (rule.covers_queue(c) or rule.excepts_queue(c))]
        yield rule.with_names("queues", names, for_each) if names else rule
