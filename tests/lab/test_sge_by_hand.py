"""A cell with no install: just a consumable, `prolog root@…/gpuclaim-prolog` and the epilog."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import BARE
from tests.lab.rig.helpers import assert_no_claim_or_holder, held_job, smuggled
from tests.lab.rig.machine import ALICE, BIN, BOB, STATE, WORK, configure, run, wait_for
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.bare


@pytest.fixture
def cell(cell):
    cell.wire_by_hand()
    return cell


def test_jobs_get_their_gpus_and_give_them_back(cell, driver):
    assert machine.installed_files() == []
    first = held_job(cell, driver)
    assert first.started().environment["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert driver.indices(cell.submit("-l", "gpu=2", user=BOB).finish().bus_ids) == [2, 3]
    assert cell.submit().finish().bus_ids == []
    first.finish()
    assert first.output == ""
    assert_no_claim_or_holder()


def test_submit_needs_no_install(cell, driver):
    work = Workload()
    run("gpuclaim", "submit", "--gpus", "2", "--wait", "--", *work.command, user=ALICE)
    assert driver.indices(work.started().bus_ids) == [0, 1]


def test_hooks_may_run_twice_through_wrappers_and_links(cell, driver):
    link = machine.WORK / "linked"
    link.symlink_to(BIN / "gpuclaim-prolog")
    twice = machine.script('"$1" && "$1"')
    cell.set_queue(prolog=f"root@{twice} {link}", epilog=f"root@{twice} {BIN}/gpuclaim-epilog")
    job = cell.submit("-l", "gpu=3")
    assert driver.indices(job.finish().bus_ids) == [0, 1, 2]
    assert job.output == ""
    assert_no_claim_or_holder()


def test_gpus_counted_on_other_hosts_are_refused_unless_the_site_allows(cell, driver):
    cell.add_node2()
    cell.define_consumables(gpu="YES")
    spread = ["-pe", "mpi", "4", "-masterq", "all.q@node1"]
    assert "on other hosts" in cell.submit(*spread, "-l", "gpu=1").wait_until_refused()
    assert cell.submit(*spread).finish().bus_ids == []

    configure(allow_multi_host=True)
    assert driver.indices(cell.submit(*spread, "-l", "gpu=1").finish().bus_ids) == [0, 1]


def test_qrsh_without_a_pty_avoids_the_shepherds_bug(cell, driver):
    workload = Workload()
    run("qrsh", "-now", "n", "-pty", "n", "-l", "gpu=1", *workload.command, user=ALICE)
    assert driver.indices(workload.started().bus_ids) == [0]


@pytest.mark.root
def test_terminals_work_with_admin_user_none(new_cell, driver):
    cell = new_cell("none", BARE)
    cell.wire_by_hand()
    for _ in range(3):
        work = Workload()
        run("qrsh", "-now", "n", "-l", "gpu=1", *work.command, user=ALICE)
        assert len(work.started().bus_ids) == 1
    assert cell.queue_errors() == []


@pytest.mark.root
def test_hooks_as_sgeadmin(cell, driver):
    cell.use_hooks(user="sgeadmin")
    refused = cell.submit("-l", "gpu=1").wait_until_refused()
    assert "cannot use /run/gpuclaim: Permission denied" in refused
    assert cell.submit().finish().bus_ids == []

    run("install", "-d", "-o", "sgeadmin", machine.STATE)
    with machine.syslog() as received:
        job = cell.submit("-l", "gpu=2", hold=True)
        assert driver.indices(job.started().bus_ids) == [0, 1]
        wait_for(lambda: driver.in_use() == [0, 1])
        job.finish()
        assert f"job={job.id}.1 user=alice claimed gpus=0,1" in received()
    assert job.output == ""
    assert_no_claim_or_holder()


@pytest.mark.root
def test_an_unprivileged_hook_is_not_led_to_a_forged_spool(cell):
    run("install", "-d", "-o", "sgeadmin", STATE)
    cell.use_hooks(user="sgeadmin")
    forged = smuggled("TAIL", f"SGE_JOB_SPOOL_DIR={WORK}")
    job = cell.submit("-l", "gpu=1", "-v", "SGE_JOB_SPOOL_DIR=x", "-v", f"TAIL={forged}")
    assert "is not this job's spool folder" in job.wait_until_refused()
