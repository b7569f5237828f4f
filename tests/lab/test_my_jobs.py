"""`gpuclaim jobs`, `logs`, `cancel` and `submit --after`, each from another process and folder."""

import json
import os
import re
import stat

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, WORK, run, text_of, wait_for
from tests.lab.rig.programs import says
from tests.lab.rig.researcher import RECORDS, UNTIL_TOLD, comes_to, gpuclaim, listed, submitted

batch = pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)


def test_a_days_work(system):
    first = submitted(system, "--name=first", "-n4", "sh", "-c", f"echo a; {UNTIL_TOLD}; echo b")
    assert comes_to("running", first)["hosts"] == ["node1"]
    second = submitted(system, "--name=second", "sh", "-c", "exit 3")
    third = submitted(system, "--name=third", "true")
    wait_for(
        lambda: re.search("gpu=0|Resources|0 available", listed()[second]["reason"]), explain=listed
    )
    assert re.search(rf"(?m)^{first} +first +running +4 +node1 ", gpuclaim("jobs").stdout)
    assert gpuclaim("logs", first, cwd="/").stdout == "a\n"
    assert gpuclaim("cancel", third, cwd="/").returncode == 0

    following = machine.start("gpuclaim", "logs", "--follow", first, user=ALICE, cwd="/")
    assert following.stdout.readline() == "a\n"
    (WORK / "go").touch()
    assert machine.finish(following).stdout == "b\n"
    assert comes_to("failed", second)["status"] == 3
    assert {job: entry["state"] for job, entry in listed().items()} == {
        first: "succeeded",
        second: "failed",
        third: "cancelled",
    }
    assert "had already ended" in gpuclaim("cancel", first).stderr


@pytest.mark.variants
def test_another_process_cancels_a_job_and_waits_for_an_array(system):
    array = submitted(system, "--array=2", "sh", "-c", 'echo task; exit "$GPUCLAIM_TASK"')
    job = submitted(system, "sh", "-c", "setsid sleep 700 & touch began; wait")
    wait_for((WORK / "began").exists)
    program = f"""
        job, array = gpuclaim.find_job({job}), gpuclaim.find_job({array!r})
        say(job.cancel(), job.wait(), array.wait(), "".join(array.logs()))
    """
    assert says(program, cwd="/") == [True, 1, 2, "task\ntask\n"]
    wait_for(lambda: not machine.find_processes("sleep 700") and not machine.claim_files())


@batch
@pytest.mark.root
def test_only_my_jobs_are_listed_and_cancelled_however_they_were_submitted(system):
    plain = {
        "sge": ["qsub", "-terse", "-h", "-l", "gpu=2", "-N", "plain", "-b", "y", "true"],
        "slurm": ["sbatch", "--parsable", "--hold", "--gres=gpu:2", "-J", "plain", "--wrap=true"],
    }[system]
    mine, others = (run(*plain, user=user).stdout.strip() for user in (ALICE, BOB))
    assert [(j["id"], j["name"], j["gpus"]) for j in listed().values()] == [(mine, "plain", 2)]
    assert re.search("(?i)h[eo]ld", listed()[mine]["reason"])
    assert "does not know its log" in gpuclaim("logs", mine).stderr
    done = gpuclaim("cancel", others, "x; y", mine)
    assert done.returncode == 1
    assert f"you have no job {others} here" in done.stderr
    assert "'x; y' is not a job's id" in done.stderr
    assert (list(listed()), list(listed(user=BOB))) == ([], [others])


@pytest.mark.variants
def test_a_job_runs_only_after_a_success(system):
    def follower(name, *earlier):
        after = [f"--after={job}" for job in earlier]
        return submitted(system, "-n0", *after, "sh", "-c", f"echo {name} >>ran")

    good, bad = (submitted(system, "sh", "-c", f"{UNTIL_TOLD}; exit {n}") for n in (0, 3))
    runs, skipped = follower("runs", good), follower("skipped", good, bad)
    last = follower("last", skipped)
    assert listed()[runs]["reason"] == f"it comes after job {good}"
    assert not (WORK / "ran").exists()
    (WORK / "go").touch()
    assert comes_to("cancelled", last)["reason"].endswith(f"job {skipped} did not succeed")
    comes_to("succeeded", runs)
    assert text_of(WORK / "ran") == "runs\n"
    refused = gpuclaim("submit", "--scheduler", system, "--after", bad, "true")
    assert f"--after: job {bad} exited with status 3" in refused.stderr
    assert gpuclaim("submit", "--scheduler", system, "--after", "999999", "true").returncode == 1


@pytest.mark.slow
def test_a_job_does_not_run_after_one_that_was_killed_or_after_a_failed_task(system):
    killed = submitted(system, "sh", "-c", "touch began; exec sleep 700")
    array = submitted(system, "--array=2", "sh", "-c", f"{UNTIL_TOLD}; [ $GPUCLAIM_TASK = 1 ]")
    followers = [submitted(system, "--after", job, "touch", "ran") for job in (killed, array)]
    wait_for((WORK / "began").exists)
    run(*{"sge": ["qdel"], "slurm": ["scancel"], "local": ["kill", "-9"]}[system], killed)
    (WORK / "go").touch()
    assert [comes_to("cancelled", job)["status"] for job in followers] == [1, 1]
    assert not (WORK / "ran").exists()


@pytest.mark.slow
def test_endings_outlast_slurms_memory(cluster):
    cluster.start(MinJobAge=2)
    scripts = ["true", "exit 200", "kill -SEGV $$", "touch began; trap exit TERM; sleep 700 & wait"]
    jobs = [submitted("slurm", "sh", "-c", script) for script in scripts]
    wait_for((WORK / "began").exists)
    run("scancel", jobs[-1])
    wait_for(lambda: not run("squeue", "-h", "--states=all").stdout, timeout=150)
    assert says(f"say([gpuclaim.find_job(job).wait() for job in {jobs}])") == [0, 200, 139, 1]
    done = gpuclaim("submit", "--scheduler=slurm", "--wait", "--after", jobs[0], "true")
    assert done.returncode == 0, done.stderr


def test_what_only_slurm_knows_is_listed_and_a_revived_job_can_be_cancelled(cluster):
    cluster.start()
    held, ended = submitted("slurm", "--directive=--hold", "true"), submitted("slurm", "true")
    run("scancel", held)
    assert listed()[held]["state"] == "cancelled"
    comes_to("succeeded", ended)
    run("scontrol", "requeue", ended)
    assert gpuclaim("cancel", ended).stderr == ""
    assert run("squeue", "-h").stdout == ""


def test_grid_engine_needs_no_accounts_and_is_asked_only_about_my_jobs(cell):
    job = submitted("sge", "sh", "-c", "exit 3")
    noting = machine.wrapped("qstat", f'echo "$@" >>{WORK}/asked; exec "$@"')
    no_accounts = machine.wrapped("qacct", "exit 1")["PATH"].partition(":")[0]
    variables = {"PATH": f"{no_accounts}:{noting['PATH']}"}
    assert says(f"say(gpuclaim.find_job({job}).wait())", env=variables) == 3
    assert listed(env=variables)[job]["status"] == 3
    asked = text_of(WORK / "asked").splitlines()
    assert [line for line in asked if f"-j {job} " not in line and f"-u {ALICE}" not in line] == []


@pytest.mark.slow
def test_a_long_job_that_has_just_ended_is_not_hidden_by_short_ones(driver):
    long = submitted("local", "-n0", "sh", "-c", UNTIL_TOLD)
    short = [submitted("local", "-n0", "--wait", "true") for _ in range(11)]
    (WORK / "go").touch()
    comes_to("succeeded", long)
    assert list(listed()) == [long, *short[2:]]
    assert len(listed("--all")) == 12


def test_records_are_private_and_a_damaged_one_costs_only_itself(driver):
    jobs = [submitted("local", "-n0", "--wait", "true", umask=0) for _ in range(3)]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [RECORDS, *RECORDS.rglob("*")]}
    assert modes == {0o700, 0o600}
    first, second, _ = sorted(RECORDS.glob("*/job.json"))
    assert {json.loads(path.read_text())["version"] for path in RECORDS.rglob("*.json")} == {1}
    first.write_text("")
    second.with_name("result.json").write_text("[")
    assert {job: entry["status"] for job, entry in listed().items()} == dict.fromkeys(jobs[1:], 0)


def test_old_records_go_unless_their_job_or_its_follower_is_live(driver):
    submitted("local", "-n0", "--wait", "true")
    earlier = submitted("local", "-n0", "sh", "-c", UNTIL_TOLD)
    live = submitted("local", "-n0", "--after", earlier, "sleep", "700")
    (WORK / "go").touch()
    comes_to("running", live)
    for path in RECORDS.iterdir():
        os.utime(path, (0, 0))
    latest = submitted("local", "-n0", "--wait", "true")
    assert set(listed("--all")) == {earlier, live, latest}
    assert gpuclaim("cancel", live).returncode == 0


@pytest.mark.variants
def test_a_job_runs_where_no_record_can_be_kept(system):
    nowhere = {"XDG_STATE_HOME": "/proc/none"}
    done = gpuclaim("submit", "--scheduler", system, "--wait", "sh", "-c", "exit 3", env=nowhere)
    assert done.returncode == 3
    assert "cannot keep a record" in done.stderr
    options = ["--scheduler", system, "--time=1h", "--requeue=1", "true"]
    assert "--requeue: cannot keep a record" in gpuclaim("submit", *options, env=nowhere).stderr


def test_a_job_runs_on_a_node_that_lacks_the_submitters_gpuclaim(cluster):
    cluster.start()
    script = gpuclaim("render", "--scheduler=slurm", "sh", "-c", "exit 3").stdout
    elsewhere = script.replace(str(machine.BIN), "/nowhere")
    assert elsewhere != script
    assert run("sbatch", "--wait", input=elsewhere, user=ALICE, check=False).returncode == 3


def test_jobs_that_share_a_log_and_one_whose_log_is_gone(driver):
    jobs = [submitted("local", "-n0", "--log=log", "--wait", "echo", n).split()[0] for n in "12"]
    assert gpuclaim("logs", jobs[1]).stdout == "2\n"
    (WORK / "log").unlink()
    assert f"there is no {WORK}/log" in gpuclaim("logs", jobs[1]).stderr
