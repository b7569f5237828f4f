"""Set-ups and checks that several test files share."""

import contextlib
import tempfile
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.cell import Cell

# Arguments that a shell or a scheduler might change.
AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(touch x)`id`",
    "x\n#$ -l gpu=4\n#SBATCH --gres=gpu:4\n",
    "é\\",
    "",
]
_HIDE_PACKAGE = """
import sys
from importlib.machinery import PathFinder

class HidingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == {name!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = HidingFinder
"""


def smuggled(carrier, assignment):
    """A value whose tail the shepherd takes for another variable.

    It reads the environment 9,999 bytes at a time, and takes each piece for a line.
    """
    return "x" * (9999 - len(f"{carrier}=")) + assignment


@contextlib.contextmanager
def without_package(name):
    """Makes a package missing, whether or not it is installed, for hooks and holders too."""
    layer = Path(tempfile.mkdtemp(dir=machine.LAB, prefix="without-"))
    layer.chmod(0o755)
    (layer / "hide_package.py").write_text(_HIDE_PACKAGE.format(name=name))
    (layer / "hide_package.pth").write_text("import hide_package\n")
    with with_packages(layer):
        yield


def with_packages(folder):
    """Lays the folder over the packages of the lab's environment, for the length of a block."""
    (packages,) = machine.BIN.parent.glob("lib/*/site-packages")
    return machine.mounted(
        "-t", "overlay", "-o", f"ro,lowerdir={folder}:{packages}", "lab", packages
    )


def held_job(cell, driver, *options, **settings):
    """Returns a Grid Engine job once it is running, and its holder is on GPUs 0 and 1."""
    job = cell.submit("-l", "gpu=2", *options, hold=True, **settings)
    job.started()
    job.wait_for(lambda: driver.in_use() == [0, 1])
    return job


def next_job_gets(scheduler, driver, count):
    """Runs a job on a cell or a count-only cluster, and returns the GPUs that it was given."""
    request = ["-l", f"gpu={count}"] if isinstance(scheduler, Cell) else [f"--gres=claim:{count}"]
    return driver.indices(scheduler.submit(*request).finish().bus_ids)


def assert_no_claim_or_holder(state=machine.STATE):
    claims, holders = machine.claim_files(state), machine.holders() + machine.monitors()
    assert not claims, f"claims are left: {claims}"
    assert not holders, f"holders are left: {holders}"


def assert_all_free(cell, driver):
    assert next_job_gets(cell, driver, len(driver.gpus)) == list(range(len(driver.gpus)))
    assert list(machine.STATE.glob("claims/*")) == []
    machine.wait_for(lambda: not machine.holders() and not machine.monitors())
