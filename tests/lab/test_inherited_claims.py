"""What a claim passes on to spawned workers, to containers and in its order of GPUs."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, wait_for
from tests.lab.rig.programs import Program, gets, gpuclaim_run, says

pytestmark = pytest.mark.usefixtures("driver")

WORKERS = """
import multiprocessing
{top}
def work(all_there):
    found = {work}
    all_there.wait(60)
    return found
if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    with context.Manager() as manager, context.Pool(2) as pool:
        say(sorted(pool.map(work, [manager.Barrier(2)] * 2, chunksize=1)))
"""
methods = pytest.mark.parametrize("method", ["spawn", "forkserver"])


@methods
@pytest.mark.parametrize(
    "top",
    [
        "gpuclaim.claim(2)",
        "def set_up(): gpuclaim.claim(2, wait=True)\nset_up()",
        "from gpuclaim.compat import gpu_allocator; gpu_allocator.use_gpu('auto', 2)",
    ],
    ids=["plain", "in a function", "gpu_allocator"],
)
def test_workers_get_their_parents_gpus(driver, method, top):
    work = "gpuclaim.current().indices, visible_gpus(True)"
    found = says(WORKERS.format(top=top, work=work, method=method))
    assert [(indices, driver.indices(seen)) for indices, seen in found] == [([0, 1], [0, 1])] * 2


@methods
@pytest.mark.parametrize("guard", ["", "if __name__ == '__main__': "], ids=["top", "main"])
def test_a_claim_that_a_worker_means_is_its_own(method, guard):
    top, work = f"{guard}gpuclaim.claim(2)", "gpuclaim.claim(1).indices"
    assert says(WORKERS.format(top=top, work=work, method=method)) == [[0], [1]]


def test_a_claim_at_the_top_that_asks_for_less_in_a_worker_is_its_own():
    top = "if 'Manager' not in multiprocessing.current_process().name:\n"
    top += "    claim = gpuclaim.claim(2 if __name__ == '__main__' else 1)"
    assert says(WORKERS.format(top=top, work="claim.indices", method="spawn")) == [[0], [1]]


def test_the_script_may_be_edited_before_its_workers_start():
    top = """gpuclaim.claim()
if __name__ == "__main__":
    text = open(__file__).read()
    os.remove(__file__)
    with open(__file__, "w") as file: file.write("# A new line.\\n" + text)"""
    work = "gpuclaim.current().indices"
    assert says(WORKERS.format(top=top, work=work, method="spawn")) == [[0], [0]]


def test_a_script_that_runs_itself_makes_a_claim_within_its_own():
    program = """
        import subprocess
        claim = gpuclaim.claim(2 if len(sys.argv) == 1 else 1)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"])
        else:
            say(claim.indices)
    """
    assert says(program) == [0]


def test_a_notebook_finds_and_releases_its_claim():
    before, same, complaint, after, again = says("""
        before = gpuclaim.release() or gpuclaim.current()
        same = gpuclaim.claim() is gpuclaim.current()
        complaint = failure(gpuclaim.claim)
        gpuclaim.release()
        say(before, same, complaint, gpuclaim.current(), gpuclaim.claim().indices)
    """)
    assert (before, same, after, again) == (None, True, None, [0])
    assert "gpuclaim.current()" in complaint
    assert "gpuclaim.release()" in complaint


@pytest.mark.parametrize("policy", ["pci", "memory", "topology"])
def test_an_inherited_order_is_kept(policy):
    Driver(uniform_node(4))
    assert gets(f"3, policy={policy!r}", env={"CUDA_VISIBLE_DEVICES": "2,0,3"}) == [2, 0, 3]
    assert gets(f"2, policy={policy!r}", env={"CUDA_VISIBLE_DEVICES": "3,1"}) == [3, 1]
    assert gets("2, include=[1, 3]", env={"CUDA_VISIBLE_DEVICES": "3,1"}) == [1, 3]


@pytest.mark.parametrize(
    ("namespaces", "set_up"),
    [("-m", "mount -t tmpfs x /tmp"), ("-mpf", "true"), ("-mpfn", "mount -t tmpfs x /tmp")],
    ids=["own tmp", "own pids", "own everything"],
)
def test_claims_in_a_container_divide_the_gpus_and_pass_the_holder(driver, namespaces, set_up):
    outer = gpuclaim_run("--include", "2,3", "-n", "2")
    variables = {k: v for k, v in outer.started().environment.items() if "GPUCLAIM" in k}
    wait_for(lambda: driver.in_use() == [2, 3])
    own_proc = ["--mount-proc"] if "p" in namespaces else []
    container = ["unshare", "-c", "--keep-caps", namespaces, *own_proc]
    program = """
        import subprocess
        before = dict(os.environ)
        first = gpuclaim.claim(placeholder=None).indices
        second = [sys.executable, "-c", "import gpuclaim; print(*gpuclaim.claim().indices)"]
        say(first, subprocess.check_output(second, env=before, text=True))
    """
    prefix = [*container, "sh", "-ec", f'{set_up}; exec "$@"', "-"]
    assert says(program, prefix=prefix, env=variables) == [[2], "3\n"]


def test_an_ended_parent_is_not_taken_for_a_hidden_one(driver):
    outer = gpuclaim_run(work=())
    variables = {k: v for k, v in outer.started().environment.items() if "GPUCLAIM" in k}
    machine.finish(outer.process)
    wait_for(lambda: machine.states()[0] == "free")
    successor = Program("say(gpuclaim.claim().indices); input()", user=ALICE)
    assert successor.hear() == [0]
    assert gets(env=variables) == [1]
