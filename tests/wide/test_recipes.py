"""The recipes for Jupyter, Hydra, submitit and dask-jobqueue, on the real ones."""

import json
import re

import pytest

from tests.lab.rig.build import CACHE
from tests.lab.rig.helpers import with_packages
from tests.lab.rig.machine import ALICE, BIN, WORK, run, states, wait_for
from tests.lab.rig.programs import holding
from tests.lab.rig.recipes import recipe

TOOLS = {"PYTHONPATH": str(CACHE / "research")}
NOTEBOOK = """
import sys, nbclient
from nbformat import v4
notebook = v4.new_notebook(cells=[v4.new_code_cell(code) for code in sys.argv[1:]])
for cell in nbclient.execute(notebook).cells:
    print("".join(output.text for output in cell.outputs), end="")
"""
TRAIN = """
import json, hydra, omegaconf
@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    with open(f"{folder}/result.json", "w") as file:
        json.dump(omegaconf.OmegaConf.to_container(config, resolve=True), file)
main()
"""


def test_jupyter(driver):
    (first,) = recipe("Jupyter")
    cells = [first, first, "gpuclaim.release(); print(gpuclaim.current())", first]
    printed = run("python", "-c", NOTEBOOK, *cells, user=ALICE, env=TOOLS).stdout
    claim = "<gpuclaim.Claim of GPUs [0]>"
    assert printed.splitlines() == [claim, claim, "None", claim]


def test_hydra(driver):
    (WORK / "train.py").write_text(TRAIN)
    (WORK / "config.yaml").write_text("optimizer: {lr: 1}\nlayers: []\ntag: none\n")
    assert run("bash", "-c", recipe("Hydra")[0], user=ALICE, env=TOOLS).stderr == ""
    trials = json.loads(run("gpuclaim", "results", "runs/hydra", "--json").stdout)["trials"]
    assert [trial["result"] for trial in trials] == [
        {"optimizer": {"lr": lr}, "layers": layers, "tag": f"lr-{lr}"}
        for lr in (1e-3, 1e-4)
        for layers in ([64, 64], [128])
    ]


def gpus_printed_by(script, *prefix):
    (WORK / "recipe.py").write_text(script)
    with with_packages(CACHE / "research"):  # A job may not get PYTHONPATH.
        printed = run(*prefix, "python", "recipe.py", user=ALICE).stdout
    return re.findall(r"GPU-\S+", printed)


def test_submitit_on_a_workstation(driver):
    holding("3")
    without_slurm = ["env", f"PATH={BIN}"]
    assert gpus_printed_by(*recipe("submitit"), *without_slurm) == [driver.uuids(3)] * 2


def test_submitit_under_slurm(cluster, driver):
    cluster.start()
    cluster.submit("--gres=gpu:3", hold=True).started()
    assert gpus_printed_by(*recipe("submitit")) == [driver.uuids(3)] * 2


@pytest.mark.parametrize("scheduler", ["sge", "slurm"])
def test_dask_jobqueue(request, driver, scheduler):
    script, for_slurm = recipe("dask-jobqueue")
    if scheduler == "slurm":
        request.getfixturevalue("cluster").start(node_settings="RealMemory=16000")
        script = re.sub(r"(?m)^cluster = .*\n", for_slurm, script)
    else:
        request.getfixturevalue("cell")
    on_loopback = ["env", f"DASK_JOBQUEUE__{scheduler.upper()}__INTERFACE=lo"]
    assert sorted(gpus_printed_by(script, *on_loopback)) == sorted(driver.uuids(0, 1).split(","))
    wait_for(lambda: states() == ["free"] * 4)
