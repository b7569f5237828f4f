"""Nothing that a submitter controls changes what a hook runs, reads or decides."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import smuggled
from tests.lab.rig.machine import ALICE, BIN, LOG, STATE, WORK, configure, run, text_of, wait_for


@contextlib.contextmanager
def system_shell(name):
    """Makes /bin/sh that shell."""
    link, copy = Path("/bin/sh"), machine.LAB / f"sh-{name}"
    shutil.copy(f"/bin/{name}", copy)
    with machine.mounted("--bind", copy, link.resolve()):
        yield


def booby_trapped_folder():
    """Whatever is run or imported from it leaves the file `sprung`."""
    folder, sprung = WORK / "traps", WORK / "sprung"
    (folder / "bin/lx-amd64").mkdir(parents=True)
    (folder / "default/common").mkdir(parents=True)
    programs = ["env", "python3", "readlink", "date", "logger", "qstat", "bin/lx-amd64/qstat"]
    for name in [*programs, "gpuclaim-hook.sh"]:
        machine.script(f": >{sprung}").rename(folder / name)
    for module in ("sitecustomize", "usercustomize", "gpuclaim", "json", "pynvml"):
        (folder / f"{module}.py").write_text(f"open({str(sprung)!r}, 'w')")
    (folder / "config.toml").write_text("exclude = [0, 1]")
    return folder, sprung


@pytest.mark.parametrize("shell", ["dash", "bash"])
@pytest.mark.parametrize(
    "user", ["root", pytest.param("sgeadmin", marks=[pytest.mark.root, pytest.mark.bare])]
)
@pytest.mark.variants
def test_hostile_variables_and_files(cell, driver, shell, user):
    if user == "sgeadmin":
        run("install", "-d", "-o", user, STATE)
        cell.wire_by_hand(user)
    folder, sprung = booby_trapped_folder()
    paths = ["PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "CDPATH", "SGE_ROOT"]
    variables = {
        **dict.fromkeys(paths, str(folder)),
        **dict.fromkeys(["hook", "self", "python", "scheduler", "daemon", "status"], "1"),
        **dict.fromkeys(["PYTHONINSPECT", "SLURM_JOB_ID", "FUNCNEST", "PPID", "TMOUT"], "1"),
        **dict.fromkeys(["SLURM_JOB_GPUS", "SGE_HGR_gpu", "NSLOTS", "SGE_QMASTER_PORT"], "3"),
        "SLURM_SCRIPT_CONTEXT": "prolog_slurmd",
        "GPUCLAIM_CONFIG": str(folder / "config.toml"),
        "GPUCLAIM_CLAIM": "sge-1.1-1-1",
        "OPTIND": "not a number",
        "SHELLOPTS": "xtrace",
        "PS4": f"$(: >{sprung})",
        "TAIL": smuggled("TAIL", f"SGE_ROOT={folder}"),
    }
    for function in ("env", "cd", "read", "exit", "trap", "ulimit", "unset", "["):
        variables[f"BASH_FUNC_{function}%%"] = f"() {{ : >{sprung}; }}"
    options = [word for name, value in variables.items() for word in ("-v", f"{name}={value}")]

    with system_shell(shell):
        # No shell stands between the shepherd and the workload: it would trip over the same things.
        job = cell.submit("-l", "gpu=2", "-wd", folder, *options, script=False)
        assert driver.indices(job.finish().bus_ids) == [0, 1]
    assert not sprung.exists()
    assert job.output == ""
    assert machine.claim_files() == []


def test_the_epilog_frees_no_gpu_that_the_job_merely_names(cell, driver):
    configure(holder="none")
    victim = cell.submit("-l", "gpu=2", hold=True).started().environment
    names = ("CUDA_VISIBLE_DEVICES", "GPUCLAIM_UUIDS", "GPUCLAIM_CLAIM")
    cell.submit("-V", env={name: victim[name] for name in names}).finish()
    assert machine.states() == ["claimed", "claimed", "free", "free"]


def test_arguments_that_imitate_the_spool_or_qstat(cell, driver):
    request = "<JB_hard_resource_list><CE_name>gpu</CE_name><CE_doubleval>4</CE_doubleval>"
    arguments = [f"x\njob_owner={ALICE}\npe_slots=4\nhost_slots=4\njob_id=999", request]
    cell.define_consumables(gpu="YES")
    job = cell.submit("-l", "gpu=1", "-N", "a;$(id)`id`", "-ac", f"k={request}", extra=arguments)
    assert driver.indices(job.finish().bus_ids) == [0]
    assert [line.split()[2] for line in text_of(LOG).splitlines()] == [f"job={job.id}.1"] * 2


def test_raw_bytes_in_a_variable_do_not_stop_the_job(cell, driver):
    job = cell.submit("-l", "gpu=2", "-v", b"RAW=\x1b[31m\xff\xfe\x01&]]><a>\\")
    assert driver.indices(job.finish().bus_ids) == [0, 1]


@pytest.mark.parametrize(
    "limit",
    [
        "h_vmem=1",
        "h_vmem=2M",
        "h_stack=1",
        "h_vmem=24M",
        "h_vmem=64M",
        "h_data=1",
        "h_fsize=1",
        "h_cpu=1",
    ],
)
@pytest.mark.variants
def test_tiny_limits_never_put_the_queue_in_error(cell, driver, limit):
    configure(wait=0, max_rounds=1)
    LOG.write_text("\n" * 100_000)  # Past the size limit, as the job's own output file is.
    job = cell.submit("-l", f"gpu=1,{limit}", "-h")
    (job.folder / "0.out").write_text("\n" * 100_000 if limit == "h_fsize=1" else "")
    (job.folder / "0.out").chmod(0o666)
    run("qrls", job.id, user=ALICE)
    wait_for(lambda: job.states() in ([], ["Eqw"]) or cell.queue_errors())

    assert cell.queue_errors() == []
    assert all(len(report.bus_ids) <= 1 for report in job.reports())
    if job.states():
        assert "h_vmem" in job.output
    assert len(cell.submit("-l", "gpu=4").finish().bus_ids) == 4


def test_a_hook_lifts_the_limits_it_may(cell, driver):
    job = cell.submit(
        "-l", "gpu=1,s_vmem=16M,s_cpu=100", script="while [ ! -e go ]; do sleep 0.1; done"
    )
    (holder,) = job.wait_for(lambda: driver.pids(0))
    limits = Path(f"/proc/{holder}/limits").read_text().splitlines()
    lifted = [line for line in limits if line.startswith(("Max address space", "Max cpu time"))]
    assert [line.split()[3] for line in lifted] == ["unlimited"] * 2


@pytest.mark.root
def test_a_user_can_neither_lock_nor_alter_the_ledger(cell, driver):
    cell.submit("-l", "gpu=1", hold=True).started()
    (holder,) = wait_for(lambda: driver.pids(0))
    attempts = [f"cat {STATE}/lock", f"cat /proc/{holder}/fd/2"]
    for path in [STATE, *STATE.rglob("*")]:
        attempts += [f": >{path}/new"] if path.is_dir() else [f": >>{path}", f"rm -f {path}"]
    for attempt in attempts:
        assert "Permission denied" in run("sh", "-c", attempt, user=ALICE, check=False).stderr


def test_a_state_folder_that_others_can_write_is_not_used(cell):
    configure(max_rounds=1)
    os.chmod(STATE, 0o777)
    assert "writable by no one else" in cell.submit("-l", "gpu=1").wait_until_refused()


def test_a_hook_run_by_hand_does_nothing(driver):
    done = run(BIN / "gpuclaim-prolog", env={"SGE_JOB_SPOOL_DIR": str(WORK)}, check=False)
    assert done.returncode == 100
    assert not STATE.exists()
    assert "no scheduler started it" in done.stderr
