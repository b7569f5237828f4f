"""What Slurm says of this node, for the doctor and for drains."""

import functools

from gpuclaim.base.deadline import Deadline
from gpuclaim.config import Config
from gpuclaim.schedulers.slurm import programs
from gpuclaim.schedulers.slurm.client import node_name
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf, usual_path
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.schedulers.slurm.devices import Device
from gpuclaim.schedulers.slurm.slurmd import Slurmd


class ThisNode:
    """Making one asks the controller, and raises SchedulerError if that is down."""

    def __init__(self, settings: Config) -> None:
        self._settings, self._shown = settings, programs.configuration()
        self.name = node_name()
        # The path that scontrol shows is the controller's, which a configless node does not have.
        path = usual_path(otherwise=next(iter(self.values("SLURM_CONF")), DEFAULT_PATH))
        self.conf, self.controller = SlurmConf(path, self.name), Controller.on_path(path)

    def values(self, key: str) -> list[str]:
        """Returns the controller's values of one of slurm.conf's settings."""
        return self._shown.get(key, [])

    def offered(self, gres: str) -> int:
        return self.controller.offered(self.name, gres, self.deadline())

    def out_of_service(self) -> str | None:
        """Returns the reason for which the node is drained or down, if it is."""
        return self.controller.why_out_of_service(self.name, self.deadline())

    @functools.cached_property
    def devices(self) -> list[Device]:
        """slurmd's list. Until a Prolog has stored that, only root can get it."""
        if not self.offered("gpu"):
            return []
        slurmd = Slurmd.find(self.conf, self.controller, self.deadline())
        return slurmd.devices(self.deadline(), keep=False)

    def deadline(self) -> Deadline:
        """Returns the deadline for one question."""
        return Deadline(self._settings.driver_wait)
