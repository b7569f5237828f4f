"""What a researcher learns of a job: why it waits, how it ended, and how it used its GPUs."""

import re
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, WORK, run, wait_for
from tests.lab.rig.programs import Program, gpuclaim_run, says
from tests.lab.rig.runs import Workload

batch = pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
HOLD = {"sge": "-h", "slurm": "--hold"}
CANCEL = {"sge": "qdel", "slurm": "scancel"}
SUMMARY = (
    r"gpuclaim: the command had {} for \w+\n"
    r"gpuclaim: mean utilisation {}, peak memory {}, energy .*\n"
)


def start(system, *arguments, **options):
    """A `submit --wait` whose job has been taken, and that job's id."""
    command = ["gpuclaim", "submit", "--scheduler", system, "--wait", *arguments]
    waiting = machine.start(*command, user=ALICE, bufsize=0, **options)
    return waiting, waiting.stdout.buffer.readline().decode().strip()


def outcome(system, *arguments, timeout=90):
    return machine.finish(start(system, *arguments)[0], timeout=timeout)


@batch
@pytest.mark.parametrize("state", ["pending", "running"])
def test_a_cancelled_job_is_no_success(system, state):
    workload = Workload("hold")
    held = [f"--directive={HOLD[system]}"] if state == "pending" else []
    # It exits with 0 when it is told to stop.
    script = ["sh", "-c", 'trap "exit 0" TERM; "$@" & wait', "-", *workload.command]
    waiting, job = start(system, *held, "--", *script)
    if not held:
        workload.started()
    run(CANCEL[system], job, user=ALICE)
    done = machine.finish(waiting)
    assert done.returncode == 1
    assert f"job {job} was cancelled" in done.stderr


@pytest.mark.root
def test_a_job_that_is_deleted_by_force_is_no_success(cell):
    workload = Workload("hold")
    job = run("gpuclaim", "submit", "--", *workload.command, user=ALICE).stdout.strip()
    workload.started()
    run("qdel", "-f", job)
    assert says(f"say(gpuclaim.find_job({job}).wait())") == 1
    assert "cancelled" in run("gpuclaim", "jobs", user=ALICE).stdout


@batch
def test_one_queued_task_that_is_cancelled_fails_its_array(system):
    workload = Workload("hold")
    waiting, job = start(system, "--array", "3", "--max-parallel", "1", "--", *workload.command)
    workload.started()
    run(CANCEL[system], f"{job}{'.' if system == 'sge' else '_'}2", user=ALICE)
    workload.let_go()
    done = machine.finish(waiting)
    assert done.returncode == 1
    assert "1 of its 3 tasks did not succeed: task 2 was cancelled" in done.stderr


def test_a_cancelled_task_is_noticed_in_an_array_that_a_directive_made(cluster):
    cluster.start()
    waiting, job = start("slurm", "--directive=--array=1-3 --hold", "true")
    assert "JobHeldUser" in waiting.stderr.readline()
    run("scancel", f"{job}_2", user=ALICE)
    run("scontrol", "release", job, user=ALICE, check=False)
    assert machine.finish(waiting).returncode == 1


def test_a_scheduler_that_cannot_be_asked_is_mentioned_and_outwaited(cluster):
    cluster.start()
    broken = machine.wrapped("squeue", f'[ -e {WORK}/mended ] && exec "$@"; echo down; exit 1')
    waiting, _ = start("slurm", "true", env=broken)
    assert "failed: down; trying again" in waiting.stderr.readline()
    (WORK / "mended").touch()
    assert machine.finish(waiting).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.variants
def test_a_signal_is_named(system, number):
    done = outcome(system, "--time", "1h", "sh", "-c", f"kill -{number:d} $$")
    assert done.returncode == 128 + number
    assert f"was killed by {number.name}" in done.stderr


@batch
def test_a_queued_job_says_why_in_the_schedulers_words(system):
    first = Workload("hold")
    run("gpuclaim", "submit", "--scheduler", system, "-n", "4", "--", *first.command, user=BOB)
    first.started()
    waiting, job = start(system, "true")
    words = {"sge": "offers only h[cl]:gpu=0", "slurm": "Resources"}[system]
    while not re.search(f"job {job} is waiting: .*{words}", line := waiting.stderr.readline()):
        assert line
    first.let_go()
    assert machine.finish(waiting).returncode == 0


def test_grid_engine_says_why_without_schedd_job_info(cell):
    quiet = machine.wrapped(
        "qstat", '"$@" | sed "s/^scheduling info:.*/scheduling info: (turned off)/"'
    )
    cell.submit("-l", "gpu=4", hold=True).started()
    waiting, _ = start("sge", "true", env=quiet)
    assert "cannot run at host" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    assert machine.finish(waiting).returncode == 130


def test_a_slurm_job_whose_dependency_has_failed_is_not_waited_for(cluster):
    cluster.start()
    first = run("gpuclaim", "submit", "--scheduler", "slurm", "false", user=ALICE).stdout.strip()
    done = outcome("slurm", f"--directive=--dependency=afterok:{first}", "true")
    assert done.returncode == 1
    assert "will never start" in done.stderr


def test_a_job_can_be_waited_for_and_cancelled(system):
    workload = Workload("hold")
    program = Program(f"""
        def submit(command, **options):
            return gpuclaim.submit(command, scheduler={system!r}, **options)
        jobs = [submit(["true"]), submit(["sh", "-c", "exit 3"]), submit(["true"], array=2)]
        say([job.wait() for job in jobs])
        jobs[0].cancel()
        job = submit({workload.command}, time="1h")
        say(jobs[0].wait(), failure(job.wait, 0.1))
        input()
        job.cancel()
        say(job.wait())
    """)
    assert program.hear() == [0, 3, 0]
    status, timeout = program.hear()
    assert (status, timeout.partition(":")[0]) == (0, "TimeoutError")
    pid = workload.started().pid
    program.go_on()
    assert program.hear() == 1
    assert "was cancelled" in program.errors
    wait_for(lambda: not machine.alive(pid))


@batch
def test_a_job_that_nobody_remembers_is_neither_a_success_nor_a_failure(system):
    error = says(f"say(failure(gpuclaim.Job('999999', {system!r}, '').wait))")
    assert re.match("UnknownEndingError: job 999999 .* its status is unknown", error)
    array = f"gpuclaim.Job('1', {system!r}, 'x-1.{{task}}.log')"
    assert "there is no record of array 1" in says(f"say(failure({array}.wait))")


def test_a_wait_that_loses_its_job_has_a_status_of_its_own(cluster):
    cluster.start()
    forgetful = machine.wrapped("squeue", "echo Invalid job id specified >&2; exit 1")
    done = machine.finish(start("slurm", "true", env=forgetful)[0])
    assert done.returncode == 125
    assert "its status is unknown" in done.stderr


def test_a_run_that_ended_in_error_is_not_taken_for_the_one_that_follows(cell):
    """The first run is in the accounting file well before the second is."""
    program = Program("""
        job = gpuclaim.submit(["sh", "-c", "[ -e ran ] || { touch ran; exit 100; }"])
        say(job.id); input()
        say(job.wait())
    """)
    job = program.hear()
    wait_for(lambda: run("qacct", "-j", job, check=False).returncode == 0)
    run("qmod", "-cj", job, check=False)  # It gives 1 even when it succeeds.
    wait_for(lambda: not cell.has_jobs())
    program.go_on()
    assert program.hear() == 0


@batch
def test_a_job_inherits_nothing_of_the_one_that_submits_it(system):
    inner = Workload()
    submit = ["gpuclaim", "submit", "--scheduler", system, "--gpus", "0", "--", *inner.command]
    script = ["sh", "-c", 'MINE=kept; export MINE; "$@"', "-", *submit]
    assert outcome(system, "-n", "2", "--array", "7-7", "--", *script).returncode == 0
    variables = inner.started().environment
    assert variables["MINE"] == "kept"
    assert not inner.started().bus_ids
    stale = ["GPUCLAIM_TASK", "GPUCLAIM_CLAIM", "SLURM_ARRAY_TASK_ID", "SLURM_JOB_GPUS"]
    assert [name for name in stale if variables.get(name)] == []
    assert variables.get("SGE_TASK_ID") != "7"


def test_a_grid_engine_job_does_not_pass_for_the_slurm_job_that_submitted_it(cell):
    inner, outer = Workload(), {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_CONF": "kept"}
    machine.finish(start("sge", "--", *inner.command, env=outer)[0])
    assert outer.keys() & inner.started().environment.keys() == {"SLURM_CONF"}


@pytest.mark.parametrize("master", [None, "none"])
def test_a_scheduler_that_is_only_installed_is_not_picked(driver, master):
    common = WORK / "cell/default/common"
    common.mkdir(parents=True)
    if master:
        (common / "act_qmaster").write_text(f"{master}\n")
    program = "say(gpuclaim.submit(['true'], wait=True).scheduler)"
    assert says(program, prefix=["env", "-u", "SLURM_CONF", f"SGE_ROOT={WORK}/cell"]) == "local"


@pytest.mark.parametrize("launcher", [[], ["--launcher", "each"]], ids=["plain", "launcher"])
@pytest.mark.variants
def test_a_jobs_summary(system, driver, launcher):
    options = ["--summary", "-n", "2", *launcher, "sh", "-c", "printf work; exit 3"]
    done = outcome(system, *options)
    assert done.returncode == 3
    assert re.fullmatch("work\n" + SUMMARY.format("2 GPUs", r"\S+", ".*"), done.stdout)


def test_a_summary_has_what_the_driver_showed(driver):
    driver.change(0, utilization=40)
    # Nothing shows when a sample has been taken, so a run that ends before one is made longer.
    for seconds in (1, 4, 16, 64):
        job = gpuclaim_run("--summary", "--holder", "none", work=("open", f"seconds={seconds}"))
        errors = machine.finish(job.process).stderr
        if found := re.fullmatch(SUMMARY.format("1 GPU", "40%", "301 MiB"), errors):
            break
    assert found, errors


def test_a_summary_needs_no_variable_of_the_hooks(driver):
    done = run("gpuclaim", "summarise", "true", env={"CUDA_VISIBLE_DEVICES": "0,1,2"})
    assert "had 3 GPUs" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_with_a_summary_a_signal_still_ends_the_command_and_its_claim(driver, number):
    job = gpuclaim_run("--summary")
    pid = job.started().pid
    job.process.send_signal(number)
    done = machine.finish(job.process)
    assert done.returncode == -number
    assert ("mean utilisation" in done.stderr) == (number != signal.SIGKILL)
    wait_for(lambda: not machine.alive(pid) and machine.states() == ["free"] * 4)
