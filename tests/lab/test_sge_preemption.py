"""Owners' jobs take the GPUs of a subordinate queue's, which are requeued."""

import os
import signal

import pytest

from tests.lab.rig import machine, sites
from tests.lab.rig.cell import add_queue, edited, listed, load, qconf, set_capacities
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import ALICE, BOB, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.researcher import UNTIL_TOLD
from tests.lab.rig.sites import amiss, install, owners_and_scavengers

pytestmark = pytest.mark.root
ON_BOTH = 'qrsh -inherit node1 "$@" & qrsh -inherit node2 "$@"; wait'


@pytest.fixture
def shared(bare):
    owners_and_scavengers(bare)
    install("--preempt")
    return bare


def scavenger(cell, request="gpu=1", *options):
    job = cell.submit("-q", "low.q*", "-l", request, *options, hold=True, open=True, user=BOB)
    job.started()
    return job


def owner(cell, request="gpu=1", *options):
    return cell.submit("-q", "all.q*", "-l", request, *options, hold=True, open=True)


def finish_once_requeued(high, count=1):
    """If a job comes back just as it is requeued, execd may ignore it for five minutes."""
    high.started()
    high.wait_for(lambda: run("qstat", "-u", "*").stdout.count(" Rq ") == count)
    high.finish()


def displaced(*jobs):
    return [job for job in jobs if f"job={job.id}.1 user={BOB} displaced" in text_of(LOG)]


@pytest.mark.parametrize("whole_cell", ["NONE", "gpu=100"])
def test_the_install_stops_where_it_would_end_preemption(bare, whole_cell):
    owners_and_scavengers(bare)
    before = sites.everything()
    set_capacities(whole_cell, "global")
    done = install(check=False)
    set_capacities("NONE", "global")
    assert done.returncode == 1
    assert "jobs in all.q suspend those in the subordinate low.q" in " ".join(done.stderr.split())
    assert "--preempt" in done.stderr
    assert sites.everything() == before


def test_only_the_jobs_whose_gpus_are_needed_are_requeued(shared, driver):
    old, large, young = (scavenger(shared, f"gpu={n}") for n in (1, 2, 1))
    first = owner(shared, "gpu=2")
    assert first.started().bus_ids == large.started().bus_ids
    assert displaced(old, large, young) == [large]
    assert not machine.alive(large.started().pid)
    assert machine.stat_fields(old.started().pid)[0] == b"T"
    second = owner(shared)
    assert second.started().bus_ids == young.started().bus_ids
    assert first.output + second.output == ""
    assert f"was displaced, since job {first.id} in all.q@node1 needs its GPUs" in large.output

    first.finish(), second.finish()
    assert large.started(2).environment["RESTARTED"] == "1"
    for job in (old, large, young):
        job.finish()
    assert [len(job.reports()) for job in (old, large, young)] == [1, 2, 2]
    assert amiss() == []
    assert "Nothing to change" in install().stdout


def test_no_job_is_requeued_while_a_gpu_is_free_or_for_a_job_without_gpus(shared):
    low = scavenger(shared, "gpu=3")
    owner(shared, "gpu=0").finish()
    owner(shared).finish()
    low.finish()
    assert (len(low.reports()), low.output) == (1, "")


def test_preemption_goes_on_while_a_gpu_is_drained_and_another_unhealthy(shared, driver):
    run("gpuclaim", "drain", "0", "--reason", "its fan")
    driver.change(3, ecc_errors=1)
    sites.comes_to_report("gpu_limit_1=2")
    low = scavenger(shared, "gpu=2")
    too_large, high = owner(shared, "gpu=3"), owner(shared, "gpu=2")
    assert driver.indices(high.started().bus_ids) == [1, 2]
    assert displaced(low) == [low]
    assert (too_large.states(), too_large.output) == (["qw"], "")


def test_a_scavenger_waits_for_the_owners_gpus_and_displaces_nobody(bare):
    owners_and_scavengers(bare, "slots=60(low.q:0:sr)")
    install("--preempt")
    high = owner(bare, "gpu=3")
    high.started()
    sites.comes_to_report("gpu_limit_2=1")
    low = scavenger(bare)
    waiting = bare.submit("-q", "low.q", "-l", "gpu=1", user=BOB)
    assert sites.has_been_passed_over(bare, waiting)
    # Nothing is suspended, since slots are left. The GPU is needed all the same.
    assert owner(bare).started().bus_ids == low.started().bus_ids
    assert len(high.reports()) == 1


def test_a_job_that_must_not_run_twice_is_ended(shared):
    low = scavenger(shared, "gpu=4", "-r", "n")
    owner(shared).finish()
    low.wait_until_gone()
    assert len(low.reports()) == 1
    assert "It cannot be run again, so it was ended" in low.output


def test_shares_and_slices_give_way_too(bare):
    driver = Driver(uniform_node(4, model="NVIDIA A100-SXM4-40GB", total_mib=40960))
    driver.split(2, "3g.20gb")
    configure(shared_gpus=[3], shares_per_gpu=2)
    owners_and_scavengers(bare)
    install("--preempt")
    requests = ("gpu_share=1", "gpu_share=1", "gpu_3g.20gb=1", "gpu=2")
    low = [scavenger(bare, request) for request in requests]
    assert driver.labels(owner(bare, "gpu_share=1").started().uuids) == ["3"]
    assert driver.labels(owner(bare, "gpu_3g.20gb=1").started().uuids) == ["2.0"]
    assert displaced(*low) == low[1:3]


def test_each_model_gives_way_by_itself(bare, driver):
    owners_and_scavengers(bare)
    before = sites.everything()
    install("--preempt", "--queue-per-model")
    assert (amiss(), "Nothing to change" in install().stdout) == ([], True)
    a100, v100 = (scavenger(bare, f"gpu=2,gpu_model={model}") for model in ("a100", "v100"))
    assert driver.indices(owner(bare, "gpu=1,gpu_model=a100").started().bus_ids) == [2]
    assert displaced(a100, v100) == [a100]
    wait_for(lambda: v100.states() == ["S"])
    bare.end_jobs()
    bare.uninstall()
    assert sites.everything() == before


def test_nobody_is_displaced_while_another_model_is_free_or_from_before_the_install(bare, driver):
    owners_and_scavengers(bare)
    earlier = bare.submit("-q", "low.q", "-l", "gpu=1", hold=True, user=BOB)
    earlier.started()
    assert (
        f"job {earlier.id} ({BOB}) keeps GPU 0" in install("--preempt", "--queue-per-model").stdout
    )
    low = scavenger(bare, "gpu=1,gpu_model=v100")
    assert driver.indices(owner(bare).started().bus_ids) == [2]
    assert displaced(earlier, low) == []

    qconf("-rattr", "queue", "subordinate_list", "NONE", "all.q")
    assert any("out of date" in finding for finding in amiss())
    install()
    wait_for(lambda: earlier.states() + low.states() == ["r", "r"])
    assert amiss() == []


def test_a_queue_two_steps_down_is_not_subordinate(bare):
    owners_and_scavengers(bare)
    add_queue("mid.q")
    bare.set_queue(subordinate_list="mid.q=1")
    install("--preempt")
    low = scavenger(bare, "gpu=4")
    sites.comes_to_report("gpu_limit_1=0")
    assert sites.has_been_passed_over(bare, owner(bare))
    assert bare.submit("-q", "mid.q", "-l", "gpu=1").finish().bus_ids
    assert displaced(low) == [low]


def test_submit_and_a_sweep_follow_their_displaced_jobs(shared):
    command = ["sh", "-c", f"echo run >>runs-$0; {UNTIL_TOLD}; exit $0"]
    low = ["--scheduler", "sge", "--queue", "low.q", "--wait"]
    grid = ["-p", "n=0", "--out", "sweep"]
    waiting = machine.start("gpuclaim", "submit", *low, "--", *command, "3", user=ALICE)
    sweep = machine.start("gpuclaim", "sweep", *low, *grid, "--", *command, "{n}", user=ALICE)
    runs = [WORK / "runs-3", WORK / "runs-0"]
    wait_for(lambda: all(map(text_of, runs)), explain=lambda: sweep.poll() and sweep.communicate())
    finish_once_requeued(owner(shared, "gpu=4"), 2)
    wait_for(lambda: all(text_of(path) == "run\nrun\n" for path in runs))
    (WORK / "go").touch()
    done, swept = machine.finish(waiting), machine.finish(sweep)
    assert (done.returncode, swept.returncode) == (3, 0), done.stderr + swept.stderr
    assert "was displaced" in done.stdout + done.stderr


@pytest.mark.parametrize("wanted", ["node1", "node2"], ids=["its other host", "its master"])
def test_a_job_on_two_hosts_is_requeued_from_either(bare, wanted):
    start_ssh()
    bare.add_node2()
    owners_and_scavengers(bare, counted="YES")
    install("--preempt")
    request = ["-q", "low.q", "-masterq", "low.q@node2", "-pe", "mpi", "4", "-l", "gpu=2"]
    low = bare.submit(*request, hold=True, open=True, script=ON_BOTH, user=BOB)
    low.started(2)
    if wanted == "node2":  # As happens if Grid Engine suspends the job before the prolog ends it.
        (local,) = (report.pid for report in low.reports() if report.host == wanted)
        starters = machine.find_processes("qrsh_starter")
        (starter,) = (pid for pid in starters if machine.descends_from(local, [pid]))
        os.kill(starter, signal.SIGSTOP)
    high = bare.submit("-q", f"all.q@{wanted}", "-l", "gpu=1", hold=True, open=True)
    high.started()
    assert not any(machine.alive(r.pid) for r in low.reports() if r.host == wanted)
    high.finish()
    low.started(4)
    low.finish()
    assert f"since job {high.id} in all.q@{wanted} needs its GPUs" in low.output


def test_a_task_that_is_killed_without_an_exit_code_does_not_lose_its_job(bare):
    start_ssh()
    bare.add_node2()
    owners_and_scavengers(bare, counted="YES")
    install("--preempt")
    request = ["-q", "low.q", "-masterq", "low.q@node2", "-pe", "mpi", "4", "-l", "gpu=2"]
    script = 'qrsh -inherit node1 "$@"; qrsh -inherit node1 "$@"'
    low = bare.submit(*request, hold=True, script=script, user=BOB)
    # So ends a task that is only starting when its job is displaced.
    task = low.started().pid
    starters = machine.find_processes("qrsh_starter")
    machine.kill(*(pid for pid in starters if machine.descends_from(task, [pid])), task)
    low.started(2)
    bare.submit("-q", "all.q@node1", "-l", "gpu=1").finish()
    low.started(3)


def test_a_job_whose_spool_folders_are_kept_runs_again_once_and_with_new_claims(bare):
    start_ssh()
    node2 = bare.add_node2()
    owners_and_scavengers(bare, counted="YES")
    install("--preempt")
    bare.reconfigure(execd_params="KEEP_ACTIVE=true")
    request = ["-q", "low.q", "-masterq", "low.q@node1", "-pe", "mpi", "4", "-l", "gpu=2"]
    low = bare.submit(*request, hold=True, open=True, script=ON_BOTH, user=BOB)
    low.started(2)
    bare.submit("-q", "all.q@node1", "-l", "gpu=1").finish()
    low.started(4)
    assert len(machine.claim_files(node2.state)) == len(machine.claim_files()) > 0
    low.finish()
    assert (len(low.reports()), low.output.count("was displaced")) == (4, 1)


def test_a_requeued_job_whose_spool_folder_is_kept_runs_once(shared):
    shared.reconfigure(execd_params="KEEP_ACTIVE=true")
    once = f"[ -e {WORK}/tried ] || {{ touch {WORK}/tried; exit 99; }}"
    shared.set_queue(prolog=machine.script(once))
    job = shared.submit("-q", "all.q", "-l", "gpu=1")
    job.finish()
    assert len(job.reports()) == 1


def test_a_job_whose_shepherd_has_lost_the_signal_is_still_displaced(shared):
    low = scavenger(shared, "gpu=4")
    for mark in ("gpuclaim.displaced", "noresources"):  # All that such an attempt leaves.
        (low.spool / mark).write_text("displaced")
    finish_once_requeued(owner(shared))
    low.started(2)


def test_a_job_that_is_displaced_before_it_has_begun_is_requeued(shared):
    wait = machine.script(f"touch {WORK}/waits; until [ -e {WORK}/go ]; do sleep 0.1; done")
    shared.offer_parallel_environment("slow", "$pe_slots", start_proc_args=wait)
    qconf("-aattr", "queue", "pe_list", "slow", "low.q")
    low = shared.submit("-q", "low.q", "-pe", "slow", "1", "-l", "gpu=4", user=BOB)
    wait_for((WORK / "waits").exists)
    high = owner(shared)
    wait_for(lambda: displaced(low))
    (WORK / "go").touch()
    finish_once_requeued(high)
    assert len(low.finish().bus_ids) == 4


def test_a_site_that_requeues_by_itself_goes_on_doing_so(bare):
    none = dict.fromkeys(
        ("ckpt_command", "migr_command", "restart_command", "clean_command"), "none"
    )
    settings = {"interface": "userdefined", "ckpt_dir": "/tmp", "when": "xsr", "signal": "none"}
    if "requeue" not in listed("-sckptl"):
        load("-Ackpt", edited("", ckpt_name="requeue", **settings, **none))
    owners_and_scavengers(bare, ckpt_list="requeue")
    set_capacities("gpu=8", "node1")
    assert "that your ckpt_list or suspend_method requeues" in " ".join(install().stdout.split())
    low = scavenger(bare, "gpu=4", "-ckpt", "requeue")
    assert len(owner(bare, "gpu=2").finish().bus_ids) == 2
    low.started(2)
    assert (displaced(low), amiss()) == ([], [])


def test_a_job_that_the_sites_method_only_suspends_is_left_in_peace(bare):
    owners_and_scavengers(bare, suspend_method=machine.script("exit 0"))
    install()
    low, high = scavenger(bare, "gpu=4"), owner(bare)
    sites.comes_to_report("gpu_limit_1=0")
    high.wait_for(lambda: high.states() == ["Rq"])
    low.finish()
    assert high.finish().environment["RESTARTED"] == "0"


def test_owners_wait_if_the_admin_says_so_and_the_wish_lasts(bare):
    owners_and_scavengers(bare)
    install("--no-preempt")
    assert "Nothing to change" in install().stdout
    low = scavenger(bare, "gpu=4")
    high = owner(bare)
    assert sites.has_been_passed_over(bare, high)
    low.finish()
    high.finish()
    assert "--preempt" in " ".join(sites.findings())


@pytest.mark.slow
def test_where_no_job_could_preempt_it_is_only_offered(bare):
    add_queue("low.q")
    bare.set_queue(subordinate_list="low.q=1")
    assert "install with --preempt" in " ".join(install().stdout.split())
    install("--preempt")
    low = scavenger(bare, "gpu=4")
    owner(bare).started()
    assert displaced(low) == [low]
    qconf("-mattr", "exechost", "complex_values", "gpu=4", "node1")
    assert any("no room to preempt" in finding for finding in amiss())
    install()
    assert amiss() == []


def test_preempt_needs_a_subordinate_queue(bare):
    assert "subordinate_list LOW.q=1" in install("--preempt", check=False).stderr
