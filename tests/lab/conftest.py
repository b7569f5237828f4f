import os

import pytest

from tests.lab.rig import cgroups, machine
from tests.lab.rig.build import RELEASES
from tests.lab.rig.cell import Cell
from tests.lab.rig.cluster import Cluster
from tests.lab.rig.driver import Driver
from tests.lab.rig.releases import Release, Site
from tests.lab.rig.two_nodes import TwoNodes

# In CI, a test that cannot run must not pass for one that did.
give_up = pytest.fail if os.environ.get("CI") else pytest.skip


def pytest_runtest_setup(item):
    if not machine.INSIDE:
        give_up("needs the lab: `make lab-tests`, or `make lab` and `tests/lab/python -m pytest`")
    if (item.get_closest_marker("root") or "root_cell" in item.fixturenames) and not machine.ROOT:
        give_up("needs a lab started by root")
    if item.get_closest_marker("cgroups") and not cgroups.available():
        give_up("needs root, and the devices and freezer controllers of cgroup v1")


@pytest.fixture
def driver():
    """A clean machine with four simulated GPUs."""
    machine.reset()
    return Driver()


@pytest.fixture(scope="session")
def running():
    """The schedulers that are up. They take seconds to start, so tests share them."""
    return {}


def use_cell(running, admin):
    if running.get("admin") != admin:
        if "cell" in running:
            running.pop("cell").stop()
        running.update(cell=Cell(admin), admin=admin)
    cell = running["cell"]
    try:
        yield cell
        # The third promise holds in every test.
        assert cell.queue_errors() == []
    finally:
        # If the reset fails, the next test starts a new cell.
        del running["admin"]
        cell.reset()
        running["admin"] = admin


@pytest.fixture
def cell(driver, running):
    yield from use_cell(running, "sgeadmin")


@pytest.fixture
def root_cell(driver, running):
    """A cell with `admin_user none`, which interactive jobs need where there is no task hook."""
    yield from use_cell(running, "none")


@pytest.fixture(params=[2] if cgroups.IN_GUEST else [2, 1], ids="cgroup-v{}".format)
def confining(request, cell):
    """execd's own cgroup, in a cell that confines its jobs. None of theirs may be left in it."""
    if cgroups.IN_GUEST and request.param == 1:
        pytest.skip("the guest has cgroup v2 alone")
    if not cgroups.ForExecd.is_possible(request.param):
        give_up(f"needs root, and a mount of cgroup v{request.param}")
    machine.configure(confine=True)
    parent = cgroups.ForExecd(request.param)
    try:
        yield parent
        if not cell.has_jobs():
            machine.wait_for(lambda: not parent.children(), explain=parent.children)
    finally:
        parent.remove()


@pytest.fixture
def cluster(driver):
    """A Slurm cluster for the test to start."""
    cluster = Cluster()
    try:
        yield cluster
        # The third promise holds in every test.
        assert cluster.may_drain or not any("drain" in state for state in cluster.node_states())
    finally:
        cluster.stop()


@pytest.fixture(params=["sge", "slurm", "local"])
def system(request, driver):
    """Each way to run a job, by name, with its scheduler started."""
    if request.param == "sge":
        request.getfixturevalue("cell")
    elif request.param == "slurm":
        request.getfixturevalue("cluster").start()
    return request.param


@pytest.fixture(params=["sge", "slurm"])
def two_nodes(request, driver):
    """Each scheduler on two nodes. On node2, another user's job has GPU 0."""
    return TwoNodes(
        request.param, request.getfixturevalue(TwoNodes.FIXTURES[request.param]), driver
    )


@pytest.fixture(params=RELEASES)
def old(request, driver):
    """Each earlier release. A shallow clone has none, so this skips even in CI."""
    version = request.param
    release = Release(machine.LAB / f"release-{version}", version)
    if not release.bin.is_dir():
        pytest.skip(
            f"needs release {version}, which `make lab` builds from commit "
            f"{RELEASES[version][:7]}; use a full clone, or `git fetch --unshallow`"
        )
    return release


@pytest.fixture
def site(request, old):
    """A scheduler whose hooks are the old release's, until the test installs another.

    It is Grid Engine, unless the test names other kinds with `@on(...)`.
    """
    kind = getattr(request, "param", "sge")
    return Site(kind, request.getfixturevalue("cell" if kind == "sge" else "cluster"), old)
