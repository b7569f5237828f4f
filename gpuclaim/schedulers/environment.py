"""The environment that a new job gets from whoever submits it."""

import fnmatch
import os
from collections.abc import Iterable

from gpuclaim.claims import shares
from gpuclaim.node import containers

LOCAL_JOB = "GPUCLAIM_LOCAL_JOB"
"""It tells one local job's processes from another's."""
OF_A_SCRIPT = [
    f"GPUCLAIM_{name}" for name in "TASK HOSTS NODE* TRIAL RUN REQUEUE LIMIT FAULT_FILE".split()
]
"""What a job script or a sweep tells its own command."""
OF_A_CLAIM = ("GPUCLAIM_*", "CUDA_VISIBLE_DEVICES")


def matching(patterns: Iterable[str]) -> set[str]:
    """Returns the names of this process's variables that fit a pattern, and of their copies."""
    prefixes = ("", *containers.PREFIXES)
    wanted = [prefix + pattern for pattern in patterns for prefix in prefixes]
    return {name for pattern in wanted for name in fnmatch.filter(os.environ, pattern)}


def of_enclosing_claim() -> set[str]:
    """Returns the names of the variables that a claim has set. A job gets GPUs of its own."""
    if "GPUCLAIM_CLAIM" not in os.environ and "GPUCLAIM_UUIDS" not in os.environ:
        return set()
    ours = {name for name in containers.FILE_VARIABLES if containers.is_ours(os.environ.get(name))}
    return matching([*OF_A_CLAIM, *shares.set_for_frameworks(os.environ), *ours])


def of_enclosing_launch() -> set[str]:
    """Returns the names of a launcher's variables. Outside a launch, such a name is the user's."""
    if "GPUCLAIM_NODES" not in os.environ and "LOCAL_RANK" not in os.environ:
        return set()
    ranks = ["RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    torchrun = [f"TORCHELASTIC_{name}" for name in ("RUN_ID", "RESTART_COUNT", "USE_AGENT_STORE")]
    return matching([*ranks, *torchrun, "MASTER_ADDR", "MASTER_PORT", "PL_TRAINER_NUM_NODES"])


def without(names: set[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in names}
