"""The node's history: one JSON line for each job's claim that has ended.

The reboot journal has a copy of each running job's claim, on disk. It decides nothing, but lets a
job that a reboot cuts off still get its line.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.claims import log
from gpuclaim.claims.folder import RecordFolder
from gpuclaim.claims.ledger import ALIVE, DEAD, Ending, Ledger
from gpuclaim.claims.paths import LASTING_FOLDER
from gpuclaim.claims.record import JobClaim, decode_job_claim

if TYPE_CHECKING:
    from gpuclaim.claims.history_schema import Line

PATH = f"{LASTING_FOLDER}/history.jsonl"
VERSION = 1


def reboot_journal() -> RecordFolder[JobClaim]:
    # It is named after the host, since diskless nodes may share the folder.
    return RecordFolder(LASTING_FOLDER, f"claims.{os.uname().nodename}", decode_job_claim)


def begin(claim: JobClaim) -> None:
    """Copies a new claim into the reboot journal. A job can run without that."""
    journal = reboot_journal()
    with contextlib.suppress(StateError):
        journal.prepare()
        journal.add(claim.id, claim.uuids, claim.encode())


def finish(claim: JobClaim, ending: Ending) -> None:
    """Moves an ended claim from the reboot journal to the log and the history."""
    reboot_journal().remove(claim.id, claim.uuids)
    _write(claim, ending)


def catch_up() -> None:
    """Writes the lines of jobs that were running when the node went down.

    Drop the ledger's dead claims first: where /run outlasts a reboot, it has those jobs too.
    """

    def end_at_boot(claim: JobClaim, ending: Ending) -> None:
        booted = processes.boot_time()
        # The clock may have been set since.
        _write(claim, ending._replace(time=booted) if booted > (claim.created or 0) else ending)

    with contextlib.suppress(StateError):
        Ledger(reboot_journal(), _by_boot, end_at_boot).drop_dead(Deadline(0))


def _by_boot(claims: Sequence[JobClaim]) -> list[str]:
    """Judges the claims of earlier boots dead. One too damaged to tell goes by its owner."""
    boot = processes.boot_id()
    return [ALIVE if c.boot == boot or (not c.boot and c.owner.alive()) else DEAD for c in claims]


def _write(claim: JobClaim, ending: Ending) -> None:
    """Logs the claim's ending, and adds its line to the history."""
    log.write_ending(claim, ending)
    line: Line = {
        "version": VERSION,
        "host": os.uname().nodename,
        "scheduler": claim.scheduler,
        "job": claim.job,
        "user": claim.user,
        "start": claim.created and round(claim.created, 2),
        "end": round(ending.time, 2),
        "end_is_upper_bound": not ending.released,
        "shared": claim.shared,
        "gpus": [
            {
                "uuid": uuid,
                "sampled_seconds": usage.sampled_seconds,
                "utilization_percent": usage.utilization_percent,
                "peak_memory_mib": usage.peak_memory_mib,
                "energy_joules": usage.energy_joules,
            }
            for uuid, usage in ending.usage.items()
        ],
    }
    try:
        files.make_folder(LASTING_FOLDER)
        files.append_line(PATH, json.dumps(line, separators=(",", ":")), mode=0o644)
    except OSError as error:
        log.write(claim, f"is missing from {PATH}: {error.strerror}")
