"""The node's history: one JSON line for each job's claim that has ended."""

import contextlib
import json
import os

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.text import counted
from gpuclaim.base.units import MIB, format_duration, format_size
from gpuclaim.claims.drains import LASTING_FOLDER
from gpuclaim.claims.lasting_ledger import LastingLedger
from gpuclaim.claims.ledger import Ended
from gpuclaim.claims.record import Record
from gpuclaim.lifecycle import log

PATH = f"{LASTING_FOLDER}/history.jsonl"
VERSION = 1
_UNKNOWN = "unknown"


def begin(claim: Record) -> None:
    """Notes the claim where a reboot will not lose it. A job can run without that."""
    with contextlib.suppress(StateError):
        (lasting := LastingLedger()).prepare()
        lasting.add(claim)


def record(ended: Ended) -> None:
    """Tells the log and the history."""
    LastingLedger().end(ended.claim, Deadline(0))
    _write(ended)


def catch_up() -> None:
    """Records the jobs that were running when the node went down. Sweep the ledger first: where
    /run outlasts a reboot, it has them too."""

    def write(ended: Ended) -> None:
        booted = processes.boot_time()
        # The clock may have been set since.
        _write(ended._replace(time=booted) if booted > (ended.claim.created or 0) else ended)

    with contextlib.suppress(StateError):
        LastingLedger(on_end=write).sweep(Deadline(0))


def _write(ended: Ended) -> None:
    log.write_ending(ended)
    claim = ended.claim
    figures = ("sampled_seconds", "utilization_percent", "peak_memory_mib", "energy_joules")
    entry = {
        "version": VERSION,
        "host": os.uname().nodename,
        "scheduler": claim.scheduler,
        "job": claim.job,
        "user": claim.user,
        "start": claim.created and round(claim.created, 2),
        "end": round(ended.time, 2),
        "end_is_upper_bound": not ended.released,
        "shared": claim.shared,
        "gpus": [
            {"uuid": uuid, **{name: getattr(usage, name) for name in figures}}
            for uuid, usage in ended.usage.items()
        ],
    }
    try:
        files.make_folder(LASTING_FOLDER)
        files.append_line(PATH, json.dumps(entry, separators=(",", ":")), mode=0o644)
    except OSError as error:
        log.write(claim, f"is missing from {PATH}: {error.strerror}")


def summary(ended: Ended) -> str:
    """Two lines for the job's owner."""
    usages = list(ended.usage.values())
    rates = [u.utilization_percent for u in usages if u.utilization_percent is not None]
    peaks = [u.peak_memory_mib for u in usages if u.peak_memory_mib is not None]
    energies = [u.energy_joules for u in usages if u.energy_joules is not None]
    figures = {
        "mean utilisation": rates and f"{sum(rates) / len(rates):.0f}%",
        "peak memory": peaks and format_size(int(max(peaks)) * MIB),
        "energy": energies and f"{sum(energies) / 3600:.1f} Wh",
    }
    held = format_duration(ended.time - (ended.claim.created or ended.time))
    return (
        f"gpuclaim: job {ended.claim.job} had {counted(len(usages), 'GPU')} for {held}\n"
        f"gpuclaim: {', '.join(f'{name} {value or _UNKNOWN}' for name, value in figures.items())}"
    )
