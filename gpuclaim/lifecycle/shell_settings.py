"""The few settings that the hooks' shell code needs when Python cannot run.

They are stored as KEY=VALUE, with no value for a default. The file has the modification time of
the configuration that it was made from, by which the shell tells whether it is current.
"""

import contextlib
import os

from gpuclaim import config
from gpuclaim.base import files
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.paths import PERSISTENT_FOLDER
from gpuclaim.config import Config

_PATH = f"{PERSISTENT_FOLDER}/settings.{os.uname().nodename}"  # Hosts may share the folder.


def load_and_store() -> tuple[Config, ConfigError | None]:
    """Returns what `config.load_leniently` does, and stores it for the shell if it is new."""
    changed = _modified(config.PATH)  # First, so that a later edit makes the copy outdated.
    settings, mistake = config.load_leniently()
    if not mistake and changed is not None and changed != _modified(_PATH):
        with contextlib.suppress(OSError):
            files.make_folder(PERSISTENT_FOLDER)
            files.replace(_PATH, _as_text(settings))
            os.utime(_PATH, ns=(changed, changed))
    return settings, mistake


def remove() -> None:
    files.remove(_PATH)


def _as_text(settings: Config) -> str:
    values = {
        "gpu_resources": "|".join([settings.complex, *settings.model_resources]),
        "complex_default": settings.complex_default,
        "confine": settings.confine,
        "unconfined_jobs": settings.confine is False,
        "unconfined_logins": not settings.confines_logins,
        "max_rounds": settings.max_rounds,
        "slurm_gres": settings.slurm_gres,
    }
    return "".join(f"{key}={value or ''}\n" for key, value in values.items())


def _modified(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
