"""The tables that `gpuclaim status` prints."""

from collections.abc import Iterable, Iterator

from gpuclaim.base.text import comma_list
from gpuclaim.base.units import format_duration
from gpuclaim.cli import tables
from gpuclaim.cli.tables import Table
from gpuclaim.status.schema import (
    ClaimEntry,
    DeviceEntry,
    GpuEntry,
    IntruderEntry,
    RemoteStatus,
    Status,
    WaiterEntry,
)

_HEADERS = ("GPU", "Model", "Memory", "Util", "State", "Job", "User", "Age", "Reason")
_QUEUE_HEADERS = ("Waiting", "User", "For", "GPUs", "Command")
_COLOURS = {
    ("State", "free"): "green",
    ("State", "claimed"): "cyan",
    ("State", "busy"): "yellow",
    ("State", "unavailable"): "red",
    ("State", "no answer"): "red",
}


def lines(status: Status | list[RemoteStatus], width: int | None) -> Iterator[str]:
    """Yields this machine's GPUs and queue, or one table of several hosts' GPUs."""
    if isinstance(status, list):
        rows = [row for host in status for row in _host_rows(host)]
        table = Table(("Host", *_HEADERS), lambda: rows, has_remarks=True, is_grouped=True)
    else:
        table = Table(_HEADERS, lambda: _rows(status["gpus"]), has_remarks=True)
    yield from tables.lines(table._replace(colours=_COLOURS), width)
    if isinstance(status, list):
        return
    if status.get("confined"):
        yield "This job sees only its own GPUs, and numbers them from 0."
    if status["queue"]:
        yield ""
        queue = Table(_QUEUE_HEADERS, lambda: map(_queue_row, status["queue"]), has_remarks=True)
        yield from tables.lines(queue, width)


def _host_rows(host: RemoteStatus) -> list[list[object]]:
    if host["gpus"]:
        return [[host["host"], *row] for row in _rows(host["gpus"])]
    state = "no answer" if host["error"] else "no GPU"
    return [[host["host"], None, None, None, None, state, None, None, None, host["error"] or ""]]


def _owner(claim: ClaimEntry) -> str:
    return claim.get("shown_as") or claim["job"] or f"pid {claim['pid']}"


def _age(entry: DeviceEntry | WaiterEntry) -> str | None:
    return None if entry["age_seconds"] is None else format_duration(entry["age_seconds"])


def _queue_row(waiter: WaiterEntry) -> list[object]:
    wants = f"{waiter['count']} of {comma_list(waiter['candidates'])}"
    note = " (stopped, so passed over)" if waiter["stopped"] else ""
    return [_owner(waiter), waiter["user"], _age(waiter), wants, (waiter["command"] or "") + note]


def _rows(gpus: Iterable[GpuEntry]) -> Iterator[list[object]]:
    """Yields a row for each GPU, and one for each of its MIG instances."""
    for gpu in gpus:
        yield [gpu["index"], gpu["short_model"] or gpu["model"] or "?", *_cells(gpu)]
        for instance in gpu.get("instances", []):
            yield [instance["name"], instance["slice"], *_cells(instance)]


def _cells(gpu: DeviceEntry) -> list[object]:
    used, total = gpu["memory_used_mib"], gpu["memory_total_mib"]
    utilization = gpu["utilization_percent"]
    return [
        "?" if used is None or total is None else f"{used / 1024:.1f}/{total / 1024:.0f}G",
        "?" if utilization is None else f"{utilization}%",
        gpu["state"],
        _owner(gpu["claims"][0]) if gpu["claims"] else None,
        gpu["user"],
        _age(gpu),
        _remarks(gpu),
    ]


def _remarks(gpu: DeviceEntry) -> str:
    """Returns the last column: the reason for the GPU's state, and whatever else is amiss."""
    remarks = [_reason(gpu)]
    if "shares" in gpu:
        remarks.insert(0, f"{gpu['free_shares']} of {gpu['shares']} shares free")
    for claim in (claim for claim in gpu["claims"] if claim.get("over_share")):
        owner = f"job {_owner(claim)}" if claim["job"] else _owner(claim)
        remarks.append(f"{owner} is over its share: {claim['memory_mib']}/{claim['share_mib']} MiB")
    if gpu["idle"]:
        remarks.append(f"idle for {format_duration(gpu['idle_seconds'] or 0)}")
    remarks += (_intruder(gpu, intruder) for intruder in gpu["intruders"])
    return "; ".join(filter(None, dict.fromkeys([*remarks, *gpu["warnings"]])))


def _intruder(gpu: DeviceEntry, intruder: IntruderEntry) -> str:
    user = intruder["user"] or "another user"
    if job := intruder.get("shown_as") or intruder["job"]:
        return f"job {job} ({user}) is not on its own GPU"
    process = next(each for each in gpu["processes"] or () if each["pid"] == intruder["pid"])
    age = process["age_seconds"]
    started = "" if age is None else f", started {format_duration(age)} ago"
    return f"intruder: pid {process['pid']} ({process['name'] or '?'}, {user}){started}"


def _reason(gpu: DeviceEntry) -> str:
    if gpu["state"] == "busy":
        return "; ".join(filter(None, [f"no claim, but {gpu['reason']}", gpu["advice"]]))
    if gpu["state"] == "claimed" and len(gpu["claims"]) == 1:
        return gpu["claims"][0]["command"] or ""  # The other columns have said the rest.
    return gpu["reason"] or ""
