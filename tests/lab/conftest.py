import os

import pytest

from tests.lab.rig import cgroups, machine
from tests.lab.rig.batch import Batch
from tests.lab.rig.build import LATEST_RELEASE, RELEASES
from tests.lab.rig.cell import BARE, ENVIRONMENT, INSTALLED, NO_SENSOR, Cell, kill_grid_engine
from tests.lab.rig.cluster import Cluster
from tests.lab.rig.driver import Driver
from tests.lab.rig.releases import Release, Site
from tests.lab.rig.two_nodes import TwoNodes

# In CI, a test that cannot run must not pass for one that did.
give_up = pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves all but the first case of a test with `variants` to the wide tier."""
    seen = set()
    for item in items:
        if item.get_closest_marker("variants") and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


def pytest_runtest_setup(item):
    if not machine.INSIDE:
        give_up("needs the lab: `make lab-tests`, or `make lab` and `tests/lab/python -m pytest`")
    if item.get_closest_marker("root") and not machine.ROOT:
        give_up("needs a lab started by root")
    if item.get_closest_marker("cgroups") and not cgroups.available():
        give_up("needs root, and the devices, freezer and memory controllers of cgroup v1")


@pytest.fixture
def driver():
    """A clean machine with four simulated GPUs."""
    machine.reset()
    for name in ENVIRONMENT:  # Only a test that asks for the cell is to find it.
        os.environ.pop(name, None)
    return Driver()


@pytest.fixture(scope="session")
def running():
    """Holds the cell. It takes seconds to set up, so tests share it."""
    return {}


@pytest.fixture
def cell(request, driver, running):
    """Grid Engine as the README leaves it, unless the test is `bare` or marked `no_sensor`."""
    marked = request.node.get_closest_marker
    set_up = NO_SENSOR if marked("no_sensor") else INSTALLED
    if marked("bare") or "bare" in request.fixturenames:
        set_up = BARE
    # It is kept for the next test only if this one leaves it in order.
    if cell := running.pop("cell", None):
        cell.reset(set_up)
    else:
        kill_grid_engine()
        cell = Cell(set_up=set_up)
    yield cell
    errors = cell.queue_errors()
    cell.shut_down()
    running["cell"] = cell
    assert errors == []  # The third promise holds in every test.


@pytest.fixture
def bare(cell):
    """A cell without gpuclaim, from which whatever the test installs must come off again."""
    yield cell
    cell.end_jobs()
    cell.uninstall()


@pytest.fixture
def new_cell(driver, running):
    """Makes a cell of another kind, in place of the shared one."""
    running.pop("cell", None)
    kill_grid_engine()
    yield Cell
    kill_grid_engine()


@pytest.fixture(
    params=[2] if cgroups.IN_GUEST else [2, pytest.param(1, marks=pytest.mark.slow)],
    ids="cgroup-v{}".format,
)
def confining(request, cell):
    """A cgroup for execd, in which no job's may be left."""
    if cgroups.IN_GUEST and request.param == 1:
        pytest.skip("the guest has cgroup v2 alone")
    if not cgroups.ForExecd.is_possible(request.param):
        give_up(f"needs root, and a mount of cgroup v{request.param}")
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
def batch(request, driver):
    """Each scheduler, started."""
    scheduler = request.getfixturevalue(TwoNodes.FIXTURES[request.param])
    return Batch(request.param, scheduler if request.param == "sge" else scheduler.start())


@pytest.fixture(params=["sge", "slurm"])
def two_nodes(request, driver):
    """Each scheduler on two nodes. On node2, another user's job has GPU 0."""
    return TwoNodes(
        request.param, request.getfixturevalue(TwoNodes.FIXTURES[request.param]), driver
    )


@pytest.fixture
def old(request, driver):
    """The latest release, or the one that the test names. A shallow clone has none, even in CI."""
    version = getattr(request, "param", LATEST_RELEASE)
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
    request.applymarker("bare")  # Nothing of today's may run until the test installs it.
    return Site(kind, request.getfixturevalue("cell" if kind == "sge" else "cluster"), old)
