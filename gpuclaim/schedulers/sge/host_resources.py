"""What the installer has told Grid Engine about this host, for the hooks and the sensor."""

import json
import os
from typing import NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import SCRIPTS_FOLDER

VERSION = 1
STEM = f"{SCRIPTS_FOLDER}/gpuclaim-notes"
_PATH = f"{STEM}.{os.uname().nodename}"  # Hosts may share their /etc.


class HostResources(NamedTuple):
    """Each field is text, in words with spaces between them."""

    resources: str = ""
    """Those that mean what `resources.py` says. A site may have its own of the same names."""
    queues: str = ""
    """QUEUE=MODEL, for each queue that counts one model of this host's."""

    @property
    def queue_models(self) -> dict[str, str]:
        return {word.partition("=")[0]: word.partition("=")[2] for word in self.queues.split()}


def read() -> HostResources:
    try:
        stored = json.loads(files.read_bytes(_PATH))
        return HostResources(str(stored["resources"]), str(stored["queues"]))
    except FileNotFoundError:
        return HostResources()
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StateError(
            f"cannot read {_PATH} ({error}); delete it, and run `gpuclaim install sge` again"
        ) from None


def write(field: str, text: str) -> None:
    """Sets one field. The file goes once all are empty."""
    installed = read()._replace(**{field: text})
    content = json.dumps({"version": VERSION, **installed._asdict()})
    files.store(_PATH, f"{content}\n" if any(installed) else None)
