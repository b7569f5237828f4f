"""The examples in the README and the manual, as they stand there."""

import re

import numpy
import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.kinds import varied_node
from tests.lab.rig.machine import ALICE, BIN, WORK, run, text_of

TRAIN = "import os; print('training on', os.environ['CUDA_VISIBLE_DEVICES'])"
FREE_GPU = r"3 +a100 .* free .*"

# Patterns of whole lines that each page's examples must print. GPUs 2 and 3 are the large ones.
RESEARCHERS_PAGES = {
    "README.md": [
        FREE_GPU,
        r"training on 2,3",
        r"training on 0,1",
        r"4 trials: 4 succeeded",
        r"\(2, 3\)",
    ],
    "docs/workstation.md": [r"training on 2,3", r"\(2, 3\) \('GPU-\S+', 'GPU-\S+'\)"],
    "docs/jobs.md": [
        r"#\$ -l gpu=2",
        r"#\$ -l h_rt=2:00:00",
        r"training on 0,1",
        r"kmeans: saved 3 centres to centres\.npy",
        r"(\d+) local \S+/train-\1\.log 0",
        r"status 0",
    ],
    "docs/sweeps.md": [
        r"z10lr0\.001 +succeeded .*",
        r"z10lr0\.001 +succeeded .* 10 +0\.001",
        r"6 trials: 6 succeeded",
        r"z10h3-4 +succeeded .*",
        r"lr0\.1 \{'lr': '0\.1'\} \['python', 'train\.py', '--lr', '0\.1'\]",
        r"True \{'succeeded': 4\} .*",
        r"0 \[0, 1\] 1 2",
        rf"node2 +{FREE_GPU}",
        r"World size: 6",
        r"True \(\) 6 \[\(0, 'node1', 2\), .*",
    ],
    "docs/migration.md": [r"\[0\]", r"\[0, 1, 2, 3\] \{0: 1, 1: 1, 2: 1, 3: 1\}"],
    "docs/drivers.md": [r"ok +cuda: GPU 3: .*", r"ok +holder: GPU 3: .* with 300 MiB, .*"],
}
ADMINS_PAGES = {
    "docs/grid-engine.md": [
        r"Dry run: \d+ changes were not made\.",
        r"node1: load_sensor: \(unset\) -> \S+/gpuclaim-sensor",
        r"node1: load_sensor: \S+/gpuclaim-sensor -> \(unset\)",
    ],
    "docs/admin.md": [
        FREE_GPU,
        r' +"state": "free",',
        r"Drained (GPU-\S+)\nResumed \1",
        rf"{ALICE} +1 .*",
    ],
    "docs/slurm.md": [r"TaskProlog=\S+/gpuclaim-task-prolog", r"/etc/tmpfiles\.d/gpuclaim\.conf"],
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (CHECKOUT / page).read_text())


def run_examples(page, user, skip="(?!)"):
    """Runs the page's shell and Python examples, and returns all that they print."""
    (WORK / "train.py").write_text(TRAIN)
    numpy.save(WORK / "points.npy", numpy.arange(60.0).reshape(-1, 2))
    (WORK / "sweep.toml").write_text(blocks("docs/sweeps.md", "toml")[0])
    # No scheduler of another test's is to be found.
    hide = ["env", "-u", "SGE_ROOT", "-u", "SLURM_CONF", f"PATH={BIN}:{tools()}"] if user else []
    examples = [
        ["bash", "-ec", text] for text in blocks(page, "sh") if not re.search(skip, text, re.S)
    ]
    examples += [["python", "-c", text] for text in blocks(page, "python")]
    assert examples
    return "".join(run(*hide, *example, user=user).stdout for example in examples)


def assert_has_lines(output, patterns):
    missing = [pattern for pattern in patterns if not re.search(f"(?m)^{pattern}$", output)]
    assert missing == [], output


def tools():
    """A PATH with no scheduler on it."""
    folder = WORK / "tools"
    folder.mkdir()
    for name in ("bash", "ssh"):
        (folder / name).symlink_to(f"/usr/bin/{name}")
    return folder


@pytest.mark.parametrize("page", RESEARCHERS_PAGES)
def test_a_researchers_pages(driver, page):
    start_ssh()
    second_host().reset()
    output = run_examples(page, ALICE, skip="make demo|/opt/gpuclaim|--nodes")
    assert_has_lines(output, RESEARCHERS_PAGES[page])


@pytest.mark.root
@pytest.mark.parametrize("page", ADMINS_PAGES)
def test_an_admins_pages(root_cell, page):
    root_cell.submit("-l", "gpu=1").finish()
    assert_has_lines(run_examples(page, None, skip="/opt/gpuclaim"), ADMINS_PAGES[page])
    assert machine.states() == ["free"] * 4
    if page == "docs/admin.md":
        assert_has_lines(text_of(WORK / "gpuclaim.prom"), [r"gpuclaim_up 1\.0"])


def test_the_page_on_kinds_of_gpu(driver):
    varied_node()
    machine.configure()
    machine.CONFIG.write_text(blocks("docs/kinds.md", "toml")[0])
    output = run_examples("docs/kinds.md", ALICE)
    assert len(re.findall("(?m)^training on (GPU|MIG)-", output)) == 4
    table = run("gpuclaim", "status").stdout
    assert table.split() == blocks("docs/kinds.md", "text")[0].split()


def test_the_example_settings_are_valid(driver):
    machine.configure()
    for page in ("docs/configuration.md", "docs/slurm.md"):
        machine.CONFIG.write_text(blocks(page, "toml")[0])
        assert len(machine.status()) == 4


def test_the_example_template_with_the_slurm_pages_settings(driver):
    machine.configure()
    machine.CONFIG.write_text(blocks("docs/slurm.md", "toml")[0])
    (WORK / "slurm.sh.j2").write_text(blocks("docs/jobs.md", "jinja")[0])
    script = run("gpuclaim", "render", "--scheduler", "slurm", "--templates", WORK, "true").stdout
    assert "--gres=claim:1\n" in script
    assert "\nmodule load cuda\n" in script
