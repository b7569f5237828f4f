import os

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver


def pytest_runtest_setup(item):
    if not machine.INSIDE:
        # In CI, a test that cannot run must not pass for one that did.
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs the lab: `make lab-tests`, or `make lab` and `tests/lab/python -m pytest`")
    if item.get_closest_marker("root") and not machine.ROOT:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs a lab started by root")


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
    """A cell with `admin_user none`, which interactive jobs need."""
    yield from use_cell(running, "none")
