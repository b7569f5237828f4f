"""What a trial's end means. Each function returns the `status`, and any `cause`, for its record."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.base.units import format_duration
from gpuclaim.sweep.folder import FAILED, INTERRUPTED, SUCCEEDED, SweepFolder, read_object

# Records hold these texts, and a later run goes by them.
NO_ROOM = "a disk was full"
CROWDED_OUT = "it ran out of memory beside other trials, and is to run again alone"
FAULTY_GPU = "it failed on a faulty GPU"
"""The fault follows."""
RERUNS_AFTER_FAULTS = 2
"""A trial that has itself broken its GPUs must not go through all the others."""

# What PyTorch, CuPy, TensorFlow, JAX and CUDA's own libraries say.
_MEMORY_ERROR = (
    r"(?i)out[ _]?of[ _]?memory|resource_?exhausted|cudaErrorMemoryAllocation|_ALLOC_FAILED"
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED"
)
_DISK_ERROR = r"No space left on device|Disk quota exceeded"
# A launcher's own report can follow its worker's error.
_LAST_BYTES = 1 << 15


def out_of_time(limit: float) -> dict[str, str]:
    return {"status": FAILED, "cause": f"it reached its time limit of {format_duration(limit)}"}


class Attempt(NamedTuple):
    """How a run of a trial began."""

    name: str
    log_size: int
    may_share: bool
    earlier_cause: str | None
    gpus: Sequence[str] = ()
    gpu_faults: int = 0
    """How many of its runs in a row have failed on a faulty GPU."""


def of_exit(folder: SweepFolder, attempt: Attempt, status: int) -> dict[str, Any]:
    """Judges a trial that nobody has stopped. One that lacked room or a sound GPU runs again."""
    name = attempt.name
    if not status:
        # Python's `json.dump(result, open(...))` leaves the status at 0 even if it cannot write.
        result = folder.result_path(name)
        is_lost = os.path.exists(result) and not read_object(result) and _is_full(folder)
        return {"status": INTERRUPTED, "cause": NO_ROOM} if is_lost else {"status": SUCCEEDED}
    if fault := _gpu_fault(attempt.gpus):
        verdict = INTERRUPTED if attempt.gpu_faults < RERUNS_AFTER_FAULTS else FAILED
        count = attempt.gpu_faults + 1
        return {"status": verdict, "cause": f"{FAULTY_GPU}: {fault}", "gpu_faults": count}
    said = files.read_tail(folder.log_path(name), _LAST_BYTES, attempt.log_size)
    # Its own word counts only once: it may mean /dev/shm, which will never have more room.
    if _is_full(folder) or (re.search(_DISK_ERROR, said) and attempt.earlier_cause != NO_ROOM):
        return {"status": INTERRUPTED, "cause": NO_ROOM}
    if attempt.may_share and re.search(_MEMORY_ERROR, said):
        return {"status": INTERRUPTED, "cause": CROWDED_OUT}
    return {"status": FAILED}


def _gpu_fault(uuids: Sequence[str]) -> str:
    from gpuclaim.jobs.supervisor import gpus  # A trial that succeeds is spared the import.

    return gpus.find_fault(uuids)


def _is_full(folder: SweepFolder) -> bool:
    try:
        folder.check_room()
    except StateError:
        return True
    return False
