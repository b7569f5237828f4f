"""claim() at the top of a script that a launcher starts several times."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, Driver, uniform_node
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BOB, USER_STATE, WORK, configure, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    holding,
    refusal,
    says,
    wait_until_queued,
    write_program,
)
from tests.lab.rig.two_nodes import VARIABLES, submit

pytestmark = pytest.mark.usefixtures("driver")

# Gives its ranks torchrun's variables. tests/wide/test_torchrun.py has the real one.
TORCHRUN = """
export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=$1 LOCAL_WORLD_SIZE=$1
export TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0
shift
for rank in $(seq 0 $((WORLD_SIZE - 1))); do RANK=$rank LOCAL_RANK=$rank "$@" & done
wait
"""
MPIRUN = ["mpirun", "--oversubscribe", "-n", "2"]
RANK = """
import subprocess, time
from workload import publish
names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
rank = int(next((os.environ[name] for name in names if name in os.environ), 0))

def wait_for(step):
    while not os.path.exists(f"{folder}/{{step}}.{{rank}}"):
        time.sleep(0.03)

def start_ranks(size):
    # As Lightning does. tests/wide/test_lightning.py has the real one.
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(MASTER_PORT="29500", LOCAL_RANK="0", WORLD_SIZE=str(size))
        for other in range(1, size):
            variables = {{**os.environ, "LOCAL_RANK": str(other)}}
            subprocess.Popen([sys.executable, __file__], env=variables)

def set_up():
    {code}

publish(f"{folder}/{{rank}}.pid", os.getpid())
publish(f"{folder}/{{rank}}.json", failure(set_up) or visible_gpus(False))
wait_for("release")
gpuclaim.release()
publish(f"{folder}/{{rank}}.released", True)
wait_for("end")
"""


def torchrun(size=2):
    return [machine.script(TORCHRUN), str(size)]


class Ranks:
    """A script whose ranks run one line, report what their CUDA sees, and then wait for orders."""

    def __init__(self, code, size=2):
        self.size, self.folder = size, Path(tempfile.mkdtemp(dir=WORK))
        self.folder.chmod(0o777)
        self.command = write_program(RANK.format(code=code, folder=self.folder))

    def start(self, *launcher, user=ALICE):
        self.process = machine.start(*launcher, *self.command, user=user, env=VARIABLES)
        return self

    def _read(self, name):
        return json.loads(wait_for(lambda: machine.text_of(self.folder / name)))

    def pid(self, rank):
        return self._read(f"{rank}.pid")

    def seen_by(self, rank, driver):
        """The rank's GPUs, or its error."""
        found = self._read(f"{rank}.json")
        return found if isinstance(found, str) else driver.indices(found)

    def seen(self, driver):
        return [self.seen_by(rank, driver) for rank in range(self.size)]

    def tell(self, step, rank):
        (self.folder / f"{step}.{rank}").touch()

    def release(self, rank):
        self.tell("release", rank)
        self._read(f"{rank}.released")

    def end(self):
        for rank in range(self.size):
            self.tell("release", rank)
            self.tell("end", rank)
        done = machine.finish(self.process)
        assert done.returncode == 0, done.stdout + done.stderr


def launched(code, size=2, **options):
    return Ranks(code, size).start(*torchrun(size), **options)


def assert_nothing_is_left():
    assert gets("4", user=BOB) == [0, 1, 2, 3]
    wait_for(lambda: not machine.find_processes("gpuclaim.user_claims.keeper "))


def test_ranks_share_a_claim_in_one_order_and_each_holds_its_own_gpu(driver):
    ranks = launched("gpuclaim.claim(3, include='3,0,2')", 3)
    assert ranks.seen(driver) == [[3, 0, 2]] * 3
    assert [driver.pids(gpu) for gpu in (3, 0, 2)] == [[ranks.pid(rank)] for rank in range(3)]
    assert [gpu["intruders"] for gpu in machine.status()] == [[]] * 4
    assert refusal("2", user=BOB).count("claimed by") == refusal("2", user=BOB).count("pid") == 3
    ranks.end()
    assert not machine.claim_files(USER_STATE)
    assert_nothing_is_left()


def test_a_claim_of_one_is_the_ranks_own(driver):
    assert sorted(launched("gpuclaim.claim(1)").seen(driver)) == [[0], [1]]


def test_ranks_do_not_share_the_one_gpu_of_an_enclosing_claim(driver):
    ranks = Ranks("gpuclaim.claim(1)").start("gpuclaim", "run", "--", *torchrun())
    served, refused = sorted(ranks.seen(driver), key=str, reverse=True)
    assert served == [0]
    assert "1 GPU needed, 0 available" in refused


@pytest.mark.parametrize(("count", "size"), [(2, 2), (4, 2), (2, 3)])
def test_any_count_above_one_is_shared_with_one_context_on_each_gpu(driver, count, size):
    ranks = launched(f"gpuclaim.claim({count}, policy='topology')", size)
    first, *others = ranks.seen(driver)
    assert (len(first), others) == (count, [first] * (size - 1))
    assert [len(driver.pids(gpu)) for gpu in first] == [1] * count


def test_ranks_that_ask_for_different_gpus_get_their_own(driver):
    ranks = launched("gpuclaim.claim(2, include=[2 * rank, 2 * rank + 1])")
    assert ranks.seen(driver) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("user", [ALICE, BOB], ids=["one user", "two users"])
def test_two_launches_with_the_same_variables_do_not_share(driver, user):
    both = [launched("gpuclaim.claim(2)"), launched("gpuclaim.claim(2)", user=user)]
    assert sorted(ranks.seen(driver) for ranks in both) == [[[0, 1]] * 2, [[2, 3]] * 2]


def test_two_processes_of_one_rank_do_not_share(driver):
    variables = {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    assert [holding("2", env=variables).indices for _ in range(2)] == [[0, 1], [2, 3]]


def test_launches_by_hand_are_told_apart_by_their_ports(driver):
    def rank(number, port):
        variables = {"LOCAL_RANK": number, "WORLD_SIZE": "2", "MASTER_PORT": port}
        return holding("2", env=variables).indices

    found = [rank("0", "1"), rank("1", "2"), rank("0", "2"), rank("1", "1")]
    assert found == [[0, 1], [2, 3], [2, 3], [0, 1]]


def test_a_wrapper_script_may_stand_between_the_launcher_and_a_rank(driver):
    ranks = Ranks("gpuclaim.claim(2)").start(*torchrun(), machine.script('"$@"; exit'))
    assert ranks.seen(driver) == [[0, 1]] * 2


@pytest.mark.parametrize("first_to_go", [0, 1])
@pytest.mark.parametrize("own_ranks", [False, True], ids=["torchrun", "own ranks"])
def test_the_claim_lasts_until_the_last_rank_has_released_or_gone(driver, first_to_go, own_ranks):
    ranks = Ranks("wait_for('claim'); gpuclaim.claim(4, placeholder=None); start_ranks(2)")
    ranks.start(*([] if own_ranks else torchrun()))
    for rank in (0, 1):
        ranks.tell("claim", rank)
        assert ranks.seen_by(rank, driver) == [0, 1, 2, 3]
    ranks.release(first_to_go)
    assert f"claimed by pid {ranks.pid(1 - first_to_go)}" in refusal(user=BOB)
    machine.kill(ranks.pid(first_to_go))
    assert "claimed by" in refusal(user=BOB)
    machine.kill(ranks.pid(1 - first_to_go))
    assert_nothing_is_left()


def test_a_late_rank_joins_whatever_the_first_has_done_meanwhile(driver):
    claim = "gpuclaim.claim(2, min_memory='30G')"
    ranks = launched(f"wait_for('claim'); {claim}")
    ranks.tell("claim", 0)
    assert ranks.seen_by(0, driver) == [2, 3]
    driver.change(2, unlisted_mib=30_000)
    shutil.rmtree(USER_STATE)
    wait_until_queued(claimant("4, wait=True", user=BOB).pid)
    ranks.tell("claim", 1)
    assert ranks.seen_by(1, driver) == [2, 3]


def queue_with_another_user_between_the_ranks():
    blocker, ranks = holding("4"), launched("wait_for('claim'); gpuclaim.claim(4, wait=True)")
    ranks.tell("claim", 0)
    wait_until_queued(ranks.pid(0))
    other = claimant("4, wait=True", user=BOB)
    wait_until_queued(other.pid)
    ranks.tell("claim", 1)
    wait_until_queued(ranks.pid(1))
    return blocker, ranks, other


def test_ranks_that_wait_are_served_together(driver):
    blocker, ranks, other = queue_with_another_user_between_the_ranks()
    blocker.end()
    assert ranks.seen(driver) == [[0, 1, 2, 3]] * 2
    ranks.end()
    assert other.hear() == [0, 1, 2, 3]


def test_a_rank_that_dies_in_the_queue_strands_nobody(driver):
    blocker, ranks, other = queue_with_another_user_between_the_ranks()
    machine.kill(ranks.pid(0), blocker.pid)
    assert other.hear() == [0, 1, 2, 3]
    other.end()
    assert ranks.seen_by(1, driver) == [0, 1, 2, 3]


def test_a_rank_that_dies_while_it_claims_strands_nobody(driver):
    dying = f"lambda _: rank or os.kill(os.getpid(), {int(signal.SIGKILL)})"
    ranks = launched(f"wait_for('claim'); gpuclaim.claim(4, placeholder={dying})")
    ranks.tell("claim", 0)
    wait_for(lambda: not machine.alive(ranks.pid(0)))
    ranks.tell("claim", 1)
    assert ranks.seen_by(1, driver) == [0, 1, 2, 3]
    ranks.end()
    assert_nothing_is_left()


@pytest.mark.parametrize("own_ranks", [False, True], ids=["torchrun", "own ranks"])
def test_each_rank_holds_its_own_exclusive_gpu(driver, own_ranks):
    for gpu in range(3):
        driver.change(gpu, compute_mode=EXCLUSIVE_PROCESS)
    ranks = Ranks("gpuclaim.claim(3); start_ranks(3)", 3).start(*([] if own_ranks else torchrun(3)))
    assert ranks.seen(driver) == [[0, 1, 2]] * 3
    assert [driver.pids(gpu) for gpu in range(3)] == [[ranks.pid(rank)] for rank in range(3)]
    ranks.end()
    assert_nothing_is_left()


def test_ranks_with_several_exclusive_gpus_each_may_divide_them_as_they_like(driver):
    for gpu in range(4):
        driver.change(gpu, compute_mode=EXCLUSIVE_PROCESS)
    assert launched("gpuclaim.claim(4)").seen(driver) == [[0, 1, 2, 3]] * 2
    assert driver.in_use() == []


def test_a_placeholder_that_cannot_be_handed_over_is_named(driver):
    driver.change(1, compute_mode=EXCLUSIVE_PROCESS)
    ranks = Ranks("gpuclaim.claim(2, placeholder='pycuda'); start_ranks(2)").start()
    assert "needs the default placeholder" in ranks.seen_by(1, driver)


def test_a_spawned_worker_can_use_its_parents_exclusive_gpus(driver):
    driver.change(1, compute_mode=EXCLUSIVE_PROCESS)
    program = Program("""
        import multiprocessing
        gpuclaim.claim(2)
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=visible_gpus, args=[True])
            worker.start(); worker.join()
            say(worker.exitcode); input()
    """)
    assert program.hear() == 0
    assert driver.in_use() == [0]


def test_a_scripts_own_ranks_repeat_its_claim_of_one(driver):
    assert (
        Ranks("gpuclaim.claim(1, wait=True); start_ranks(3)", 3).start().seen(driver) == [[0]] * 3
    )


def test_a_script_with_its_own_ranks_can_claim_again_while_they_still_have_the_gpus(driver):
    again = "wait_for('again'); os.environ.pop('WORLD_SIZE'); gpuclaim.release(); gpuclaim.claim(2)"
    ranks = Ranks(f"gpuclaim.claim(2); start_ranks(2); {again}").start()
    wait_for(lambda: driver.pids(1) == [ranks.pid(1)])
    ranks.tell("again", 0)
    assert ranks.seen_by(0, driver) == [0, 1]


def test_the_program_does_not_notice_the_thread_that_hands_gpus_over():
    program = Program("""
        import signal, threading
        with gpuclaim.claim(2):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            os.kill(os.getpid(), signal.SIGUSR1)
            say(signal.sigwait([signal.SIGUSR1]), threading.active_count())
        input()
    """)
    assert program.hear() == [signal.SIGUSR1, 1]
    wait_for(lambda: len(os.listdir(f"/proc/{program.pid}/task")) == 1)


def test_ranks_book_one_share():
    driver = Driver(uniform_node(2))
    configure(shared_gpus=[0, 1], shares_per_gpu=3)
    assert launched("gpuclaim.claim(2, share=True)").seen(driver) == [[0, 1]] * 2
    assert [gpu["free_shares"] for gpu in machine.status()] == [2, 2]


def test_the_safe_gpu_swap_shares_too(driver):
    swap = "from gpuclaim.compat import safe_gpu as s; s.claim_gpus(2, s.PyCudaPlaceholder())"
    ranks = launched(swap)
    assert ranks.seen(driver) == [[0, 1]] * 2
    assert [driver.pids(gpu) for gpu in (0, 1)] == [[ranks.pid(0)], [ranks.pid(1)]]


@pytest.mark.root
@pytest.mark.parametrize("name", ["own", "the ranks'"])
def test_a_rank_does_not_join_another_users_record_with_its_launchs_key(driver, name):
    ranks = launched("wait_for('claim'); gpuclaim.claim(2)")
    ranks.tell("claim", 0)
    assert ranks.seen_by(0, driver) == [0, 1]
    other = Program(
        f"""
        from gpuclaim.claims.user_ledger import UserLedger
        ledger = UserLedger()
        (real,) = ledger.read()
        copy = real._replace(uuids={driver.uuids(2, 3).split(",")}, created=1.0)
        copy = copy._replace(token=f"{{os.getuid() if {name == "own"} else real.uid}}.a")
        ledger.add(copy)
        say(len(ledger.read())); input()
        """,
        user=BOB,
    )
    assert other.hear() == 2
    ranks.tell("claim", 1)
    assert ranks.seen_by(1, driver) == [0, 1]


@pytest.mark.root
def test_only_its_own_user_can_have_a_placeholder_handed_over(driver):
    owner = holding("2")
    claim_id = machine.claim_files(USER_STATE)[0].name.partition("@")[2]
    ask = f"""
        from gpuclaim.user_claims import placeholders
        say(placeholders._ask({claim_id!r}, [{driver.uuids(1)!r}]))
    """
    says(ask, user=BOB)
    assert driver.pids(1) == [owner.pid]
    says(ask, user=ALICE)
    assert driver.pids(1) == []


def test_two_mpiruns_share_a_claim_each(driver):
    second_host()  # Open MPI does not start on a machine that has only a loopback interface.
    wrapper = machine.script(
        'export LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK WORLD_SIZE=2; "$@"; exit'
    )
    first = Ranks("gpuclaim.claim(2)").start(*MPIRUN)
    first.pid(0)  # Two that start at once may both try to make Open MPI's folder.
    both = [first, Ranks("gpuclaim.claim(2)").start(*MPIRUN, wrapper)]
    assert sorted(ranks.seen(driver) for ranks in both) == [[[0, 1]] * 2, [[2, 3]] * 2]
    for ranks in both:
        ranks.end()


@pytest.mark.parametrize(("count", "expected"), [(2, [[0, 1], [0, 1]]), (1, [[0], [1]])])
@pytest.mark.variants
def test_under_srun(cluster, driver, count, expected):
    cluster.start()
    ranks = Ranks(f"gpuclaim.claim({count}, wait=True)").start("srun", "-n2", "--gres=gpu:4")
    assert sorted(ranks.seen(driver)) == expected
    ranks.end()


def test_two_steps_of_one_job_do_not_share(cluster, driver):
    cluster.start()
    both = [Ranks("gpuclaim.claim(2)") for _ in range(2)]
    steps = "".join(f"srun --overlap -n2 {' '.join(map(str, r.command))} & " for r in both)
    machine.run("sbatch", "-n2", "--gres=gpu:4", "--wrap", f"{steps}wait", user=ALICE)
    assert sorted(ranks.seen(driver) for ranks in both) == [[[0, 1]] * 2, [[2, 3]] * 2]


@pytest.mark.parametrize("launcher", [["--launcher", "mpi"], []], ids=["mpi", "own ranks"])
def test_inside_a_job(system, driver, launcher):
    second_host()
    ranks = Ranks("gpuclaim.claim(2, wait=True); start_ranks(2)")
    ranks.process = submit(system, "--gpus", "2", *launcher, "--", *ranks.command)
    assert ranks.seen(driver) == [[0, 1]] * 2
    assert [gpu["intruders"] for gpu in machine.status()] == [[]] * 4
    ranks.end()
