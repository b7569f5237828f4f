"""What Slurm's own configuration files say about this node's GPUs."""

import functools
import glob
import os
import re
from collections.abc import Iterator

from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.hook_commands import runs_hook
from gpuclaim.schedulers.slurm import gres, hostlist

DEFAULT_PATH = "/etc/slurm/slurm.conf"
CONFIGLESS_PATH = "/run/slurm/conf/slurm.conf"
"""Where a configless slurmd keeps the copy that it was sent."""
_MAX_INCLUDE_DEPTH = 8
Line = dict[str, str]


class SlurmConf:
    """slurm.conf and the files beside it, as they apply to one node."""

    def __init__(self, path: str, node: str) -> None:
        self.path, self.node, self._folder = path, node, os.path.dirname(path)
        self._newest_change = 0.0
        self._cluster_name = ""

    @property
    def constrains_devices(self) -> bool:
        """Whether a job can open only the device files that it was granted."""
        return self._constrains("devices")

    @property
    def sets_constrain_devices(self) -> bool:
        """Whether cgroup.conf asks for that. It takes effect only with the task/cgroup plug-in."""
        return self._asks_to_constrain("devices")

    @property
    def constrains_memory(self) -> bool:
        return self._constrains("ramspace") or self._constrains("swapspace")

    @property
    def has_memory_limit(self) -> bool:
        """Whether MemSpecLimit sets memory aside for slurmd."""
        return _setting(self._nodes, "memspeclimit") not in ("", "0")

    @property
    def select_type(self) -> str:
        """The plug-in that picks a job's resources, or nothing if that is left to the default."""
        return _setting(self._slurm, "selecttype")

    def offers(self, name: str) -> bool:
        """Whether the node has a GRES of this name, such as "shard"."""
        listed = [each.name for line in self._nodes for each in gres.parse(line.get("gres", ""))]
        return name in listed or any(line.get("name") == name for line in self._gres)

    @functools.cached_property
    def runs_task_prolog(self) -> bool:
        """Whether gpuclaim's TaskProlog runs before each task."""
        commands = [line["taskprolog"] for line in self._slurm if "taskprolog" in line]
        return bool(commands) and runs_hook(commands[-1], "gpuclaim-task-prolog")

    @property
    def gpuclaim_hooks(self) -> list[str]:
        """The Prolog, Epilog and TaskProlog settings that run gpuclaim's hook scripts."""
        scripts = {"prolog": "prolog", "epilog": "epilog", "taskprolog": "task-prolog"}
        named = (
            (line[key], name)
            for line in self._slurm
            for key, name in scripts.items()
            if key in line
        )
        return [command for command, name in named if runs_hook(command, f"gpuclaim-{name}")]

    @property
    def has_extern_step(self) -> bool:
        """Whether a slurmstepd runs for the whole of each allocation."""
        return bool(re.search("contain|runinjob", _setting(self._slurm, "prologflags")))

    @property
    def requeue_delay(self) -> int:
        """The seconds for which a requeued job must wait, which is a little more than Slurm would.

        A busy slurmd 22.05 forgets a run up to 2 s late, and until then skips the job's Prolog.
        """
        expiry = re.search(r"cred_expire=([0-9]+)", _setting(self._slurm, "authinfo"))
        return (int(expiry[1]) if expiry else 120) + 10

    @property
    def hides_jobs(self) -> bool:
        """Whether squeue shows users only their own jobs."""
        return "jobs" in _setting(self._slurm, "privatedata")

    @property
    def autodetects(self) -> bool:
        """Whether slurmd looks for GPUs itself. A line for this node outranks one for all nodes."""
        lines = sorted(self._gres, key=lambda line: "nodename" in line)
        return _setting(lines, "autodetect") not in ("", "off")

    @property
    def sets_cuda_variable(self) -> bool:
        """Whether Slurm sets CUDA_VISIBLE_DEVICES, which gres.conf's flags can turn off."""
        flags = ",".join(line.get("flags", "") for line in self._gres).lower()
        return "nvidia_gpu_env" in flags or not re.search("_gpu_env|opencl_env", flags)

    @property
    def changed_at(self) -> float:
        """When slurm.conf, gres.conf or a file that they include last changed."""
        _ = self._slurm, self._gres
        return self._newest_change

    @property
    def has_pyxis(self) -> bool:
        """Whether Slurm loads Pyxis, the plug-in that starts tasks inside containers."""
        named = [line["plugstackconfig"] for line in self._slurm if "plugstackconfig" in line]
        path = os.path.join(self._folder, named[-1] if named else "plugstack.conf")
        return os.path.exists(path) and any("spank_pyxis" in line for line in self._lines(path))

    @functools.cached_property
    def _slurm(self) -> list[Line]:
        return list(self._read(self.path))

    @functools.cached_property
    def _gres(self) -> list[Line]:
        return list(filter(self._applies, self._optional("gres.conf")))

    @property
    def _nodes(self) -> list[Line]:
        return [line for line in self._slurm if "nodename" in line and self._applies(line)]

    def _constrains(self, what: str) -> bool:
        return "cgroup" in _setting(self._slurm, "taskplugin") and self._asks_to_constrain(what)

    def _asks_to_constrain(self, what: str) -> bool:
        setting = _setting(self._optional("cgroup.conf"), f"constrain{what}")
        return setting in ("yes", "true", "up", "1")

    def _applies(self, line: Line) -> bool:
        nodes = line.get("nodename", "DEFAULT")
        return nodes.upper() == "DEFAULT" or hostlist.contains(nodes, self.node)

    def _optional(self, name: str) -> list[Line]:
        path = os.path.join(self._folder, name)
        return list(self._read(path)) if os.path.exists(path) else []

    def _read(self, path: str) -> Iterator[Line]:
        """Yields each line's settings, with keys in lower case."""
        for line in self._lines(path):
            if pairs := re.findall(r'(\w+)\s*=\s*("[^"]*"|\S*)', line):
                yield {key.lower(): value.strip('"') for key, value in pairs}

    def _lines(self, path: str, depth: int = 0) -> Iterator[str]:
        """Yields the file's lines without their comments, and follows `Include`."""
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = re.sub(r"(?<!\\)#.*", "", file.read())
                self._newest_change = max(self._newest_change, os.fstat(file.fileno()).st_ctime)
        except OSError as error:
            raise SchedulerError(f"cannot read {path}: {error.strerror}") from None
        for line in re.sub(r"\\[ \t]*\n", "", text).split("\n"):
            if name := re.search(r'(?i)(?:^|\s)ClusterName\s*=\s*"?([^\s"]+)', line):
                self._cluster_name = name[1].lower()
            if not (include := re.fullmatch(r"(?i)\s*include\s+(\S+)\s*", line)):
                yield line
                continue
            if depth == _MAX_INCLUDE_DEPTH:
                raise SchedulerError(f"{path} includes itself")
            pattern = os.path.join(self._folder, include[1].replace("%c", self._cluster_name))
            for included in sorted(glob.glob(pattern)):
                yield from self._lines(included, depth + 1)


def usual_path(otherwise: str = DEFAULT_PATH) -> str:
    """Returns the path of slurm.conf for a program that Slurm did not start."""
    default = CONFIGLESS_PATH if os.path.exists(CONFIGLESS_PATH) else otherwise
    return os.environ.get("SLURM_CONF", default)


def _setting(lines: list[Line], key: str) -> str:
    """Returns the last value of the key, in lower case, or nothing."""
    return next((line[key].lower() for line in reversed(lines) if key in line), "")
