"""The consumable by which jobs ask for GPUs: a new one, or one that the site has already."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpuclaim import config
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.offers import is_sites_own
from gpuclaim.admin.sge.settings import Capacity, ComplexEntry, ConfigKey
from gpuclaim.base.errors import ConfigError, RequestError
from gpuclaim.claims.availability import WHOLE
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import qconf, resources
from gpuclaim.schedulers.sge.cell import host_name
from gpuclaim.schedulers.sge.qconf import Complex

_COUNTING_TYPES = ("INT", "DOUBLE", "RSMAP")
_LIKE_GPUS = r"(?i)gpu|cuda|nvidia|tesla|card"
# The resources that Grid Engine defines itself, in any of its flavours.
_BUILT_IN = (
    r"[hsd]_(core|cpu|data|fsize|rss|rt|stack|vmem)|(np_)?load_(avg|short|medium|long)"
    r"|(mem|swap|virtual)_(free|total|used)|swap_(rate|rsvd)"
    r"|m_(core|socket|thread|numa_nodes|topology\w*|mem_\w+|cache_\w+)"
    r"|arch|calendar|cpu|display_win_gui|hostname|min_cpu_interval|num_proc|qname|rerun|seq_no"
    r"|slots|tmpdir"
)


def why_reserved(name: str, cell: Cell) -> str | None:
    """Says why no complex of this name or shortcut may count GPUs, or returns None."""
    if name.lower() in ("none", "all", "template", "global"):
        return f"Grid Engine gives {name} a meaning of its own"
    full_name = entry.name if (entry := cell.find_complex(name)) else name
    if re.fullmatch(_BUILT_IN, full_name):
        subject = name if name == full_name else f"{name} stands for {full_name}, which"
        return f"{subject} is built into Grid Engine, and cannot count GPUs"
    return None


def settings_for(entry: Complex, hosts: Iterable[str], cell: Cell) -> dict[str, Any]:
    """Returns what the configuration must say, so that the hooks read the complex rightly."""
    default = 0 if entry.default.upper() == "NONE" else float(entry.default)
    settings: dict[str, Any] = {"complex": entry.name, "complex_type": "count"}
    if entry.type == "RSMAP":
        maps = (ids_in_map(entry.name, host, cell) for host in hosts)
        settings["complex_type"] = "shared-rsmap" if any(map(_has_repeats, maps)) else "rsmap"
    settings["complex_default"] = int(default) if default == int(default) else default
    if default:
        settings["complex_default_per"] = "slot" if entry.consumable == "YES" else "job"
    return settings


def ids_in_map(name: str, host: str, cell: Cell) -> list[str]:
    return resources.ids_of_map(cell.exec_hosts.get(host, {}).get("complex_values", ""), name)


def _has_repeats(ids: list[str]) -> bool:
    return len(set(ids)) < len(ids)


class GpuComplex:
    """The complex that an install is to use. Making one raises RequestError if it will not do."""

    def __init__(
        self,
        asked: str | None,
        consumable: str | None,
        nodes: Mapping[str, NodeFacts],
        cell: Cell,
        journal: Journal,
    ) -> None:
        self._asked, self._nodes, self._cell, self._journal = asked, nodes, cell, journal
        # This host's file counts too, since the next install and the doctor read it.
        self._stated = {host: cell.nodes[host].settings for host in (*nodes, host_name())}
        name = asked or self._configured_name()
        if reason := why_reserved(name, cell) or _why_ours(name, cell, journal):
            source = "complex_name" if asked else f"complex in {config.PATH}"
            raise RequestError(f"{source}: {reason}; use a name such as gpu")
        self._existing = cell.find_complex(name)
        if self._existing:
            self._check(self._existing, name, consumable)
        kind = qconf.CONSUMABLE[consumable or "job"]
        self.entry = self._existing or Complex(name, name, "INT", "<=", "YES", kind, "0", "0")
        self._wanted = settings_for(self.entry, nodes, cell)
        try:
            self.config: Config = config.parse({**config.stated(), **self._wanted}, "")
        except ConfigError as error:
            raise RequestError(str(error).removeprefix(": ")) from None

    def definition(self) -> Change:
        """Returns the change that defines it. One that exists is left as it is."""
        text = " ".join(self.entry)
        return Change(ComplexEntry(self.entry.name), text if self._existing else None, text)

    def configuration(self) -> Iterator[Change]:
        """Yields the changes that tell the hosts of it, and this one."""
        for host in self._stated:
            for key, value in self._wanted.items():
                yield from self._tell(ConfigKey(host, key), value)

    def _tell(self, setting: ConfigKey, value: object) -> Iterator[Change]:
        stated = self._stated[setting.host]
        old, is_default = setting.read(self._cell), value == getattr(Config(), setting.key)
        if not old or old == self._journal.our_value(setting):
            yield Change(setting, old, None if is_default else json.dumps(value))
        elif not _agree(stated[setting.key], value):
            raise RequestError(
                f"{setting} is {old}, but the complex {self.entry.name} needs "
                f"{json.dumps(value)}; correct that line, or remove it"
            )

    def warnings(self) -> Iterator[str]:
        """Names the consumables whose jobs would get no GPU, unless the admin has decided."""
        name, former = self.entry.name, self._configured_name(strictly=False)
        if former != name and any(Capacity(former, host).read(self._cell) for host in self._nodes):
            yield (
                f"the hosts offer {former} too, and jobs that ask for that would get no GPU; "
                "uninstall first, or remove those capacities."
            )
        if not (self._existing or self._asked):
            for other in self._rivals():
                yield (
                    f"the consumable {other} seems to count GPUs already, and jobs that ask for it "
                    f"would get none; adopt it with --complex {other}, or ask for a new one with "
                    f"--complex {name}."
                )

    def explain(self) -> Iterator[str]:
        for other in self._rivals() if self._existing or self._asked else ():
            yield f"Note: {other} seems to count GPUs too. A job that asks only for that gets none."
        name = self.entry.name
        if name != Config().complex:
            yield (
                f'Note: each login host needs complex = "{name}" in {config.PATH}, for '
                "`gpuclaim submit`."
            )
        if self.entry.type == "RSMAP":
            yield f"Note: {name} is an RSMAP, so its ids stay as they are. The doctor checks them."

    def _rivals(self) -> list[str]:
        others = (each for each in self._cell.complexes.values() if each.name != self.entry.name)
        return [each.name for each in others if self._seems_to_count_gpus(each)]

    def _configured_name(self, strictly: bool = True) -> str:
        names = {stated["complex"] for stated in self._stated.values() if "complex" in stated}
        if len(names) > 1 and strictly:
            raise RequestError(
                f"the hosts use {' and '.join(sorted(names))}; choose with --complex"
            )
        return str(min(names)) if names else Config().complex

    def _check(self, entry: Complex, name: str, consumable: str | None) -> None:
        if entry.name != name and not self._asked:
            raise RequestError(
                f"{name} is already the shortcut of the complex {entry.name}; "
                f"adopt that with --complex {entry.name}"
            )
        if not entry.counted_per:
            raise RequestError(
                f"the complex {entry.name} exists but is not consumable; see `qconf -mc`"
            )
        if entry.type not in _COUNTING_TYPES or entry.requestable == "NO":
            raise RequestError(
                f"jobs cannot ask for a number of GPUs by the complex {entry.name} "
                f"({entry.type}, requestable {entry.requestable}); name another with --complex"
            )
        if consumable and entry.counted_per != consumable:
            raise RequestError(
                f"the complex {entry.name} exists, and is not counted per {consumable}; a change "
                "alters what users' requests mean, so make it yourself with `qconf -mc`"
            )

    def _seems_to_count_gpus(self, other: Complex) -> bool:
        if not other.counted_per or other.type not in _COUNTING_TYPES or other.name == "slots":
            return False
        if (
            resources.consumable(other.name, self.config)
            or other.name in self.config.model_resources
        ):
            return False
        words = f"{other.name} {other.shortcut}"
        if re.search(_LIKE_GPUS, words):
            return not re.search("(?i)mem|ram", words)
        return bool(self._nodes) and all(
            Capacity(other.name, host).read(self._cell) == str(node.gpus)
            for host, node in self._nodes.items()
        )


def _why_ours(name: str, cell: Cell, journal: Journal) -> str | None:
    """Refuses the names of the installer's other resources, unless the site has one already."""
    part = resources.consumable(name, Config())
    is_ours = name in resources.ATTRIBUTES or (part and part.allocation_type != WHOLE)
    if is_ours and not is_sites_own(name, cell, journal):
        return f"gpuclaim gives {name} a meaning of its own"
    return None


def _agree(stated: object, wanted: object) -> bool:
    """An admin may know of a shared map on a host that this install does not cover."""
    return stated == wanted or (stated, wanted) == ("shared-rsmap", "rsmap")
