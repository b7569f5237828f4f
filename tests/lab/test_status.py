"""gpuclaim status, as an ordinary user sees it."""

import re
import time

from tests.lab.rig import machine
from tests.lab.rig.driver import GPU_IS_LOST
from tests.lab.rig.machine import ALICE, BOB, CONFIG, run, wait_for
from tests.lab.rig.programs import holding
from tests.lab.rig.runs import Workload, outsider
from tests.lab.rig.terminal import on_terminal


def test_each_state_with_its_reason(cell, driver):
    job = cell.submit("-l", "gpu=1", hold=True)
    job.started()
    pid = outsider(driver, 1)
    driver.change(2, ecc_errors=3)
    driver.change(3, utilization=7)

    claimed, busy, unhealthy, free = gpus = machine.status()
    assert [(g["index"], g["uuid"], g["bus_id"]) for g in gpus] == [
        (index, gpu.uuid, gpu.bus_id) for index, gpu in enumerate(driver.gpus)
    ]
    assert [gpu["state"] for gpu in gpus] == ["claimed", "busy", "unavailable", "free"]
    assert (claimed["job"], claimed["user"]) == (f"{job.id}.1", ALICE)
    assert busy["reason"] == f"in use by pid {pid} (python, {BOB})"
    assert "uncorrected ECC errors (3)" in unhealthy["reason"]
    assert (free["reason"], free["job"]) == (None, None)
    assert (free["memory_total_mib"], free["memory_used_mib"]) == (40960, 1)

    header, *rows = run("gpuclaim", "status", user=BOB).stdout.splitlines()
    assert header.split() == "GPU Model Memory Util State Job User Age Reason".split()
    assert re.fullmatch(rf"0 +v100 .* claimed +{job.id} +{ALICE} +\d+s", rows[0])
    assert re.fullmatch(
        rf"started \d+s ago; ask {BOB} to free it, or run `kill {pid}`", busy["advice"]
    )
    assert re.search(rf"in use by pid {pid} .*; started \d+s ago; .*`kill {pid}`$", rows[1])
    assert re.fullmatch(r"3 +a100 +0.0/40G +7% +free +- +- +-", rows[3])


def test_a_claims_age_counts_the_seconds_since_it_was_made(driver):
    before = time.time()
    holding()
    after = time.time()
    wait_for(lambda: machine.status()[0]["age_seconds"] >= 2)
    at_least = int(time.time() - after)
    age = machine.status()[0]["age_seconds"]
    assert at_least <= age <= time.time() - before


def test_a_figure_that_the_driver_lacks_is_unknown(driver):
    driver.change(0, no_memory_figures=True)
    driver.change(1, no_process_list=True, unlisted_mib=5000)
    driver.change(2, no_memory_figures=True, no_process_list=True)
    driver.change(3, error=GPU_IS_LOST)

    unified, unlisted, blind, lost = sorted(machine.status(), key=lambda g: g["bus_id"] or "z")
    assert (unified["state"], unified["memory_used_mib"]) == ("free", None)
    assert (unlisted["state"], unlisted["processes"]) == ("busy", None)
    assert unlisted["reason"] == "4.9 GiB in use by no listed process"
    assert "fuser -v /dev/nvidia*" in unlisted["advice"]
    assert blind["state"] == "unavailable"
    assert (lost["state"], lost["uuid"], lost["utilization_percent"]) == ("unavailable", None, None)
    assert "  ?  " in run("gpuclaim", "status").stdout


def test_a_process_name_cannot_drive_the_terminal(driver):
    workload = Workload("open", "hold")
    disguise = machine.WORK / "\x1b[31m)[red]\nx"
    disguise.symlink_to(workload.command[0])
    machine.start(disguise, *workload.command[1:])
    workload.started()
    table = run("gpuclaim", "status").stdout
    assert r"(\x1b[31m)[red]\nx, " in table
    assert len(table.splitlines()) == 5


def test_a_missing_driver_is_one_clear_line(driver):
    driver.uninstall()
    done = run("gpuclaim", "status", check=False)
    assert done.returncode == 1
    assert done.stderr == "Error: libnvidia-ml.so.1 is missing; install the NVIDIA driver\n"


def test_a_misspelt_setting_is_one_clear_line(driver):
    machine.configure(holdr="none")
    complaint = run("gpuclaim", "status", check=False).stderr
    assert complaint == f"Error: {CONFIG}: unknown key 'holdr'; did you mean 'holder'?\n"


def test_only_the_task_of_an_array_is_shown_with_a_number(cell):
    array = cell.submit("-l", "gpu=1", "-t", "1", hold=True)
    array.started()
    assert run("gpuclaim", "status").stdout.splitlines()[1].split()[5] == f"{array.id}.1"


def test_at_80_columns_no_line_is_broken_and_nothing_is_lost(cell, driver):
    cell.submit("-l", "gpu=1", hold=True).started()
    outsider(driver, 0, 1)
    driver.change(2, ecc_errors=3)
    for command in ("status", "doctor", "report --by gpu", "report --by job"):
        shown = on_terminal("gpuclaim", *command.split(), columns=80)
        assert max(map(len, shown.splitlines())) <= 80, shown
        piped = run("gpuclaim", *command.split(), check=False).stdout
        assert len(shown.split()) == len(piped.split()), shown
