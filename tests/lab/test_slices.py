"""MIG instances and shares on a workstation, and the simulated driver's own rules for them."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, GPU_IS_LOST, Driver, uniform_node
from tests.lab.rig.kinds import A100, SHARES, varied_node
from tests.lab.rig.machine import ALICE, BOB, configure, run, wait_for
from tests.lab.rig.programs import Program, gets, gpuclaim_run, holding, refusal, says
from tests.lab.rig.runs import Workload


@pytest.fixture
def node(driver):
    configure(**SHARES)
    return varied_node()


def runs_on(driver, *options, **start):
    job = gpuclaim_run(*options, work=(), **start)
    done = machine.finish(job.process)
    assert done.returncode == 0, done.stderr
    return driver.labels(job.started().uuids)


def cuda_sees(driver, *devices):
    workload = Workload()
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if devices:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid for device in devices)
    run(*workload.command, env=variables)
    return driver.labels(workload.started().uuids)


def instances():
    return {each["name"]: each for gpu in machine.status() for each in gpu.get("instances", [])}


def test_what_cuda_sees_under_each_generation_of_driver(driver):
    first, second, small = driver.split(2, "1c.3g.20gb", "1c.3g.20gb", "1g.5gb")
    assert cuda_sees(driver) == ["0", "1", "2.0", "2.2", "3"]
    assert cuda_sees(driver, second, first, driver.gpus[0]) == ["2.1", "0"]
    driver.load(version=550)
    assert cuda_sees(driver) == ["2.0"]
    assert cuda_sees(driver, driver.gpus[0], small, first) == ["2.2"]
    assert cuda_sees(driver, driver.gpus[0]) == ["0"]


def test_an_instance_runs_out_of_memory_at_its_own_size(driver):
    (instance,) = driver.split(2, "1g.5gb")
    workload = Workload("hold", "grow=5000")
    workload.grow()
    done = run(*workload.command, env={"CUDA_VISIBLE_DEVICES": instance.uuid}, check=False)
    assert done.stderr == "CUDA_ERROR_OUT_OF_MEMORY: no room for 5000 MiB\n"


@pytest.mark.root
def test_only_a_new_driver_can_limit_a_cgroups_memory(driver):
    (cgroup := machine.WORK / "cgroup").mkdir()
    program = f"""
        import ctypes, pynvml, workload
        open("{cgroup}/cgroup.procs", "w").write(str(os.getpid()))
        pynvml.nvmlInit()
        path = ctypes.create_string_buffer(b"{cgroup}")
        limits = (ctypes.c_uint64 * 3)(ctypes.addressof(path), 0, 1 << 30)
        call = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceSetMemoryLimits_v1
        status = call(pynvml.nvmlDeviceGetHandleByPciBusId("{driver.gpus[0].bus_id}"), limits)
        visible_gpus(False), workload.allocate(100)
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        say(status, free.value >> 20, total.value >> 20)
    """
    options = {"user": None, "env": {"CUDA_VISIBLE_DEVICES": driver.uuids(0)}}
    assert says(program, **options) == [13, 15503, 16384]
    driver.load(version=615)
    assert says(program, **options) == [0, 624, 1024]


def test_status_shows_models_instances_and_shares(node):
    job = gpuclaim_run("--slice", "1g.5gb")
    job.started()
    gpus = machine.status()
    assert [gpu["index"] for gpu in gpus] == list(range(6))
    assert [gpu["short_model"] for gpu in gpus] == 2 * ["v100"] + 4 * ["a100"]
    assert (gpus[4]["state"], gpus[4]["intruders"]) == ("unavailable", [])
    assert (gpus[5]["shares"], gpus[5]["free_shares"]) == (3, 3)
    assert {name: (each["slice"], each["state"]) for name, each in instances().items()} == {
        "4.0": ("3g.20gb", "free"),
        "4.2": ("1g.5gb", "claimed"),
        "4.3": ("1g.5gb", "free"),
    }
    wait_for(lambda: node.pids(node.instances[4][1]))
    claimed = instances()["4.2"]
    assert (claimed["memory_total_mib"], claimed["memory_used_mib"]) == (4864, 311)
    assert (claimed["utilization_percent"], claimed["idle_seconds"]) == (None, None)

    rows = [line.split() for line in run("gpuclaim", "status").stdout.splitlines()]
    assert ["4.0", "3g.20gb", "0.0/20G", "?", "free"] in [row[:5] for row in rows]
    metrics = run("gpuclaim", "status", "--prometheus").stdout
    assert 'gpuclaim_slice_state{index="4.2",state="claimed"' in metrics


def test_each_request_gets_its_own_kind(node):
    assert runs_on(node, "-n", "4") == ["0", "1", "2", "3"]
    assert runs_on(node, "--slice", "3G.20GB") == ["4.0"]
    assert runs_on(node, "--include", "4.3") == ["4.3"]
    assert runs_on(node, "--share") == ["5"]
    assert runs_on(node, "--model", "h100|a100") == ["2"]
    assert runs_on(node, "--model", "sxm4", "--exclude", "0-2") == ["3"]
    assert "GPU 4.0: it is a 3g.20gb slice. GPU 4.2" in refusal("5")
    assert "GPU 5: it is set aside for shares" in refusal("5")
    assert "can never be met here: 1 2g.10gb slice needed" in refusal("slice='2g.10gb'")
    assert "only one MIG instance" in refusal("2, slice='1g.5gb'")
    assert "slice: 'small' is not a MIG profile" in refusal("slice='small'")


@pytest.mark.parametrize("placeholder", ["driver", "pycuda"])
def test_a_claim_has_a_context_in_its_instance_and_a_waiter_gets_it_next(node, placeholder):
    arguments = f"slice='1g.5gb', placeholder={placeholder!r}"
    first, second = holding(arguments), holding(arguments, user=BOB)
    assert [node.pids(each) for each in node.instances[4]] == [[], [first.pid], [second.pid]]
    waiter = gpuclaim_run("--slice", "1g.5gb", "--wait", "forever")
    wait_for(lambda: any(machine.USER_STATE.glob("queue/MIG-*")))
    second.end()
    assert node.labels(waiter.started().uuids) == ["4.3"]


def test_a_claim_inside_an_instance_gets_that_instance(node):
    assert runs_on(node, "--slice", "3g.20gb", "gpuclaim", "run") == ["4.0"]
    inherited = {"CUDA_VISIBLE_DEVICES": node.instances[4][2].uuid}
    assert runs_on(node, env=inherited) == ["4.3"]
    assert gets(env=inherited) == [4]
    assert says("from gpuclaim import placement; say(placement.plan().gpu)", env=inherited) == 0


def test_only_a_container_makes_a_lone_instance_serve_a_plain_request(driver):
    driver = Driver(uniform_node(1, **A100))
    driver.split(0, "1g.5gb")
    assert "GPU 0.0: it is a 1g.5gb slice" in refusal()
    driver.change(0, no_totals=True)
    assert runs_on(driver) == ["0.0"]


def test_neighbours_in_one_gpu_instance_do_not_make_each_other_busy(driver):
    first, _ = driver.split(2, "1c.3g.20gb", "1c.3g.20gb")
    jobs = [gpuclaim_run("--slice", "1c.3g.20gb", work=("open", "hold"))]
    jobs[0].started()
    assert instances()["2.1"]["memory_used_mib"] >= 311
    assert runs_on(driver, "--slice", "1c.3g.20gb") == ["2.1"]
    assert driver.pids(first)


def test_an_instance_has_its_gpus_faults_and_its_own(node):
    large, small, _ = node.instances[4]
    node.change_instance(small, ecc_errors=1)
    node.change_instance(large, compute_mode=EXCLUSIVE_PROCESS)
    assert runs_on(node, "--slice", "1g.5gb") == ["4.3"]
    exclusive = gpuclaim_run("--slice", "3g.20gb", work=("open",))
    assert machine.finish(exclusive.process).returncode == 0

    assert "name its GPU, 4" in run("gpuclaim", "drain", "4.3", "--reason=x", check=False).stderr
    run("gpuclaim", "drain", "4", "--reason", "fan")
    node.split(4, "2g.10gb")
    assert instances()["4.0"]["reason"].endswith(": fan")
    node.change(4, error=GPU_IS_LOST)
    assert instances() == {}


def test_an_instance_that_is_remade_under_a_claim(node):
    job = gpuclaim_run("--slice", "3g.20gb", "--holder", "none")
    job.started()
    node.split(4, "3g.20gb")
    assert instances()["4.0"]["state"] == "claimed"
    node.split(4, "2g.10gb")
    assert instances()["4.0"]["state"] == "free"
    job.let_go()
    assert machine.finish(job.process).returncode == 0


def test_an_old_drivers_uuids_keep_its_instances_out_of_the_ledger(node):
    node.change_instance(node.instances[4][0], nvml_uuid=f"MIG-{node.gpus[4].uuid[:20]}/1/0")
    assert "update the driver to 470.42" in refusal("slice='3g.20gb'")


def test_the_doctor_tries_instances_and_shared_gpus(node):
    done = run("gpuclaim", "doctor", "--scheduler=local", "--hardware", "--json", user=ALICE)
    findings = json.loads(done.stdout)["findings"]
    assert {each["level"] for each in findings} == {"ok"}
    tried = [each["message"].split()[1] for each in findings if each["check"] == "cuda"]
    assert tried == ["0:", "1:", "2:", "3:", "4.0:", "4.2:", "4.3:", "5:"]


def test_shares_are_counted_and_waited_for(node):
    sharers = [holding("share=True", user=user) for user in (ALICE, BOB, ALICE)]
    assert [each.indices for each in sharers] == 3 * [[5]]
    assert "1 share needed, 0 available" in refusal("share=True")
    waiter = Program(
        "with gpuclaim.claim(share=True, wait=True): say(os.environ['GPUCLAIM_SHARE_MIB'])"
    )
    wait_for(lambda: any(machine.USER_STATE.glob("queue/GPU-*")))
    sharers[1].end()
    assert waiter.hear() == str((40960 - 480) // 3)


def test_a_claim_inside_a_share_gets_its_gpu_and_keeps_its_size(node):
    holding("share=True", user=BOB)
    job = gpuclaim_run("--share", "gpuclaim", "run", work=())
    assert node.labels(job.started().uuids) == ["5"]
    assert job.started().environment["GPUCLAIM_SHARE_MIB"] == str((40960 - 480) // 3)


def test_a_command_over_its_share_is_told_and_can_be_ended(driver):
    Driver(uniform_node(1, total_mib=2480))
    configure(shared_gpus=[0], shares_per_gpu=2, kill_over_share=True)
    with (errors := machine.WORK / "errors").open("a") as file:
        errors.chmod(0o666)
        job = gpuclaim_run("--share", work=("hold", "grow=900"), stderr=file)
    job.grow()
    assert machine.finish(job.process).returncode == -9
    assert "more than its share of 1000 MiB. It is being ended" in errors.read_text()


def test_a_command_does_not_write_over_its_warning(driver):
    Driver(uniform_node(1, total_mib=2480))
    configure(shared_gpus=[0], shares_per_gpu=2)
    job = Workload("hold", "grow=900")
    then_write = ("sh", "-c", '"$@"; seq 100 >&2', "-")
    with (errors := machine.WORK / "errors").open("w") as file:
        process = machine.start(
            "gpuclaim", "run", "--share", *then_write, *job.command, stderr=file
        )
    job.grow()
    machine.wait_for(errors.read_text)
    job.let_go()
    machine.finish(process)
    assert errors.read_text().startswith("gpuclaim: this job uses 1200 MiB")
    assert errors.read_text().endswith("99\n100\n")
