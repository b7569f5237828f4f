"""Deleting gpuclaim's folders gives no GPU to two claims, and leaves none claimed."""

import itertools
import os
import signal
import threading

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, Driver, uniform_node
from tests.lab.rig.helpers import assert_no_claim_or_holder, held_job, next_job_gets
from tests.lab.rig.machine import BOB, CAROL, STATE, USER_STATE, configure, run, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    gpuclaim_run,
    holding,
    queue,
    refusal,
    wait_until_queued,
)
from tests.lab.rig.releases import history
from tests.lab.rig.runs import Workload, overlaps

pytestmark = pytest.mark.usefixtures("driver")
BARE = "placeholder=None"


def delete(path):
    run("rm", "-rf", path, check=False)  # It fails if a file appears meanwhile.


def test_a_claim_outlasts_its_files_with_every_detail():
    Driver(uniform_node(2, compute_mode=EXCLUSIVE_PROCESS))
    work = gpuclaim_run(user=BOB)
    work.started()
    (before,) = machine.status()[0]["claims"]
    delete(USER_STATE)
    (after,) = machine.status()[0]["claims"]
    assert {**after, "age_seconds": 0} == {**before, "age_seconds": 0}
    assert f"GPU 0: claimed by pid {work.process.pid}" in refusal("2", user=CAROL)
    machine.kill(work.process.pid)
    assert gets("2") == [0, 1]


def test_a_cleaner_takes_only_some_files():
    owner = holding(f"2, {BARE}")
    machine.claim_files(USER_STATE)[0].unlink()
    (USER_STATE / "lock").unlink()
    assert gets("2") == [2, 3]
    owner.go_on()
    machine.finish(owner.process)
    assert gets("4") == [0, 1, 2, 3]


def test_a_child_keeps_a_deleted_claim_until_it_is_released():
    body = f"""
        import signal
        claim = gpuclaim.claim({BARE})
        if not (child := os.fork()):
            signal.pause()
        say(child); input(); claim.release(); say(None); input()
    """
    releasing, dying = (Program(body) for _ in range(2))
    children = [releasing.hear(), dying.hear()]
    delete(USER_STATE)
    dying.end()
    assert machine.states() == ["claimed", "claimed", "free", "free"]
    releasing.go_on()
    releasing.hear()
    assert machine.states().count("claimed") == 1
    machine.kill(*children)
    assert machine.states() == ["free"] * 4


def test_claims_within_a_deleted_claim_still_nest(driver):
    outer = Program(
        "say(os.environ['GPUCLAIM_CLAIM']); input()", prefix=["gpuclaim", "run", "-n", "2", "--"]
    )
    inside = {"GPUCLAIM_CLAIM": outer.hear()}
    wait_for(lambda: driver.in_use() == [0, 1])
    assert holding(BARE, env=inside).indices == [0]
    delete(USER_STATE)
    assert gets(env=inside) == [1]


def test_a_holder_leaves_with_its_deleted_claim(driver):
    work = gpuclaim_run()
    wait_for(lambda: driver.in_use() == [0])
    delete(USER_STATE)
    work.let_go()
    wait_for(lambda: not machine.holders())


def test_waiters_get_their_places_back_in_order():
    owner, waiters = holding(f"4, {BARE}"), []
    for _ in range(3):
        waiters.append(claimant(f"4, wait=True, {BARE}"))
        wait_until_queued(waiters[-1].pid)
    delete(USER_STATE)
    wait_for(lambda: [place["pid"] for place in queue()] == [waiter.pid for waiter in waiters])
    for waiter in waiters:
        owner.end()
        assert waiter.hear() == [0, 1, 2, 3]
        owner = waiter


def test_a_sweep_goes_on_and_leaves_nothing(driver):
    work = Workload("hold", "open")
    trials = ["-p", "n=" + ",".join(map(str, range(8))), "--", *work.command, "n={n}"]
    sweep = machine.start("gpuclaim", "sweep", "--out", "runs", *trials, user=BOB)
    work.started(4)
    delete(USER_STATE)
    work.let_go()
    assert machine.finish(sweep).stdout.endswith("8 trials: 8 succeeded\n")
    assert overlaps(work.reports()) == []
    assert_no_claim_or_holder(USER_STATE)


@pytest.mark.slow
def test_racing_claims_while_the_folder_is_deleted_over_and_over():
    Driver(uniform_node(2))
    body = f"""
        import time
        runs = []
        for _ in range(25):
            with gpuclaim.claim(wait=True, {BARE}) as claim:
                began = time.monotonic()
                time.sleep(0.01)
                runs.append([claim.indices[0], began, time.monotonic()])
        say(runs)
    """
    done = threading.Event()

    def tidy():
        while not done.wait(0.02):
            delete(USER_STATE)

    threading.Thread(target=tidy, daemon=True).start()
    try:
        racers = [Program(body) for _ in range(4)]
        runs = sorted(run for racer in racers for run in racer.hear())
    finally:
        done.set()
    assert len(runs) == 100
    assert all(a[0] != b[0] or a[2] < b[1] for a, b in itertools.pairwise(runs))


def test_a_grid_engine_job_keeps_its_gpus_and_its_history(cell, driver):
    configure(holder="none")
    job = cell.submit("-l", "gpu=2", hold=True)
    job.started()
    delete(STATE)
    assert "belong to its scheduler" in refusal()
    assert next_job_gets(cell, driver, 2) == [2, 3]
    job.finish()
    assert next_job_gets(cell, driver, 4) == [0, 1, 2, 3]
    lines = [line for line in history() if line["job"] == f"{job.id}.1"]
    assert [line["end_is_upper_bound"] for line in lines] == [False]


def test_the_epilog_finds_a_stopped_holder_without_its_file(cell, driver):
    job = held_job(cell, driver)
    os.kill(*machine.holders(), signal.SIGSTOP)
    delete(STATE)
    job.finish()
    assert_no_claim_or_holder()


@pytest.mark.parametrize("gres", ["gpu", "claim"])
def test_a_slurm_job_keeps_its_gpus_for_its_later_steps(cluster, driver, gres):
    configure(holder="none", **({"slurm_gres": gres} if gres == "claim" else {}))
    misordered = {"gres_conf": "Name=gpu File=/dev/nvidia[0-3]"}
    cluster.start(**(COUNT_ONLY if gres == "claim" else misordered))
    script = '"$@"; rm go; : >between; until [ -e next ]; do sleep 0.05; done; srun "$@"'
    job = cluster.submit(f"--gres={gres}:2", script=script, hold=True)
    first = job.started().bus_ids
    job.let_go()
    wait_for((job.folder / "between").exists)
    delete(STATE)
    (job.folder / "next").touch()
    assert job.started(2).bus_ids == first
    assert set(cluster.submit(f"--gres={gres}:2").finish().bus_ids).isdisjoint(first)
    job.finish()
    wait_for(lambda: machine.states() == ["free"] * 4)
    assert len(history()) == 2
