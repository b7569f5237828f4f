"""Claims in containers that have a /tmp each, as under `apptainer --contain` or `--containall`."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, run, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    gpuclaim_run,
    holding,
    queue,
    refusal,
)

pytestmark = pytest.mark.usefixtures("driver")

BARE = "placeholder=None"
_HIDE = "for d in /tmp /var/lib /etc/gpuclaim; do [ ! -d $d ] || mount -t tmpfs own $d; done; "
_HIDE += "mount -t tmpfs own /mnt; mkdir /mnt/lab; mount --rbind /run/lab /mnt/lab; "
_HIDE += 'mount --rbind /mnt /run; exec "$@"'


def container(*namespaces):
    return ["unshare", "-c", "--keep-caps", "-m", *namespaces, "sh", "-ec", _HIDE, "-"]


OWN_TMP, OWN_PIDS = container(), container("-p", "--kill-child", "--mount-proc")
in_each_kind = pytest.mark.parametrize("inside", [OWN_TMP, OWN_PIDS], ids=["own tmp", "own pids"])


@pytest.fixture
def enclosing(request, driver):
    """The variables of a `run` or a job, once its holder is on its two GPUs."""
    if request.param == "run":
        outer = gpuclaim_run("-n", "2")
    elif request.param == "sge":
        outer = request.getfixturevalue("cell").submit("-l", "gpu=2", hold=True)
    else:
        outer = request.getfixturevalue("cluster").start().submit("--gres=gpu:2", hold=True)
    variables = outer.started().environment
    wait_for(lambda: len(driver.in_use()) == 2)
    return {k: v for k, v in variables.items() if k.startswith(("GPUCLAIM_", "CUDA_"))}


@in_each_kind
@pytest.mark.parametrize("enclosing", ["run", "sge", "slurm"], indirect=True)
def test_siblings_divide_their_parents_gpus(driver, enclosing, inside):
    options = {"prefix": inside, "env": enclosing}
    for variables in (enclosing, {}):
        shown = run(*inside, "gpuclaim", "status", user=ALICE, env=variables).stdout
        assert "kill" not in shown
    first, second = holding(BARE, **options), holding(BARE, **options)
    assert sorted(first.indices + second.indices) == driver.in_use()
    assert "0 available of the 2 allowed by" in refusal(**options)
    third = claimant("wait=True", **options)
    wait_for(lambda: "waiting" in third.errors)
    first.end()
    assert third.hear() == first.indices


def test_a_container_waits_while_its_sibling_is_writing_a_claim():
    pausing_before_it_writes = """
        pauses = [lambda: (say("chosen"), input())]
        sys.addaudithook(lambda event, details: event == "socket.bind"
            and "lock" not in details[1] and pauses and pauses.pop()())
        with gpuclaim.claim(placeholder=None) as claim: say(claim.indices); input()
    """
    first = Program(pausing_before_it_writes, prefix=OWN_TMP)
    assert first.hear() == "chosen"
    telling_of_its_second_try = """
        import itertools
        tries = itertools.count()
        sys.addaudithook(lambda event, details: event == "socket.bind"
            and "lock" in details[1] and next(tries) == 1 and say("kept out"))
        say(gpuclaim.claim(placeholder=None).indices)
    """
    second = Program(telling_of_its_second_try, prefix=OWN_PIDS)
    assert second.hear() == "kept out"
    first.go_on()
    assert (first.hear(), second.hear()) == ([0], [1])


def test_containers_and_the_host_race_for_gpus():
    program = """
        while True:
            say("ready"); input()
            with gpuclaim.claim(placeholder=None) as claim:
                say(claim.indices[0]); input()
    """
    racers = [Program(program, prefix=each) for each in ((), OWN_TMP, OWN_TMP, OWN_PIDS)]

    def next_step():
        for racer in racers:
            racer.go_on()
        return [racer.hear() for racer in racers]

    assert [racer.hear() for racer in racers] == ["ready"] * 4
    for _ in range(10):
        assert sorted(next_step()) == [0, 1, 2, 3]
        next_step()


@in_each_kind
def test_the_host_and_a_container_share_one_queue(inside):
    owner = holding(f"2, {BARE}", user=BOB)
    large = claimant("4, wait=True", prefix=inside)
    (place,) = wait_for(queue)
    assert machine.descends_from(place["pid"], [large.pid]) or place["pid"] == large.pid
    assert "which has waited longer" in refusal(user=BOB)
    os.kill(place["pid"], signal.SIGSTOP)
    wait_for(lambda: queue()[0]["stopped"])
    assert gets(user=BOB) == [2]
    os.kill(place["pid"], signal.SIGCONT)
    owner.end()
    assert large.hear() == [0, 1, 2, 3]
    assert machine.status()[0]["claims"][0]["pid"] == place["pid"]
    large.end()
    assert gets("4, wait=30", user=BOB) == [0, 1, 2, 3]


def test_a_container_whose_parent_has_ended_spares_the_next_claim():
    parent = Program("""
        with gpuclaim.claim(placeholder=None):
            say({k: v for k, v in os.environ.items() if k.startswith("GPUCLAIM_")})
    """)
    variables = parent.hear()
    machine.finish(parent.process)
    assert holding(BARE, user=BOB).indices == [0]
    assert "GPU 0: claimed by" in refusal(prefix=OWN_TMP, env=variables)
