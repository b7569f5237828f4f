"""Sweeps on this machine, and as array jobs."""

import itertools
import json
import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BIN, BOB, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import claimant, holding, says, wait_until_queued, write_program
from tests.lab.rig.runs import Workload, overlaps
from tests.lab.rig.terminal import Terminal

pytestmark = pytest.mark.usefixtures("driver")


def command_line(*options, out="runs"):
    return ["gpuclaim", "sweep", "--out", out, *options]


def start(*options, user=ALICE, **settings):
    return machine.start(*command_line(*options, **settings), user=user)


def sweep(*options, **settings):
    return machine.finish(start(*options, **settings))


def trials_of(workload, count):
    return ["-p", "n=" + ",".join(map(str, range(count))), "--", *workload.command, "n={n}"]


def record(name):
    return json.loads((WORK / "runs/trials" / name / "trial.json").read_text())


def test_each_trial_has_its_folder_and_a_failure_shows(driver):
    program = write_program("""
        print(sys.argv[1:], len(visible_gpus(True)))
        sys.exit(3 if "10" in sys.argv else 0)
    """)
    options = ["-p", "dim_z:z=5,10", "-p", "lr=0.1,0.001", "-p", "data=my data/x"]
    done = sweep(*options, "--", *program, "{name}", "--rate={lr}")

    assert done.returncode == 1
    assert done.stdout.endswith("4 trials: 2 succeeded, 2 failed\n")
    assert f"{WORK}/runs/trials/z10lr0.1/output.log" in done.stdout
    arguments = ["z05lr0.1", "--rate=0.1", "--dim_z", "5", "--data", "my data/x"]
    assert text_of(WORK / "runs/trials/z05lr0.1/output.log") == f"{arguments} 1\n"
    failed = record("z10lr0.001")
    assert failed["parameters"] == {"dim_z": "10", "lr": "0.001", "data": "my data/x"}
    assert (failed["status"], failed["exit_status"], failed["version"]) == ("failed", 3, 1)
    assert_no_claim_or_holder(machine.USER_STATE)


def test_a_trials_record_has_its_duration_and_its_own_peak_memory():
    # Nothing shows when a sample has been taken, so a trial that ends before one is run for longer.
    for seconds in (1, 4, 16, 64):
        machine.remove(WORK / "runs")
        workload = Workload("open", f"seconds={seconds}")
        began = time.monotonic()
        assert sweep(*workload.command).returncode == 0
        trial = record("trial")
        assert seconds <= trial["duration_seconds"] <= time.monotonic() - began
        if trial["peak_gpu_memory_mib"] is not None:
            break
    assert trial["peak_gpu_memory_mib"] == 300  # The holder's context does not count.


def gpus_of(driver, workload):
    return Counter(tuple(driver.indices(report.bus_ids)) for report in workload.reports())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--per-gpu 2 --max-parallel 5", {(0,): 2, (1,): 1, (2,): 1, (3,): 1}),
        ("--per-gpu 2 --leave-free 2", {(0,): 2, (1,): 2}),
        ("--gpus-per-trial 2 --model a100", {(2, 3): 1}),
        ("--gpus-per-trial 0 --max-parallel 3", {(): 3}),
    ],
)
@pytest.mark.variants
def test_how_trials_are_spread(driver, options, expected):
    workload = Workload("hold")
    at_once = sum(expected.values())
    with Terminal(*command_line(*options.split(), *trials_of(workload, 6)), user=ALICE) as terminal:
        # The progress bar is updated only once the sweep has started all that it can.
        terminal.expect(f"{at_once} running")
        workload.started(at_once)
        assert gpus_of(driver, workload) == expected
        assert "libcuda" not in text_of(Path(f"/proc/{terminal.process.pid}/maps"))
        workload.let_go()
        terminal.expect("6 trials: 6 succeeded")
        assert terminal.process.wait() == 0
    assert len(workload.reports()) == 6


def test_two_sweeps_and_another_user_coexist():
    owner, first, second = holding("4"), Workload("seconds=0.2"), Workload("seconds=0.2")
    sweeps = [start(*trials_of(first, 6)), start(*trials_of(second, 6), out="other", user=BOB)]
    for process in sweeps:
        assert (
            f"waiting: 1 GPU needed, 0 available. GPU 0: claimed by pid {owner.pid}"
            in process.stderr.readline()
        )
    owner.end()
    assert [machine.finish(process).returncode for process in sweeps] == [0, 0]
    assert overlaps(first.reports() + second.reports()) == []


def test_a_sweep_gives_way_to_someone_who_queues():
    workload = Workload("seconds=0.2")
    running = start("--per-gpu", "2", *trials_of(workload, 5000))
    workload.started(4)
    waiter = claimant("4, wait=True", user=BOB)
    assert waiter.hear() == [0, 1, 2, 3]
    wait_until_queued(running.pid)
    running.terminate()
    assert machine.finish(running).returncode == 130


def test_a_trial_may_claim_within_its_share():
    program = write_program("say(gpuclaim.claim(1).indices)")
    assert sweep("--per-gpu", "3", "--include", "2", "--repeats", "3", *program).returncode == 0
    assert [text_of(log) for log in WORK.glob("runs/trials/*/output.log")] == ["[2]\n"] * 3


def test_ctrl_c_stops_the_children_and_the_same_command_resumes():
    workload = Workload("hold")
    wrapper = ["sh", "-c", '"$@" & wait', "sh"]
    arguments = ["--max-parallel", "2", "-p", "n=0,1,2", "--", *wrapper, *workload.command, "n={n}"]
    with Terminal(*command_line(*arguments), user=ALICE) as terminal:
        workload.started(2)
        terminal.expect("2 running")
        terminal.type("\x03")
        assert terminal.process.wait() == 130
    wait_for(lambda: not any(machine.alive(report.pid) for report in workload.reports()))
    assert record("n00")["status"] == "interrupted"
    assert machine.states() == ["free"] * 4
    workload.let_go()
    assert sweep(*arguments).stdout.endswith("3 trials: 3 succeeded\n")


def test_after_kill_9_no_trial_is_repeated_or_doubled():
    workload = Workload("hold")
    arguments = ["--max-parallel", "2", *trials_of(workload, 4)]
    killed = start(*arguments)
    workload.started(2)
    machine.kill(killed.pid)
    assert machine.states() == ["claimed", "claimed", "free", "free"]

    resumed = start(*arguments)
    workload.started(4)
    workload.let_go()
    assert machine.finish(resumed).stdout.endswith("4 trials: 4 succeeded\n")
    assert sweep(*arguments).returncode == 0
    names = [report.environment["GPUCLAIM_TRIAL"][-3:] for report in workload.reports()]
    assert sorted(names) == ["n00", "n01", "n02", "n03"]
    assert overlaps(workload.reports()) == []


def test_a_trial_that_died_with_the_machine_is_run_again():
    workload = Workload("hold")
    killed = start(*trials_of(workload, 2))
    workload.started(2)
    os.kill(killed.pid, signal.SIGSTOP)
    trials = [report.pid for report in workload.reports()]
    machine.kill(killed.pid, *map(machine.parent_of, trials), *trials)
    workload.let_go()
    assert sweep(*trials_of(workload, 2)).returncode == 0
    assert len(workload.reports()) == 4


def test_a_failed_trial_is_run_again_only_on_request():
    script = "echo ran; [ -e ok ] || [ {n} = 1 ]"
    arguments = ["--gpus-per-trial", "0", "-p", "n=1,2", "--", "sh", "-c", script]
    assert sweep(*arguments).returncode == 1
    (WORK / "ok").touch()
    assert sweep(*arguments).returncode == 1
    result = json.loads(sweep("--retry-failed", "--json", *arguments).stdout)
    assert (result["ok"], result["counts"]) == (True, {"succeeded": 2})
    assert [text_of(Path(t["log"])) for t in result["trials"]] == ["ran\n", "ran\nran\n"]


def test_a_trial_whose_folder_was_deleted_is_run_again():
    arguments = ["--gpus-per-trial", "0", "-p", "n=1,2", "--", "sh", "-c", "echo {n} >>ran"]
    assert sweep(*arguments).returncode == 0
    machine.remove(WORK / "runs/trials/n01")
    assert sweep(*arguments).returncode == 0
    assert sorted(text_of(WORK / "ran").split()) == ["1", "1", "2"]
    assert record("n01")["status"] == "succeeded"


def test_a_folder_is_not_reused_for_other_parameters():
    arguments = ["--gpus-per-trial", "0", "-p", "n=1,2", "true"]
    assert sweep(*arguments).returncode == 0
    assert "holds a sweep with other parameters" in sweep("-p", "m=3", *arguments).stderr


def test_a_file_and_python_define_the_same_sweep():
    (WORK / "sweep.toml").write_text(
        'command = ["echo"]\nout = "runs"\n[parameters]\nh = [[1, 2], [3]]\n'
        'dim = { values = [5], label = "z" }\n'
    )
    listing = run("gpuclaim", "sweep", "-f", "sweep.toml", "--dry-run").stdout
    assert listing == "h1-2z05  echo --h 1 2 --dim 5\nh03z05  echo --h 3 --dim 5\n"
    assert not (WORK / "runs").exists()
    run("gpuclaim", "sweep", "-f", "sweep.toml", user=ALICE)
    assert sweep("-p", "h=[1,2],[3]", "-p", "dim:z=5", "echo").returncode == 0
    statuses = says("""
        from gpuclaim import sweep
        parameters = {"h": [(1, 2), (3,)], "dim": {"values": [5], "label": "z"}}
        say(sweep.run(["echo"], parameters, out="runs").statuses)
    """)
    assert statuses == {"h1-2z05": "succeeded", "h03z05": "succeeded"}
    assert text_of(WORK / "runs/trials/h03z05/output.log") == "--h 3 --dim 5\n"


@pytest.mark.parametrize(
    ("arguments", "out", "complaint"),
    [
        ("--gpus-per-trial 5 true", "runs", "can never be met"),
        ("pyhton", "runs", "there is no program 'pyhton'"),
        ("--scheduler sge --per-gpu 2 true", "runs", "--per-gpu: not available"),
        ("true", "", "out: the folder's name is empty"),
        ("-f bad.toml -p a=1 true", "runs", "parameters: it must be a table"),
    ],
)
def test_what_can_never_run_is_refused_before_a_folder_is_made(arguments, out, complaint):
    (WORK / "bad.toml").write_text("parameters = 3")
    assert complaint in sweep(*arguments.split(), out=out).stderr
    assert [path.name for path in WORK.iterdir()] == ["bad.toml"]


@pytest.mark.parametrize("command", ["sweep --out runs", "submit --scheduler local"])
def test_a_working_folder_that_has_been_deleted(command):
    done = run("sh", "-c", f"mkdir a; cd a; rmdir ../a; gpuclaim {command} true", check=False)
    assert done.stderr.endswith("the working folder has been deleted; change to another\n")


@pytest.mark.parametrize("scheduler", ["sge", "slurm"])
def test_a_sweep_as_array_jobs(request, scheduler):
    configure(holder="driver")
    if scheduler == "sge":
        request.getfixturevalue("cell").reconfigure(max_aj_tasks=3)
    else:
        request.getfixturevalue("cluster").start(MaxArraySize=4)
    workload = Workload("hold")
    script = '"$@"; [ {n} != 4 ] || [ -e ok ] || exit 99'
    arguments = ["--scheduler", scheduler, "--json", "-p", "n=0,1,2,3,4"]
    arguments += ["--", "sh", "-c", script, "sh", *workload.command]
    first = json.loads(sweep(*arguments).stdout)
    assert (len(first["jobs"]), first["counts"]) == (2, {"pending": 5})
    workload.started(4)
    assert json.loads(sweep(*arguments).stdout)["jobs"] == first["jobs"]

    workload.let_go()
    done = sweep("--wait", *arguments)
    assert done.returncode == 1
    assert json.loads(done.stdout)["counts"] == {"succeeded": 4, "failed": 1}
    (WORK / "ok").touch()
    assert sweep("--wait", "--retry-failed", *arguments).returncode == 0
    assert [len(report.bus_ids) for report in workload.reports()] == [1] * 6
    assert len(record("n04")["gpus"]) == 1


@pytest.mark.parametrize("scheduler", ["sge", "slurm"])
@pytest.mark.variants
def test_the_cap_holds_across_the_arrays_of_a_split_sweep(request, scheduler):
    if scheduler == "sge":
        request.getfixturevalue("cell").reconfigure(max_aj_tasks=2)
    else:
        request.getfixturevalue("cluster").start(MaxArraySize=3)
    workload = Workload("seconds=0.5")
    options = ["--scheduler", scheduler, "--max-parallel", "1", "--wait", "--json"]
    result = json.loads(sweep(*options, *trials_of(workload, 3)).stdout)
    assert (len(result["jobs"]), result["counts"]) == (2, {"succeeded": 3})
    assert all(a.ended < b.began for a, b in itertools.pairwise(workload.reports()))


def test_an_unhealthy_driver_or_gpu_costs_no_trial(driver):
    workload = Workload("hold")
    running = start("--include", "0,1", *trials_of(workload, 5))
    workload.started(2)
    driver.unload()
    assert "waiting: the NVIDIA driver is not loaded" in running.stderr.readline()
    driver.change(0, ecc_errors=1)
    driver.load()
    workload.let_go()
    assert machine.finish(running).stdout.endswith("5 trials: 5 succeeded\n")
    assert gpus_of(driver, workload) == {(0,): 1, (1,): 4}


def test_a_sweep_that_waits_to_leave_a_gpu_free_does_not_block_it():
    holding("3")
    waiting = start("--leave-free", "1", "true")
    assert "1 must stay free" in waiting.stderr.readline()
    assert holding("1", user=BOB).indices == [3]
    waiting.kill()


def start_saver():
    """A sweep whose program, behind a wrapper, answers SIGTERM by saving once `saved` exists."""
    program = write_program("""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        say("ready")
        signal.sigwait([signal.SIGTERM])
        say("saving")
        while not os.path.exists("saved"): time.sleep(0.05)
        say("done")
    """)
    running = start("sh", "-c", '"$@"; true', "sh", *program)
    log = WORK / "runs/trials/trial/output.log"
    wait_for(lambda: "ready" in text_of(log))
    return running, log


def blocked_in(pid):
    """Returns where in the kernel a process sleeps, or None if it runs or has a signal pending."""
    status = dict(re.findall(r"(\w+):\s+(\w+)", text_of(Path(f"/proc/{pid}/status"))))
    if status["State"] != "S" or int(status["ShdPnd"], 16):
        return None
    return text_of(Path(f"/proc/{pid}/wchan"))


@pytest.mark.parametrize("request_to_stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_program_has_time_to_save_although_the_signal_comes_twice(request_to_stop):
    running, log = start_saver()
    running.send_signal(request_to_stop)
    wait_for(lambda: "saving" in text_of(log))
    waiting_for_the_trial = wait_for(lambda: blocked_in(running.pid))
    running.send_signal(request_to_stop)
    # The sweep has dealt with the second signal once it has ended, or is back where it was.
    wait_for(lambda: running.poll() is not None or blocked_in(running.pid) == waiting_for_the_trial)
    (WORK / "saved").touch()
    assert machine.finish(running).returncode == 130
    assert "done" in text_of(log)
    wait_for(lambda: not machine.find_processes("train.py"))


def test_a_second_ctrl_c_does_not_wait_for_a_program_to_save():
    running, log = start_saver()
    running.send_signal(signal.SIGINT)
    wait_for(lambda: "saving" in text_of(log))
    # With the trial and its supervisor stopped, the time to save would never run out.
    (saver,) = machine.find_processes("train.py", start=f"{BIN}/python {WORK}/")
    os.killpg(os.getpgid(saver), signal.SIGSTOP)
    running.send_signal(signal.SIGINT)
    assert machine.finish(running).returncode == 130
    wait_for(lambda: not machine.alive(saver))


def test_a_trial_that_ignores_the_request_is_killed():
    workload = Workload("hold")
    running = start("sh", "-c", 'trap "" TERM; exec "$@"', "sh", *workload.command)
    workload.started()
    running.terminate()
    assert machine.finish(running).returncode == 130
    assert (record("trial")["status"], record("trial")["exit_status"]) == ("interrupted", -9)


def test_a_trial_may_clean_up_with_kill_0():
    done = sweep("sh", "-c", "sleep 600 & trap 'trap \"\" TERM; kill 0' EXIT")
    assert done.stdout.endswith("1 trial: 1 succeeded\n")


def test_a_trial_whose_folder_is_deleted_while_it_runs_goes_on():
    workload = Workload("hold")
    running = start(*trials_of(workload, 2))
    workload.started(2)
    machine.remove(WORK / "runs/trials/n00")
    assert run("gpuclaim", "results", "runs").stdout.endswith("2 trials: 2 running\n")
    workload.let_go()
    assert machine.finish(running).stdout.endswith("2 trials: 2 succeeded\n")
    assert record("n00")["status"] == "succeeded"


def test_a_trial_that_its_scheduler_killed_shows_as_interrupted(cell):
    workload = Workload("hold")
    running = start("--scheduler", "sge", "--wait", "--json", *workload.command)
    report = workload.started()
    run("qdel", report.environment["JOB_ID"])
    assert json.loads(machine.finish(running).stdout)["trials"][0]["status"] == "interrupted"
    assert not machine.alive(report.pid)


def test_a_program_that_is_missing_on_the_submit_host_is_refused_unless_it_is_meant(cell):
    refused = sweep("--scheduler=sge", "pyhton")
    assert (refused.returncode, cell.has_jobs()) == (1, False)
    assert "there is no program 'pyhton' here; if only the nodes have it" in refused.stderr
    assert "trial: exit status 127" in sweep("--scheduler=sge", "--wait", "env", "pyhton").stdout


@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
def test_out_alone_resumes_an_array_sweep_in_its_folder_and_with_its_options(system):
    options = ["--scheduler", system, "--wait", "--gpus-per-trial", "2", "--setup", ". ./secret"]
    line = 'echo {n} $PWD $TOKEN $(echo $GPUCLAIM_UUIDS | tr , " " | wc -w) >>ran'
    (WORK / "secret").write_text("export TOKEN=abc")
    (WORK / "mine").mkdir()
    options += ["--templates", "mine"]
    assert sweep(*options, "-p", "n=1,2", "sh", "-c", line).returncode == 0
    machine.remove(WORK / "runs/trials/n02")
    done = run(*command_line(out=WORK / "runs"), user=ALICE, cwd="/")
    assert "2 trials: 2 succeeded (array jobs" in done.stdout
    assert sorted(text_of(WORK / "ran").splitlines()) == [f"{n} {WORK} abc 2" for n in "122"]
    assert (WORK / "runs/options.json").stat().st_mode & 0o777 == 0o600
