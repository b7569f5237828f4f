"""Real PyTorch ranks through `gpuclaim submit`. They talk by gloo, on the CPU."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import AWKWARD
from tests.lab.rig.machine import ALICE, LAB, WORK
from tests.lab.rig.runs import Workload
from tests.lab.rig.two_nodes import submit
from tests.wide.trainers import HUNG, SETUP, VARIABLES

pytestmark = pytest.mark.timeout(900)

TORCHRUN = ["--launcher", "torchrun", *SETUP]
TRAIN = f"""
import json, os, runpy, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank()])
dist.all_reduce(total)
os.environ.update(TOTAL=str(total.item()), ARGUMENTS=json.dumps(sys.argv[3:]))
runpy.run_path("{LAB}/workload.py")["main"](*sys.argv[1:3])
dist.destroy_process_group()
"""
# The first time, rank 1 fails, and each rank leaves a worker that keeps its record of the claim.
RESTARTING = f"""
import os, runpy, signal, subprocess, sys, gpuclaim
gpuclaim.claim(2)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    subprocess.Popen(["sleep", "700"], start_new_session=True, **quiet)
    sys.exit(3) if os.environ["RANK"] == "1" else signal.pause()
runpy.run_path("{LAB}/workload.py")["main"](sys.argv[1], "hold")
"""


def train(work, mode="open"):
    (WORK / "train.py").write_text(TRAIN)
    return ["train.py", work.folder, mode]


def assert_success(process):
    done = machine.finish(process, timeout=HUNG)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_all_reduce_over_two_nodes(two_nodes):
    work, words = Workload(), [*AWKWARD, "$$", "${local_rank}", "--n", "--"]
    assert_success(two_nodes.submit("--gpus", "2", *TORCHRUN, "--", *train(work), *words))
    assert two_nodes.seen(work) == 2 * [("node1", [0, 1])] + 2 * [("node2", [1, 2])]
    variables = [report.environment for report in work.reports()]
    assert sorted(each["RANK"] for each in variables) == ["0", "1", "2", "3"]
    assert {each["TOTAL"] for each in variables} == {"6"}
    assert all(json.loads(each["ARGUMENTS"]) == words for each in variables)


def test_a_rank_that_fails_fails_the_job(two_nodes):
    rank = '[ "$RANK" = 0 ] || exit 3; exec sleep 700'
    job = two_nodes.submit(*TORCHRUN, "sh", "-c", rank)
    assert machine.finish(job, timeout=HUNG).returncode != 0
    machine.wait_for(lambda: not machine.find_processes("sleep 700"))


def test_two_jobs_on_one_node_have_a_port_each(system):
    works = [Workload(), Workload()]
    jobs = [submit(system, *TORCHRUN, "--", "python", *train(work, "hold")) for work in works]
    ports = {work.started(timeout=HUNG).environment["MASTER_PORT"] for work in works}
    assert len(ports) == 2
    for work, job in zip(works, jobs, strict=True):
        work.let_go()
        assert_success(job)


@pytest.mark.parametrize(("launcher", "gpus", "total"), [("mpi", 2, "6"), ("each", 1, "1")])
def test_an_all_reduce_needs_no_torchrun(two_nodes, launcher, gpus, total):
    work, options = Workload(), [f"--gpus={gpus}", f"--launcher={launcher}", *SETUP]
    assert_success(two_nodes.submit(*options, "python", *train(work)))
    assert [report.environment["TOTAL"] for report in work.reports()] == [total] * 2 * gpus


def test_two_launches_share_a_claim_each_and_keep_it_over_a_restart(driver):
    (WORK / "train.py").write_text(RESTARTING)
    works = [Workload(), Workload()]
    torchrun = ["torchrun", "--standalone", "--nproc_per_node=2", "--max_restarts=1", "train.py"]
    launches = [machine.start(*torchrun, w.folder, user=ALICE, env=VARIABLES) for w in works]
    for work in works:
        work.started(2, timeout=HUNG)
    seen = [[driver.indices(report.bus_ids) for report in work.reports()] for work in works]
    assert sorted(seen) == [[[0, 1]] * 2, [[2, 3]] * 2]
    assert [len(driver.pids(gpu)) for gpu in range(4)] == [1] * 4
    for work, launch in zip(works, launches, strict=True):
        work.let_go()
        assert_success(launch)
    machine.kill(*machine.find_processes("sleep 700"))
    machine.wait_for(lambda: machine.states() == ["free"] * 4)
