"""What a job finds inside: renumbered GPUs, variables for containers, and its CPUs."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.lab.rig import device_files, machine
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import (
    ALICE,
    BIN,
    BOB,
    CAROL,
    LAB,
    LOG,
    configure,
    run,
    text_of,
    wait_for,
)
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload
from tests.lab.rig.terminal import Terminal

pytestmark = pytest.mark.root
confined = pytest.mark.parametrize("confining", [2], indirect=True)
either_nvml = pytest.mark.parametrize("counts_all", [False, True], ids=["skips", "refuses"])
GPUCLAIM = BIN / "gpuclaim"
SHELLS = pytest.mark.parametrize(("user", "prompt"), [(ALICE, "$ "), (CAROL, "> ")])


def on_gpus_1_and_2(cell, driver, script, counts_all=False, count=2):
    """Runs a job on a node whose GPU 0 is excluded, and returns it."""
    driver.break_up_pair()
    configure(exclude=[0])
    driver.load(counts_all=counts_all)
    job = cell.submit("-l", f"gpu={count}", script=script)
    job.wait_until_gone()
    return job


@confined
@either_nvml
@pytest.mark.parametrize("count", [2, 0])
@pytest.mark.variants
def test_status_shows_the_jobs_own_gpus_and_none_as_lost(
    cell, driver, confining, counts_all, count
):
    script = f"{GPUCLAIM} status --json >status; {GPUCLAIM} status"
    job = on_gpus_1_and_2(cell, driver, script, counts_all, count)
    status = json.loads(text_of(job.folder / "status"))
    found = [(gpu["index"], gpu["uuid"], gpu["state"]) for gpu in status["gpus"]]
    assert found == [(n, driver.uuids(n + 1), "claimed") for n in range(count)]
    assert status["confined"]
    assert "This job sees only its own GPUs" in job.output


@confined
@either_nvml
@pytest.mark.variants
def test_nested_claims_count_as_cuda_does(cell, driver, confining, counts_all):
    program = write_program("""
        import gpuclaim.placement, workload
        print("plan", sorted(gpuclaim.placement.plan().order))
        with gpuclaim.claim(1, include=[1]) as claim:
            print("indices", claim.indices)
            workload.main(sys.argv[-1])
    """)
    script = f"""
        {GPUCLAIM} run -n 1 -- "$@"
        {shlex.join(map(str, program))} "$@"
        env -i {GPUCLAIM} run -n 2 -- "$@"
        {GPUCLAIM} run -n 3 -- "$@"
    """
    job = on_gpus_1_and_2(cell, driver, script, counts_all)
    assert [driver.indices(report.bus_ids) for report in job.reports()] == [[1], [2], [1, 2]]
    assert "plan [0, 1]\nindices (1,)" in job.output
    assert "can never be met" in job.output


@confined
def test_a_sweep_uses_the_jobs_gpus(cell, driver, confining):
    both_began = 'touch "began$$"; until [ "$(ls began* | wc -l)" = 2 ]; do sleep 0.1; done'
    trial = machine.script(f'cd "$SGE_CWD_PATH"; {both_began}; exec "$@"')
    script = f'{GPUCLAIM} sweep -p x=1,2 --out runs -- {trial} "$@"'
    job = on_gpus_1_and_2(cell, driver, script)
    assert sorted(driver.indices(report.bus_ids) for report in job.reports()) == [[1], [2]]


@confined
@pytest.mark.cupy
@pytest.mark.timeout(900)
def test_the_pool_has_the_jobs_gpus(cell, driver, confining):
    machine.install_cupy()
    program = write_program("""
        import cupy
        from gpuclaim.pool import ThreadPool
        with ThreadPool() as pool:
            print(*pool.map(lambda _: cupy.cuda.Device().pci_bus_id, [0, 1]))
    """)
    job = on_gpus_1_and_2(
        cell, driver, f"env -u CUDA_VISIBLE_DEVICES {shlex.join(map(str, program))}"
    )
    assert driver.indices(job.output.split()) == [1, 2]


@confined
def test_the_doctor_and_the_installer_do_not_count_a_jobs_gpus_as_the_nodes(
    cell, driver, confining
):
    script = f"{GPUCLAIM} doctor --scheduler sge --hardware; {GPUCLAIM} install node --inspect"
    output = on_gpus_1_and_2(cell, driver, script).output
    assert "GPU 0: with CUDA_VISIBLE_DEVICES=0, CUDA sees it alone" in output
    assert "run the doctor as root, outside a job" in output
    assert "fault " not in output
    assert "cannot count the node's GPUs" in output


@confined
@SHELLS
def test_a_login_shell_gets_the_jobs_own_numbers(cell, driver, confining, user, prompt):
    run("gpuclaim", "install", "node")
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    workload = Workload()
    with Terminal("qlogin", "-now", "n", "-l", "gpu=1", user=user) as terminal:
        terminal.expect(prompt)
        terminal.type(f"{shlex.join(workload.command)}; exit\n")
        report = workload.started()
    assert driver.indices(report.bus_ids) == [1]
    assert report.environment["CUDA_VISIBLE_DEVICES"] == "0"


@confined
def test_what_sshd_moves_out_of_the_cgroup_still_finds_its_own_gpu(cell, driver, confining):
    start_ssh()
    configure(confine_logins=False)
    run("gpuclaim", "install", "node")
    as_pam_systemd_does = f"echo $$ >{confining.folder}/cgroup.procs"
    daemon = machine.script(f"{as_pam_systemd_does}; exec /usr/sbin/sshd -i -f {LAB}/ssh/server")
    cell.reconfigure(rsh_daemon=daemon, rsh_command="/usr/bin/ssh")
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    task = cell.submit("-pe", "smp", "2", "-l", "gpu=1", script='qrsh -inherit node1 "$@"')
    assert driver.indices(task.finish().bus_ids) == [1]
    workload = Workload()
    run("qrsh", "-now", "n", "-l", "gpu=1", *workload.command, user=ALICE)
    assert driver.indices(workload.started().bus_ids) == [1]
    said = run(GPUCLAIM, "doctor", "--scheduler", "sge", check=False).stdout
    assert "rsh_daemon is not builtin" in said


@confined
def test_so_does_a_task_where_there_is_no_shepherd_hook(cell, driver, confining):
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", script='qrsh -inherit -V node1 "$@"')
    assert driver.indices(job.finish().bus_ids) == [1]


@confined
def test_the_login_hook_puts_it_back_into_its_own_job(cell, driver, confining):
    start_ssh()
    as_pam_systemd_does = f"echo $$ >{confining.folder}/cgroup.procs"
    daemon = machine.script(f"{as_pam_systemd_does}; exec /usr/sbin/sshd -i -f {LAB}/ssh/server")
    cell.reconfigure(rsh_daemon=daemon, rsh_command="/usr/bin/ssh")
    script = '"$@"; qrsh -inherit node1 env -i "$@"'
    older = cell.submit("-pe", "smp", "2", "-l", "gpu=1", script=script, hold=True)
    older.started()
    cell.submit("-l", "gpu=1", hold=True).started()
    older.let_go()
    assert driver.indices(older.started(2).bus_ids) == [0]


@confined
def test_a_job_whose_user_may_use_docker_gets_uuids(cell, driver, confining):
    (socket := Path("/run/docker.sock")).touch(0o660)
    try:
        shutil.chown(socket, group=BOB)
        jobs = [cell.submit("-l", "gpu=1", user=user).finish() for user in (BOB, ALICE)]
    finally:
        socket.unlink()
    assert [job.environment["CUDA_VISIBLE_DEVICES"] for job in jobs] == [driver.uuids(0), "0"]


def in_container(report, prefix):
    """The variables that --cleanenv leaves."""
    copies = [name for name in report.environment if name.startswith(prefix)]
    return {name.removeprefix(prefix): report.environment[name] for name in copies}


@pytest.mark.parametrize("prefix", ["APPTAINERENV_", "SINGULARITYENV_"])
@pytest.mark.variants
def test_containers_get_the_variables_of_the_job_or_of_the_nested_claim(cell, driver, prefix):
    configure(confine=False)
    driver.break_up_pair()
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    script = f"""
        "$@"
        qrsh -inherit node1 "$@"
        {GPUCLAIM} run -n 1 -- "$@"
        {GPUCLAIM} run -n 0 -- "$@"
        {GPUCLAIM} sweep -p x=1 --out runs -- "$@"
    """
    stale = ["-v", f"{prefix}CUDA_VISIBLE_DEVICES=0"]
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=2", *stale, script=script)
    job.finish()
    inside = [in_container(report, prefix) for report in job.reports()]
    assert [copies["CUDA_VISIBLE_DEVICES"] for copies in inside] == ["1,2", "1,2", "1", "", "1"]
    for report, copies in zip(job.reports(), inside, strict=True):
        assert len(copies) == 4
        assert copies.items() <= report.environment.items()


@confined
@pytest.mark.parametrize("stale", [False, True])
def test_a_confined_job_may_choose_its_containers_gpu(cell, confining, stale):
    options = ["-v", "APPTAINERENV_CUDA_VISIBLE_DEVICES=3"] if stale else []
    script = '"$@"; qrsh -inherit -V node1 "$@"'
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", *options, script=script)
    job.finish()
    copies = [in_container(report, "APPTAINERENV_") for report in job.reports()]
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in copies] == 2 * ["0" if stale else None]


@pytest.fixture
def cpus(driver):
    """One CPU for the NUMA node of GPUs 0 and 1, and one for that of GPUs 2 and 3."""
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    configure(bind_cpus=True)
    with device_files.numa_nodes(driver, allowed):
        yield allowed


SHOW_CPUS = f"{BIN}/python -c 'import os; print(sorted(os.sched_getaffinity(0)))'"


def cpus_of(cell, *options, script=SHOW_CPUS):
    job = cell.submit(*options, script=script)
    job.wait_until_gone()
    return list(map(json.loads, job.output.splitlines()))


def test_a_job_runs_on_the_numa_nodes_of_its_gpus(cell, cpus):
    assert cpus_of(cell, "-l", "gpu=2") == [cpus[:1]]
    assert cpus_of(cell, "-l", "gpu=3") == [cpus[:2]]
    assert cpus_of(cell) == [cpus]
    cell.submit("-l", "gpu=2", hold=True, user=BOB).started()
    assert cpus_of(cell, "-l", "gpu=1") == [cpus[1:2]]


def test_its_tasks_do_too(cell, cpus):
    script = f"qrsh -inherit node1 {machine.script(SHOW_CPUS)}"
    assert cpus_of(cell, "-pe", "smp", "1", "-l", "gpu=1", script=script) == [cpus[:1]]


def test_a_job_that_needs_more_cores_or_asked_for_a_binding_is_left_alone(cell, cpus):
    assert cpus_of(cell, "-pe", "smp", "2", "-l", "gpu=1") == [cpus]
    assert cpus_of(cell, "-binding", "env", "linear:1", "-l", "gpu=1") == [cpus]


def test_a_job_whose_cpus_are_unknown_starts_unbound(cell, driver):
    configure(bind_cpus=True)
    with machine.mounted("-t", "tmpfs", "lab", "/sys/bus"):
        assert cpus_of(cell, "-l", "gpu=1") == [sorted(os.sched_getaffinity(0))]
    wait_for(lambda: "not bound to its GPUs' CPUs" in text_of(LOG))
