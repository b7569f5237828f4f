"""The examples in the README and the manual, as they stand there."""

import json
import re
from datetime import datetime
from pathlib import Path

import numpy
import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.kinds import A100, install, varied_node
from tests.lab.rig.machine import ALICE, BIN, BOB, CAROL, WORK, run, text_of
from tests.lab.rig.manual import blocks, matches, run_page
from tests.lab.rig.runs import outsider

# The samples show the lab's users.
pytestmark = pytest.mark.root

TRAIN = """
import json, os, signal, sys
print("training on", os.environ["CUDA_VISIBLE_DEVICES"])
if "GPUCLAIM_REQUEUE" in os.environ:
    signal.pause()
if "GPUCLAIM_TRIAL" in os.environ and "--lr" in sys.argv:
    loss = float(sys.argv[-1]) + 1 / int(sys.argv[2]) if "--dim_z" in sys.argv else 0
    json.dump({"loss": loss}, open(os.environ["GPUCLAIM_TRIAL"] + "/result.json", "w"))
"""
OUTSIDE_THE_LAB = "make demo|/opt/gpuclaim/bin/pip|--hosts @all --(submit|html report)|--nodes"

# Patterns of whole lines that each page's code must print, besides its samples.
WITHOUT_A_SCHEDULER = {
    "README.md": [r"training on 2,3", r"4 trials: 4 succeeded", r"\(2, 3\)"],
    "docs/workstation.md": [r"\(2, 3\) \('GPU-\S+', 'GPU-\S+'\)", r"0 \[0, 1\] 1 2"],
    "docs/sweeps.md": [
        r"6 trials: 6 succeeded",
        r"z10h3-4 +succeeded .*",
        r"lr0\.1 \{'lr': '0\.1'\} \['python', 'train\.py', '--lr', '0\.1'\]",
        r"True \{'succeeded': 4\} .*",
    ],
    "docs/hosts.md": [r"True \(\) 6", r"\[\(0, 'node1', 2\), .*"],
    "docs/migration.md": [r"\[0\]", r"\[0, 1, 2, 3\] \{0: 1, 1: 1, 2: 1, 3: 1\}"],
    "docs/drivers.md": [],
    "docs/installing.md": [],
}


@pytest.fixture(autouse=True)
def users_files(driver):
    (WORK / "train.py").write_text(TRAIN)
    (WORK / "train.sh").write_text("#!/bin/sh\n#$ -cwd\nexec sleep 600\n")
    (WORK / "sweep.toml").write_text(blocks("docs/sweeps.md", "toml")[0])
    numpy.save(WORK / "points.npy", numpy.arange(60.0).reshape(-1, 2))


@pytest.fixture
def two_nodes_of_a100s(cell):
    start_ssh()
    cell.add_node2().reset(uniform_node(2, **A100))
    run("qconf", "-mattr", "exechost", "complex_values", "gpu=2", "node2", check=False)
    return Driver(uniform_node(4, **A100))


def no_scheduler():
    """A prefix for commands, under which they find no scheduler of another test's."""
    (folder := WORK / "tools").mkdir()
    for name in ("bash", "ssh"):
        (folder / name).symlink_to(f"/usr/bin/{name}")
    return ["env", "-u", "SGE_ROOT", "-u", "SLURM_CONF", f"PATH={BIN}:{folder}"]


def assert_has_lines(output, patterns):
    missing = [pattern for pattern in patterns if not re.search(f"(?m)^{pattern}$", output)]
    assert missing == [], output


def hold_gpus(cell, host, count, user):
    job = cell.submit("-q", f"*@{host}", "-l", f"gpu={count}", hold=True, open=True, user=user)
    job.started()


@pytest.mark.parametrize(
    ("printed", "is_alike"),
    [("job 7 for 1m05s\na\nb\nend", True), ("job 7 for 1m05s\nend!", False), ("job 7\nend", False)],
)
def test_a_sample_allows_only_for_what_varies(printed, is_alike):
    assert bool(matches("job 4711 for 3s\n...\nend", printed)) == is_alike


@pytest.mark.parametrize("page", WITHOUT_A_SCHEDULER)
def test_pages_without_a_scheduler(page):
    start_ssh()
    second_host().reset()
    output = run_page(page, ALICE, skip=f"{OUTSIDE_THE_LAB}|qsub", prefix=no_scheduler())
    assert_has_lines(output, WITHOUT_A_SCHEDULER[page])


@pytest.mark.parametrize("page", ["README.md", "docs/troubleshooting.md"])
def test_pages_that_show_qsub(cell, page):
    driver = Driver(uniform_node(4, **A100))
    hold_gpus(cell, "node1", 1, BOB)
    driver.change(0, utilization=97)
    run_page(page, ALICE, kinds=["console"])


def test_the_page_on_jobs(cell):
    output = run_page("docs/jobs.md", ALICE, skip=OUTSIDE_THE_LAB)
    saved = r"kmeans: saved 3 centres to centres\.npy"
    assert_has_lines(output, [saved, r"(\d+) sge \S+/train-\1\.log 0", "status 0"])


def test_the_page_for_users(cell, two_nodes_of_a100s):
    hold_gpus(cell, "node2", 2, BOB)
    line = {"version": 1, "host": "node1", "job": "815.1", "shown_as": "815", "user": ALICE}
    line.update(start=0, end=28_800, end_is_upper_bound=False, gpus=[])
    for index, (busy, mib) in enumerate([(91, 38_000), (0, 400)]):
        use = {"uuid": f"GPU-{index}", "index": str(index), "model": A100["model"]}
        use.update(sampled_seconds=28_800, utilization_percent=busy, peak_memory_mib=mib)
        use.update(memory_total_mib=40_960, energy_joules=28_800 * (60 + 2 * busy))
        line["gpus"].append(use)
    keep = "mkdir -p ~/.local/state/gpuclaim/usage && cat >~/.local/state/gpuclaim/usage/old.jsonl"
    run("sh", "-c", keep, input=json.dumps(line), user=ALICE)
    run_page("docs/users.md", ALICE)


def test_the_page_on_grid_engine(bare):
    Driver(uniform_node(4, **A100))
    start_ssh()
    output = run_page("docs/grid-engine.md", None)
    sensor = r"\S+/gpuclaim-sensor"
    doctor = [r"ok +node1: \d+ checks passed", r"ok +node1: job: job \d+ saw GPU 0, and no other"]
    assert_has_lines(output, [*doctor, rf"node1: load_sensor: {sensor} -> .*"])


def test_the_page_on_slurm():
    run_page("docs/slurm.md", None)
    machine.configure()
    machine.CONFIG.write_text(blocks("docs/slurm.md", "toml")[0])
    (WORK / "slurm.sh.j2").write_text(blocks("docs/jobs.md", "jinja")[0])
    script = run("gpuclaim", "render", "--scheduler", "slurm", "--templates", WORK, "true").stdout
    assert "--gres=claim:1\n" in script
    assert "\nmodule load cuda\n" in script


def test_the_page_for_admins(bare, two_nodes_of_a100s):
    driver = two_nodes_of_a100s
    install()
    hold_gpus(bare, "node1", 1, ALICE)
    outsider(driver, 0, user=CAROL)
    outsider(driver, 1)
    driver.change(0, utilization=97)
    driver.change(3, ecc_errors=2)
    run_page("docs/admin.md", None)


def write_january():
    """Two nodes' history, in one file, since the lab's nodes share it."""
    jobs = [
        (ALICE, "node1", "NVIDIA A100-SXM4-40GB", 4, 96, 91, 38000),
        (ALICE, "node2", "Tesla V100-PCIE-16GB", 1, 30, 78, 9000),
        (BOB, "node1", "NVIDIA A100-SXM4-40GB", 2, 120, 12, 4100),
    ]
    (path := Path("/var/lib/gpuclaim/history.jsonl")).parent.mkdir()
    with path.open("w") as file:
        for job, (user, host, model, count, hours, busy, mib) in enumerate(jobs):
            start, seconds = datetime(2026, 1, 5 + 7 * job).timestamp(), 3600 * hours
            use = {"model": model, "sampled_seconds": seconds, "utilization_percent": busy}
            use.update(peak_memory_mib=mib, energy_joules=seconds * (60 + 2 * busy))
            line = {"version": 1, "host": host, "job": f"{job}.1", "user": user, "start": start}
            line.update(end=start + seconds, end_is_upper_bound=False)
            gpus = [{"uuid": f"GPU-{host}-{n}", **use} for n in range(count)]
            print(json.dumps({**line, "gpus": gpus}), file=file)


def test_the_page_on_reports(cell, two_nodes_of_a100s):
    write_january()
    hold_gpus(cell, "node1", 1, ALICE)
    machine.wait_for(lambda: machine.status()[0]["idle_seconds"] is not None)
    run_page("docs/reports.md", ALICE)
    written = re.findall(r"(?m)^# TYPE (\S+)", text_of(WORK / "gpuclaim.prom"))
    listed = re.findall(r"`(gpuclaim_\w*[a-z])`", (CHECKOUT / "docs/reports.md").read_text())
    assert sorted(written) == sorted(listed)


def test_the_page_on_confinement(cell, confining):
    machine.configure(holder="none")  # Its context might or might not be there yet.
    run_page("docs/confinement.md", ALICE, kinds=["console"])


def test_the_page_on_kinds_of_gpu():
    varied_node()
    machine.configure()
    machine.CONFIG.write_text(blocks("docs/kinds.md", "toml")[0])
    output = run_page("docs/kinds.md", ALICE, prefix=no_scheduler())
    assert len(re.findall("(?m)^training on (GPU|MIG)-", output)) == 5


def test_the_page_on_settings():
    machine.configure()
    machine.CONFIG.write_text(blocks("docs/configuration.md", "toml")[0])
    assert machine.states() == ["unavailable", "free", "free", "free"]
    run_page("docs/configuration.md", None)
