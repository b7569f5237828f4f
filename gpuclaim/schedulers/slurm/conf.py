"""What Slurm's own configuration files say about this node's GPUs."""

import functools
import os
import re
from collections.abc import Iterator

from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.slurm import hostlist

DEFAULT_PATH = "/etc/slurm/slurm.conf"
_MAX_INCLUDE_DEPTH = 8
Line = dict[str, str]


class SlurmConf:
    """slurm.conf and the files beside it, as they apply to one node."""

    def __init__(self, path: str, node: str) -> None:
        self._folder, self._path, self._node = os.path.dirname(path), path, node

    @property
    def constrains_devices(self) -> bool:
        """Whether a job can open only the device files that it was granted."""
        if "cgroup" not in _setting(self._slurm, "taskplugin"):
            return False
        setting = _setting(self._optional("cgroup.conf"), "constraindevices")
        return setting in ("yes", "true", "up", "1")

    @property
    def offers_shards(self) -> bool:
        nodes = (line for line in self._slurm if "nodename" in line and self._applies(line))
        return any("shard" in line.get("gres", "") for line in nodes) or any(
            line.get("name") == "shard" for line in self._gres
        )

    @property
    def has_extern_step(self) -> bool:
        """Whether a slurmstepd runs for the whole of each allocation."""
        return "contain" in _setting(self._slurm, "prologflags")

    @property
    def hides_jobs(self) -> bool:
        """Whether squeue shows users only their own jobs."""
        return "jobs" in _setting(self._slurm, "privatedata")

    @property
    def autodetect(self) -> str:
        """The AutoDetect setting. A line for this node outranks the one for all nodes."""
        lines = sorted(self._gres, key=lambda line: "nodename" in line)
        return _setting(lines, "autodetect") or "off"

    @property
    def device_minors(self) -> list[int]:
        """N of each GPU's /dev/nvidiaN, in gres.conf's order."""
        lines = (line for line in self._gres if line.get("name", "").lower() == "gpu")
        minors = []
        for path in (path for line in lines for path in hostlist.expand(line.get("file", ""))):
            if not (match := re.fullmatch(r"/dev/nvidia([0-9]+)", os.path.realpath(path))):
                raise SchedulerError(f"{self._folder}/gres.conf: {path} is not a /dev/nvidiaN")
            minors.append(int(match[1]))
        return minors

    @functools.cached_property
    def _slurm(self) -> list[Line]:
        return list(self._read(self._path))

    @functools.cached_property
    def _gres(self) -> list[Line]:
        return list(filter(self._applies, self._optional("gres.conf")))

    def _applies(self, line: Line) -> bool:
        nodes = line.get("nodename", "DEFAULT")
        return nodes.upper() == "DEFAULT" or hostlist.contains(nodes, self._node)

    def _optional(self, name: str) -> list[Line]:
        path = os.path.join(self._folder, name)
        return list(self._read(path)) if os.path.exists(path) else []

    def _read(self, path: str, depth: int = 0) -> Iterator[Line]:
        """Yields each line's settings, with keys in lower case, and follows `Include`."""
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = re.sub(r"(?<!\\)#.*", "", file.read())
        except OSError as error:
            raise SchedulerError(f"cannot read {path}: {error.strerror}") from None
        for line in re.sub(r"\\[ \t]*\n", "", text).split("\n"):
            if include := re.fullmatch(r"(?i)\s*include\s+(\S+)\s*", line):
                if depth == _MAX_INCLUDE_DEPTH:
                    raise SchedulerError(f"{path} includes itself")
                yield from self._included(include[1], depth + 1)
            elif pairs := re.findall(r'(\w+)\s*=\s*("[^"]*"|\S*)', line):
                yield {key.lower(): value.strip('"') for key, value in pairs}

    def _included(self, pattern: str, depth: int) -> Iterator[Line]:
        import glob

        # %c is the cluster's name.
        for path in sorted(glob.glob(os.path.join(self._folder, pattern.replace("%c", "*")))):
            yield from self._read(path, depth)


def _setting(lines: list[Line], key: str) -> str:
    """Returns the last value of the key, in lower case, or nothing."""
    return next((line[key].lower() for line in reversed(lines) if key in line), "")
