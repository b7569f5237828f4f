"""`gpuclaim submit` with nodes and launchers, on real schedulers and real Open MPI."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import AWKWARD
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BIN, LAB, WORK, finish, run, wait_for
from tests.lab.rig.programs import says
from tests.lab.rig.runs import Workload
from tests.lab.rig.two_nodes import submit

on_grid_engine = pytest.mark.parametrize("two_nodes", ["sge"], indirect=True)
# A rank that adds up all the ranks' numbers, and then runs the workload.
MPI_RANK = f"""
import ctypes, os, runpy, sys
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
world, integer, plus = (
    ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{{name}}"))
    for name in ("comm_world", "int", "op_sum")
)
rank, total = ctypes.c_int(), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(world, ctypes.byref(rank))
mpi.MPI_Allreduce(ctypes.byref(rank), ctypes.byref(total), 1, integer, plus, world)
os.environ["TOTAL"] = str(total.value)
runpy.run_path("{LAB}/workload.py")["main"](sys.argv[1], "open")
mpi.MPI_Finalize()
"""
SHOW_ARGUMENTS = """
import json, os, sys
json.dump(sys.argv[1:], open(f"arguments.{os.uname().nodename}.{os.getpid()}", "w"))
"""


def succeeds(process):
    done = finish(process)
    assert done.returncode == 0, done.stdout + done.stderr + machine.text_of(machine.LOG)


def variable(workload, name):
    return sorted(report.environment[name] for report in workload.reports())


def assert_meet_at_rank_0(workload, rank):
    (first,) = (report.host for report in workload.reports() if report.environment[rank] == "0")
    assert set(variable(workload, "MASTER_ADDR")) == {first}
    assert len(set(variable(workload, "MASTER_PORT"))) == 1


def test_each_node_runs_the_command_once_on_its_own_gpus(two_nodes):
    work = Workload("open")
    setup = ["--setup", "export MINE='a  b'"]
    succeeds(two_nodes.submit("--gpus", "2", "--launcher", "each", *setup, "--", *work.command))
    assert two_nodes.seen(work) == [("node1", [0, 1]), ("node2", [1, 2])]
    for report in work.reports():
        hosts = report.environment["GPUCLAIM_HOSTS"].split(",")
        assert hosts[int(report.environment["GPUCLAIM_NODE_RANK"])] == report.host
    assert variable(work, "GPUCLAIM_NODES") == ["2", "2"]
    assert variable(work, "MINE") == ["a  b", "a  b"]
    assert variable(work, "NODE_RANK") == ["0", "1"]
    assert_meet_at_rank_0(work, "NODE_RANK")
    # Any of these would mislead Lightning, which is to start each node's ranks.
    assert not {"SLURM_NTASKS", "LOCAL_RANK", "RANK"} & set(work.reports()[0].environment)


def test_mpi_ranks_reach_each_other_and_see_their_nodes_gpus(two_nodes):
    work = Workload()
    rank = [BIN / "python", "-c", MPI_RANK, work.folder]
    succeeds(two_nodes.submit("--gpus", "2", "--launcher", "mpi", "--", *rank))
    assert two_nodes.seen(work) == 2 * [("node1", [0, 1])] + 2 * [("node2", [1, 2])]
    assert variable(work, "TOTAL") == 4 * ["6"]
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    found = sorted("".join(map(report.environment.get, names)) for report in work.reports())
    assert found == ["00042", "11042", "20142", "31142"]
    assert_meet_at_rank_0(work, "RANK")


@pytest.mark.parametrize(
    ("options", "cores"), [([], "8"), (["--cpus", "3"], "3")], ids=["the site's", "asked for"]
)
@pytest.mark.variants
def test_each_node_has_all_the_jobs_cores(cluster, options, cores):
    second_host().reset()
    cluster.start(nodes=2, DefCpuPerGPU=4)
    work, each = Workload(), ["--nodes=2", "--gpus=2", "--launcher=each"]
    succeeds(submit("slurm", *each, *options, "--", *work.command))
    assert variable(work, "SLURM_CPUS_ON_NODE") == [cores, cores]


@pytest.mark.parametrize(
    ("directive", "tasks", "told"),
    [("--ntasks=1", 1, None), ("--ntasks-per-node=2", 2, None), ("--ntasks=3", 3, "3")],
)
@pytest.mark.variants
def test_slurms_count_of_tasks_is_kept_only_where_srun_needs_it(cluster, directive, tasks, told):
    cluster.start()
    work, script = Workload(), '"$@" && srun echo >tasks'
    succeeds(submit("slurm", f"--directive={directive}", "sh", "-c", script, "-", *work.command))
    assert work.started().environment.get("SLURM_NTASKS") == told
    assert machine.text_of(WORK / "tasks") == "\n" * tasks


@pytest.mark.variants
def test_a_ranks_variables_do_not_reach_a_job_that_it_submits(system):
    of_a_rank = {"RANK": "1", "LOCAL_RANK": "1", "MASTER_PORT": "1"}
    for variables, passed_on in [(of_a_rank, {}), ({"RANK": "8"}, {"RANK": "8"})]:
        work, command = Workload(), ["gpuclaim", "submit", "--scheduler", system, "--wait", "--"]
        run(*command, *work.command, user=ALICE, env=variables)
        assert {k: v for k, v in work.started().environment.items() if k in of_a_rank} == passed_on


@on_grid_engine
def test_a_job_that_fails_while_it_has_a_task_is_not_called_cancelled(two_nodes):
    other = '"$SGE_ROOT/bin/$ARC/qrsh" -inherit -cwd "${GPUCLAIM_HOSTS#*,}"'
    script = (
        f"{other} 'touch began; exec sleep 700' & until [ -e began ]; do sleep 0.1; done; exit 3"
    )
    done = finish(two_nodes.submit("sh", "-c", script))
    assert (done.returncode, done.stderr) == (3, "")


@on_grid_engine
def test_mpi_needs_no_support_for_grid_engine(two_nodes):
    work, unaware = Workload(), "--setup=export OMPI_MCA_ras=^gridengine"
    succeeds(two_nodes.submit("--gpus", "2", "--launcher", "mpi", unaware, "--", *work.command))
    assert two_nodes.seen(work) == 2 * [("node1", [0, 1])] + 2 * [("node2", [1, 2])]


@on_grid_engine
def test_the_prologs_task_does_not_pass_for_the_job_in_the_accounts(two_nodes):
    """Like any long job, this one ends after the task's record has been written."""
    script = "until qacct -j $JOB_ID >/dev/null 2>&1; do sleep 1; done; exit 3"
    job = f"gpuclaim.submit(['sh', '-c', {script!r}], scheduler='sge', nodes=2)"
    assert says(f"say({job}.wait())") == 3


@on_grid_engine
@pytest.mark.slow
def test_a_job_that_reaches_its_time_limit_on_two_nodes(two_nodes):
    assert finish(two_nodes.submit("--time", "17s", "sleep", "700")).returncode == 124


@pytest.mark.slow
def test_without_a_launcher_the_command_runs_once(two_nodes):
    work = Workload()
    succeeds(two_nodes.submit("--", *work.command))
    (hosts,) = variable(work, "GPUCLAIM_HOSTS")
    assert sorted(hosts.split(",")) == ["node1", "node2"]
    assert "--launcher" in variable(work, "GROUP_RANK")[0]


@pytest.mark.parametrize("launcher", ["each", "mpi"])
@pytest.mark.variants
def test_text_stays_text_on_every_node(two_nodes, launcher):
    words = [*AWKWARD, ":", "--mca", "x" * 20_000]
    program = [BIN / "python", "-c", SHOW_ARGUMENTS]
    succeeds(two_nodes.submit("--launcher", launcher, "--", *program, *words))
    assert [json.loads(path.read_text()) for path in WORK.glob("arguments.*")] == [words, words]


@pytest.mark.parametrize(
    ("launcher", "host"), [("each", "node1"), ("each", "node2"), ("mpi", "node2")]
)
@pytest.mark.variants
def test_a_failure_on_any_node_fails_the_job_and_stops_the_rest(two_nodes, launcher, host):
    work = Workload("hold")
    command = ["sh", "-c", f'"$@"; [ "$(uname -n)" != {host} ] || exit 3; exec sleep 700', "sh"]
    job = two_nodes.submit("--launcher", launcher, "--", *command, *work.command)
    work.started(2)
    work.let_go()
    done = finish(job)
    # srun may give the status of a task that it has stopped.
    assert done.returncode == 3 or (two_nodes.name == "slurm" and done.returncode), done.stderr
    assert "cancelled" not in done.stderr
    wait_for(lambda: not machine.find_processes("sleep 700"))
    wait_for(lambda: len(machine.holders()) == 1)
    assert len(work.reports()) == 2


@on_grid_engine
@pytest.mark.slow
def test_a_status_of_99_does_not_requeue_a_parallel_job(two_nodes):
    assert finish(two_nodes.submit("sh", "-c", "exit 99")).returncode == 1


@pytest.mark.slow
def test_what_a_failed_node_leaves_running_does_not_keep_the_job(two_nodes):
    command = ["sh", "-c", '[ "$GPUCLAIM_NODE_RANK" = 0 ] || { "$@" & exit 3; }', "sh"]
    job = two_nodes.submit("--launcher", "each", *command, *Workload("hold").command)
    assert finish(job).returncode == 3


@pytest.mark.parametrize(("launcher", "runs"), [("each", 1), ("mpi", 2)])
@pytest.mark.variants
def test_launchers_work_on_one_node(system, driver, launcher, runs):
    second_host()  # Open MPI does not start on a machine that has only a loopback interface.
    work = Workload()
    succeeds(submit(system, "--gpus", "2", "--launcher", launcher, "--", *work.command))
    assert [driver.indices(report.bus_ids) for report in work.reports()] == runs * [[0, 1]]
    assert variable(work, "GPUCLAIM_HOSTS") == runs * ["node1"]
    assert finish(submit(system, "--launcher", launcher, "sh", "-c", "exit 3")).returncode == 3


def render(*options):
    command = ["gpuclaim", "render", "--scheduler", "sge", "--nodes", "2", *options, "true"]
    done = run(*command, user=ALICE, check=False)
    return done.stdout + done.stderr


def test_the_parallel_environment_that_fits_best_is_chosen(cell):
    cell.add_node2()
    cell.define_consumables(gpu="YES")
    assert "`allocation_rule 3`" in render("--cpus", "3")
    cell.offer_parallel_environment("loose", "4", control_slaves=False)
    cell.offer_parallel_environment("small", "4", slots=7)
    cell.offer_parallel_environment("closed", "4", user_lists="arusers")
    run("qconf", "-au", f"@{ALICE}", "alices", check=False)
    cell.offer_parallel_environment("barred", "4", xuser_lists="alices")
    for rule in ("2", "5", "8"):
        cell.offer_parallel_environment(f"of-{rule}", rule)
    assert "#$ -pe of-5 10\n#$ -l gpu=0.8\n" in render("--gpus", "4", "--launcher", "torchrun")
    assert "#$ -pe of-8 16\n" in render("--gpus", "16", "--launcher", "torchrun")
    assert "#$ -pe of-8 16\n" in render("--pe", "of-8")
    assert "there is none that gives you 2 nodes with 9 slots" in render("--cpus", "9")
    assert "mpi does not give you 2 nodes" in render("--pe", "mpi")
    cell.define_consumables(gpu="JOB")
    assert "setting its `consumable` to YES" in render()
    assert "#$ -pe of-2 4\n" in render("--gpus", "0")


@pytest.mark.slow
def test_one_slot_on_each_node_is_enough(cell):
    cell.add_node2()
    cell.define_consumables(gpu="YES")
    cell.offer_parallel_environment("one-each", "1", job_is_first_task=True)
    work = Workload()
    succeeds(
        submit("sge", "--nodes", "2", "--gpus", "3", "--launcher", "each", "--", *work.command)
    )
    assert [len(report.bus_ids) for report in work.reports()] == [3, 3]
