"""The doctor's checks of a host's queues: their states, their preemption and their quotas."""

import html
import re
from collections.abc import Iterator, Sequence

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.counting import Counting
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.model_queues import ModelQueues
from gpuclaim.admin.sge.settings import HostNote, HostRules
from gpuclaim.admin.sge.site_hooks import INSTALL
from gpuclaim.admin.sge.site_quotas import SiteQuotas
from gpuclaim.base import commands
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import job_states
from gpuclaim.schedulers.sge.resources import Offer

_STATES = {
    "E": (FAULT, "is in error", "mend that, and run `qmod -cq {}`"),
    "c": (FAULT, "has settings that contradict each other", "see `qstat -explain c -q {}`"),
    "d": (WARNING, "was disabled with `qmod -d`", "once the host is ready, run `qmod -e {}`"),
    "s": (WARNING, "was suspended with `qmod -sq`", "once the host is ready, run `qmod -usq {}`"),
    "D": (OK, "is disabled by its calendar just now", ""),
    "C": (OK, "is suspended by its calendar just now", ""),
}


def of_queue_states(host: str) -> Iterator[Finding]:
    """Names each of the host's queues that takes no job, and why. It needs no admin host."""
    options = ["-f", "-xml", "-explain", "cE", "-u", "nobody", "-q", f"*@{host}"]
    for entry in commands.run(["qstat", *options]).stdout.split("<Queue-List>")[1:]:
        fields = re.findall(r"<(name|state|message)>([^<]*)<", entry.partition("</Queue-List>")[0])
        queue, letters = dict(fields)["name"], dict(fields).get("state", "")
        for letter in (letter for letter in _STATES if letter in letters):
            level, state, remedy = _STATES[letter]
            said = [text for key, text in fields if key == "message" and letter in "Ec"]
            why = "".join(f": {_with_jobs_error(text)}" for text in said[:1])
            yield Finding("queues", level, f"{queue} {state}{why}", remedy.format(queue) or None)


def _with_jobs_error(message: str) -> str:
    """qmaster names only the job that has put a queue in error. That job knows the cause."""
    message = html.unescape(message)
    job = re.search(r"job ([0-9]+)'s failure", message)
    reasons = job_states.details(job[1], "error reason") if job else []
    return f"{message} ({' '.join(reasons[-1].split())})" if reasons else message


def of_counting(
    counting: Counting, copies: ModelQueues, cell: Cell, journal: Journal
) -> Iterator[Finding]:
    """Checks the quotas that count the host's GPUs, and says how preemption stands."""
    if obstacles := list(counting.obstacles()):
        yield from (Finding("queues", WARNING, cause, how) for cause, how in obstacles)
        return
    wanted = {**counting.notes(), **counting.rules(), **copies.policies()}
    outdated = [setting for setting, value in wanted.items() if setting.read(cell) != value]
    in_use = [name for name in quota_sets.OURS if HostRules(name, counting.host).read(cell)]
    if outdated:
        message = f"its queues or GPUs have changed, so this is out of date: {outdated[-1]}"
        yield Finding("queues", FAULT, message, INSTALL)
    elif disabled := [name for name in in_use if not cell.quotas[name].is_enabled]:
        for name in disabled:
            message = f"the quota {name} counts this host's GPUs, but is disabled"
            yield Finding("queues", FAULT, message, f"qconf -mrqs {name}")
    elif about := counting.about_preemption():
        yield Finding("preemption", OK, about.cause, about.remedy or None)
    yield from _rule_in_cpu_queues(counting, cell, journal)


def _rule_in_cpu_queues(counting: Counting, cell: Cell, journal: Journal) -> Iterator[Finding]:
    """Finds a capacity of ours that carries a forced or default request into CPU queues."""
    queues, capacity = counting.queues, counting.gpu_capacity
    others = [queue for queue in queues.names if queue not in queues.limits]
    is_ours = queues.capacity and not journal.sites_value(capacity, cell)
    if is_ours and others and any(queues.limits.values()) and (rule := counting.rule_of_complex()):
        message = f"{rule}, and the host's capacity carries that into {' and '.join(others)}"
        remove = f"qconf -dattr exechost complex_values {capacity.name} {queues.host}"
        yield Finding("queues", WARNING, message, f"run `{remove}`, and then `{INSTALL}`")


def of_quotas(
    host: str, devices: Sequence[Offer], config: Config, cell: Cell, journal: Journal
) -> Iterator[Finding]:
    """Names each of the site's quotas that can be escaped on this host."""
    quotas = SiteQuotas(devices, {}, cell, config, journal)
    escapes = [problem._replace(remedy=INSTALL) for problem in quotas.escapes()]
    noted = (HostNote(host, "quotas").read(cell) or "").split()
    unknown = [name for name in quotas.summed() if name not in noted]
    for problem in dict.fromkeys([*escapes, *quotas.obstacles(), *quotas.unsummed()]):
        yield Finding("quotas", WARNING, *problem)
    if unknown and not escapes:
        message = f"this host does not add up GPUs, slices and shares for {' and '.join(unknown)}"
        yield Finding("quotas", WARNING, message, INSTALL)
