"""An environment that pip can change, unlike the lab's own, which is read-only."""

import contextlib
import sys

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE
from tests.lab.rig.machine import BIN, LAB, run

FOLDER = LAB / "opt"


class Environment:
    """gpuclaim as pip installs it, with links to the lab's dependencies."""

    command = FOLDER / "bin/gpuclaim"

    def __init__(self):
        machine.remove(FOLDER)
        run(BIN / "python", "-m", "venv", "--without-pip", FOLDER)
        (self.packages,) = FOLDER.glob("lib/*/site-packages")
        for package in BIN.parent.glob("lib/*/site-packages/*"):
            if not package.name.startswith("gpuclaim"):
                (self.packages / package.name).symlink_to(package)
        self.upgrade()
        run(self.command, "install", "node")

    def start_upgrade(self):
        """Has pip remove gpuclaim and install it again, as in an upgrade."""
        (wheel,) = (CACHE / "wheel").glob("*.whl")
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", FOLDER / "bin/python"]
        return machine.start(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", wheel)

    def upgrade(self):
        done = machine.finish(self.start_upgrade())
        assert done.returncode == 0, done.stderr

    @contextlib.contextmanager
    def without(self, part):
        """Takes a part of the packages away. "" is the whole environment."""
        path, away = self.packages / part if part else FOLDER, LAB / "away"
        path.rename(away)
        try:
            yield
        finally:
            away.rename(path)
