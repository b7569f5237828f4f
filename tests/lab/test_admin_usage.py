"""Drains, usage, and what status marks."""

import json
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.rig import machine
from tests.lab.rig.batch import HISTORY, history, wait_for_sample
from tests.lab.rig.driver import GPU_IS_LOST, UNKNOWN_ERROR
from tests.lab.rig.machine import ALICE, BOB, LOG, STATE, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import gets, holding
from tests.lab.rig.terminal import Terminal

LASTING_CLAIMS = HISTORY.with_name("claims.node1")


def test_a_drain_spares_the_running_job(cell, driver):
    job = cell.submit("-l", "gpu=1", hold=True)
    job.started()
    run("gpuclaim", "drain", "0", "--reason", "fan\nnoise", umask=0o077, env={"SUDO_USER": "ops"})
    shown = machine.status()[0]
    assert (shown["state"], shown["job"]) == ("unavailable", f"{job.id}.1")
    assert shown["reason"] == r"drained by ops: fan\nnoise"
    assert job.finish().ended is not None  # A job that is killed leaves no end time.


@pytest.mark.bare
def test_a_drain_outlasts_a_reboot_until_the_gpu_is_resumed(cell, driver):
    cell.wire_by_hand()  # On an installed node, only jobs may claim GPUs.
    run("gpuclaim", "drain", "0", "--reason", "fan", umask=0o077)
    machine.remove(STATE)
    assert gets() == [1]
    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [1]
    run("gpuclaim", "resume", driver.gpus[0].bus_id)
    assert machine.states() == ["free"] * 4


@pytest.mark.root
def test_an_ordinary_user_cannot_resume_a_gpu(driver):
    run("gpuclaim", "drain", "0", "--reason", "fan")
    assert "are you root?" in run("gpuclaim", "resume", "0", user=BOB, check=False).stderr
    assert machine.states()[0] == "unavailable"


def test_resuming_an_unknown_gpu_is_an_error(driver):
    assert "names no GPUs here" in run("gpuclaim", "resume", "9", check=False).stderr


def test_an_unknown_uuid_is_drained_only_if_a_gpu_is_too_broken_to_tell(driver):
    unknown = ["gpuclaim", "drain", "GPU-00000000-0000-0000-0000-000000000000", "--reason", "x"]
    assert "names no GPUs here" in run(*unknown, check=False).stderr
    driver.change(0, error=GPU_IS_LOST)
    assert run(*unknown).stdout.startswith("Drained")
    driver.unload()
    assert run(*unknown).stdout.startswith("Drained")


@pytest.mark.parametrize(("holder", "peak"), [("driver", 5300), ("none", 5000)])
def test_a_jobs_usage_reaches_the_history_and_its_output(cell, driver, holder, peak):
    configure(holder=holder, print_summary=True)
    driver.change(0, utilization=80)
    driver.change(1, utilization=40, watts=0)
    job = cell.submit("-l", "gpu=2", hold=True)
    wait_for_sample("sampled_seconds", 0)
    after_first_sample = time.monotonic()
    wait_for_sample("sampled_seconds", 3)
    # The sample that sees the new peak comes later, so at least this much time is sampled.
    surely_sampled = time.monotonic() - after_first_sample
    driver.change(0, unlisted_mib=5000)
    wait_for_sample("peak_memory_mib", peak)
    job.finish()

    (entry,) = history()
    first, second = entry["gpus"]
    assert (entry["version"], entry["job"], entry["user"]) == (1, f"{job.id}.1", ALICE)
    duration = entry["end"] - entry["start"]
    assert 3 <= first["sampled_seconds"] <= duration
    assert entry["end_is_upper_bound"] is False
    assert (first["uuid"], first["utilization_percent"]) == (driver.uuids(0), 80)
    assert first["peak_memory_mib"] == peak
    watts = driver.gpus[0].watts
    assert watts * surely_sampled <= first["energy_joules"] <= watts * duration
    assert second["energy_joules"] is None
    had, figures = job.output.splitlines()
    assert re.fullmatch(rf"gpuclaim: job {job.id} had 2 GPUs for \d+s", had)
    assert re.fullmatch(
        r"gpuclaim: mean utilisation 60%, peak memory .* GiB, energy .* Wh", figures
    )
    (row,) = json.loads(run("gpuclaim", "report", "--since", "30d", "--json", user=BOB).stdout)[
        "rows"
    ]
    assert (row["user"], row["claims"], row["utilization_percent"]) == (ALICE, 1, 60)


@pytest.mark.parametrize("holder", ["driver", "none"])
def test_without_sampling_the_history_has_only_times(cell, driver, holder):
    configure(holder=holder, record_usage=False)
    job = cell.submit("-l", "gpu=1", hold=True)
    job.started()
    if holder == "driver":
        (pid,) = wait_for(lambda: driver.pids(0))
        assert "libnvidia-ml" not in text_of(Path(f"/proc/{pid}/maps"))
    else:
        assert machine.holders() == []
    job.finish()
    (entry,) = history()
    assert entry["end"] > entry["start"]
    assert set(entry["gpus"][0].values()) == {driver.uuids(0), "0", "Simulated V100", 16384, None}


def test_the_end_of_a_dead_claim_is_marked_as_an_upper_bound(cell):
    dead = cell.submit("-l", "gpu=1", hold=True)
    pid = dead.started().pid
    machine.kill(dead.shepherd(), pid)
    cell.submit("-l", "gpu=4").finish()
    assert [entry["end_is_upper_bound"] for entry in history()] == [True, False]


def test_rotation_and_a_torn_line_lose_nothing(cell):
    cell.submit("-l", "gpu=1").finish()
    LOG.unlink()
    HISTORY.rename(f"{HISTORY}.1")
    run("gzip", f"{HISTORY}.1")
    HISTORY.write_text('{"version":1,"ho')
    cell.submit("-l", "gpu=1").finish()
    report = run("gpuclaim", "report", check=False)
    assert (report.stdout.splitlines()[1].split()[:2], report.returncode) == ([ALICE, "2"], 1)
    assert "skipped 1 unreadable line" in report.stderr
    assert "released" in text_of(LOG)


def test_a_running_job_is_counted_and_only_once(cell):
    def row():
        (only,) = json.loads(run("gpuclaim", "report", "--by", "model", "--json", user=BOB).stdout)[
            "rows"
        ]
        return only["model"], only["claims"], only["running"]

    job = cell.submit("-l", "gpu=2", hold=True)
    job.started()
    assert row() == ("v100", 1, 1)
    assert "Still running" in run("gpuclaim", "report").stdout
    job.finish()
    assert row() == ("v100", 1, 0)


def another_boot():
    (WORK / "boot_id").write_text("another boot\n")
    return machine.mounted("--bind", WORK / "boot_id", "/proc/sys/kernel/random/boot_id")


def test_a_job_that_was_running_at_a_reboot_gets_one_line(cell, driver):
    driver.change(0, utilization=70)
    lost = cell.submit("-l", "gpu=1", hold=True)
    pid = lost.started().pid
    wait_for_sample("sampled_seconds", 0.4)
    machine.kill(*machine.holders(), lost.shepherd(), pid)
    machine.remove(STATE)
    with another_boot():
        later = [cell.submit("-l", "gpu=1") for _ in range(2)]
        for job in later:
            job.finish()

    (entry,) = (entry for entry in history() if entry["end_is_upper_bound"])
    assert (entry["job"], entry["user"]) == (f"{lost.id}.1", ALICE)
    assert entry["gpus"][0]["utilization_percent"] == 70
    assert len(history()) == 3
    assert list(LASTING_CLAIMS.iterdir()) == []


def test_the_sensor_records_jobs_lost_in_a_reboot_as_having_ended_by_then(driver):
    booted = int(re.search(r"btime (\d+)", Path("/proc/stat").read_text())[1])
    stored = {"version": 1, "uuids": ["GPU-a"], "user": BOB, "boot": "old", "created": booted - 900}
    # Job 8 is also in a /run that has outlasted the reboot, and job 9 is another node's.
    elsewhere = LASTING_CLAIMS.with_suffix(".node2")
    for job, folder in [
        (7, LASTING_CLAIMS),
        (8, LASTING_CLAIMS),
        (8, STATE / "claims"),
        (9, elsewhere),
    ]:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"GPU-a@sge-{job}.1-1-1").write_text(json.dumps(stored))
    run("gpuclaim-sensor", input="\nquit\n")
    assert sorted(entry["job"] for entry in history()) == ["7.1", "8.1"]
    assert [entry["end"] for entry in history()] == pytest.approx([booted] * 2, abs=60)


def test_a_job_runs_although_nothing_lasting_can_be_written(cell):
    HISTORY.parent.mkdir()
    with machine.mounted("-t", "tmpfs", "-o", "ro,mode=755", "sealed", HISTORY.parent):
        job = cell.submit("-l", "gpu=1", hold=True)
        wait_for_sample("sampled_seconds", 0)
        assert (len(job.finish().bus_ids), job.output) == (1, "")
    assert f"cannot be added to {HISTORY} yet: Read-only file system" in text_of(LOG)


def test_a_slurm_jobs_usage_reaches_the_history(cluster, driver):
    driver.change(0, utilization=50)
    job = cluster.start().submit("--gres=gpu:1", hold=True)
    wait_for_sample("sampled_seconds", 0.4)
    job.finish()
    (entry,) = history()
    assert (entry["job"], entry["gpus"][0]["utilization_percent"]) == (job.id, 50)


def test_status_marks_idle_claims(cell, driver):
    configure(idle_after=1)
    driver.change(1, utilization=30)
    cell.submit("-l", "gpu=2", hold=True)
    wait_for(lambda: machine.status()[0]["idle"])
    assert [gpu["idle"] for gpu in machine.status()] == [True, False, False, False]
    assert "idle for" in run("gpuclaim", "status").stdout


@pytest.mark.root
@pytest.mark.parametrize("scheduler", ["cell", "cluster"])
def test_status_marks_a_job_on_a_gpu_that_is_not_its_own(request, driver, scheduler):
    machine.configure(confine=False)
    system = request.getfixturevalue(scheduler)
    options = ["-l", "gpu=1"] if scheduler == "cell" else ["--gres=gpu:1"]
    if scheduler == "cluster":
        system.start()
    job = system.submit(*options, script='CUDA_VISIBLE_DEVICES=0,2 "$@"', hold=True, open=True)
    name = f"{job.id}.1" if scheduler == "cell" else job.id
    intruder = {"pid": job.started().pid, "job": name, "user": ALICE}
    if scheduler == "cell":
        intruder["shown_as"] = job.id
    assert [gpu["intruders"] for gpu in machine.status()] == [[], [], [intruder], []]
    assert f"job {job.id} (alice) is not on its own GPU" in run("gpuclaim", "status").stdout


def test_status_watch_shows_new_claims_until_ctrl_c(driver):
    with Terminal("gpuclaim", "status", "--watch", user=BOB) as terminal:
        terminal.expect("free")
        terminal.expect(f"pid {holding().pid}")
        terminal.type("\x03")
        assert terminal.process.wait() == 0


def samples(text):
    """Returns the value of each Prometheus sample, by its name, index and state."""
    return {
        (sample.name, sample.labels.get("index"), sample.labels.get("state")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_prometheus_gets_the_figures_that_are_known(driver):
    holding()
    driver.change(1, no_memory_figures=True)
    found = samples(run("gpuclaim", "status", "--prometheus").stdout)
    assert found["gpuclaim_gpu_state", "0", "claimed"] == found["gpuclaim_up", None, None] == 1
    assert found["gpuclaim_gpu_memory_used_bytes", "0", None] == 301 << 20
    assert ("gpuclaim_gpu_memory_used_bytes", "1", None) not in found


def test_prometheus_gets_the_model_the_power_and_the_temperature(driver):
    driver.change(0, watts=250, celsius=71)
    driver.change(1, watts=0, failing_call="Temperature", call_error=UNKNOWN_ERROR)
    text = run("gpuclaim", "status", "--prometheus").stdout
    found = samples(text)
    assert found["gpuclaim_gpu_power_watts", "0", None] == 250
    assert found["gpuclaim_gpu_temperature_celsius", "0", None] == 71
    assert ("gpuclaim_gpu_power_watts", "1", None) not in found
    assert ("gpuclaim_gpu_temperature_celsius", "1", None) not in found
    assert 'gpuclaim_gpu_info{index="2",model="Simulated A100",short_model="a100"' in text
    assert (machine.status()[1]["state"], machine.status()[1]["warnings"]) == ("free", [])


@pytest.mark.parametrize("special", ["/dev/stdout", "/dev/null"])
def test_prometheus_output_replaces_no_special_file(driver, special):
    refusal = run("gpuclaim", "status", "--prometheus", special, check=False).stderr
    assert f"{special} is not a regular file" in refusal


def test_prometheus_is_told_when_the_driver_is_down(driver):
    driver.unload()
    assert run("gpuclaim", "status", "--prometheus", "gpus.prom", check=False).returncode == 1
    assert samples((WORK / "gpus.prom").read_text()) == {("gpuclaim_up", None, None): 0}


def test_shell_completion(driver):
    with Terminal(
        "bash", "--norc", env={"PS1": "> ", "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    ) as terminal:
        terminal.type('eval "$(_GPUCLAIM_COMPLETE=bash_source gpuclaim)"; echo ready$?\n')
        terminal.expect("ready0")
        terminal.type("gpuclaim sta\t--prom\t")
        terminal.expect("gpuclaim status --prometheus")
