"""Finds what in a cell still names a complex."""

import contextlib
import re
from collections.abc import Iterator

from gpuclaim.admin.sge.cell_settings import Capacity, HostValue, ModelQueue, QueueValue, Setting
from gpuclaim.base import files
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import common_folder

_QUEUE_KEYS = ("complex_values", "load_thresholds", "suspend_thresholds")


def settings(name: str, undone: list[Setting]) -> Iterator[str]:
    """Yields each setting that has to go before the complex can, and the command that edits it.

    Those that a dry run would have `undone` by now do not count.
    """
    named = re.compile(rf"(?<![\w.@-]){re.escape(name)}(?![\w.@-])").search
    keys = set(map(str, undone))
    for host in ("global", *_listed("-sel")):
        is_undone = {str(Capacity(name, host)), str(HostValue(name, host))} & keys
        shown = qconf.show("-se", host)
        texts = [shown.get("report_variables", ""), shown.get("load_scaling", "")]
        texts += [] if is_undone else [_names_in(shown.get("complex_values", ""))]
        if any(map(named, texts)):
            yield f"the host {host} (`qconf -me {host}`)"
    removed = {each.queue for each in undone if isinstance(each, ModelQueue)}
    for queue in (queue for queue in _listed("-sql") if queue not in removed):
        shown = qconf.show("-sq", queue)
        if any(named(_names_in(_kept(queue, key, shown[key], keys))) for key in _QUEUE_KEYS):
            yield f"the queue {queue} (`qconf -mq {queue}`)"
    for quota in _listed("-srqsl"):
        limits = (line.partition(" to ")[2] for line in qconf.lines("-srqs", quota))
        if any(map(named, limits)):
            yield f"the quota {quota} (`qconf -mrqs {quota}`)"
    scheduler = qconf.show("-ssconf")
    if any(named(scheduler.get(key, "")) for key in ("load_formula", "job_load_adjustments")):
        yield "the scheduler's configuration (`qconf -msconf`)"
    with contextlib.suppress(OSError):
        path = f"{common_folder()}/sge_request"
        options = re.sub("#.*", "", files.read_text(path))
        if any(map(named, re.findall(r"(?<!\S)-l\s+(\S+)", options))):
            yield f"the default request in {path}"


def _listed(option: str) -> list[str]:
    with contextlib.suppress(SchedulerError):  # It fails when there are none.
        return qconf.lines(option)
    return []


def _names_in(text: str) -> str:
    return " ".join(re.findall(r"([\w.-]+)=(?![\w.-]+=)", text))


def _kept(queue: str, key: str, text: str, undone: set[str]) -> str:
    """Returns a queue's setting without the hosts' entries that are being undone."""

    def unless_undone(entry: re.Match[str]) -> str:
        return "" if str(QueueValue(queue, entry[1], key)) in undone else entry[2]

    return re.sub(r"\[([^=\]]+)=([^\]]*)\]", unless_undone, text)
