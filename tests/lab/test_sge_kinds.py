"""Asking Grid Engine for a model, memory, a capability, a MIG slice or a share."""

import json
import re
from pathlib import Path

import pytest

from gpuclaim.node import models
from tests.lab.rig import device_files, machine
from tests.lab.rig.cell import edited, load, qconf
from tests.lab.rig.driver import GPU_IS_LOST, Driver, uniform_node
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.kinds import A100, SHARES, install, varied_node, wait_for_load_value
from tests.lab.rig.machine import ALICE, BOB, LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import Workload, outsider
from tests.lab.rig.sensor import Sensor

pytestmark = pytest.mark.root
UNINSTALL = ("gpuclaim", "uninstall", "sge", "--queue", "all.q")
HISTORY = Path("/var/lib/gpuclaim/history.jsonl")


def per_model(*options):
    said = install("--queue-per-model", *options).stdout
    wait_for_load_value("gpu_free_a100")
    return said


def opened(driver, job):
    return driver.labels(job.started().uuids)


def held(cell, request, *options, **settings):
    return cell.submit("-l", request, *options, hold=True, **settings)


def has_to_wait(cell, job):
    """Whether the job is still queued after a later one, which needs no GPU, has run."""
    cell.submit().finish()
    return job.states() == ["qw"]


def findings(check):
    said = run("gpuclaim", "doctor", "--scheduler", "sge", "--json", check=False)
    found = json.loads(said.stdout)["findings"]
    return [(each["level"], each["message"]) for each in found if check in (each["check"], "all")]


def add_complex(row):
    load("-Mc", f"{qconf('-sc')}{row}\n")


def cell_as_text():
    queues = [run("qconf", "-sq", name).stdout for name in qconf("-sql").split()]
    capacities = qconf("-se", "node1").partition("load_values")[0]
    return "".join([qconf("-sc"), *queues, capacities]).replace("\\\n", "").split()


def test_hosts_of_one_model_offer_it_and_its_memory(bare):
    Driver(uniform_node(4))
    start_ssh()
    node2 = bare.add_node2().reset(uniform_node(2, **A100))
    install()
    requests = {
        "gpu_model=a100": "node2",
        "gpu_model=h100|A100": "node2",
        "gpu_mem=30G": "node2",
        "gpu_capability=7.5": "node2",
        "gpu_model=!a100&v*,gpu_mem=16G": "node1",
    }
    jobs = {request: bare.submit("-l", f"gpu=1,{request}") for request in requests}
    assert {request: job.finish().host for request, job in jobs.items()} == requests
    offered = "Grid Engine offers gpu_capability=7.0,gpu_mem=16384M,gpu_model=v100"
    assert ("ok", offered) in findings("models")

    for index in (0, 1):
        node2.driver.change(index, model="Tesla T4")
    job = bare.submit("-l", "gpu=1,gpu_model=a100")
    job.wait_for(lambda: "GPU 0: its model is t4" in job.output)
    assert job.reports() == []


def test_capabilities_compare_as_numbers_and_the_prolog_checks_them(bare):
    driver = Driver(uniform_node(2, capability=120))
    driver.change(0, capability=103)
    install()
    fits = {"8.6": True, "10": True, "10.3": True, "10.31": False, "12.0": False}
    selected = {n: run("qselect", "-l", f"gpu_capability={n}", check=False).stdout for n in fits}
    assert {n: bool(queues) for n, queues in selected.items()} == fits
    assert opened(driver, held(bare, "gpu=1,gpu_capability=10.3")) == ["0"]

    driver.change(1, capability=86)
    assert findings("models")[0][0] == "fault"
    job = bare.submit("-l", "gpu=1,gpu_capability=8.61")
    job.wait_for(lambda: "GPU 1: its compute capability is only 8.6" in job.output)
    assert job.reports() == []


@pytest.mark.slow
def test_a_host_with_a_gpu_of_unknown_capability_offers_none(bare):
    driver = Driver(uniform_node(2, **A100))
    install()
    driver.change(1, capability=0)
    assert "Note: node1 has a GPU whose compute capability is unknown" in install().stdout
    assert "gpu_capability" not in qconf("-se", "node1")
    assert {level for level, _ in findings("models")} == {"ok"}
    done = run("gpuclaim", "submit", "--min-capability=3.0", "true", user=ALICE, check=False)
    assert "no host can ever give 1 GPU of compute capability 3.0 or more" in done.stderr


@pytest.mark.slow
def test_a_sites_own_capability_in_other_units_is_kept_and_not_trusted(bare, driver):
    add_complex("gpu_capability cc INT <= YES NO 0 0")
    qconf("-mattr", "exechost", "complex_values", "gpu_capability=70", "node1")
    assert "the complex gpu_capability is the site's own" in per_model()
    assert "gpu_capability" not in qconf("-sq", "all.q.a100")
    assert {level for level, _ in findings("models")} == {"ok"}
    assert driver.indices(bare.submit("-l", "gpu=1,cc=70").finish().bus_ids) == [0]
    done = run("gpuclaim", "submit", "--min-capability=8.0", "true", user=ALICE, check=False)
    assert "its gpu_capability is the site's own, of type INT" in done.stderr
    bare.uninstall()
    assert "gpu_capability=70" in qconf("-se", "node1")


@pytest.mark.slow
def test_patterns_mean_what_they_mean_to_grid_engine(bare):
    Driver(uniform_node(1, **A100))
    install()
    patterns = (
        "A100 h100|a100 !a100 a*&!*x v100|a100&h* a100|v100&h* !(a100|h100) [av]1?0 !!a100 a1"
    )
    for pattern in patterns.split():
        selected = run("qselect", "-l", f"gpu_model={pattern}", check=False).stdout
        assert models.matches(pattern, "a100") == bool(selected), pattern


@pytest.mark.slow
def test_a_mixed_host_offers_no_model_and_its_smallest_memory(bare, driver):
    assert "node1 offers no model, since it has several" in install().stdout
    assert "gpu_mem=16384M" in qconf("-se", "node1")
    assert "gpu_capability=7.0" in qconf("-se", "node1")
    assert "gpu_model" not in qconf("-se", "node1")
    ((level, message),) = findings("models")
    assert level == "ok"
    assert message.startswith("this host has a100 and v100, so it offers no gpu_model")

    qconf("-mattr", "exechost", "complex_values", "gpu_model=a100", "node1")
    assert findings("models")[0][0] == "fault"
    assert driver.indices(bare.submit("-l", "gpu=1,gpu_model=a100").finish().bus_ids) == [2]
    assert "gpu_model is still used by the host node1" in run(*UNINSTALL, check=False).stderr
    qconf("-dattr", "exechost", "complex_values", "gpu_model=a100", "node1")


@pytest.mark.slow
def test_a_lost_gpu_changes_nothing_that_the_host_offers(bare):
    driver = Driver(uniform_node(3, **A100))
    install()
    driver.change(0, error=GPU_IS_LOST)
    assert findings("models") == [("warning", "not checked, since a GPU's model cannot be read")]
    assert "Note: node1 has a GPU whose model cannot be read" in install().stdout
    assert driver.indices(bare.submit("-l", "gpu=1,gpu_model=a100").finish().bus_ids) == [1]


@pytest.mark.slow
def test_one_model_in_two_sizes_is_pointed_out(bare):
    Driver(uniform_node(2, **A100)).change(1, total_mib=81920)
    assert "node1 has a100 in several sizes" in install("--queue-per-model").stdout
    assert findings("models")[-1][1].startswith("this host has a100 in several sizes")


@pytest.mark.slow
def test_the_copies_of_a_disabled_queue_are_disabled(bare):
    run("qmod", "-d", "all.q@node1")
    try:
        assert "all.q.a100@node1 is disabled, as all.q is there" in per_model()
        assert len(run("qselect", "-qs", "d").stdout.split()) == 3
    finally:
        run("qmod", "-e", "all.q@node1")


@pytest.mark.parametrize("installs_again", [False, True])
@pytest.mark.slow
def test_the_uninstall_keeps_what_an_admin_has_added_to_the_queue(bare, installs_again):
    per_model()
    qconf("-aattr", "queue", "complex_values", "h_vmem=100G", "all.q@node1")
    if installs_again:
        install()
    bare.uninstall()
    left = qconf("-sq", "all.q@node1")
    qconf("-purge", "queue", "complex_values", "all.q@node1")
    assert re.search(r"complex_values +(\S+)", left)[1] == "h_vmem=100G"


def test_a_queue_for_each_model_keeps_the_count_exact(bare, driver):
    before = cell_as_text()
    planned = install("--queue-per-model", "--dry-run").stdout
    assert cell_as_text() == before
    said = per_model()
    assert re.findall(".* -> .*", said) == re.findall(".* -> .*", planned)
    assert "A job then gets GPUs of one model" in said
    assert install().stdout.endswith("Nothing to change.\n")
    assert {level for level, _ in findings("all")} == {"ok"}

    plain = [held(bare, "gpu=1") for _ in range(3)]
    assert sorted(opened(driver, job) for job in plain) == [["0"], ["1"], ["2"]]
    large, waiting = held(bare, "gpu=1,gpu_mem=30G"), held(bare, "gpu=1,gpu_model=a100")
    assert opened(driver, large) == ["3"]
    next(job for job in plain if opened(driver, job) == ["0"]).finish()
    assert has_to_wait(bare, waiting)
    large.finish()
    assert opened(driver, waiting) == ["3"]
    assert "requeued" not in text_of(LOG)

    for job in (*plain, waiting):
        job.finish()
    bare.uninstall()
    assert cell_as_text() == before
    assert machine.installed_files() == []


@pytest.mark.slow
def test_a_plain_job_gets_the_model_that_its_queue_was_counted(bare, driver):
    per_model()
    assert opened(driver, held(bare, "gpu=1", "-q", "all.q.a100")) == ["2"]
    assert opened(driver, held(bare, "gpu=1", "-soft", "-l", "gpu_model=a100")) == ["3"]


@pytest.mark.slow
def test_a_parallel_job_gets_what_each_queue_was_counted_on_each_host(bare, driver):
    start_ssh()
    node2 = bare.add_node2()
    per_model("--consumable", "slot")
    wait_for_load_value("gpu_free_a100", "node2")
    bare.offer_parallel_environment("three", "3")
    qconf("-aattr", "queue", "pe_list", "three", "all.q.a100", "all.q.v100")
    for host in ("node1", "node2"):
        held(bare, "gpu=1", "-q", f"all.q.v100@{host}").started()
    script = """qrsh -inherit $(tail -n 1 $PE_HOSTFILE | cut -d' ' -f1) "$@"; "$@" """
    job = bare.submit("-pe", "three", "6", "-l", "gpu=1", script=script)
    job.finish()
    drivers = {"node1": driver, "node2": node2.driver}
    seen = {each.host: sorted(drivers[each.host].indices(each.bus_ids)) for each in job.reports()}
    assert seen == {"node1": [1, 2, 3], "node2": [1, 2, 3]}


@pytest.mark.slow
def test_a_model_whose_gpus_are_unhealthy_swallows_no_job(bare, driver):
    per_model()
    driver.change(0, ecc_errors=1)
    wait_for(lambda: "gpu_free_v100=1" in qconf("-se", "node1"))
    assert len(bare.submit("-l", "gpu=2").finish().bus_ids) == 2
    driver.change(1, error=GPU_IS_LOST)
    wait_for(lambda: "gpu_free_v100=0" in qconf("-se", "node1"))
    typed = held(bare, "gpu=1,gpu_model=v100")
    assert opened(driver, held(bare, "gpu=1")) == ["2"]
    assert typed.states() == ["qw"]
    assert "requeued" not in text_of(LOG)


@pytest.mark.slow
def test_a_job_outlasts_a_drained_gpu_of_its_model(bare, driver):
    configure(max_rounds=1, wait=0)
    per_model()
    run("gpuclaim", "drain", "2", "--reason", "fan")
    job = bare.submit("-l", "gpu=2,gpu_model=a100")
    wait_for(lambda: "(attempt 2)" in text_of(LOG), explain=lambda: text_of(LOG))
    run("gpuclaim", "resume", "2")
    assert driver.indices(job.finish().bus_ids) == [2, 3]


@pytest.mark.slow
def test_the_copies_add_no_slots_and_other_queues_are_pointed_out(bare):
    load("-Aq", edited(qconf("-sq", "all.q"), qname="other.q", slots=2))
    try:
        assert "Warning: jobs in other.q@node1 take GPUs" in per_model()
        assert "slots=66" in qconf("-se", "node1")
        assert findings("models")[-1][0] == "warning"
    finally:
        qconf("-dq", "other.q")


@pytest.mark.slow
def test_a_sites_own_resources_keep_their_meaning(bare, driver):
    add_complex("gpu_model gm RESTRING == YES NO NONE 0")
    qconf("-mattr", "exechost", "complex_values", "gpu_model=Volta", "node1")
    assert "the site has its own gpu_model" in install("--queue-per-model", check=False).stderr
    assert "the complex gpu_model is the site's own" in install().stdout
    assert driver.indices(bare.submit("-l", "gpu=1,gpu_model=Volta").finish().bus_ids) == [0]
    # Where the site's word is a model's name, it is heeded.
    qconf("-mattr", "exechost", "complex_values", "gpu_model=a100", "node1")
    assert driver.indices(bare.submit("-l", "gpu=1,gpu_model=a100").finish().bus_ids) == [2]
    bare.uninstall()
    assert "gpu_model=a100" in qconf("-se", "node1")


@pytest.mark.slow
def test_a_sites_own_gpu_share_is_left_to_the_site(bare):
    add_complex("gpu_share gpu_share INT <= YES JOB 0 0")
    qconf("-mattr", "exechost", "complex_values", "gpu_share=100", "node1")
    install()
    assert bare.submit("-l", "gpu_share=50").finish().bus_ids == []


@pytest.mark.slow
def test_a_sites_resource_can_be_tied_to_a_model_that_it_has_renamed(bare, driver):
    configure()
    machine.CONFIG.write_text(
        'model_names = { "Simulated A100" = "Big" }\n[model_resources]\nampere = "big"\n'
    )
    add_complex("ampere ampere INT <= YES JOB 0 0")
    qconf("-mattr", "exechost", "complex_values", "ampere=2", "node1")
    install()
    assert "typed jobs may be requeued" in findings("models")[-1][1]
    install("--queue-per-model")
    report = bare.submit("-l", "gpu=1,ampere=1").finish()
    assert driver.indices(report.bus_ids) == [2]
    assert report.environment["QUEUE"] == "all.q.big"
    assert "ampere only chooses a model; add gpu=N" in held(bare, "ampere=1").wait_until_refused()


@pytest.mark.parametrize("version", [550, 580])
@pytest.mark.variants
def test_each_profile_is_a_consumable_and_a_plain_request_gets_no_instance(bare, version):
    driver = Driver(uniform_node(2, **A100))
    driver.load(version=version)
    large, *small = driver.split(0, "3g.20gb", None, "1g.5gb+me", "1g.5gb+me")
    install()
    jobs = [held(bare, "gpu_1g.5gb_me=1", open=True) for _ in range(3)]
    assert sorted(opened(driver, job) for job in jobs[:2]) == [["0.2"], ["0.3"]]
    assert opened(driver, held(bare, "gpu=1")) == ["1"]
    assert has_to_wait(bare, jobs[2])
    assert has_to_wait(bare, held(bare, "gpu=1"))
    wait_for(lambda: [len(driver.pids(each)) for each in (large, *small)] == [0, 2, 2])
    with device_files.kernel_module(driver):
        assert {level for level, _ in findings("all")} == {"ok"}

    (usage,) = machine.STATE.glob(f"claims/usage@sge-{jobs[0].id}.*")
    wait_for(lambda: '"peak_memory_mib": 611' in text_of(usage))
    jobs[0].finish()
    assert opened(driver, jobs[2]) == opened(driver, jobs[0])
    (use,) = next(line["gpus"] for line in history() if line["job"] == f"{jobs[0].id}.1")
    assert use["slice"] == "1g.5gb+me"
    assert use["fraction"] == pytest.approx(1 / 7, abs=1e-6)
    assert use["peak_memory_mib"] == 611
    assert (use["utilization_percent"], use["energy_joules"]) == (None, None)


def history():
    return [json.loads(line) for line in text_of(HISTORY).splitlines()]


@pytest.mark.slow
def test_a_new_layout_is_found_by_the_doctor_and_followed_by_the_installer(bare):
    driver = Driver(uniform_node(1, **A100))
    driver.split(0, "1g.5gb", "1g.5gb")
    install()
    said = run("gpuclaim", "doctor", "--scheduler", "sge", "--submit", user=ALICE).stdout
    assert "saw GPU 0.0, and no other" in said
    driver.split(0, "3g.20gb")
    assert findings("capacity")[1:] == [
        ("warning", "Grid Engine offers 0 of gpu_3g.20gb, and the node has 1 to give"),
        ("fault", "Grid Engine offers 2 of gpu_1g.5gb, and the node has 0 to give"),
    ]
    install()
    with device_files.kernel_module(driver):
        assert [found for found in findings("all") if found[0] != "ok"] == []
    assert driver.labels(bare.submit("-l", "gpu_3g.20gb=1").finish().uuids) == ["0.0"]


@pytest.mark.slow
def test_the_sensor_reports_each_kind(bare):
    driver = varied_node()
    configure(**SHARES)
    per_model()
    held(bare, "gpu_share=1").started()
    sensor = Sensor()

    def comes_to_report(*counts):
        names = "gpu gpu_1g.5gb gpu_3g.20gb gpu_share gpu_free_v100 gpu_free_a100".split()
        expected = [f"node1:{name}:{count}" for name, count in zip(names, counts, strict=True)]
        # The node's status comes last.
        wait_for(lambda: sensor.values()[:-1] == expected, explain=sensor.values)

    comes_to_report(4, 2, 1, 3, 2, 8)
    stray = Workload("open", "hold")
    machine.start(*stray.command, env={"CUDA_VISIBLE_DEVICES": driver.instances[4][1].uuid})
    comes_to_report(4, 1, 1, 2, 2, 6)
    run("gpuclaim", "drain", "3-4", "--reason", "fan")
    comes_to_report(3, 0, 0, 2, 2, 3)
    driver.unload()
    comes_to_report(0, 0, 0, 0, 0, 0)
    sensor.quit()


@pytest.mark.slow
def test_requests_that_do_not_go_together_are_refused(bare):
    driver = Driver(uniform_node(3, **A100))
    driver.split(0, "1g.5gb", "1g.5gb")
    configure(shared_gpus=[1], wait=0)
    install()
    reasons = {
        "gpu_1g.5gb=2": "gpu_1g.5gb comes to 2, and a job can have only one",
        "gpu_share=2": "gpu_share comes to 2, and a job can have only one",
        "gpu=1,gpu_share=1": "gpu_share and gpu do not go together",
        "gpu_1g.5gb=1,gpu_share=1": "gpu_1g.5gb and gpu_share do not go together",
        "gpu_share=1,gpu_mem=20G": "a share of it has only 9.9 GiB",
    }
    for request, reason in reasons.items():
        assert reason in held(bare, request).wait_until_refused()
    assert driver.labels(bare.submit("-l", "gpu_share=1,gpu_mem=9G").finish().uuids) == ["1"]


def test_shares_spread_before_they_pack_and_keep_to_their_gpus(bare):
    driver = Driver(uniform_node(4))
    configure(shared_gpus=["2-3"], shares_per_gpu=2)
    install()
    jobs = []
    for expected in "2323":
        jobs.append(held(bare, "gpu_share=1", "-v", "TF_FORCE_GPU_ALLOW_GROWTH=false"))
        assert opened(driver, jobs[-1]) == [expected]
    variables = jobs[0].started().environment
    assert variables["GPUCLAIM_SHARE_MIB"] == str((16384 - 480) // 2)
    assert variables["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert variables["TF_FORCE_GPU_ALLOW_GROWTH"] == "false"
    assert driver.in_use() == []

    fifth = held(bare, "gpu_share=1")
    whole = bare.submit("-l", "gpu=2", "-v", "GPUCLAIM_SHARE_MIB=1").finish()
    assert driver.labels(whole.uuids) == ["0", "1"]
    assert whole.environment["GPUCLAIM_SHARE_MIB"] == ""
    assert fifth.states() == ["qw"]
    jobs[1].finish()
    assert opened(driver, fifth) == ["3"]
    assert "requeued" not in text_of(LOG)


@pytest.mark.parametrize("kills", [False, True])
@pytest.mark.variants
def test_a_job_over_its_share(bare, kills):
    driver = Driver(uniform_node(1, total_mib=2480))
    configure(shared_gpus=[0], shares_per_gpu=2, kill_over_share=kills, record_usage=False)
    install()
    modest = held(bare, "gpu_share=1", open=True, user=BOB)
    greedy = held(bare, "gpu_share=1", open=True, extra=["grow=900"], script='"$@"; echo after')
    for job in (modest, greedy):
        job.started()
    stranger = outsider(driver, 0)
    modest.wait_for(lambda: f"pid {stranger} " in modest.output)
    greedy.grow()
    warning = "this job uses 1200 MiB of GPU memory, more than its share of 1000 MiB"
    greedy.wait_for(lambda: warning in greedy.output)
    if kills:
        greedy.wait_until_gone()
    else:
        claims = {claim["job"]: claim for claim in machine.status()[0]["claims"]}
        assert {job: (c["memory_mib"], c["over_share"]) for job, c in claims.items()} == {
            f"{modest.id}.1": (300, False),
            f"{greedy.id}.1": (1200, True),
        }
        table = " ".join(run("gpuclaim", "status", env={"COLUMNS": "300"}).stdout.split())
        assert f"job {greedy.id} is over its share: 1200/1000 MiB" in table
        greedy.finish()
    assert ("after" in greedy.output) != kills
    assert "used up to 1200 MiB of GPU memory, more than its share" in greedy.output
    assert "used up to 1200 MiB" in text_of(LOG)
    assert modest.finish().ended
    assert set(re.findall(r"pid (\d+)", modest.output)) == {str(stranger)}
    assert "its share" not in modest.output
    uses = [line["gpus"][0] for line in history()]
    assert [(u["share_mib"], u["over_share"], u["fraction"]) for u in uses] == [
        (1000, True, 0.5),
        (1000, False, 0.5),
    ]
    assert uses[0]["utilization_percent"] is None


@pytest.mark.slow
def test_a_dry_run_of_the_uninstall_fails_while_a_models_queue_has_a_job(bare):
    per_model()
    assert "Dry run" in run(*UNINSTALL, "--dry-run").stdout
    held(bare, "gpu=1").started()
    assert "all.q.v100 has running jobs" in run(*UNINSTALL, "--dry-run", check=False).stderr
