"""Neither an upgrade nor a launcher that fails costs a queue, a node or a job."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import BIN, LAUNCHERS, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.upgrades import FOLDER, Environment

pytestmark = pytest.mark.root
PARTS = ["", "gpuclaim", "gpuclaim/claims/choice.py", "gpuclaim/node/nvml", "pynvml.py"]


@pytest.fixture
def environment(driver):
    """Takes the place of the lab's own. List it after `cell`, which would put that back."""
    return Environment()


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.variants
def test_a_grid_engine_job_is_requeued_until_the_environment_is_back(
    cell, driver, environment, part
):
    with environment.without(part):
        job = cell.submit("-l", "gpu=2")
        job.wait_for(lambda: "goes back to the queue" in job.output)
    assert driver.indices(job.finish().bus_ids) == [0, 1]
    assert_no_claim_or_holder()


@pytest.mark.slow
def test_the_attempts_are_bounded(cell, environment):
    configure(max_rounds=2)
    with environment.without(""):
        first, last = cell.submit("-l", "gpu=1").wait_until_refused().splitlines()
    assert f"gpuclaim is missing from {FOLDER}/bin" in first
    assert first.endswith("(attempt 1 of 2). The job goes back to the queue.")
    assert last.endswith("(attempt 2 of 2)")


def test_a_job_that_ends_while_the_environment_is_gone_leaks_nothing(cell, driver, environment):
    job = cell.submit("-l", "gpu=4", hold=True)
    job.started()
    with environment.without(""):
        job.finish()
    assert len(cell.submit("-l", "gpu=4").finish().bus_ids) == 4
    assert_no_claim_or_holder()


@pytest.mark.slow
def test_real_upgrades_under_a_running_array(cell, environment):
    job = cell.submit("-l", "gpu=2", "-t", "1-12")
    while len(job.reports()) < 6 and "Eqw" not in job.states():
        environment.upgrade()
    job.wait_until_gone()
    assert [len(report.bus_ids) for report in job.reports()] == [2] * 12


@pytest.mark.parametrize("part", ["", "pynvml.py"])
@pytest.mark.parametrize("gres", ["gpu", "claim"])
@pytest.mark.variants
def test_a_slurm_job_is_requeued_and_the_node_stays(cluster, driver, environment, gres, part):
    configure(**({"slurm_gres": gres} if gres == "claim" else {}))
    cluster.start(**(COUNT_ONLY if gres == "claim" else {}))
    with environment.without(part):
        job = cluster.submit(f"--gres={gres}:2", hold=True)
        job.wait_for(lambda: job.field("restartcnt") == "1")
        assert job.delay() >= 130
    job.hurry()
    assert driver.indices(job.started().bus_ids) == [0, 1]
    assert machine.states() == ["claimed", "claimed", "free", "free"]
    assert len(job.reports()) == 1


@pytest.mark.slow
def test_slurm_requeues_one_task_of_an_array_and_no_job_without_gpus(cluster, environment):
    cluster.start()
    array = cluster.submit("--gres=gpu:1", "--array=1-2", "--hold", hold=True)
    run("scontrol", "release", f"{array.id}_1")
    first = array.started().pid
    with environment.without(""):
        run("scontrol", "release", f"{array.id}_2")  # The last task has the array's own id.
        assert cluster.submit().finish().bus_ids == []
        array.wait_for(lambda: "goes back to the queue" in text_of(LOG))
    restarts = run("squeue", "-hr", "-j", array.id, "-O", "arraytaskid,restartcnt").stdout
    assert sorted(map(str.split, restarts.splitlines())) == [["1", "0"], ["2", "1"]]
    assert machine.alive(first)


@pytest.mark.slow
def test_execd_restarts_the_sensor_after_an_upgrade(cell, environment):
    def sensors():
        return machine.find_processes(f"{FOLDER}/bin/gpuclaim-sensor")

    cell.reconfigure(load_sensor=f"{FOLDER}/bin/gpuclaim-sensor")
    old = wait_for(sensors)
    environment.upgrade()
    wait_for(lambda: sensors() and set(sensors()).isdisjoint(old))


@pytest.mark.bare
@pytest.mark.slow
def test_the_hook_scripts_stay_while_they_may_be_called(cell, cluster, environment):
    cell.define_consumables(gpu="JOB")
    cell.use_hooks(LAUNCHERS)
    job = cell.submit("-l", "gpu=1", hold=True)
    job.started()
    assert "running jobs may need its epilog" in run("gpuclaim", "uninstall", "node").stdout
    job.finish()
    cluster.start()
    assert "slurm.conf names" in run("gpuclaim", "uninstall", "node", check=False).stderr
    cluster.stop()
    assert run("gpuclaim", "uninstall", "node").stdout == ""
    assert not LAUNCHERS.exists()


def test_an_outdated_hook_script_is_noticed_and_replaced(environment):
    (LAUNCHERS / "gpuclaim-hook.sh").write_text("exit")
    assert run(environment.command, "install", "node").stdout == f"{LAUNCHERS}/gpuclaim-hook.sh\n"
    assert text_of(LAUNCHERS / "gpuclaim-hook.sh") == text_of(BIN / "gpuclaim-hook.sh")


# Its forks fail from the one with the number in $FAILS_FROM on.
FAILING_FORK = """
#include <errno.h>
#include <stdlib.h>
#include <dlfcn.h>
int fork(void) {
    static int count;
    const char *from = getenv("FAILS_FROM");
    if (from && ++count >= atoi(from)) return errno = EAGAIN, -1;
    return ((int (*)(void))dlsym(RTLD_NEXT, "fork"))();
}
int vfork(void) { return fork(); }
"""


@pytest.fixture
def short_of_processes(driver):
    """Gives a function that wraps a hook script, so that its forks fail as its argument says."""
    library = WORK / "fork.so"
    run("gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-o", library, "-", input=FAILING_FORK)
    return lambda command, first: machine.script(
        f"FAILS_FROM={first} LD_PRELOAD={library} exec {command}"
    )


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
@pytest.mark.parametrize("way", ["directly", "by a link", "in a chain"])
@pytest.mark.variants
@pytest.mark.bare
def test_a_failed_fork_at_any_point_spares_the_queue(cell, short_of_processes, hook, way):
    (WORK / "link").symlink_to(BIN / f"gpuclaim-{hook}")
    command = {
        "directly": BIN / f"gpuclaim-{hook}",
        "by a link": WORK / "link",
        "in a chain": f"{BIN}/gpuclaim-chain {hook} root /bin/true",
    }[way]
    cell.wire_by_hand()
    cell.set_queue(**{hook: f"root@{short_of_processes(command, '$SGE_TASK_ID')}"})
    cell.define_consumables(capacity=8, gpu="JOB")
    job = cell.submit("-l", "gpu=1", "-t", "1-8")
    wait_for(lambda: set(job.states()) <= {"Eqw"} or cell.queue_errors())
    assert cell.queue_errors() == []
    assert "annot fork" in job.output
    assert {len(report.bus_ids) for report in job.reports()} == {1}
    assert hook == "prolog" or len(job.reports()) == 8


def test_a_failed_fork_drains_no_slurm_node(cluster, short_of_processes):
    hooks = {
        key: short_of_processes(BIN / f"gpuclaim-{key.lower()}", 1) for key in ("Prolog", "Epilog")
    }
    assert len(cluster.start(**hooks).submit("--gres=gpu:1").finish().bus_ids) == 1
    wait_for(lambda: cluster.node_states() == ["idle"])


def test_a_hook_script_whose_other_half_is_missing_spares_the_queue(cell):
    hooks = machine.hooks_with_interpreter("")
    (hooks / "gpuclaim-hook.sh").unlink()
    cell.use_hooks(hooks)
    assert "gpuclaim-hook.sh" in cell.submit("-l", "gpu=1").wait_until_refused()
