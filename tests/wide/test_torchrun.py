"""Real PyTorch ranks through `gpuclaim submit`. They talk by gloo, on the CPU."""

import json

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE
from tests.lab.rig.helpers import AWKWARD
from tests.lab.rig.machine import LAB, WORK
from tests.lab.rig.runs import Workload
from tests.lab.rig.two_nodes import submit

TORCHRUN = ["--launcher", "torchrun", "--setup", f"PATH={CACHE}/torch/bin:$PATH"]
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


def train(work, mode="open"):
    (WORK / "train.py").write_text(TRAIN)
    return ["train.py", work.folder, mode]


def assert_success(process):
    done = machine.finish(process, timeout=170)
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
    assert machine.finish(two_nodes.submit(*TORCHRUN, "sh", "-c", rank)).returncode != 0
    machine.wait_for(lambda: not machine.find_processes("sleep 700"))


def test_two_jobs_on_one_node_have_a_port_each(system):
    works = [Workload(), Workload()]
    jobs = [submit(system, *TORCHRUN, "--", "python", *train(work, "hold")) for work in works]
    ports = {work.started().environment["MASTER_PORT"] for work in works}
    assert len(ports) == 2
    for work, job in zip(works, jobs, strict=True):
        work.let_go()
        assert_success(job)
