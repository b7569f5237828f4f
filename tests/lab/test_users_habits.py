"""Neither a user's profile nor their defaults for the scheduler change what gpuclaim does."""

import concurrent.futures
import os

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, LAB, WORK, run
from tests.lab.rig.programs import Program
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.root
HOME = LAB / "home" / ALICE
PROFILE = "export MINE=profile ADDED=profile CUDA_VISIBLE_DEVICES=3; unset DROPPED; cd /\n"
FILTERS = ["-s r", "-q *@node2", "-l arch=none", "-pe smp -u bob", "-g c"]


@pytest.fixture(autouse=True)
def _empty_home():
    yield
    for path in HOME.iterdir():
        machine.remove(path)


def submit(*arguments, **variables):
    return run("gpuclaim", "submit", "--wait", *arguments, user=ALICE, env=variables, check=False)


@pytest.mark.parametrize("mode", ["posix_compliant", "unix_behavior", "script_from_stdin"])
def test_a_job_has_the_users_environment_whatever_the_queues_shell(cell, driver, mode):
    cell.set_queue(shell_start_mode=mode)
    (HOME / ".profile").write_text(PROFILE)
    work, path = Workload(), f"{WORK}/venv/bin:{os.environ['PATH']}"
    given = {"MINE": "a b\n$c é", "DROPPED": "", "BASH_FUNC_module%%": "() { echo loaded; }"}
    done = submit("--scheduler=sge", "--setup=module", "--", *work.command, PATH=path, **given)
    assert (done.returncode, done.stdout.split()[1:]) == (0, ["loaded"]), done
    seen = work.started().environment
    assert seen["PATH"] == f"{seen['TMPDIR']}:{path}"
    assert (seen["MINE"], seen["DROPPED"], seen["PWD"]) == (given["MINE"], "", str(WORK))
    assert "ADDED" not in seen
    assert driver.indices(work.started().bus_ids) == [0]


def test_filters_in_sge_qstat_do_not_end_a_wait(cell):
    first = cell.submit("-l", "gpu=4", hold=True, user=BOB)
    first.started()
    program = Program("""
        job = gpuclaim.submit(["sh", "-c", "exit 3"], scheduler="sge")
        from gpuclaim import schedulers
        while input():
            client = schedulers.client_for("sge")
            say(client.watch(job.id).ask_state().phase, client.job_named("sh") == job.id)
        say(job.wait())
    """)
    for options in FILTERS:
        (HOME / ".sge_qstat").write_text(f"{options}\n")
        program.process.stdin.write("look")
        program.go_on()
        assert program.hear() == ["queued", True], options
    program.go_on()
    first.let_go()
    assert program.hear() == 3


def test_filters_in_sge_qstat_do_not_hide_a_refusal(cell):
    (HOME / ".sge_qstat").write_text("-l arch=none\n")
    done = submit("--scheduler=sge", "--directive=-l gpu=0.5", "true")
    assert done.returncode == 1
    assert "is in error state" in done.stderr


def test_defaults_in_sge_request_change_neither_the_script_nor_the_status(cell):
    (HOME / ".sge_request").write_text("-b y -now y -sync y\n")
    done = submit("--scheduler=sge", "--gpus=2", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
    assert (done.returncode, done.stdout.split()[1:], done.stderr) == (0, ["0,1"], "")
    # Away from an admin host, this takes a trial job.
    node2 = [*cell.add_node2().enter, *machine.as_user(ALICE), "env", "-C", WORK]
    script = run(*node2, "gpuclaim", "render", "--scheduler=sge", "--cpus=2", "true").stdout
    assert "#$ -l gpu=1\n" in script
    machine.wait_for(lambda: not cell.has_jobs())


def test_variables_for_slurms_queries_change_no_wait_and_no_cancel(cluster):
    cluster.start(partitions=("cpu Nodes=ALL Default=YES", "gpu Nodes=ALL"))
    variables = {"SQUEUE_PARTITION": "cpu", "SQUEUE_STATES": "R", "SINFO_PARTITION": "none"}
    variables.update(SCANCEL_STATE="PENDING", SCANCEL_INTERACTIVE="1")
    work = Workload("hold")
    body = f"""
        job = gpuclaim.submit({work.command}, scheduler="slurm", queue="gpu")
        input()
        say(failure(job.wait, 1))
        job.cancel()
        say(job.wait())
    """
    program = Program(body, env=variables)
    assert work.started().environment["SQUEUE_PARTITION"] == "cpu"
    program.go_on()
    assert program.hear().startswith("TimeoutError")
    assert program.hear() == 1
    assert "was cancelled" in program.errors
    sweep = ["gpuclaim", "sweep", "--scheduler=slurm", "--queue=gpu", "--wait", "--out=runs"]
    done = run(*sweep, "--max-parallel=1", "-p", "n=1,2", "true", user=ALICE, env=variables)
    assert "2 trials: 2 succeeded" in done.stdout


def test_options_win_over_sbatch_variables_and_the_rest_stay_defaults(cluster):
    cluster.start(partitions=("cpu Nodes=ALL Default=YES", "gpu Nodes=ALL"))
    defaults = {"PARTITION": "cpu", "GRES": "gpu:1", "GPUS_PER_NODE": "3", "TIMELIMIT": "7"}
    defaults.update(OUTPUT="/dev/null", ERROR="/dev/null", EXPORT="NONE", ARRAY_INX="1-2")
    variables = {f"SBATCH_{name}": value for name, value in defaults.items()}
    show = 'echo $MINE $CUDA_VISIBLE_DEVICES $(squeue -ho "%P %l" -j $SLURM_JOB_ID) >&2'

    def gets(*options):
        done = submit("--scheduler=slurm", *options, "sh", "-c", show, MINE="kept", **variables)
        return done.stdout.split()[1:]

    assert gets("--gpus=2", "--queue=gpu", "--time=2h") == ["kept", "0,1", "gpu", "2:00:00"]
    assert gets("--gpus=0") == ["kept", "cpu", "7:00"]


@pytest.mark.slow
@pytest.mark.parametrize(("qacct", "status"), [('exec "$@"', 1), ("exit 1", 125)], ids=["", "none"])
def test_only_the_accounts_can_tell_that_a_parallel_job_was_deleted(cell, qacct, status):
    """qsub says the same of one that has ended by itself. A default makes this one parallel."""
    earlier = cell.submit()
    earlier.finish()
    machine.wait_for(lambda: run("qacct", "-j", earlier.id, check=False).returncode == 0)
    (HOME / ".sge_request").write_text("-pe smp 2 -h\n")
    variables = machine.wrapped("qacct", qacct)
    command = ["gpuclaim", "submit", "--wait", "--scheduler=sge", "true"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(run, *command, user=ALICE, env=variables, check=False)
        machine.wait_for(cell.has_jobs)
        run("qdel", "-u", ALICE)
    assert waiting.result().returncode == status
