"""The copies of the hook scripts that the scheduler calls.

pip removes an environment's scripts while it upgrades them, and a hook that is missing puts a
queue in error or drains a node. The copies stay, and requeue jobs until the environment is back.
"""

import contextlib
import glob
import os
import shutil
import sysconfig

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.paths import SCRIPTS_FOLDER
from gpuclaim.node import containers
from gpuclaim.schedulers.hook_commands import runs_hook
from gpuclaim.schedulers.liveness import daemons
from gpuclaim.schedulers.sge import cell, host_resources
from gpuclaim.schedulers.slurm.conf import SlurmConf, usual_path

BIN = sysconfig.get_path("scripts")
HEADER, REMARK = "# Written by `gpuclaim install`.\n", "# Set by `gpuclaim install`."
"""By these, an uninstall knows the installer's own files, and its lines in others."""
# Each comes after those that it needs.
_SCRIPTS = (
    "gpuclaim-failure.sh",
    "gpuclaim-hook.sh",
    "gpuclaim-profile.sh",
    "gpuclaim-profile.csh",
    "gpuclaim-epilog",
    "gpuclaim-task-prolog",
    "gpuclaim-prolog",
    "gpuclaim-chain",
    "gpuclaim-refuse-task",
    "gpuclaim-task-epilog",
    "gpuclaim-shepherd",
    "gpuclaim-login",
)
# The shepherd hook reads this. It is there while the host's shepherd_cmd may name the hook.
_NEXT_SHEPHERD = f"{SCRIPTS_FOLDER}/gpuclaim-next-shepherd"
_OWN_NEXT_SHEPHERD = f"{_NEXT_SHEPHERD}.{os.uname().nodename}"  # Hosts may share their /etc.


def outdated() -> list[str]:
    """Returns the copies that are missing, or differ from this environment's hook scripts."""
    return [path for path, text in _wanted().items() if _stored(path) != text]


def install() -> None:
    """Replaces each outdated copy in one step, so that jobs can go on starting."""
    wanted = _wanted()
    for path in outdated():
        for folder in (os.path.dirname(SCRIPTS_FOLDER), SCRIPTS_FOLDER):
            files.make_folder(folder)
        mode = 0o755 if wanted[path].startswith("#!") else 0o644
        files.replace(path, wanted[path], mode, durably=True)


def next_shepherd() -> str | None:
    """Returns the program to which the shepherd hook hands over, or None if it is not in use."""
    return (_stored(_OWN_NEXT_SHEPHERD) or "").strip() or None


def has_lost_shepherd_hook() -> bool:
    """Whether the installer has set this host's shepherd_cmd, and someone has replaced it."""
    command = cell.shepherd_command() if next_shepherd() else None
    return bool(command) and not runs_hook(command, "gpuclaim-shepherd")


def set_next_shepherd(program: str | None) -> None:
    files.store(_OWN_NEXT_SHEPHERD, program and f"{program}\n")


def refuse_if_in_use() -> None:
    """Raises if the scheduler gives this host's jobs the hooks, which need the node's files."""
    if next_shepherd() or any(host_resources.read()):
        cause = "nothing was changed, since Grid Engine runs the hooks on this host"
        raise RequestError(cause, "use `gpuclaim uninstall sge`")
    if _are_in_slurm_conf():
        cause = "nothing was changed, since slurm.conf names the hooks"
        raise RequestError(cause, "remove those lines, and restart slurmd first")


def uninstall() -> str:
    """Removes the copies, unless they may still be called. Returns why they stay, or nothing."""
    if not os.path.isdir(SCRIPTS_FOLDER):
        return ""
    if _are_in_slurm_conf():
        reason = "slurm.conf names it. Remove those lines, restart slurmd, and"
    elif glob.glob(f"{_NEXT_SHEPHERD}.*") or glob.glob(f"{host_resources.STEM}.*"):
        return f"{SCRIPTS_FOLDER} is shared, and goes with the last host that uses it."
    elif daemons("sge_shepherd") or daemons("slurmstepd"):
        reason = "running jobs may need its epilog. Once they have ended,"
    else:
        shutil.rmtree(SCRIPTS_FOLDER)
        with contextlib.suppress(OSError):  # It may hold the configuration.
            os.rmdir(os.path.dirname(SCRIPTS_FOLDER))
        return ""
    return f"{SCRIPTS_FOLDER} stays, since {reason} run `gpuclaim uninstall node` on that host."


def _are_in_slurm_conf() -> bool:
    with contextlib.suppress(GpuClaimError):
        return any(not hook.startswith(BIN) for hook in SlurmConf(usual_path(), "").gpuclaim_hooks)
    return False


def _wanted() -> dict[str, str]:
    """Returns each file's text, by path. The first tells the others where the environment is."""
    wanted = {f"{SCRIPTS_FOLDER}/gpuclaim-environment": f"{BIN}\n"}
    for path in (containers.PACKAGED_FILE, *(f"{BIN}/{name}" for name in _SCRIPTS)):
        with files.explained("read", path, "reinstall gpuclaim"):
            text = files.read_text(os.path.realpath(path))
        wanted[f"{SCRIPTS_FOLDER}/{os.path.basename(path)}"] = text
    return wanted


def _stored(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return files.read_text(path)
    return None
