"""What an earlier release stored opens, whole, after an upgrade. That release writes the files."""

import csv
import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import RELEASES
from tests.lab.rig.cell import COMMON, qconf
from tests.lab.rig.machine import ALICE, CONFIG, STATE, WORK, run, text_of, wait_for
from tests.lab.rig.programs import claimant, gets, holding, says, wait_until_queued
from tests.lab.rig.releases import (
    NEW,
    assert_kept,
    history,
    install,
    on,
    run_installed,
    wait_until_sampled,
)
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.parametrize("old", RELEASES, indirect=True)

# Every key of 0.1.0, and none at its default.
EVERY_SETTING = """\
exclude = [0, "GPU-5e2f", "0000:3B:00.0"]  # Zoë has them
max_unexplained_memory = "1.5GiB"
policy = "topology"
device_ids = "uuids"
holder = "driver"
holder_steps_aside = true
kill_leftovers = true
record_usage = false
idle_after = "1h30m"
wait = "0:00:10"
max_rounds = 3
deadline = 30
complex = "cuda"
complex_type = "shared-rsmap"
complex_default = 0.5
complex_default_per = "slot"
print_summary = true
allow_multi_host = true
slurm_gres = "claim"
slurm_on_busy = "drain"
slurm_on_unhealthy = "warn"
"""
CHOICES = {
    "policy": ["pci", "memory", "topology"],
    "device_ids": ["indices", "uuids"],
    "holder": ["auto", "pycuda", "driver", "torch", "cupy", "none"],
    "complex_type": ["count", "rsmap", "shared-rsmap"],
    "complex_default_per": ["job", "slot"],
    "slurm_on_busy": ["warn", "refuse", "drain"],
    "slurm_on_unhealthy": ["warn", "refuse", "drain"],
}


def settings_read(release, keys, contents):
    """How the release reads each configuration file, as a template sees it."""
    lines = [f"{key} {{{{ site.{key} }}}}" for key in keys]
    (WORK / "slurm.sh.j2").write_text("\n".join(["#!/bin/sh", *lines]))
    CONFIG.parent.mkdir(exist_ok=True)
    program = f"""
        def read(content):
            with open("{CONFIG}", "wb") as file:
                file.write(content)
            script = gpuclaim.render(["true"], scheduler="slurm", templates=".")
            return dict(line.split(" ", 1) for line in script.splitlines()[1:])

        print(json.dumps([read(content) for content in {contents!r}]))
    """
    return says(program, python=release.python, user=None)


def test_a_configuration_means_the_same_in_every_encoding(old):
    keys = [line.split()[0] for line in EVERY_SETTING.splitlines()]
    from_windows = "\ufeff" + EVERY_SETTING.replace("\n", "\r\n")
    contents = [EVERY_SETTING.encode(), EVERY_SETTING.replace("\n", "\r").encode()]
    contents += [from_windows.encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
    before = settings_read(old, keys, contents)
    assert [settings["slurm_on_unhealthy"] for settings in before] == ["warn"] * 5
    assert settings_read(NEW, keys, contents) == before


def test_every_choice_of_a_setting_is_still_accepted(old):
    pairs = [(key, value) for key, values in CHOICES.items() for value in values]
    contents = [f'{key} = "{value}"'.encode() for key, value in pairs]
    for release in (NEW, old):
        read = zip(settings_read(release, CHOICES, contents), pairs, strict=True)
        assert [(key, settings[key]) for settings, (key, _) in read] == pairs


def test_a_sweeps_file_means_the_same(old):
    text = 'command = "train -v"\nrepeats = 2\n[parameters]\nz = { values = [5, 10], label = "z" }'
    (WORK / "sweep.toml").write_text(f"{text}\nh = [[1, 2], [3]]", encoding="utf-16")
    command = ["sweep", "--file", "sweep.toml", "--dry-run", "--json"]
    before = old.json(*command)
    assert len(before["trials"]) == 8
    assert_kept(before, NEW.json(*command))


def test_an_old_sweep_that_would_now_be_refused_resumes_with_its_names_and_values(old):
    (WORK / "sweep.toml").write_text("""
        command = ["sh", "-c", 'echo "$*" >>seen', "-", "{print}", "{{lr}}", 2.50, "&&"]
        out = "runs"
        [parameters]
        lr = [1e-3, 3.10, 3.1]
        amp = true
        seed = 1
    """)
    before = old.json("sweep", "--file=sweep.toml", "--json")["trials"]
    lines = text_of(WORK / "seen").splitlines()
    assert "{print} {0.001} 2.5 && --amp True --seed 1" in lines
    refused = run(NEW.command, "sweep", "--out=runs", user=ALICE, check=False)
    assert "give its whole command" in refused.stderr
    for options in ("--file=sweep.toml", "--out=runs"):
        for path in (WORK / "seen", *WORK.glob("runs/trials/*")):
            machine.remove(path)
        after = NEW.json("sweep", options, "--json")["trials"]
        assert [(t["name"], t["status"]) for t in after] == [
            (t["name"], "succeeded") for t in before
        ]
        assert sorted(text_of(WORK / "seen").splitlines()) == sorted(lines)


def test_an_old_sweep_whose_only_definition_is_damaged_is_resumed_by_its_file(old):
    (WORK / "s.toml").write_text('command = "echo"\nout = "runs"\nparameters.lr = [1e-3, true]')
    before = old.json("sweep", "--file=s.toml", "--json")
    (WORK / "runs/sweep.json").write_text("")
    assert_kept(before, NEW.json("sweep", "--file=s.toml", "--json"))


def test_a_trial_that_an_old_sweep_has_left_running_is_awaited(old):
    workload = Workload("hold")
    command = ["sweep", "--out=runs", "-p", "n=1,2", "--max-parallel=1", *workload.command, "n={n}"]
    killed = machine.start(old.command, *command, user=ALICE)
    workload.started()
    machine.kill(killed.pid)
    resumed = machine.start(NEW.command, *command, user=ALICE)
    workload.started(2)
    assert NEW.run("results", "runs").stdout.endswith("2 trials: 2 running\n")
    workload.let_go()
    assert machine.finish(resumed).stdout.endswith("2 trials: 2 succeeded\n")
    assert len(workload.reports()) == 2


def test_an_old_drain_is_shown_and_respected(old):
    old.run("drain", "0", "--reason", "fan noise", env={"SUDO_USER": "ops"})
    shown = NEW.status()["gpus"][0]
    assert shown["state"] == "unavailable"
    assert "ops" in shown["reason"]
    assert "fan noise" in shown["reason"]
    assert gets() == [1]


def test_an_old_drain_can_be_resumed(old):
    old.run("drain", "0", "--reason", "fan noise")
    NEW.run("resume", "0")
    assert machine.states() == ["free"] * 4


def test_an_old_copy_of_a_claim_becomes_a_history_line_after_a_reboot(site, driver):
    driver.change(0, utilization=70)
    job = site.submit(1, hold=True)
    pid = job.started().pid
    wait_until_sampled()
    machine.kill(*driver.pids(0), job.shepherd(), pid)
    machine.remove(STATE)
    install(NEW)
    (WORK / "boot_id").write_text("another boot\n")
    with machine.mounted("--bind", WORK / "boot_id", "/proc/sys/kernel/random/boot_id"):
        run("gpuclaim-sensor", input="\nquit\n")

    expected = {"job": site.name_of(job), "user": ALICE, "end_is_upper_bound": True}
    expected["gpus"] = [{"uuid": driver.uuids(0), "utilization_percent": 70.0}]
    assert_kept([expected], history())


@pytest.mark.root
@pytest.mark.parametrize("reinstall", [False, True], ids=["at once", "after a new install"])
@pytest.mark.bare
@pytest.mark.variants
def test_the_new_uninstall_undoes_an_old_install(old, cell, reinstall):
    def configuration():
        shown = [qconf(*options.split()) for options in ("-sc", "-sq all.q", "-sconf", "-ss")]
        shown += [run("qconf", "-sconf", "node1", check=False).stdout]
        shown += [line for line in qconf("-se", "node1").splitlines() if "complex_values" in line]
        files = [*machine.installed_files(), *COMMON.glob("gpuclaim*")]
        return "".join(shown).replace("\\\n", "").split(), files

    cell.set_queue(epilog="NONE,[node1=bob@/bin/true one two]")
    before = configuration()
    old.run("install", "sge", "--queue", "all.q", "--force")
    try:
        assert configuration() != before
        if reinstall:
            NEW.run("install", "sge", "--queue", "all.q", "--force")
        cell.uninstall()
        assert configuration() == before
    finally:
        old.run("uninstall", "sge", "--queue", "all.q", check=False)


def test_an_old_sweep_is_resumed_where_it_was_interrupted(old):
    trial = "echo {n} >>started; [ {n} != 2 ] || [ -e go ] || exec sleep 600; [ {n} != 1 ]"
    options = ["--out", "runs", "--json", "--max-parallel", "1", "-p", "n=0,1,2,3"]
    command = ["sweep", *options, "--", "sh", "-c", trial]
    interrupted = machine.start(old.command, *command, user=ALICE)
    wait_for(lambda: machine.find_processes("", start="sleep 600"))
    interrupted.terminate()
    assert machine.finish(interrupted).returncode == 130
    finished = [json.loads(f.read_text()) for f in sorted(WORK.glob("runs/trials/*/trial.json"))][
        :2
    ]

    (WORK / "go").touch()
    trials = NEW.json(*command)["trials"]
    assert text_of(WORK / "started").split() == ["0", "1", "2", "2", "3"]
    assert [trial["status"] for trial in trials] == ["succeeded", "failed", *["succeeded"] * 2]
    assert_kept(finished, [{"version": 1, **trial} for trial in trials[:2]])
    retried = run(NEW.command, "sweep", "--out=runs", "--retry-failed", user=ALICE, check=False)
    assert retried.stdout.endswith("4 trials: 3 succeeded, 1 failed\n")
    assert text_of(WORK / "started").split()[5:] == ["1"]


@on("sge", "slurm")
@pytest.mark.variants
def test_an_array_sweep_that_was_queued_before_the_upgrade_runs_once(site):
    hold, release = {"sge": ("-h", "qrls"), "slurm": ("--hold", "scontrol release")}[site.scheduler]
    workload = Workload()
    options = ["--out", "runs", "--json", "--scheduler", site.scheduler, f"--directive={hold}"]
    command = ["sweep", *options, "-p", "n=0,1", "--", *workload.command, "n={n}"]
    (job,) = json.loads(run_installed(*command, user=ALICE).stdout)["jobs"]

    install(NEW)
    assert NEW.json(*command)["jobs"] == [job]
    run(*release.split(), job, user=ALICE)
    outcome = NEW.json("sweep", "--wait", *command[1:])
    assert outcome["counts"] == {"succeeded": 2}
    assert [len(report.bus_ids) for report in workload.reports()] == [1, 1]


def render_then_upgrade(old, scheduler):
    """Has the old release render an array of one task, which runs a workload on two GPUs."""
    (WORK / "task.py").write_text(
        "import os\n"
        "def main(pool, args):\n"
        "    print('task', os.environ['GPUCLAIM_TASK'], pool.num_workers, args)\n"
    )
    install(old)
    options = ["--scheduler", scheduler, "--gpus", "2", "--array", "7-7", "--log", "{task}.log"]
    options += ["--time", "5m", "--workload", "task:main", "--array-module", "numpy"]
    (WORK / "job.sh").write_text(run_installed("render", *options, "--", "a b").stdout)
    install(NEW)


@on("sge", "slurm")
@pytest.mark.variants
def test_an_old_job_script_runs_after_the_upgrade(old, site):
    render_then_upgrade(old, site.scheduler)
    run({"sge": "qsub", "slurm": "sbatch"}[site.scheduler], "job.sh", user=ALICE)
    wait_for(history, explain=lambda: text_of(WORK / "7.log"))
    assert "task 7 2 ['a b']\n" in text_of(WORK / "7.log")


def test_an_old_local_script_runs_after_the_upgrade(old):
    render_then_upgrade(old, "local")
    run("bash", "job.sh", user=ALICE)
    assert "task 7 2 ['a b']\n" in text_of(WORK / "7.log")


def test_reports_of_an_old_history(old, site, driver):
    def report(release, by):
        rows = list(csv.reader(release.run("report", "--by", by, "--csv").stdout.splitlines()))
        return json.loads(release.run("report", "--by", by, "--json").stdout), rows

    driver.change(0, utilization=70)
    job = site.submit(2, hold=True)
    wait_until_sampled()
    job.finish()
    for by in ("user", "job", "gpu"):
        (before, old_rows), (today, rows) = report(old, by), report(NEW, by)
        assert before["rows"][0]["utilization_percent"] > 0
        # 0.1.0 also counted as idle some hours that nobody had sampled.
        assert_kept(before, today, varying=["idle_gpu_hours"])
        assert today["rows"][0]["idle_gpu_hours"] <= before["rows"][0]["idle_gpu_hours"]
        # Scripts cut CSV by position, so new columns go at the end.
        idle = old_rows[0].index("idle_gpu_hours")
        assert rows[0][: len(old_rows[0])] == old_rows[0]
        assert [row[:idle] for row in rows] == [row[:idle] for row in old_rows]


def test_a_claim_that_an_old_prolog_made_is_released(site, driver):
    job = site.submit(2, hold=True)
    job.started()
    install(NEW)
    assert [gpu["job"] for gpu in NEW.status()["gpus"]] == 2 * [site.name_of(job)] + [None, None]
    job.finish()
    assert [len(line["gpus"]) for line in history()] == [2]


def test_an_old_users_claim_and_place_in_the_queue_count(old):
    owner = holding("3", python=old.python)
    waiter = claimant("2, wait=True", python=old.python)
    wait_until_queued(waiter.pid)
    shown = NEW.status()
    assert [len(gpu["claims"]) for gpu in shown["gpus"]] == [1, 1, 1, 0]
    assert shown["gpus"][0]["claims"][0]["pid"] == owner.pid
    assert [(place["pid"], place["count"]) for place in shown["queue"]] == [(waiter.pid, 2)]
