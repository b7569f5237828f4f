"""Real Lightning, on the CPU. A run trains on all its data exactly once, or fails and says why."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, WORK
from tests.lab.rig.recipes import recipe
from tests.lab.rig.two_nodes import submit
from tests.wide.trainers import HUNG, SETUP, VARIABLES

pytestmark = pytest.mark.timeout(900)

SAMPLES = 64
MODEL = f"""
import faulthandler, json, os
import gpuclaim, lightning, torch

faulthandler.dump_traceback_later({HUNG // 2}, exit=True)  # A rank that hangs shows where.
loader = torch.utils.data.DataLoader(torch.arange({SAMPLES}.0), batch_size=4)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.layer(batch[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_end(self):
        claim = gpuclaim.current()
        report = dict(seen=self.seen, weight=self.layer.weight.item(), host=os.uname().nodename)
        with open(f"rank.{{report['host']}}.{{os.getpid()}}", "w") as file:
            json.dump({{**report, "gpus": claim and ",".join(claim.uuids)}}, file)
"""
LAUNCHERS = ["none", "each", "torchrun", "mpi"]
on_slurm = pytest.mark.parametrize("two_nodes", ["slurm"], indirect=True)


def script(settings=None, epochs=1):
    """Writes the recipe's script, or one with no claim and these settings of the Trainer."""
    plain = "import lightning; from model import Model, loader\n"
    plain += f"lightning.Trainer(max_epochs={epochs}, {settings}).fit(Model(), loader)"
    (WORK / "model.py").write_text(MODEL)
    (WORK / "train.py").write_text(recipe("Lightning")[0] if settings is None else plain)
    return ["python", "train.py"]


def options(launcher, gpus=2):
    return [f"--gpus={gpus}", *SETUP, *([] if launcher == "none" else ["--launcher", launcher])]


def one_run(process):
    """Checks that one model has been trained on everything. Returns each rank's host and GPUs."""
    done = machine.finish(process, timeout=HUNG)
    assert done.returncode == 0, done.stdout + done.stderr
    reports = [json.loads(path.read_text()) for path in WORK.glob("rank.*")]
    assert sorted(sample for each in reports for sample in each["seen"]) == list(range(SAMPLES))
    assert len({each["weight"] for each in reports}) == 1
    return sorted((each["host"], each["gpus"]) for each in reports)


def failure(process):
    done = machine.finish(process, timeout=HUNG)
    assert done.returncode not in (0, 124)
    return done.stdout + done.stderr


def test_on_a_workstation(driver):
    process = machine.start(*script(), user=ALICE, env=VARIABLES)
    assert one_run(process) == [("node1", driver.uuids(0, 1))] * 2
    machine.wait_for(lambda: machine.states() == ["free"] * 4)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
def test_on_one_node(system, driver, launcher):
    second_host()  # Open MPI does not start on a machine that has only a loopback interface.
    ranks = one_run(submit(system, *options(launcher), *script()))
    assert ranks == [("node1", driver.uuids(0, 1))] * 2


@pytest.mark.parametrize("launcher", LAUNCHERS[1:])
def test_on_two_nodes(two_nodes, launcher):
    ranks = one_run(two_nodes.submit(*options(launcher), *script()))
    node1, node2 = two_nodes.drivers.values()
    assert ranks == [("node1", node1.uuids(0, 1))] * 2 + [("node2", node2.uuids(1, 2))] * 2


def test_two_nodes_need_a_launcher(two_nodes):
    job = two_nodes.submit(*options("none"), *script("devices=2, num_nodes=2"))
    assert "submit it with --launcher torchrun" in failure(job)


@on_slurm
@pytest.mark.parametrize("launcher", ["each", "torchrun"])
def test_one_gpu_on_each_node_does_not_make_two_models(two_nodes, launcher):
    ranks = one_run(two_nodes.submit(*options(launcher, gpus=1), *script("")))
    assert ranks == [("node1", None), ("node2", None)]


@on_slurm
@pytest.mark.parametrize(
    ("launcher", "cause"), [("mpi", "does not match the world size"), ("each", "rank < size")]
)
def test_a_script_that_insists_on_one_node_fails_on_two(two_nodes, launcher, cause):
    endless = script("devices=2, num_nodes=1", epochs=-1)
    assert cause in failure(two_nodes.submit(*options(launcher), *endless))
