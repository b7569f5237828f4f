"""Drains, arrays and the doctor under Slurm."""

import json
import os
import shutil
import signal
import uuid
from pathlib import Path

import pytest

from tests.lab.rig import device_files, machine
from tests.lab.rig.cluster import COUNT_ONLY, DYNAMIC, FOLDER
from tests.lab.rig.machine import ALICE, BOB, LOG, STATE, configure, run, text_of, wait_for

pytestmark = pytest.mark.root
BY_MINOR = "Name=gpu File=/dev/nvidia[0-3]"
WITHOUT_GPU_0 = {"gres": "gpu:3", "gres_conf": "Name=gpu File=/dev/nvidia[3,0,1]"}


def drain(gpu, **options):
    return run("gpuclaim", "drain", gpu, "--reason", "fan", **options)


def nodes_reason():
    return run("sinfo", "-h", "-o", "%E").stdout.strip()


def doctor(*options, **start):
    command = ["gpuclaim", "doctor", "--scheduler", "slurm", "--json", *options]
    return json.loads(run(*command, check=False, timeout=170, **start).stdout)["findings"]


def finding(check, **start):
    """Returns the level, message and remedy of the check's last finding."""
    found = [each for each in doctor(**start) if each["check"] == check][-1]
    return found["level"], found["message"], found["remedy"]


def amiss(*options):
    """Leaves out what test_slurm_defaults.py checks. The lab has no PAM, and seldom cgroups."""
    found = (each for each in doctor(*options) if each["check"] not in ("confinement", "logins"))
    return [each for each in found if each["level"] != "ok"]


@pytest.fixture
def tidy(driver):
    """A node on which the doctor has nothing to say but of Slurm."""
    run("gpuclaim", "install", "node")


def test_requeueing_an_arrays_last_task_touches_no_other(cluster, driver):
    configure(wait=0, slurm_on_unhealthy="refuse")
    driver.change(3, ecc_errors=1)
    cluster.start()
    job = cluster.submit("--gres=gpu:1", "--array=1-4", hold=True)
    job.started(3)
    job.wait_for(lambda: f"job={job.id} user={ALICE} requeued" in text_of(LOG))

    def tasks():
        fields = "jobarrayid,state,restartcnt,admin_comment:9"
        return sorted(map(str.split, run("squeue", "-hr", "-O", fields).stdout.splitlines()))

    wait_for(lambda: tasks()[3][1] == "PENDING")
    running = [[f"{job.id}_{task}", "RUNNING", "0", "(null)"] for task in (1, 2, 3)]
    assert tasks() == [*running, [f"{job.id}_4", "PENDING", "1", "gpuclaim:"]]


def test_an_arrays_last_task_is_requeued_when_the_others_have_ended(cluster, driver):
    configure(wait=0, slurm_on_unhealthy="refuse")
    cluster.start()
    job = cluster.submit("--gres=gpu:4", "--array=1-2", hold=True)
    job.started()
    driver.change(0, ecc_errors=1)
    job.let_go()
    job.wait_for(lambda: f"job={job.id} user={ALICE} requeued" in text_of(LOG))
    wait_for(lambda: run("squeue", "-hr", "-o", "%i %T").stdout == f"{job.id}_2 PENDING\n")


def test_tasks_are_shown_as_squeue_shows_them_and_stored_by_id(cluster):
    cluster.start()
    cluster.submit("--gres=gpu:1", "--array=3,7", hold=True).started(2)
    names = dict(map(str.split, run("squeue", "-h", "-o", "%A %i").stdout.splitlines()))
    assert sorted(names.values()) == ["1_3", "1_7"]
    claims = [claim for gpu in machine.status() for claim in gpu["claims"]]
    assert {claim["job"]: claim["shown_as"] for claim in claims} == names
    assert {path.name.split("@")[1].split("-")[1] for path in machine.claim_files()} == set(names)
    table = run("gpuclaim", "status", user=BOB).stdout
    assert all(name in table for name in names.values())

    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    assert {gpu["job"] for gpu in machine.status()[:2]} == set(names)
    os.kill(cluster.pid("slurmctld"), signal.SIGCONT)


@pytest.mark.parametrize("gres", ["gpu", "claim"])
@pytest.mark.variants
def test_a_drained_gpu_costs_no_job(cluster, driver, gres):
    if gres == "claim":
        configure(slurm_gres=gres)
    cluster.start(**(COUNT_ONLY if gres == "claim" else {}))
    running = cluster.submit(f"--gres={gres}:1", hold=True)
    running.started()
    assert "its node node1 is drained" in drain("1").stdout
    drain("2")
    assert nodes_reason() == "gpuclaim: GPU 1: drained by root: fan. GPU 2: drained by root: fan"
    waiting = cluster.submit("--no-requeue", f"--gres={gres}:4")
    running.finish()
    assert running.field("state") == "COMPLETED"

    run("gpuclaim", "resume", "1")
    assert (cluster.node_states(), waiting.field("state")) == (["drained"], "PENDING")
    assert nodes_reason() == "gpuclaim: GPU 2: drained by root: fan"
    assert "node1 is back in service" in run("gpuclaim", "resume", "2").stdout
    assert len(waiting.finish().bus_ids) == 4


@pytest.mark.parametrize("admin_is_first", [True, False])
@pytest.mark.variants
def test_resume_leaves_a_drain_that_is_not_its_own(cluster, admin_is_first):
    cluster.start().may_drain = True
    steps = [
        lambda: run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new disk"),
        lambda: drain("0"),
    ]
    for step in steps if admin_is_first else reversed(steps):
        step()
    assert "for another reason: new disk" in run("gpuclaim", "resume", "0").stdout
    assert (cluster.node_states(), nodes_reason()) == (["drained"], "new disk")
    assert machine.states()[0] == "free"


def test_a_node_that_was_out_for_another_reason_can_be_handed_over(cluster):
    cluster.start()
    run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new disk")
    run("sh", "-c", drain("0").stdout.split("`")[1])
    assert cluster.node_states() == ["drained"]
    assert "back in service" in run("gpuclaim", "resume", "0").stdout


def test_the_drain_of_a_card_that_was_replaced_keeps_no_node_out(cluster, driver):
    cluster.start()
    drain("1")
    old, folder = f"GPU-{uuid.uuid4()}", Path("/var/lib/gpuclaim/drains")
    (folder / driver.uuids(1)).rename(folder / old)
    assert finding("gpus")[2] == f"if it was replaced, gpuclaim resume {old}"
    assert "back in service" in run("gpuclaim", "resume", "1").stdout


def test_resume_never_drains_a_node(cluster):
    cluster.start()
    drain("1")
    run("scontrol", "update", "NodeName=node1", "State=RESUME")
    assert "Slurm" not in run("gpuclaim", "resume", "0").stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"partitions": ["main Nodes=ALL Hidden=YES"]},
        {"slurmd_options": ["-Z", "-N", "gpu7", "--conf", "CPUs=2 Gres=gpu:4"], **DYNAMIC},
    ],
)
@pytest.mark.variants
def test_a_node_that_is_hard_to_find_is_drained_too(cluster, settings):
    cluster.start(**settings).may_drain = True
    drain("1")
    assert cluster.node_states() == ["drained"]


def test_a_spare_gpu_keeps_a_count_only_node_in_service(cluster):
    configure(slurm_gres="claim")
    cluster.start(**{**COUNT_ONLY, "gres": "claim:3"}).may_drain = True
    assert "Slurm" not in drain("0").stdout
    assert "node1 is drained" in drain("1").stdout


def test_a_drain_that_cannot_be_stored_leaves_the_node_in_service(cluster):
    cluster.start()
    (folder := Path("/var/lib/gpuclaim")).mkdir()
    with machine.mounted("-t", "tmpfs", "-o", "size=4k", "lab", folder):
        (folder / "filler").write_bytes(bytes(4096))
        assert "No space left" in drain("0", check=False).stderr
    assert not any("drain" in state for state in cluster.node_states())


def test_draining_a_gpu_that_slurm_does_not_offer_leaves_the_node(cluster, driver):
    cluster.start(**WITHOUT_GPU_0)
    assert drain("0").stdout == f"Drained {driver.uuids(0)}\n"
    assert cluster.node_states() == ["idle"]


def test_nothing_is_drained_if_slurm_cannot_be_told(cluster):
    cluster.start()
    done = drain("0", check=False, env=machine.wrapped("scontrol", "echo down >&2; exit 1"))
    assert done.returncode == 1
    assert "nothing was drained" in done.stderr
    assert machine.states() == ["free"] * 4


def test_a_user_who_cannot_store_a_drain_never_reaches_slurm(cluster):
    cluster.start()
    drain("1")
    run("gpuclaim", "resume", "1")
    assert "are you root?" in drain("0", check=False, user=BOB).stderr


def test_a_resume_that_slurm_missed_can_be_repeated(cluster):
    cluster.start()
    drain("0")
    down = machine.wrapped("scontrol", "exit 1")
    assert "run this again" in run("gpuclaim", "resume", "0", check=False, env=down).stderr
    assert "back in service" in run("gpuclaim", "resume", "0").stdout


def test_a_node_that_is_resumed_with_a_drained_gpu_is_no_black_hole(cluster):
    configure(wait=0)
    cluster.start()
    drain("0")
    run("scontrol", "update", "NodeName=node1", "State=RESUME")
    assert finding("gres.conf")[:2] == ("fault", "Slurm offers /dev/nvidia2, which is drained")
    job = cluster.submit("--gres=gpu:1")
    job.wait_for(lambda: cluster.node_states() == ["drained"])
    assert "back in service" in run("gpuclaim", "resume", "0").stdout
    job.hurry()
    assert len(job.finish().bus_ids) == 1


def test_with_a_count_only_gres_an_unhealthy_gpu_drains_the_node_once_it_is_needed(cluster, driver):
    configure(slurm_gres="claim", wait=0)
    driver.change(0, ecc_errors=1)
    cluster.start(**COUNT_ONLY).may_drain = True
    assert driver.indices(cluster.submit("--gres=claim:3").finish().bus_ids) == [1, 2, 3]
    cluster.submit("--gres=claim:4").wait_for(lambda: cluster.node_states() == ["drained"])
    assert nodes_reason().startswith("gpuclaim: GPU 0: it has uncorrected ECC errors")


def test_the_printed_lines_satisfy_the_doctor(cluster):
    printed = run("gpuclaim", "install", "slurm").stdout
    cluster.start(**dict(line.split("=") for line in printed.splitlines() if line[0] != "#"))
    run("gpuclaim", "install", "node")
    assert amiss("--submit") == []
    configure(slurm_on_unhealthy="refuse")
    assert [each["check"] for each in amiss()] == ["unhealthy GPUs"]


def test_a_wrong_order_is_a_fault_unless_it_is_translated_and_the_remedy_works(cluster):
    reversed_minors = "Name=gpu File=/dev/nvidia[3,2,1,0]"
    cluster.start(gres_conf=reversed_minors)
    assert finding("gres.conf")[0] == "ok"
    cluster.stop()
    cluster.start(gres_conf=reversed_minors, TaskProlog=None)
    level, _, remedy = finding("gres.conf")
    files = remedy.split(": ")[1].split()
    assert (level, files) == ("fault", [f"/dev/nvidia{minor}" for minor in range(4)])
    cluster.stop()
    cluster.start(gres_conf="\n".join(f"Name=gpu File={file}" for file in files), TaskProlog=None)
    assert finding("gres.conf")[0] == "ok"


def test_it_is_a_fault_if_nothing_limits_what_jobs_see(cluster):
    cluster.start(gres_conf=f"{BY_MINOR} Flags=no_gpu_env")
    assert "Slurm does not set CUDA_VISIBLE_DEVICES" in finding("gres.conf")[1]


def test_where_an_mps_server_follows_slurms_numbers_a_wrong_order_is_a_fault(cluster, driver):
    gres_conf = f"{BY_MINOR}\nName=mps Count=400"
    cluster.start("gpu:4,mps:400", gres_conf, GresTypes="gpu,mps")
    assert finding("gres.conf")[0] == "fault"
    report = cluster.submit("--gres=gpu:1").finish()
    assert report.environment["GPUCLAIM_UUIDS"] == driver.uuids(*driver.indices(report.bus_ids))


def test_the_doctor_finds_mistakes_with_a_count_only_gres(cluster, tidy):
    configure(slurm_gres="claim")
    cluster.start(**{**COUNT_ONLY, "gres": "claim:a100:8"}, TaskProlog=None, PrologFlags="Contain")
    assert [(each["level"], each["message"]) for each in amiss()] == [
        ("fault", "TaskProlog does not run gpuclaim-task-prolog"),
        ("fault", "Slurm offers 8 of claim, and the node has 4 to give"),
    ]


def test_the_doctor_finds_gpus_that_the_prolog_would_refuse(cluster, driver):
    configure(exclude=[1])
    driver.change(0, mig=True)
    cluster.start("gpu:4", "Name=gpu File=/dev/nvidia[2,3,0,7]")
    assert [each["message"] for each in amiss() if each["check"] == "gres.conf"] == [
        "Slurm offers /dev/nvidia2 whole, but it is in MIG mode",
        "Slurm offers /dev/nvidia3, which `exclude` names",
        "Slurm offers /dev/nvidia7, which the driver does not show",
    ]


def test_the_doctor_counts_whole_gpus_apart_from_instances(cluster, driver):
    instances = driver.split(0, *3 * ["1g.5gb"])
    parts = (",".join(device_files.capabilities(driver.gpus[0], each)) for each in instances)
    lines = [f"Name=gpu Type=part MultipleFiles=/dev/nvidia2,{files}" for files in parts]
    lines.append("Name=gpu Type=whole File=/dev/nvidia[3,0,1]")
    with device_files.kernel_module(driver):
        cluster.start("gpu:part:3,gpu:whole:3", "\n".join(lines))
        level, message, _ = finding("capacity")
        assert finding("gres.conf")[0] == "ok"
    assert level == "ok"
    assert "offers 3 of gpu, and the node has 3 to give; besides those, Slurm offers 3" in message


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_doctor_wants_no_driver_on_a_node_without_nvidia_gpus(cluster, driver, tidy, gpus):
    driver.uninstall()
    gres_conf = f"Name=gpu File={device_files.render_node(0)} Flags=amd_gpu_env" if gpus else ""
    cluster.start(f"gpu:{gpus}", gres_conf, PrologFlags="Contain")
    assert amiss("--submit") == []


def test_the_doctor_wants_a_driver_where_slurm_offers_nvidia_gpus(cluster, driver):
    driver.uninstall()
    cluster.start()
    assert finding("driver")[0] == "fault"


@pytest.mark.slow
def test_the_doctor_notices_pyxis_and_passes_a_node_without_the_task_prolog(cluster, tidy):
    def add_pyxis():
        (FOLDER / "plugstack.conf").write_text(f"# none here\ninclude {FOLDER}/plugstack.d/*\n")
        (FOLDER / "plugstack.d").mkdir()
        (FOLDER / "plugstack.d/pyxis.conf").write_text("optional /missing/spank_pyxis.so\n")

    cluster.start(PrologFlags="Contain")
    add_pyxis()
    (warning,) = amiss()
    assert "Pyxis runs the TaskProlog inside each container" in warning["message"]

    cluster.stop()
    cluster.start(gres_conf=BY_MINOR, PrologFlags="Contain", TaskProlog=None)
    (warning,) = amiss()
    assert "a job that should fail may start" in warning["message"]
    add_pyxis()
    assert amiss("--submit") == []


def test_the_trial_job_finds_the_nodes_partition(cluster, tidy):
    partitions = ["cpu Default=YES", "closed Nodes=ALL State=DOWN", "gpu Nodes=ALL"]
    cluster.start(partitions=partitions, PrologFlags="Contain")
    assert amiss("--submit") == []


def test_a_configless_node(cluster, driver, tidy, monkeypatch):
    options = {"SlurmctldParameters": "enable_configless", "PrologFlags": "Contain"}
    cluster.start(gres_conf=BY_MINOR, slurmd_options=["--conf-server", "node1"], **options)
    shutil.move(FOLDER / "gres.conf", FOLDER / "only-on-the-controller")
    shutil.move(FOLDER / "slurm.conf", FOLDER / "that-too")
    monkeypatch.delenv("SLURM_CONF")
    assert Path("/run/slurm/conf/gres.conf").exists()
    assert amiss("--submit") == []
    assert "the TaskProlog translates them" in finding("gres.conf")[1]
    assert driver.indices(cluster.submit("--gres=gpu:1").finish().bus_ids) == [2]
    shutil.move(FOLDER / "that-too", FOLDER / "slurm.conf")  # sinfo would look for it for a minute.


def test_the_doctor_does_not_pass_a_list_that_it_could_not_get(cluster):
    cluster.start()
    level, message, _ = finding("gres.conf", user=BOB)
    assert (level, message) == (
        "warning",
        "it was not checked: only root can ask slurmd for its GPUs",
    )
    counted = ("ok", "Slurm offers 4 of gpu, and the node has 4 to give")
    assert finding("capacity", user=BOB)[:2] == counted
    assert list(STATE.iterdir()) == []
    cluster.submit("--gres=gpu:1").finish()
    assert finding("gres.conf", user=BOB)[0] == "ok"
