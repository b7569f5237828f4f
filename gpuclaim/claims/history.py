"""The node's history: one JSON line for each job's claim that has ended."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from gpuclaim.base import files, processes
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import PERSISTENT_FOLDER, RUNTIME_FOLDER
from gpuclaim.base.processes import Process
from gpuclaim.base.text import printable
from gpuclaim.base.units import MIB
from gpuclaim.claims import faults, log, owners_copy, shares
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.ledger import FOUND_DEAD, TAKEN_BACK, ClaimEnd
from gpuclaim.claims.record import JobClaim

PATH = f"{PERSISTENT_FOLDER}/history.jsonl"
VERSION = 1
UNSAVED = f"{RUNTIME_FOLDER}/unsaved"
"""Has each line as CLAIM@PID until it is in the history. So neither a full disk nor the death of
that process loses it."""
MISSING = f"{PERSISTENT_FOLDER}/missing.{os.uname().nodename}."
"""Begins the name of an empty file for each line that did not fit. That outlasts a reboot."""
_LONGEST_LABEL = 200


def write(claim: JobClaim, ending: ClaimEnd, remove_record: Callable[[], bool]) -> None:
    """Removes the claim's record, logs its ending, and adds its line if its job has run."""
    if ending.how == TAKEN_BACK:
        if remove_record():
            log.write_ending(claim, ending)
        return
    line = json.dumps(describe(claim, ending), separators=(",", ":"))
    unsaved = f"{UNSAVED}/{claim.id}@{os.getpid()}"
    with contextlib.suppress(OSError, StateError):
        make_protected(RUNTIME_FOLDER, "unsaved")
        files.replace(unsaved, line)
    if not remove_record():  # Another process has ended the claim.
        files.remove(unsaved)
        return
    log.write_ending(claim, ending)
    if ending.faults:
        faults.keep(claim, ending.faults)
    try:
        _append(line)
    except OSError as error:
        log.write(claim, f"cannot be added to {PATH} yet: {error.strerror}")
        with contextlib.suppress(OSError):
            os.close(files.create(MISSING + claim.id))
    else:
        files.remove(unsaved)
        save_unsaved()
    owners_copy.add(claim.user, line)


def save_unsaved() -> None:
    """Adds the lines that others have left. One that two processes both add counts only once."""
    with contextlib.suppress(OSError):
        for name in (name for name in files.list_folder(UNSAVED) if not name.startswith(".")):
            claim_id, _, pid = name.partition("@")
            if pid.isdecimal() and int(pid) != os.getpid() and Process.find(int(pid)):
                continue
            _append(files.read_text(f"{UNSAVED}/{name}"))
            files.remove(MISSING + claim_id)
            files.remove(f"{UNSAVED}/{name}")


def _append(line: str) -> None:
    files.make_folder(PERSISTENT_FOLDER)
    files.append_line(PATH, line, mode=0o644)


def describe(claim: JobClaim, ending: ClaimEnd) -> dict[str, Any]:
    """Returns the claim's line. history_lines.py has the fields."""
    end = ending.time
    # The clock may have been set since the boot.
    if claim.predates_boot() and processes.boot_time() > (claim.created or 0):
        end = processes.boot_time()
    line: dict[str, Any] = {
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
    details = claim.details
    labels = {"name": details.job_name, "project": details.project, "queue": details.queue}
    line.update({key: printable(text[:_LONGEST_LABEL]) for key, text in labels.items() if text})
    if ending.idle_seconds is not None:
        line["ended_as_idle_seconds"] = ending.idle_seconds
    return line


def _describe_use(claim: JobClaim, uuid: str, ending: ClaimEnd) -> dict[str, Any]:
    usage = ending.usage[uuid]
    use: dict[str, Any] = {
        "uuid": uuid,
        "sampled_seconds": usage.sampled_seconds,
        "utilization_percent": usage.utilization_percent,
        "peak_memory_mib": usage.peak_memory_mib,
        "energy_joules": usage.energy_joules,
    }
    if model := claim.models.get(uuid):
        use["model"] = model
    if uuid in claim.labels:
        use["index"] = claim.labels[uuid]
    if size := claim.sizes.get(uuid):
        use["memory_total_mib"] = size // MIB
    if fraction := claim.details.fraction:
        # The GPU's energy is that of all the jobs on it.
        energy = usage.energy_joules and round(usage.energy_joules * fraction, 1)
        use.update(fraction=round(fraction, 6), energy_joules=energy)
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
