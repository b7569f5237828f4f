"""gpuclaim run, and claims within claims."""

import os
import shlex
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.driver import GPU_IS_LOST
from tests.lab.rig.machine import ALICE, BIN, BOB, STATE, configure, run, wait_for
from tests.lab.rig.programs import (
    claimant,
    gets,
    gpuclaim_run,
    holding,
    refusal,
    wait_until_queued,
    write_program,
)
from tests.lab.rig.runs import Workload
from tests.lab.rig.terminal import Terminal

pytestmark = pytest.mark.usefixtures("driver")


def under_run(*command, **options):
    return run("gpuclaim", "run", *command, user=ALICE, check=False, **options)


def test_the_command_gets_its_gpus_and_a_holder_that_leaves_with_it(driver):
    job = gpuclaim_run("-n", "2", "--min-memory", "20G", "--wait", "2h")
    report = job.started()
    assert report.pid == job.process.pid
    assert driver.indices(report.bus_ids) == [2, 3]
    wait_for(lambda: driver.in_use() == [2, 3])
    machine.kill(report.pid)
    assert gets("4", user=BOB) == [0, 1, 2, 3]
    wait_for(lambda: not machine.holders())


@pytest.mark.root
@pytest.mark.parametrize("next_user", [ALICE, "root"])
def test_a_stopped_holder_is_not_forgotten_by_a_user_who_cannot_end_it(driver, next_user):
    gets(user=BOB)  # The first user owns the folder, and so could delete anyone's files.
    report = gpuclaim_run().started()
    (holder,) = wait_for(lambda: driver.pids(0))
    os.kill(holder, signal.SIGSTOP)
    machine.kill(report.pid)
    assert gets(user=BOB) == [1]

    assert gets(user=next_user) == [0]
    assert not machine.alive(holder)


def test_run_passes_on_statuses_input_arguments_and_signals():
    assert under_run("sh", "-c", "exit 7").returncode == 7
    assert under_run("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert under_run("cat", input="typed\n").stdout == "typed\n"
    assert under_run("printf", "%s|", "-n", "--help", "a b", "$(x)").stdout == "-n|--help|a b|$(x)|"
    signals = ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    assert under_run(*signals).stdout == run(*signals).stdout
    assert under_run("cat", "/proc/thread-self/children").stdout == ""


def test_a_script_needs_no_first_line():
    (machine.WORK / "plain").write_text('echo "$1 $CUDA_VISIBLE_DEVICES"')
    (machine.WORK / "plain").chmod(0o755)
    assert under_run("./plain", "a  b").stdout == "a  b 0\n"


def test_a_debugger_has_its_terminal():
    program = "import time\nbreakpoint()\nprint('ASLEEP'.lower())\nwhile True: time.sleep(0.05)"
    command = ["gpuclaim", "run", "--", BIN / "python", "-c", program]
    with Terminal(*command, user=ALICE) as terminal:
        terminal.expect("(Pdb)")
        terminal.type("p 6 * 7\nc\n")
        terminal.expect("42")
        terminal.expect("asleep")
        terminal.type("\x03")
        terminal.expect("Program interrupted")


def test_failures_of_run_itself_have_their_own_statuses():
    holding("4")
    short = under_run("true")
    assert (short.returncode, short.stdout) == (125, "")
    assert short.stderr.startswith("gpuclaim: 1 GPU needed, 0 available. GPU 0: claimed by pid")
    assert under_run("--wait", "forever", "no-such-program").returncode == 127
    assert under_run("--wait", "forever", "/etc/passwd").returncode == 126
    assert (
        "--min-memory: '20' is not a size with a unit"
        in under_run("--min-memory", "20", "true").stderr
    )


def test_a_command_that_asks_for_no_gpu_runs_on_a_full_machine():
    holding("4")
    assert under_run("-n", "0", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "\n"


def test_ctrl_c_in_the_queue():
    holding("4")
    job = gpuclaim_run("--wait", "1h")
    wait_until_queued(job.process.pid)
    os.kill(job.process.pid, signal.SIGINT)
    assert machine.finish(job.process).returncode == -signal.SIGINT
    assert list(machine.USER_STATE.glob("queue/*")) == []


def test_a_background_child_keeps_the_claim():
    workload = Workload("hold")
    script = ["sh", "-c", 'exec 3>&- 4>&- 5>&-; "$@" >/dev/null 2>&1 &', "sh", *workload.command]
    under_run("--holder", "none", *script)
    assert machine.states()[0] == "claimed"
    machine.kill(workload.started().pid)
    assert machine.states()[0] == "free"


def test_a_program_that_closes_its_descriptors_keeps_the_claim(driver):
    program = write_program("os.closerange(3, 999); say(None); input()")
    process = machine.start("gpuclaim", "run", *program, user=ALICE, stdin=-1)
    process.stdout.readline()
    wait_for(lambda: driver.pids(0))
    assert machine.states()[0] == "claimed"
    machine.finish(process, "\n")
    wait_for(lambda: not machine.holders())


def two_claimants_and_a_third():
    """Shell text that claims one GPU twice once the holder is up, and then asks for another."""
    inner = Workload("hold", "open")
    claim_one = f"{BIN}/gpuclaim run {shlex.join(inner.command)}"
    script = f"""
        while [ ! -e {inner.folder}/start ]; do sleep 0.05; done
        {claim_one} & {claim_one} &
        while [ "$(ls {inner.folder}/*.json 2>/dev/null | wc -l)" != 2 ]; do sleep 0.05; done
        {BIN}/gpuclaim run true 2>{inner.folder}/third.out
        wait
    """
    return inner, script


def check_nesting(driver, inner, parents):
    wait_for(lambda: all(map(driver.pids, parents)))
    (inner.folder / "start").touch()
    inner.started(2)
    assert sorted(driver.indices(r.bus_ids) for r in inner.reports()) == [[n] for n in parents]
    inner.wait_for(lambda: "1 GPU needed, 0 available of the 2 allowed by" in inner.output)
    inner.let_go()


def test_claims_nest_in_a_run(driver):
    holding("1", user=BOB)
    inner, script = two_claimants_and_a_third()
    machine.start("gpuclaim", "run", "-n", "2", "sh", "-c", script, user=ALICE)
    check_nesting(driver, inner, [1, 2])


def test_claims_nest_in_a_grid_engine_job(cell, driver):
    driver.break_up_pair()
    cell.submit("-l", "gpu=1", hold=True).started()
    inner, script = two_claimants_and_a_third()
    cell.submit("-l", "gpu=2", script=script)
    check_nesting(driver, inner, [1, 2])


@pytest.mark.parametrize(
    "kind", ["count-only", pytest.param("confined", marks=pytest.mark.cgroups)]
)
def test_claims_nest_in_a_slurm_job(cluster, driver, kind):
    inner, script = two_claimants_and_a_third()
    if kind == "confined":
        cluster.start(confined=True).submit("--gres=gpu:2", script=script)
    else:
        configure(slurm_gres="claim")
        cluster.start(**COUNT_ONLY).submit("--gres=claim:2", script=script)
    check_nesting(driver, inner, [0, 1])


def test_a_claim_nests_in_a_container_that_hides_the_hooks_ledger(cell, driver):
    job = cell.submit("-l", "gpu=2", hold=True)
    variables = {
        k: v for k, v in job.started().environment.items() if k.startswith(("CUDA", "GPUC"))
    }
    wait_for(lambda: driver.pids(1))
    hidden = STATE.rename("/run/hidden")
    try:
        assert gets("2", env=variables) == [0, 1]
    finally:
        hidden.rename(STATE)


def test_the_child_of_a_claim_outlasts_its_parent():
    inner = Workload("hold")
    parent = holding("2")
    (record, _) = machine.claim_files(machine.USER_STATE)
    variables = {"GPUCLAIM_CLAIM": record.name.partition("@")[2]}
    machine.start("gpuclaim", "run", "--holder", "none", *inner.command, user=ALICE, env=variables)
    inner.started()
    parent.end()
    assert gets("3", user=BOB) == [1, 2, 3]


def test_outside_a_job_a_node_with_hooks_gives_only_excluded_gpus(cell):
    cell.submit("-l", "gpu=1", hold=True).started()
    assert "ask for them with `qsub -l gpu=N` or `srun" in refusal()
    configure(exclude=[3])
    assert gets() == [3]
    assert "qsub or srun has the rest" in refusal("2")


@pytest.mark.root
def test_a_claim_does_not_nest_in_another_users_job(cell):
    job = cell.submit("-l", "gpu=1", hold=True).started()
    borrowed = {"GPUCLAIM_CLAIM": job.environment["GPUCLAIM_CLAIM"]}
    assert "belong to its scheduler" in refusal(user=BOB, env=borrowed)


def test_a_waiter_whose_parent_has_ended_competes_with_everyone(driver):
    parent = holding("1, placeholder=None")
    (record,) = machine.claim_files(machine.USER_STATE)
    inside = {
        "GPUCLAIM_CLAIM": record.name.partition("@")[2],
        "CUDA_VISIBLE_DEVICES": driver.uuids(0),
    }
    sibling = holding("1, placeholder=None", env=inside)
    child = claimant("1, wait=True", env=inside)
    wait_until_queued(child.pid)
    os.kill(child.pid, signal.SIGSTOP)
    machine.kill(parent.pid, sibling.pid)
    stranger = holding("1, placeholder=None", user=BOB)
    os.kill(child.pid, signal.SIGCONT)
    wait_for(lambda: f"claimed by pid {stranger.pid}" in child.errors)
    stranger.end()
    assert child.hear() == [0]


def test_a_waiter_does_not_get_a_gpu_that_was_drained_meanwhile():
    first, second = holding("3"), holding("1")
    waiter = claimant("1, wait=True")
    wait_until_queued(waiter.pid)
    run("gpuclaim", "drain", "3", "--reason", "fan")
    second.end()
    wait_for(lambda: "GPU 3: drained" in waiter.errors)
    first.end()
    assert waiter.hear() == [0]


def test_a_repeated_list_of_gpus_adds_up(driver):
    report = gpuclaim_run("--exclude", "0", "--exclude", "1", work=()).started()
    assert driver.indices(report.bus_ids) == [2]


@pytest.mark.parametrize("entry", ["4", "GPU-ffffffff", "ff:00.0", "0.1"])
def test_an_exclusion_that_matches_no_gpu_is_refused(entry):
    done = under_run("--wait", "1h", "--exclude", f"1,{entry}", "true")
    assert done.returncode == 125
    assert done.stderr.startswith("gpuclaim: --exclude: no GPU here is called ")
    assert entry.lower() in done.stderr.lower()


def test_claims_and_sweeps_refuse_it_too_and_the_sites_setting_does_not():
    assert refusal("exclude=[9]").startswith("RequestError: exclude: no GPU here is called 9")
    sweep = ["gpuclaim", "sweep", "--exclude", "9", "--out", "runs", "true"]
    assert "no GPU here is called 9" in run(*sweep, user=ALICE, check=False).stderr
    assert not (machine.WORK / "runs").exists()
    configure(exclude=[9])
    assert gets() == [0]


def test_a_gpu_that_is_out_of_reach_or_lost_may_be_excluded(driver):
    third = f"exclude=[3, {driver.uuids(3)!r}, {driver.gpus[3].bus_id!r}]"
    assert gets(third, env={"CUDA_VISIBLE_DEVICES": driver.uuids(1)}) == [1]
    assert gets(third, prefix=["gpuclaim", "run", "--include", "2", "--"]) == [2]
    driver.change(3, error=GPU_IS_LOST)
    assert gets(third) == [0]
    assert "no GPU here is called 4" in refusal("exclude=4")


@pytest.mark.cgroups
def test_a_gpu_that_a_cgroup_hides_may_be_excluded(cluster, driver):
    script = f'exec {BIN}/gpuclaim run --exclude 3,{driver.uuids(3)} "$@"'
    job = cluster.start(confined=True).submit("--gres=gpu:1", script=script)
    assert len(job.finish().bus_ids) == 1
