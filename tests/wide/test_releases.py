"""Real installs into /opt/gpuclaim, and the changelog's upgrade of a busy site, word for word."""

import contextlib
import itertools
import os
import re
import sys
import threading

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import history
from tests.lab.rig.build import CACHE, CHECKOUT, LATEST_RELEASE, RELEASES
from tests.lab.rig.cell import BARE, qconf
from tests.lab.rig.cluster import DEFAULTS
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import ALICE, BIN, BOB, CAROL, LAB, WORK, run, wait_for
from tests.lab.rig.manual import blocks
from tests.lab.rig.runs import overlaps

pytestmark = [
    pytest.mark.root,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (CACHE / "for-pip").is_dir(), reason="needs a full clone"),
]
OFFLINE = {
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": str(CACHE / "for-pip"),
}
PIP = "/opt/gpuclaim/bin/pip"


@pytest.fixture
def opt(driver):
    """Gives both hosts an empty /opt/gpuclaim, to which the command `gpuclaim` then leads."""
    start_ssh()
    machine.remove(layer := LAB / "over-opt")
    (layer / "gpuclaim").mkdir(parents=True)
    machine.remove(environment := LAB / "opt-gpuclaim")
    environment.mkdir()
    mounts = [
        ["-t", "overlay", "-o", f"ro,lowerdir={layer}:/opt", "lab", "/opt"],
        ["--bind", environment, "/opt/gpuclaim"],
        ["--bind", machine.script('exec /opt/gpuclaim/bin/gpuclaim "$@"'), BIN / "gpuclaim"],
    ]
    with contextlib.ExitStack() as undo:
        for host, arguments in itertools.product([[], second_host().enter], mounts):
            run(*host, "mount", *arguments)
            undo.callback(run, *host, "umount", "--lazy", arguments[-1])
        run(f"{sys.base_prefix}/bin/python3", "-m", "venv", "/opt/gpuclaim")
        yield


def clone(commit=None):
    """A clone at that commit, or else with the checkout's files as they are now."""
    folder = WORK / f"clone-{commit}"
    run("git", "clone", "--quiet", CHECKOUT, folder)
    if commit:
        run("git", "checkout", "--quiet", commit, cwd=folder)
        return folder
    shipped = ["gpuclaim", "hooks", "templates", "pyproject.toml"]
    run("git", "rm", "-rq", *shipped, cwd=folder)
    run("cp", "-r", *shipped, folder, cwd=CHECKOUT)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=lab", "-c", "user.email=lab@localhost"]
    run("git", *identity, "commit", "--allow-empty", "-qm", "Snapshot", cwd=folder)
    return folder


def follow_changelog(scheduler):
    """Runs its commands for all hosts, and then those for the scheduler."""
    everywhere, sge, slurm, *_ = blocks("CHANGELOG.md", "sh")
    script = everywhere + {"sge": sge, "slurm": slurm}[scheduler]
    run("bash", "-exc", script, cwd=clone(), env=OFFLINE, timeout=400)
    version = re.search(r"(?m)^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text())[1]
    assert run("gpuclaim", "--version").stdout.split()[-1] == version


@contextlib.contextmanager
def busy(submit):
    """Keeps short jobs of 0 to 2 GPUs coming. Gives each with its count, once they have ended."""
    jobs, is_over = {}, threading.Event()

    def keep_submitting():
        for count, user in zip(itertools.cycle([1, 2, 0, 1]), itertools.cycle([ALICE, BOB, CAROL])):
            jobs[submit(count, user=user, open=True, extra=["seconds=1"])] = count
            if is_over.wait(1.5):
                return

    (thread := threading.Thread(target=keep_submitting)).start()
    try:
        wait_for(lambda: sum(bool(job.reports()) for job in list(jobs)) > 3)
        yield jobs
    finally:
        is_over.set()
        thread.join()
    wait_for(lambda: all(job.reports() for job in jobs), timeout=200)
    for job in jobs:
        job.wait_until_gone()


def upgrade_while_busy(scheduler, submit):
    long_job = submit(2, hold=True, open=True)
    long_job.started()
    with busy(submit) as jobs:
        follow_changelog(scheduler)
    assert machine.alive(long_job.started().pid)
    long_job.finish()
    jobs[long_job] = 2

    assert {job.id: [len(r.uuids) for r in job.reports()] for job in jobs} == {
        job.id: [count] for job, count in jobs.items()
    }
    assert overlaps([job.reports()[0] for job in jobs]) == []
    assert len(submit(4).finish().uuids) == 4
    recorded = {line["job"].partition(".")[0] for line in history()}
    assert {job.id for job, count in jobs.items() if count} <= recorded
    wait_for(lambda: not machine.holders() + machine.monitors())


def test_a_busy_cell_is_upgraded(opt, new_cell):
    run(PIP, "install", clone(RELEASES[LATEST_RELEASE]), env=OFFLINE, timeout=200)
    cell = new_cell(set_up=BARE)
    cell.add_node2()
    run("gpuclaim", "install", "sge", "--queue", "all.q", timeout=200)
    assert "gpuclaim-prolog" in qconf("-sq", "all.q")

    upgrade_while_busy("sge", lambda count, **how: cell.submit("-l", f"gpu={count}", **how))
    assert "gpuclaim" not in qconf("-sq", "all.q")
    assert cell.queue_errors() == []


def test_a_busy_slurm_cluster_is_upgraded(cluster, request):
    cluster.start(AuthInfo=f"{DEFAULTS['AuthInfo']},cred_expire=20")  # For a requeued job's wait.
    request.getfixturevalue("opt")
    for path in machine.installed_files():
        path.unlink()
    run(PIP, "install", clone(RELEASES[LATEST_RELEASE]), env=OFFLINE, timeout=200)
    run("gpuclaim", "install", "node")

    def submit(count, **how):
        return cluster.submit(*[f"--gres=gpu:{count}"] * bool(count), **how)

    upgrade_while_busy("slurm", submit)


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_a_first_install_runs_the_main_job(opt, new_cell, driver, source):
    (wheel,) = (CACHE / "wheel").glob("*.whl")
    run(
        PIP,
        "install",
        wheel if source == "wheel" else f"git+file://{clone()}",
        env=OFFLINE,
        timeout=200,
    )
    cell = new_cell(set_up=BARE)
    run("gpuclaim", "install", "sge", timeout=200)
    job = cell.submit("-l", "gpu=2", hold=True)
    assert driver.indices(job.started().bus_ids) == [0, 1]
    wait_for(lambda: driver.in_use() == [0, 1])
    assert machine.find_processes("gpuclaim.holders", start="/opt/gpuclaim/") == machine.holders()
    job.finish()
    assert machine.states() == 4 * ["free"]
