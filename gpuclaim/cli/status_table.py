"""The table that `gpuclaim status` prints."""

from typing import Any

from rich.console import RenderableType

from gpuclaim.base.units import format_duration
from gpuclaim.cli.tables import cell, table

_HEADERS = ("GPU", "Model", "Memory", "Util", "State", "Job", "User", "Age", "Reason")
_COLOURS = {"free": "green", "claimed": "cyan", "busy": "yellow", "unavailable": "red"}


def render(document: dict[str, Any]) -> RenderableType:
    return table(_HEADERS, map(_row, document["gpus"]))


def _row(gpu: dict[str, Any]) -> list[object]:
    used, total = gpu["memory_used_mib"], gpu["memory_total_mib"]
    utilization, age = gpu["utilization_percent"], gpu["age_seconds"]
    # For a lone claim, the columns before it have said it all.
    obvious = gpu["state"] == "claimed" and len(gpu["claims"]) == 1
    return [
        gpu["index"],
        gpu["model"] or "?",
        "?" if total is None else f"{used / 1024:.1f}/{total / 1024:.0f}G",
        "?" if utilization is None else f"{utilization}%",
        cell(gpu["state"], _COLOURS[gpu["state"]]),
        gpu["job"],
        gpu["user"],
        None if age is None else format_duration(age),
        "" if obvious else gpu["reason"] or "",
    ]
