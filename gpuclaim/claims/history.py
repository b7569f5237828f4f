"""The node's history: one JSON line for each job's claim that has ended."""

import json
import os
from typing import TYPE_CHECKING

from gpuclaim.base import files, processes
from gpuclaim.base.paths import PERSISTENT_FOLDER
from gpuclaim.base.units import MIB
from gpuclaim.claims import faults, log, shares
from gpuclaim.claims.ledger import FOUND_DEAD, TAKEN_BACK, ClaimEnd
from gpuclaim.claims.record import JobClaim

if TYPE_CHECKING:
    from gpuclaim.claims.history_schema import GpuUse, Line

PATH = f"{PERSISTENT_FOLDER}/history.jsonl"
VERSION = 1


def write(claim: JobClaim, ending: ClaimEnd) -> None:
    """Logs the claim's ending, and adds its line to the history if its job has run."""
    log.write_ending(claim, ending)
    if ending.how == TAKEN_BACK:
        return
    if ending.faults:
        faults.keep(claim, ending.faults)
    line = json.dumps(describe(claim, ending), separators=(",", ":"))
    try:
        files.make_folder(PERSISTENT_FOLDER)
        files.append_line(PATH, line, mode=0o644)
    except OSError as error:
        log.write(claim, f"is missing from {PATH}: {error.strerror}")


def describe(claim: JobClaim, ending: ClaimEnd) -> "Line":
    """Returns the claim's line."""
    end = ending.time
    # The clock may have been set since the boot.
    if claim.predates_boot() and processes.boot_time() > (claim.created or 0):
        end = processes.boot_time()
    line: Line = {
        "version": VERSION,
        "host": os.uname().nodename,
        "scheduler": claim.scheduler,
        "job": claim.job,
        "user": claim.user,
        "start": claim.created and round(claim.created, 2),
        "end": round(end, 2),
        "end_is_upper_bound": ending.how == FOUND_DEAD,
        "shared": claim.shared,
        "gpus": [_describe_use(claim, uuid, ending) for uuid in ending.usage],
    }
    if claim.shown_as:
        line["shown_as"] = claim.shown_as
    if ending.idle_seconds is not None:
        line["ended_as_idle_seconds"] = ending.idle_seconds
    return line


def _describe_use(claim: JobClaim, uuid: str, ending: ClaimEnd) -> "GpuUse":
    usage = ending.usage[uuid]
    use: GpuUse = {
        "uuid": uuid,
        "sampled_seconds": usage.sampled_seconds,
        "utilization_percent": usage.utilization_percent,
        "peak_memory_mib": usage.peak_memory_mib,
        "energy_joules": usage.energy_joules,
    }
    if model := claim.models.get(uuid):
        use["model"] = model
    if intruders := [each._asdict() for each in ending.intruders if each.uuid == uuid]:
        use["intruders"] = [{k: v for k, v in each.items() if k != "uuid"} for each in intruders]
    if own := [each for each in ending.faults if each.uuid == uuid]:
        use["faults"] = [{**each.summary(), "time": round(each.time, 2)} for each in own]
    for part in (part for part in claim.parts if part.uuid == uuid):
        use["fraction"] = round(part.fraction, 6)
        if part.profile:
            use["slice"] = part.profile
        else:
            use["share_mib"] = part.memory and part.memory // MIB
            use["over_share"] = shares.is_over(part, usage.peak_memory_mib)
    return use
