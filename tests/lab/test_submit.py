"""Rendered scripts, through real qsub, real sbatch and no scheduler."""

import itertools
import json
import sys

import numpy
import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.helpers import AWKWARD
from tests.lab.rig.machine import ALICE, BIN, BOB, LOG, WORK, run, text_of, wait_for
from tests.lab.rig.programs import says
from tests.lab.rig.runs import Workload


def submit(system, *arguments):
    return run("gpuclaim", "submit", "--scheduler", system, *arguments, user=ALICE, check=False)


@pytest.mark.variants
def test_kmeans_finds_the_centres(system, driver):
    centres = numpy.array([[-20.0, 0], [0, 30], [25, 5]])
    noise = numpy.random.default_rng(0).normal(size=(3, 400, 2))
    numpy.save(WORK / "my points.npy", (centres[:, None] + noise).reshape(-1, 2))
    # The job goes on only once its holder is on both GPUs.
    held = " && ".join(f'[ "$(ls {driver.folder}/contexts/{driver.uuids(n)})" ]' for n in (0, 1))
    gate = [] if system == "local" else ["--setup", f"until {held}; do sleep 0.1; done"]
    workload = ["--workload", "kmeans", "--array-module", "numpy"]
    done = submit(
        system, "--wait", "--gpus", "2", *gate, *workload, "--", "my points.npy", "-k", "3"
    )

    assert done.returncode == 0, done
    job, *output = done.stdout.splitlines()
    assert "\n".join(output) + "\n" == text_of(WORK / f"kmeans-{job}.log")
    assert "CPU workers" in done.stdout
    found = sorted(numpy.load(WORK / "centres.npy").tolist())
    numpy.testing.assert_allclose(found, centres + noise.mean(axis=1), atol=1e-6)
    if system != "local":  # Only the hooks write the log.
        assert "claimed gpus=0,1" in text_of(LOG)


def test_text_stays_text_and_the_status_comes_back(system):
    program = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(3)"
    options = ["--log", "my logs/50% é.log", "--time", "5m", "--name", "a.b"]
    (WORK / "my logs").mkdir()
    (WORK / "my logs").chmod(0o777)
    run("sh", "-c", 'echo earlier >"my logs/50% é.log"', user=ALICE)
    done = submit(system, "--wait", *options, "--", BIN / "python", "-c", program, *AWKWARD)
    _, output = done.stdout.splitlines()
    assert done.returncode == 3
    assert json.loads(output) == AWKWARD
    assert text_of(WORK / "my logs/50% é.log") == f"earlier\n{output}\n"
    assert not (WORK / "x").exists()


@pytest.mark.variants
def test_an_array_keeps_to_its_cap(system):
    workload = Workload("seconds=0.3")
    job = submit(system, "--array", "2-6:2", "--max-parallel", "1", "--", *workload.command).stdout
    workload.started(3)
    wait_for(lambda: workload.reports()[-1].ended)
    reports = workload.reports()
    assert [report.environment["GPUCLAIM_TASK"] for report in reports] == ["2", "4", "6"]
    assert all(a.ended < b.began for a, b in itertools.pairwise(reports))
    assert (WORK / f"python-{job.strip()}.4.log").exists()


@pytest.mark.parametrize("kind", ["JOB", "YES"])
def test_gpus_and_cpus_under_either_kind_of_consumable(cell, kind):
    cell.define_consumables(capacity=2, gpu=kind)
    for cpus in ("4", "3"):
        workload = Workload()
        submit("sge", "--gpus", "2", "--cpus", cpus, "--memory", "100M", "--", *workload.command)
        assert len(workload.started().bus_ids) == 2
        assert workload.started().environment["NSLOTS"] == cpus


def test_slurms_options_arrive(cluster):
    machine.configure(slurm_gres="claim")
    cluster.start(gres="claim:4", gres_conf="", GresTypes="claim")
    workload = Workload("hold")
    options = ["--gpus", "3", "--cpus", "2", "--time", "26h", "--queue", "main", "--memory", "1M"]
    submit("slurm", *options, "--directive=--comment=hello", "--", *workload.command)
    assert len(workload.started().bus_ids) == 3
    assert run("squeue", "-ho", "%C %l %P %m %k").stdout == "2 1-02:00:00 main 1M hello\n"


def test_the_scheduler_is_detected_from_python(cell):
    program = "job = gpuclaim.submit(['true'], gpus=0, wait=True); say(job.scheduler, job.status)"
    assert says(program, prefix=["env", "-u", "SLURM_CONF"]) == ["sge", 0]
    assert "name one" in says("say(failure(gpuclaim.render, ['true']))", env={"SLURM_CONF": "x"})


def test_a_grid_engine_job_that_is_deleted_is_no_success(cell):
    done = submit("sge", "--wait", "sh", "-c", "qdel $JOB_ID; exec sleep 100")
    assert done.returncode == 1
    assert "was deleted" in done.stderr


def test_a_job_that_the_scheduler_refuses(cell):
    assert "unknown queue" in submit("sge", "--queue", "nowhere", "true").stderr


def test_a_job_that_the_prolog_refuses(cell):
    done = submit("sge", "--wait", "--directive", "-l gpu=0.5", "true")
    assert done.returncode == 1
    assert "ask for whole GPUs" in done.stdout


@pytest.mark.parametrize("scheduler", ["sge", "slurm", "local"])
def test_rendered_scripts_pass_shellcheck(driver, scheduler):
    full = ["--array", "3", "--max-parallel", "2", "--cpus", "3", "--consumable", "slot"]
    full += ["--time", "1h", "--setup", "export A=1", "--log", "a b/{task}.log"]
    spread = [] if scheduler == "local" else ["--nodes", "2", "--pe", "p", "--consumable", "slot"]
    launchers = [["--launcher", name, *spread] for name in ("each", "mpi", "torchrun")]
    for options in ([], full, ["--workload", "bandwidth", "--log", "{job}"], *launchers):
        command = ["python", *AWKWARD, "~", "\u201cx\u201d", "*", "{a,b}"]
        script = run(
            "gpuclaim", "render", "--scheduler", scheduler, *options, "--", *command
        ).stdout
        run("shellcheck", "-", input=script, env={"LC_ALL": "C.UTF-8"})


def test_a_users_template_extends_the_sites(driver):
    folders = {"gpuclaim": machine.CONFIG.parent, "site": WORK / ".config/gpuclaim"}
    for base, folder in folders.items():
        (folder / "templates").mkdir(parents=True)
        (folder / "templates/slurm.sh.j2").write_text(
            f'{{% extends "{base}/slurm.sh.j2" %}}\n'
            f"{{% block setup %}}\n{{{{ super() }}}}echo on top of {base}\n{{% endblock %}}\n"
        )
    home = {"HOME": str(WORK), "XDG_CONFIG_HOME": ""}
    script = run("gpuclaim", "render", "--scheduler", "slurm", "true", env=home).stdout
    assert "echo on top of gpuclaim\necho on top of site\n" in script


def test_the_demo_for_a_machine_without_a_lab(driver):
    driver.uninstall()
    done = run(sys.executable, "-m", "tests.lab.demo_without_lab", cwd=CHECKOUT)
    found = json.loads(done.stdout.rpartition("Centres found: ")[2])
    numpy.testing.assert_allclose(found, [[-20, 0], [0, 30], [25, 5]], atol=0.2)


def test_a_local_array_goes_on_after_a_task_is_killed(driver):
    (WORK / "signal.py").write_text("raise SystemExit('shadowed')")
    task = (
        'echo ran; [ "$GPUCLAIM_TASK" != 1 ] || kill -9 $$; [ "$GPUCLAIM_TASK" != 2 ] || exit 255'
    )
    done = submit("local", "--wait", "--array", "3", "--max-parallel", "1", "sh", "-c", task)
    assert done.returncode != 0
    assert done.stdout.count("ran") == 3


def test_other_users_job_names_do_not_hide_a_job(cell):
    """qstat lists every user's jobs as XML. qmaster should refuse the names that would spoil it."""
    cell.submit("-h", "-N", "a<b&c", user=BOB)
    for name in ("a\x01b", "caf\udce9", "a\ufffeb"):
        run("qsub", "-h", "-b", "y", "-N", name, "true", user=BOB, check=False)
    sweep = ["gpuclaim", "sweep", "--scheduler", "sge", "--wait", "-p", "n=1", "--out", "runs"]
    assert "1 trial: 1 succeeded" in run(*sweep, "true", user=ALICE).stdout
