"""A job and its tasks can open their own GPUs, and no others."""

import contextlib
import json
import os
import shlex
import shutil
import stat
from pathlib import Path

import pytest

from gpuclaim.confinement import cgroup_v2
from gpuclaim.confinement.cgroups import Cgroup
from tests.lab.rig import cgroups, device_files, machine
from tests.lab.rig.cell import shepherds
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BIN, BOB, CONFIG, LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider
from tests.lab.rig.sensor import Sensor

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("confining")]
on_version_1 = pytest.mark.parametrize("confining", [1], indirect=True)
on_version_2 = pytest.mark.parametrize("confining", [2], indirect=True)
SHARED_FILES = "nvidiactl nvidia-uvm nvidia-uvm-tools nvidia-modeset nvidia-nvswitch0".split()
GREEDY = 'env -i "$@"'
SPREAD = ["-pe", "mpi", "4", "-masterq", "all.q@node1"]
LEAVE_A_PROCESS = 'setsid "$@" & until [ -e leave ]; do sleep 0.05; done'


def denied(cell, paths, *options, before=":"):
    """Those of the files that a job is not permitted to open."""
    script = f'{before}; for file in {shlex.join(paths)}; do cat "$file"; done; "$@"'
    job = cell.submit(*options, script=script)
    job.finish()
    return [path for path in paths if f"{path}: Operation not permitted" in job.output]


def requeued(job):
    job.wait_for(lambda: "goes back to the queue" in job.output)
    assert job.reports() == []
    return job.output


@pytest.fixture
def node2(cell, confining):
    if cgroups.IN_GUEST:
        pytest.skip("the guest is too slow to start a task within a prolog's deadline")
    host = cell.add_node2()
    cell.define_consumables(gpu="YES")
    return host


def test_whatever_a_job_does_with_the_variable_it_opens_only_its_own(cell, driver):
    driver.break_up_pair()
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    changes = ["", "CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=0,1,2,3"]
    changes += ["-u CUDA_VISIBLE_DEVICES", "-i"]
    script = "\n".join(f'env {change} "$@"' for change in changes)
    job = cell.submit("-l", "gpu=2", script=script, open=True)
    assert job.finish().environment["CUDA_VISIBLE_DEVICES"] == "0,1"
    seen = [sorted(driver.indices(report.bus_ids)) for report in job.reports()]
    assert seen == [[1, 2], [1], [1, 2], [1, 2], [1, 2]]


def test_a_job_without_gpus_opens_none_and_needs_no_driver(cell, driver):
    assert cell.submit(script=GREEDY).finish().bus_ids == []
    driver.load(hangs=True)
    assert denied(cell, ["/dev/nvidia0", "/dev/null"]) == ["/dev/nvidia0"]


@on_version_2
def test_a_mistake_in_the_configuration_frees_no_job(cell):
    CONFIG.write_text("polcy = 1\n")
    assert cell.submit(script=GREEDY).finish().bus_ids == []


def test_only_the_files_of_other_gpus_are_denied(cell, driver):
    shared = [device_files.make(f"/dev/{name}", 200 + n) for n, name in enumerate(SHARED_FILES)]
    with device_files.graphics_files(driver) as graphics:
        files = [f"/dev/nvidia{gpu.minor}" for gpu in driver.gpus]
        found = denied(cell, [*shared, *files, *graphics], "-l", "gpu=1")
    assert found == [*files[1:], *graphics[1:-1]]


def test_a_file_that_the_driver_makes_later_is_denied_too(cell):
    job = cell.submit(script='"$@"; cat /dev/nvidia31', hold=True)
    job.started()
    os.mknod("/dev/nvidia31", stat.S_IFCHR, os.makedev(195, 31))
    try:
        os.chmod("/dev/nvidia31", 0o666)
        job.finish()
    finally:
        os.unlink("/dev/nvidia31")
    assert "Operation not permitted" in job.output


@on_version_2
def test_an_unhealthy_gpu_is_denied_and_shifts_no_number(cell, driver):
    driver.change(0, ecc_errors=1, mig=True)
    report = cell.submit("-l", "gpu=1").finish()
    assert report.environment["CUDA_VISIBLE_DEVICES"] == "0"
    assert driver.indices(report.bus_ids) == [1]


def assert_no_cgroup_after(gpu_count, confining):
    if not gpu_count:  # Only such a job's epilog removes its cgroup in the background.
        wait_for(lambda: confining.children() == [])
    assert confining.children() == []


def test_the_holder_stays_outside_and_the_epilog_removes_the_cgroup(cell, driver, confining):
    for count in (2, 0):
        job = cell.submit("-l", f"gpu={count}", hold=True)
        pid = job.started().pid
        wait_for(lambda count=count: len(driver.in_use()) == count)
        (cgroup,) = confining.children()
        assert set(map(int, text_of(cgroup / "cgroup.procs").split())) == {job.shepherd(), pid}
        job.finish()
        assert_no_cgroup_after(count, confining)
    wait_for(lambda: list(Path("/var/lib/gpuclaim/cgroups.node1").iterdir()) == [])


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.variants
def test_a_deleted_job_leaves_no_cgroup(cell, confining, count):
    job = cell.submit("-l", f"gpu={count}", hold=True)
    job.started()
    run("qdel", job.id)
    job.wait_until_gone()
    assert_no_cgroup_after(count, confining)


@pytest.mark.parametrize(("count", "next_one"), [(0, "sensor"), (2, "job")])
@pytest.mark.no_sensor
@pytest.mark.variants
def test_whoever_is_next_removes_the_cgroup_of_a_job_that_had_no_epilog(
    cell, confining, count, next_one
):
    job = cell.submit("-l", f"gpu={count}", hold=True)
    pid = job.started().pid
    machine.kill(job.shepherd(), pid)
    job.wait_until_gone()
    machine.remove(machine.STATE)
    configure()
    assert len(confining.children()) == 1
    if next_one == "job":
        cell.submit().finish()
        assert_no_cgroup_after(0, confining)
    else:
        (sensor := Sensor()).comes_to_report(4)
        sensor.quit()
        assert confining.children() == []


def test_the_cgroup_is_a_sign_of_life_where_the_group_id_is_not(cell, driver, confining):
    configure(kill_leftovers=False)
    job = cell.submit("-l", "gpu=2", hold=True)
    job.started()
    stray = machine.start("sleep", "600", user=ALICE)
    (confining.children()[0] / "cgroup.procs").write_text(str(stray.pid))
    machine.kill(job.shepherd(), job.started().pid)
    job.wait_until_gone()
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [2, 3]
    stray.kill()
    stray.wait()
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [0, 1]


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.variants
def test_what_a_job_leaves_is_killed_and_outsiders_are_spared(cell, driver, confining, count):
    cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")
    job = cell.submit("-l", f"gpu={count}", script=LEAVE_A_PROCESS, hold=True)
    leftover, same_user = job.started().pid, outsider(driver, 0, user=ALICE)
    (job.folder / "leave").touch()
    job.wait_until_gone()
    assert not machine.alive(leftover)
    assert machine.alive(same_user)
    assert f"killed in its cgroup: pid {leftover} (python, alice)" in text_of(LOG)
    assert confining.children() == []


def test_a_leftover_that_is_spared_stays_confined(cell, confining):
    configure(kill_leftovers=False)
    cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")
    later = f"touch waiting; until [ -e late ]; do sleep 0.05; done; {GREEDY}"
    job = cell.submit(script=LEAVE_A_PROCESS.replace('"$@"', f'{machine.script(later)} "$@"'))
    job.wait_for((job.folder / "waiting").exists)
    (job.folder / "leave").touch()
    job.wait_until_gone()
    assert "left in its cgroup: pid " in text_of(LOG)
    (job.folder / "late").touch()
    assert job.started().bus_ids == []
    wait_for(lambda: confining.children() == [])  # The load sensor removes it once it is empty.


def test_the_sensor_clears_up_despite_a_mistake_in_the_configuration(cell):
    job = cell.submit("-l", "gpu=1", hold=True)
    orphan = job.started().pid
    CONFIG.write_text("polcy = 1\n")
    wait_for(lambda: "sensor: reports no free GPU" in text_of(LOG))
    machine.kill(job.shepherd())
    wait_for(lambda: not machine.alive(orphan) and not machine.claim_files())


@pytest.mark.no_sensor
def test_a_job_that_has_lost_its_shepherd_ends_before_the_next_one_starts(cell, driver):
    job = cell.submit("-l", "gpu=2", hold=True, open=True)
    orphan = job.started().pid
    machine.kill(job.shepherd())
    job.wait_until_gone()
    assert driver.indices(cell.submit("-l", "gpu=4").finish().bus_ids) == [0, 1, 2, 3]
    assert not machine.alive(orphan)


@on_version_2
def test_where_nothing_can_be_confined_jobs_run_on_their_own_gpus(cell, driver, confining):
    (confining.folder / "cgroup.max.descendants").write_text("0")
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", script='"$@"; qrsh -inherit node1 "$@"')
    job.finish()
    assert [driver.indices(report.bus_ids) for report in job.reports()] == [[1], [1]]
    assert cell.submit().finish().bus_ids == []
    assert "runs unconfined, since jobs cannot be confined" in text_of(LOG)
    assert "requeued" not in text_of(LOG)
    assert [finding["level"] for finding in doctor("--submit")] == ["warning", "warning", "ok"]
    unconfined, _ = doctor("--submit", user=ALICE)
    assert (unconfined["level"], unconfined["message"]) == (
        "warning",
        "the trial job ran unconfined",
    )


@on_version_2
def test_a_task_whose_cgroup_has_gone_gets_uuids(cell, driver, confining):
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    script = '"$@"; qrsh -inherit node1 "$@"'
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", hold=True, script=script)
    job.started()
    (cgroup,) = confining.folder.glob(f"gpuclaim-sge-{job.id}.*")
    wait_for(Cgroup(str(cgroup)).dissolve)
    job.finish()
    assert [driver.indices(report.bus_ids) for report in job.reports()] == [[1], [1]]


def test_a_job_that_starts_while_python_is_broken_opens_no_gpu(cell, driver):
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    broken = machine.hooks_with_interpreter("exit 1")
    (machine.LAUNCHERS / "gpuclaim-environment").write_text(f"{broken}\n")
    job = cell.submit("-pe", "smp", "2", script=f"{GREEDY}; qrsh -inherit node1 {GREEDY}")
    job.finish()
    assert [report.bus_ids for report in job.reports()] == [[], []]
    (machine.LAUNCHERS / "gpuclaim-environment").write_text(f"{BIN}\n")


@on_version_2
def test_confinement_can_be_turned_off(cell, driver):
    configure(confine=False)
    assert len(cell.submit(script=GREEDY).finish().bus_ids) == 4


@on_version_1
def test_a_sites_own_denials_stay(cell, confining):
    path = device_files.make("/dev/the-sites", 250)
    (confining.folder / "devices.deny").write_text("c 61:250 rwm")
    assert denied(cell, [path, "/dev/nvidia7"], "-l", "gpu=1") == [path, "/dev/nvidia7"]


def attach_the_sites_program(confining, flags):
    """It denies one file, whose path is returned."""
    path = device_files.make("/dev/the-sites", 250)
    program = cgroup_v2._load(cgroup_v2._program([os.stat(path).st_rdev]))
    folder = os.open(confining.folder, os.O_RDONLY)
    cgroup_v2._bpf(8, cgroup_v2._arguments("IIII", folder, program, 6, flags))
    os.close(program)
    os.close(folder)
    return path


@on_version_2
@pytest.mark.parametrize("flags", [1, 2], ids=["allows overriding", "allows several"])
def test_a_sites_own_program_stays_in_force(cell, confining, flags):
    path = attach_the_sites_program(confining, flags)
    assert denied(cell, [path, "/dev/nvidia7"], "-l", "gpu=1") == [path, "/dev/nvidia7"]


@on_version_2
@pytest.mark.no_sensor
def test_a_program_that_allows_no_other_requeues_jobs(cell, confining):
    configure(confine=True, max_rounds=1)
    attach_the_sites_program(confining, 0)
    assert "allows no other" in cell.submit("-l", "gpu=1").wait_until_refused()
    assert confining.children() == []
    assert_no_claim_or_holder()


@on_version_1
def test_a_rule_that_is_accepted_and_does_not_hold_requeues_jobs(cell, confining):
    configure(confine=True)
    (confining.folder / "devices.deny").write_text("a")
    for rule in ("c *:* rwm", "b *:* rwm"):
        (confining.folder / "devices.allow").write_text(rule)
    assert "/dev/nvidia0 can still be opened" in requeued(cell.submit())
    assert "can still be opened" in doctor()[0]["message"]
    assert doctor()[0]["level"] == "fault"


@on_version_2
@pytest.mark.no_sensor
def test_the_sensor_keeps_jobs_away_until_confinement_works_again(cell, driver, confining):
    configure(confine=True, max_rounds=99)
    (limit := confining.folder / "cgroup.max.descendants").write_text("0")
    job = cell.submit("-l", "gpu=1", script=GREEDY)
    assert "jobs cannot be confined" in requeued(job)
    (sensor := Sensor()).comes_to_report(0)
    limit.write_text("max")
    sensor.comes_to_report(4)
    sensor.quit()
    assert driver.indices(job.finish().bus_ids) == [0]


@on_version_2
@pytest.mark.bare
def test_hooks_that_are_not_root_say_so(cell):
    configure(confine=True)
    run("install", "-d", "-o", "sgeadmin", machine.STATE)
    cell.wire_by_hand("sgeadmin")
    assert "run the hooks as root@" in requeued(cell.submit())
    said = run("gpuclaim", "doctor", "--scheduler", "sge", check=False).stdout
    assert "does not run as root" in said


@on_version_2
@pytest.mark.no_sensor
@pytest.mark.slow
def test_a_gpu_whose_file_is_unknown_requeues_jobs(cell, driver):
    configure(confine=True)
    driver.change(0, failing_call="GetMinorNumber")
    assert "does not tell GPU 0's device file" in requeued(cell.submit("-l", "gpu=1"))
    assert doctor()[0]["level"] == "fault"


@on_version_2
@pytest.mark.slow
def test_gpuclaim_stands_aside_for_a_shepherd_that_makes_scopes(cell, driver, node2, confining):
    """8.1.9 makes none. This copy of its shepherd only has the name of the key."""
    configure(confine=True)
    real = "/usr/lib/gridengine/sge_shepherd"
    copy = Path(shutil.copy(real, machine.WORK))
    copy.write_bytes(copy.read_bytes() + b"use_systemd")
    hook = machine.script(f"echo use_systemd=1 >>config; exec {BIN}/gpuclaim-shepherd", "/bin/bash")
    cell.reconfigure(shepherd_cmd=hook, execd_params="USE_CGROUPS=systemd")
    with contextlib.ExitStack() as undo:
        for host in ([], node2.enter):
            run(*host, "mount", "--bind", copy, real)
            undo.callback(run, *host, "umount", "--lazy", real)
        job = cell.submit(*SPREAD, "-l", "gpu=1", hold=True)
        assert driver.indices(job.started().bus_ids) == [0, 1]
    assert confining.children() == []
    assert text_of(LOG).count("the scheduler makes its own cgroups") == 2
    assert "stands aside" in doctor()[0]["message"]


@on_version_2
def test_a_submitter_cannot_make_gpuclaim_stand_aside(cell):
    assert cell.submit(script=GREEDY, extra=["x\nuse_systemd=1"]).finish().bus_ids == []


def doctor(*options, **settings):
    command = ["gpuclaim", "doctor", "--scheduler", "sge", "--json", *options]
    findings = json.loads(run(*command, check=False, **settings).stdout)["findings"]
    return [finding for finding in findings if finding["check"] in ("confinement", "job")]


@pytest.mark.bare
def test_the_doctor_tries_it_and_wants_the_shepherd_hook(cell, confining):
    configure(confine=True)
    cell.wire_by_hand()
    trial, tasks = doctor()
    assert trial["message"] == f"a trial on cgroup v{confining.version} could open no GPU"
    assert tasks["level"] == "fault"
    cell.use_task_hook()
    assert [finding["level"] for finding in doctor(user=ALICE)] == ["warning"]
    assert [finding["level"] for finding in doctor("--submit", user=ALICE)] == ["ok", "ok"]
    configure(confine=False)
    assert "remove `confine`" in doctor()[0]["remedy"]


def seen(job, driver, node2):
    drivers = {"node1": driver, "node2": node2.driver}
    return sorted((r.host, sorted(drivers[r.host].indices(r.bus_ids))) for r in job.reports())


def on_both(command):
    return f"qrsh -inherit -V node1 {command} & qrsh -inherit -V node2 {command}; wait"


def test_tasks_are_confined_on_every_host_also_after_a_pause(cell, driver, node2, confining):
    node2.driver.break_up_pair()
    other = cell.submit("-q", "all.q@node2", "-l", "gpu=1", hold=True, user=BOB)
    other.started()
    pause = "touch paused; until [ -e resume ]; do sleep 0.1; done"
    script = "; ".join([on_both('"$@"'), pause, on_both(GREEDY)])
    job = cell.submit(*SPREAD, "-l", "gpu=1", script=script)
    job.wait_for((job.folder / "paused").exists)
    cell.submit("-q", "all.q@node2").finish()  # Its hooks must not take the cgroup for abandoned.
    (job.folder / "resume").touch()
    job.finish()
    assert seen(job, driver, node2) == 2 * [("node1", [0, 1])] + 2 * [("node2", [1, 2])]
    other.finish()


@pytest.mark.slow
def test_the_tasks_of_a_job_without_gpus_open_none(cell, driver, node2):
    job = cell.submit(*SPREAD, script=on_both(GREEDY))
    job.finish()
    assert seen(job, driver, node2) == [("node1", []), ("node2", [])]


@on_version_2
@pytest.mark.slow
def test_a_task_that_outlives_its_job_keeps_the_cgroup_only_so_long(cell, node2, confining):
    configure(kill_leftovers=False)
    job = cell.submit(*SPREAD, "-l", "gpu=1", hold=True, script='qrsh -inherit node2 "$@"')
    job.started()
    machine.kill(*shepherds(f"{job.id}.1/*"))
    job.wait_until_gone()
    assert len(machine.claim_files(node2.state)) == 2
    job.let_go()
    wait_for(lambda: not machine.claim_files(node2.state))


@on_version_2
@pytest.mark.slow
def test_a_task_whose_cgroup_has_gone_does_not_start(cell, node2, confining):
    configure(confine=True)
    script = f'"$@"; qrsh -inherit node2 {GREEDY}; echo status $?'
    job = cell.submit(*SPREAD, "-l", "gpu=1", hold=True, script=script)
    job.started()
    (waiter,) = machine.find_processes("lifecycle.late_epilog")
    # It keeps the cgroup from being empty, so that systemd does not remove it.
    cgroup = confining.folder / text_of(Path(f"/proc/{waiter}/cgroup")).split("/")[-1].strip()
    wait_for(lambda: text_of(cgroup / "cgroup.procs").split() == [str(waiter)])
    machine.kill(waiter)
    wait_for(lambda: run("rmdir", cgroup, check=False).returncode == 0)
    job.finish()
    assert "on node2, the task cannot be confined" in job.output
    assert "status 75" in job.output


@on_version_2
@pytest.mark.slow
def test_a_host_that_cannot_confine_requeues_even_a_job_without_gpus(cell, node2):
    configure(confine=True)
    cell.use_task_hook(machine.hooks_with_interpreter("exit 1"))
    cell.use_hooks()
    assert "on node2, the shepherd hook failed" in requeued(cell.submit(*SPREAD))


@pytest.mark.no_sensor
def test_a_job_opens_its_own_instance_and_none_of_the_others(cell, driver):
    driver.split(2, "1c.3g.20gb", "1c.3g.20gb", "1g.5gb")
    cell.define_consumables(gpu="JOB", **{"gpu_1c.3g.20gb": "JOB"})
    status = f'{BIN}/gpuclaim status --json >status; env -i {BIN}/gpuclaim run -- "$@"'
    with device_files.kernel_module(driver):
        cell.submit("-l", "gpu_1c.3g.20gb=1", hold=True, user=BOB).started()
        job = cell.submit("-l", "gpu_1c.3g.20gb=1", script=f'"$@"; {GREEDY}; {status}', open=True)
        job.finish()
        whole = cell.submit("-l", "gpu=1", script=GREEDY).finish()
    assert [driver.labels(report.uuids) for report in job.reports()] == 3 * [["2.1"]]
    assert driver.labels(whole.uuids) == ["0"]
    inside = json.loads(text_of(job.folder / "status"))
    assert inside["confined"]
    assert [[each["name"] for each in gpu["instances"]] for gpu in inside["gpus"]] == [["0.1"]]


@pytest.mark.no_sensor
def test_an_instance_is_confined_before_the_driver_has_made_its_files(cell, driver):
    driver.split(2, "1g.5gb", "3g.20gb")
    cell.define_consumables(gpu="JOB", **{"gpu_1g.5gb": "JOB"})
    script = "touch begun; until [ -e made ]; do sleep 0.05; done; "
    script += 'for file in /dev/nvidia-caps/*; do test -r "$file" && echo "$file"; done >readable'
    with device_files.kernel_module(driver):
        machine.remove(Path("/dev/nvidia-caps"))
        job = cell.submit("-l", "gpu_1g.5gb=1", script=script)
        wait_for((job.folder / "begun").exists)
        own, _ = (device_files.capabilities(driver.gpus[2], each) for each in driver.instances[2])
        (job.folder / "made").touch()
        job.wait_until_gone()
    assert sorted(text_of(job.folder / "readable").split()) == sorted(own)


@pytest.mark.no_sensor
def test_an_instance_whose_files_are_unknown_is_not_taken_for_confined(cell, driver):
    configure(confine=True, wait=0)
    driver.split(2, "1g.5gb")
    cell.define_consumables(gpu="JOB", **{"gpu_1g.5gb": "JOB"})
    assert "does not tell GPU 2.0's files" in requeued(cell.submit("-l", "gpu_1g.5gb=1"))
