"""Gets a claim's variables into Apptainer's and Singularity's containers, even under --cleanenv.

Both read the file that PREFIX_ENV_FILE names each time they start, so ours can pass on the values
of that moment. A user's own --env-file replaces it. For that case there are copies: a variable
PREFIXENV_NAME becomes NAME inside.
"""

import contextlib
import os
import pwd
import stat
from collections.abc import Mapping

PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")
FILE_VARIABLES = ("APPTAINER_ENV_FILE", "SINGULARITY_ENV_FILE")
FILE_NAME = "gpuclaim-container.env"
PACKAGED_FILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), FILE_NAME)
# The installer's copy stays in place during an upgrade.
_INSTALLED_FILE = f"/etc/gpuclaim/hooks/{FILE_NAME}"
_DEVICES = "CUDA_VISIBLE_DEVICES"


def within(
    environment: Mapping[str, str], variables: Mapping[str, str], is_confined: bool = False
) -> dict[str, str]:
    """Returns the variables, with all else that a claim must set in this environment."""
    # A confined job's containers can open no other GPU. Only an inherited copy has to be replaced.
    needs_copy = not is_confined or any(prefix + _DEVICES in environment for prefix in PREFIXES)
    copied = {name: value for name, value in variables.items() if name != _DEVICES or needs_copy}
    result = {**variables, **{p + name: v for p in PREFIXES for name, v in copied.items()}}
    if variables.get(_DEVICES) and all(is_ours(environment.get(n)) for n in FILE_VARIABLES):
        path = _INSTALLED_FILE if os.path.exists(_INSTALLED_FILE) else PACKAGED_FILE
        result.update(dict.fromkeys(FILE_VARIABLES, path))
    # By this, the file tells our copy from one that the user has set since.
    return {**result, "GPUCLAIM_DEVICES": variables.get(_DEVICES, "")}


def is_ours(path: str | None) -> bool:
    """Whether one of the FILE_VARIABLES, with this value, leaves no file of the user's to lose."""
    return not path or (os.path.basename(path) == FILE_NAME and "," not in path)


def may_use_docker(user: str | None) -> bool:
    """Whether the user can have Docker's daemon start a container, which is outside any job."""
    with contextlib.suppress(OSError, KeyError):
        socket, entry = os.stat("/run/docker.sock"), pwd.getpwnam(user or "")
        is_open = entry.pw_uid == socket.st_uid or bool(socket.st_mode & stat.S_IWOTH)
        return is_open or socket.st_gid in os.getgrouplist(entry.pw_name, entry.pw_gid)
    return False
