"""Interactive jobs, parallel jobs across hosts, and GPUs that the scheduler chose."""

import shlex

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, CAROL, configure, run, wait_for
from tests.lab.rig.runs import Workload
from tests.lab.rig.terminal import Terminal


def test_qrsh_with_a_command(cell, driver):
    workload = Workload("hold")
    client = machine.start("qrsh", "-now", "n", "-l", "gpu=2", *workload.command, user=ALICE)
    assert driver.indices(workload.started().bus_ids) == [0, 1]
    wait_for(lambda: driver.in_use() == [0, 1])
    workload.let_go()
    assert machine.finish(client).returncode == 0
    wait_for(lambda: not cell.has_jobs())
    assert_no_claim_or_holder()


def test_a_crash_with_closed_descriptors_spares_the_queue(cell):
    cell.use_hooks(machine.hooks_with_interpreter("exit 1"))
    client = machine.start("qrsh", "-now", "n", "-l", "gpu=1", "true", user=ALICE)
    wait_for(lambda: "the prolog failed" in machine.text_of(machine.LOG))
    wait_for(lambda: "Eqw" in run("qstat", "-u", "*").stdout)
    client.kill()
    assert cell.queue_errors() == []


@pytest.mark.root
@pytest.mark.parametrize(("user", "prompt"), [(ALICE, "$ "), (CAROL, "> ")], ids=["bash", "tcsh"])
@pytest.mark.parametrize(("client", "count"), [("qlogin", 2), ("qrsh", 1), ("qlogin", 0)])
@pytest.mark.variants
def test_a_login_shell_gets_its_gpus_from_the_profile(cell, driver, user, prompt, client, count):
    workload = Workload()
    with Terminal(client, "-now", "n", "-l", f"gpu={count}", user=user) as terminal:
        terminal.expect(prompt)
        terminal.type(shlex.join(workload.command) + "; exit\n")
        assert driver.indices(workload.started().bus_ids) == list(range(count))
        wait_for(lambda: not cell.has_jobs())


def test_a_per_job_consumable_is_counted_on_the_master_alone(cell, driver):
    cell.add_node2()
    job = cell.submit("-pe", "mpi", "4", "-masterq", "all.q@node1", "-l", "gpu=3")
    assert driver.indices(job.finish().bus_ids) == [0, 1, 2]


# This Grid Engine has no RSMAP, so -v stands in for an execd that sets the variable.


def granted(cell, count, ids, **settings):
    return cell.submit("-l", f"gpu={count}", "-v", f"SGE_HGR_gpu={ids}", **settings)


@pytest.mark.no_sensor
def test_an_rsmap_grant_is_adopted(cell, driver):
    configure(complex_type="rsmap", wait=0, max_rounds=1)
    job = granted(cell, 3, f"3 gpu1 {driver.uuids(2)}", hold=True)
    assert driver.indices(job.started().bus_ids) == [3, 1, 2]
    wait_for(lambda: driver.in_use() == [1, 2, 3])

    assert f"GPU 3: claimed by job {job.id} " in granted(cell, 1, "3").wait_until_refused()
    assert "GPU 7, which is not on this node" in granted(cell, 1, "7").wait_until_refused()
    assert "has 2 ids for a request of 1" in granted(cell, 1, "0 1").wait_until_refused()
    assert cell.submit("-v", "SGE_HGR_gpu=0").finish().bus_ids == []


@pytest.mark.no_sensor
def test_shares_of_an_rsmap_may_name_one_gpu(cell, driver):
    configure(complex_type="shared-rsmap")
    first = granted(cell, 2, "1 1", hold=True, open=True)
    assert driver.indices(first.started().bus_ids) == [1]
    assert driver.indices(granted(cell, 1, "1").finish().bus_ids) == [1]
    assert driver.pids(1) == [first.started().pid]
