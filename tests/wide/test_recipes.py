"""The recipes for Jupyter and Hydra, on the real ones."""

import json

from tests.lab.rig.build import CACHE
from tests.lab.rig.machine import ALICE, WORK, run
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
