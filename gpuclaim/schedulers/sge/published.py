"""The load value by which a host's sensor tells every submit host its status."""

import base64
import re
import zlib
from typing import NamedTuple

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.schedulers.sge.host_resources import pool_name

NAME, COLUMNS = "gpu_status", "STRING == NO NO NONE 0"
# A sensor's line of more than 10,000 characters kills execd.
LONGEST = 9000
_VERSION, _MOST_BYTES = "1", 1 << 22


class Host(NamedTuple):
    """An execution host with a status or a count of GPUs."""

    is_up: bool
    packed: str | None
    has_gpus: bool = True
    """False if it shows only a count of 0. It may have none, or have all in use."""

    def document(self) -> bytes | None:
        """Returns its JSON, or None if it has none that this release can read."""
        version, _, text = (self.packed or "").partition(".")
        try:
            unpacked = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
        except (ValueError, zlib.error):
            return None
        return unpacked if version == _VERSION else None


def pack(document: bytes) -> str:
    return f"{_VERSION}.{base64.b64encode(zlib.compress(document, 9)).decode()}"


def read(gpu_complex: str, deadline: Deadline | None = None) -> dict[str, Host]:
    """Asks qmaster once. A host that is down is known by its capacity, or by a pool's limit."""
    names = (NAME, gpu_complex, pool_name(1))
    # qhost would refuse a list with a name that the cell lacks.
    return parse(commands.output("qhost", "-F", "-xml", deadline=deadline), names)


def parse(listing: str, names: tuple[str, ...]) -> dict[str, Host]:
    hosts = {}
    pattern = re.compile(rf"name='({'|'.join(map(re.escape, names))})' dominance='h.'>([^<]*)<")
    for entry in listing.split("<host name='")[1:]:
        if values := dict(pattern.findall(entry)):
            is_up = "name='load_avg'>-<" not in entry
            has_gpus = any(value.strip("0.") for value in values.values())
            hosts[entry.partition("'")[0]] = Host(is_up, values.get(NAME), has_gpus)
    return hosts
