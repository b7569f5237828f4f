"""Real Apptainer, from conda-forge. Its image is empty, with the lab's programs bound into it."""

import pwd
import shlex
import sys

import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE
from tests.lab.rig.machine import ALICE, BIN, BOB, LAB, configure, run
from tests.lab.rig.runs import Workload
from tests.wide import systemd

APPTAINER, IMAGE = CACHE / "apptainer/env/bin/apptainer", LAB / "image"
BINDS = f"-B /usr,/run/lab,/etc/ld.so.cache,{sys.base_prefix}"
RECIPE = """Bootstrap: scratch
%setup
    cd "$APPTAINER_ROOTFS" && mkdir -p usr run/lab etc && touch etc/passwd etc/group
    for name in bin lib lib64 sbin; do ln -s usr/$name; done
"""
pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif(not APPTAINER.exists(), reason="needs micromamba, and `make test-wide`"),
    pytest.mark.usefixtures("image"),
]
SECOND = "${CUDA_VISIBLE_DEVICES#*,}"
# What comes before `apptainer exec`, its options, and which of GPUs 1 and 2 the container opens.
WAYS = [
    ("", "", [1, 2]),
    ("", "--cleanenv", [1, 2]),
    ("", "--containall --nv", [1, 2]),
    ("", "--compat --nv", [1, 2]),
    ("", "--cleanenv --env-file /dev/null", [1, 2]),
    (f"CUDA_VISIBLE_DEVICES={SECOND}", "", [2]),
    (f"CUDA_VISIBLE_DEVICES={SECOND}", "--cleanenv", [2]),
    ("CUDA_VISIBLE_DEVICES=", "--cleanenv", []),
    (f"APPTAINERENV_CUDA_VISIBLE_DEVICES={SECOND}", "--cleanenv", [2]),
    ("", f"--cleanenv --env CUDA_VISIBLE_DEVICES={SECOND}", [2]),
    (f"{BIN}/gpuclaim run --", "--cleanenv", [1]),
    (f"{BIN}/gpuclaim run -n 0 --", "--cleanenv", []),
]


@pytest.fixture
def image():
    if not IMAGE.exists():
        (LAB / "image.def").write_text(RECIPE)
        run(APPTAINER, "-s", "build", "--sandbox", IMAGE, LAB / "image.def", cwd=LAB)
        IMAGE.chmod(0o755)


def container(options=""):
    return f"{APPTAINER} exec {BINDS} {options} {IMAGE}"


def every_way():
    """A script that runs a workload in each way, and those workloads."""
    workloads = [Workload() for _ in WAYS]
    lines = []
    for (before, options, _), workload in zip(WAYS, workloads, strict=True):
        line = f"{before} {container(options)} {shlex.join(workload.command)}"
        # Apptainer warns that a narrowed value wins over a copy, and that --nv finds no programs.
        may_warn = "CUDA_VISIBLE_DEVICES" in line or "--nv" in line
        lines.append(f"{line} 2>/dev/null" if may_warn else line)
    return "\n".join(lines), workloads


def assert_each_got_its_gpus(workloads, driver):
    got = [driver.indices(workload.started().bus_ids) for workload in workloads]
    assert [(*way[:2], gpus) for way, gpus in zip(WAYS, got, strict=True)] == WAYS


@pytest.mark.parametrize("settings", [{}, {"confine": False}], ids=["confined", "unconfined"])
def test_under_grid_engine(cell, driver, settings):
    configure(**settings)
    driver.change(2, model=driver.gpus[1].model)  # Otherwise the two A100s would be preferred.
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    script, workloads = every_way()
    job = cell.submit("-l", "gpu=2", script=script)
    assert_each_got_its_gpus(workloads, driver)
    assert "WARNING" not in job.output
    assert cell.submit(script=f'{container("--cleanenv")} "$@"').finish().bus_ids == []


def test_under_slurm(cluster, driver):
    cluster.start().submit("--gres=gpu:1", hold=True, user=BOB).started()
    script, workloads = every_way()
    job = cluster.submit("--gres=gpu:2", script=script)
    assert_each_got_its_gpus(workloads, driver)
    assert "WARNING" not in job.output
    assert cluster.submit(script=f'{container("--cleanenv")} "$@"').finish().bus_ids == []


def test_each_task_of_a_slurm_step_keeps_its_own_gpu(cluster, driver):
    step = f'srun -n2 --gpus-per-task=1 {container("--cleanenv --env-file /dev/null")} "$@"'
    job = cluster.start().submit("-n2", "--gres=gpu:2", script=step)
    job.started(2)
    assert sorted(driver.indices(report.bus_ids) for report in job.reports()) == [[0], [1]]


def test_under_run(driver):
    script, workloads = every_way()
    done = run(
        "gpuclaim", "run", "-n", "2", "--include", "1,2", "--", "sh", "-ec", script, user=ALICE
    )
    assert_each_got_its_gpus(workloads, driver)
    assert "WARNING" not in done.stderr


def test_the_users_own_file_of_variables_stays_in_force(driver):
    (own := machine.WORK / "own.env").write_text("MINE=yes\n")
    claim = ["gpuclaim", "run", "--include", "2", "--", *container("--cleanenv").split()]
    run(*claim, *(workload := Workload()).command, user=ALICE, env={"APPTAINER_ENV_FILE": str(own)})
    assert workload.started().environment["MINE"] == "yes"
    assert driver.indices(workload.started().bus_ids) == [2]


@pytest.mark.parametrize("options", ["--contain", "--containall"])
def test_siblings_with_a_tmp_each_get_different_gpus(driver, options):
    workload = Workload("hold")
    sibling = f"{container(options)} {BIN}/gpuclaim run -- {shlex.join(workload.command)} &"
    # With pids of their own, their reports need folders of their own.
    other = Workload("hold")
    script = f"{sibling} {sibling.replace(str(workload.folder), str(other.folder))} wait"
    outer = machine.start(
        "gpuclaim", "run", "-n", "2", "--include", "1,2", "--", "sh", "-c", script, user=ALICE
    )
    got = sorted(driver.indices(each.started().bus_ids) for each in (workload, other))
    for each in (workload, other):
        each.let_go()
    machine.finish(outer)
    assert got == [[1], [2]]


@pytest.mark.skipif(not systemd.is_possible(), reason="needs systemd")
def test_an_instance_stays_in_its_job_although_its_user_has_a_session(cell, driver):
    uid = pwd.getpwnam(ALICE).pw_uid
    session = (
        f"XDG_RUNTIME_DIR=/run/user/{uid},DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/{uid}/bus"
    )
    script = (
        f'{APPTAINER} instance start {BINDS} {IMAGE} mine && {APPTAINER} exec instance://mine "$@"'
    )
    with systemd.running("v2", cell) as node:
        # A container can mount /proc only if some mount of it has nothing on top.
        node.run("mount", "--mkdir", "-t", "proc", "proc", "/run/whole-proc")
        node.run("gpuclaim", "install", "node")
        for unit in ("user-runtime-dir", "user"):
            node.systemctl(f"start {unit}@{uid}")
        cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
        report = cell.submit("-l", "gpu=1", "-v", session, script=script).finish()
        assert driver.indices(report.bus_ids) == [1]
        assert not machine.find_processes("[mine]")
