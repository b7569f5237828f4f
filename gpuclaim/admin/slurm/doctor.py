"""The doctor's checks of Slurm, for this node."""

import re
from collections.abc import Iterator

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.slurm.install import HOOKS
from gpuclaim.base import commands
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.slurm.client import node_name
from gpuclaim.schedulers.slurm.conf import SlurmConf


def examine(node: tuple[Gpu, ...], settings: Config) -> Iterator[Finding]:
    """Checks the hooks, the node's capacity and the order of its GPUs."""
    shown = commands.output("scontrol", "show", "config")
    name = node_name()

    def values(key: str) -> list[str]:
        return re.findall(rf"(?m)^{key}(?:\[[0-9]+\])?\s*= (.*)", shown)

    for key, launcher in HOOKS.items():
        if any(node_setup.runs_hook(command, launcher) for command in values(key)):
            yield Finding("hooks", OK, f"{key} runs {launcher}")
        else:
            yield Finding(
                "hooks", FAULT, f"{key} does not run {launcher}", "gpuclaim install slurm"
            )
    if "Contain" not in (flags := "".join(values("PrologFlags"))):
        message = "without Contain, an allocation with no step cannot be seen from the node"
        yield Finding(
            "hooks", WARNING if "Alloc" in flags else FAULT, message, "set PrologFlags=Contain"
        )
    if node:
        yield _capacity(name, node_setup.schedulable(node, settings), settings.slurm_gres or "gpu")
    if node and not settings.slurm_gres:
        yield _order(SlurmConf(values("SLURM_CONF")[0], name), node)


def _capacity(name: str, real: int, gres: str) -> Finding:
    listed = commands.output("sinfo", "-haN", f"--nodes={name}", "--format=%G").partition("\n")[0]
    stated = sum(
        map(int, re.findall(rf"(?:^|,){re.escape(gres)}(?::[^:,(]+)??:([0-9]+)(?=[,(]|$)", listed))
    )
    message = f"Slurm offers {stated} of {gres}, and the node has {real} to give"
    if stated == real:
        return Finding("capacity", OK, message)
    level = WARNING if 0 < stated < real else FAULT
    return Finding("capacity", level, message, f"set Gres={gres}:{real} for {name} in slurm.conf")


def _order(conf: SlurmConf, node: tuple[Gpu, ...]) -> Finding:
    """Checks that Slurm lists the GPUs in PCI order."""
    if conf.autodetect == "nvml" and not conf.device_minors:
        return Finding("gres.conf", OK, "Slurm takes the order from NVML")
    real = [gpu.minor for gpu in node]
    listed = conf.device_minors or sorted(minor for minor in real if minor is not None)
    if conf.autodetect == "nvml":
        listed = [minor for minor in real if minor in listed and minor is not None]
    remedy = "list the files in this order: " + " ".join(f"/dev/nvidia{minor}" for minor in real)
    if strangers := set(listed) - set(real):
        return Finding("gres.conf", FAULT, f"no GPU has the minor {comma_list(strangers)}", remedy)
    if listed == real[: len(listed)]:
        return Finding("gres.conf", OK, "its order is PCI order")
    if conf.constrains_devices:
        return Finding(
            "gres.conf", WARNING, "its order is not PCI order, so --gpu-bind may mislead", remedy
        )
    message = "its order is not PCI order, so jobs get other GPUs (and types) than Slurm means"
    return Finding("gres.conf", FAULT, message, remedy)
