"""Resource quota sets, in the form that `qconf -srqs` prints."""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.qconf import pairs, pairs_text

POOLS, QUEUE_TOTALS = "gpuclaim_pools", "gpuclaim_queues"
OURS = {
    POOLS: "Counts the GPUs of hosts whose queues differ. Written by gpuclaim install sge.",
    QUEUE_TOTALS: "Keeps the limits of queues whole. Written by gpuclaim install sge.",
}
"""The installer's own sets, with their descriptions."""
_FILTERS = ("name", "users", "projects", "pes", "queues", "hosts")


class Rule(NamedTuple):
    """One `limit` line. A job counts against the first rule of a set that it matches."""

    filters: dict[str, str]
    limits: dict[str, str]

    @staticmethod
    def parse(text: str) -> "Rule":
        *words, _, limits = text.split()
        return Rule(dict(zip(words[::2], words[1::2], strict=True)), pairs(limits))

    def __str__(self) -> str:
        filters = (f"{key} {self.filters[key]}" for key in _FILTERS if key in self.filters)
        return " ".join([*filters, "to", pairs_text(self.limits)])

    @property
    def subjects(self) -> tuple[str, ...]:
        """Its filters, but for that of queues, which the installer may extend."""
        return tuple(self.filters.get(key, "") for key in _FILTERS if key != "queues")

    @property
    def words(self) -> set[str]:
        """Its limits, and the queues that it names."""
        return {*pairs_text(self.limits).split(","), *self.names("queues")}

    def names(self, key: str) -> list[str]:
        """Returns a filter's entries. One that begins with "!" is an exception."""
        return list(filter(None, self.filters.get(key, "").strip("{}").split(",")))

    def is_for_each(self, key: str) -> bool:
        """Whether each user, say, has the limit for themselves."""
        return self.filters.get(key, "").startswith("{")

    def with_names(self, key: str, names: Iterable[str], for_each: bool) -> "Rule":
        text = ",".join(sorted(names, key=lambda name: name.startswith("!")))  # As qconf has it.
        return self._replace(filters={**self.filters, key: f"{{{text}}}" if for_each else text})

    def excepts_queue(self, queue: str) -> bool:
        exceptions = (name[1:] for name in self.names("queues") if name.startswith("!"))
        return any(fnmatch.fnmatchcase(queue, pattern) for pattern in exceptions)

    def covers_queue(self, queue: str) -> bool:
        wanted = [name for name in self.names("queues") if not name.startswith("!")] or ["*"]
        is_named = any(fnmatch.fnmatchcase(queue, pattern) for pattern in wanted)
        return is_named and not self.excepts_queue(queue)


class QuotaSet(NamedTuple):
    """A set, less its name."""

    description: str
    enabled: str
    rules: list[Rule]

    @property
    def is_enabled(self) -> bool:
        return self.enabled.upper() == "TRUE"

    def lines(self, name: str) -> list[str]:
        head = [f"name {name}", f"description {self.description}", f"enabled {self.enabled}"]
        return ["{", *head, *(f"limit {rule}" for rule in self.rules), "}"]


def read_all() -> dict[str, QuotaSet]:
    sets = {}
    for text in re.split(r"(?m)^\{\s*$", "\n".join(qconf.lines("-srqs")))[1:]:
        lines = re.findall(r"(?m)^\s*(\w+)\s+(.*?)\s*$", text)
        head, rules = dict(lines), [Rule.parse(rest) for key, rest in lines if key == "limit"]
        sets[head["name"]] = QuotaSet(head.get("description", "NONE"), head["enabled"], rules)
    return sets


def as_text(rules: Iterable[Rule]) -> str | None:
    """Returns the rules on one line, as the journal has them."""
    return "; ".join(map(str, rules)) or None


def from_text(text: str | None) -> list[Rule]:
    return list(map(Rule.parse, text.split("; "))) if text else []
