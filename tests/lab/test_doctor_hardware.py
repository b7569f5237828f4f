"""gpuclaim doctor --hardware"""

import json
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, Driver, jetson
from tests.lab.rig.helpers import assert_no_claim_or_holder, without_package
from tests.lab.rig.machine import ALICE, BOB, USER_STATE, WORK, configure, run, wait_for
from tests.lab.rig.programs import holding, refusal
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.usefixtures("driver")
DOCTOR = ["gpuclaim", "doctor", "--hardware", "--scheduler", "local"]


def examine(**variables):
    done = run(*DOCTOR, "--json", user=ALICE, env=variables, check=False)
    report = json.loads(done.stdout or pytest.fail(done.stderr))
    assert done.returncode == (0 if report["ok"] else 1)
    return report["findings"]


def messages(findings, level):
    assert all(finding["remedy"] for finding in findings if finding["level"] != "ok")
    return [finding["message"] for finding in findings if finding["level"] == level]


def details(findings, check):
    return [f["details"] for f in findings if f["check"] == check and f["details"]]


def test_a_sound_node_passes_with_its_costs_and_is_left_as_it_was(driver):
    driver.change(1, context_mib=420, context_ms=200)
    findings = examine()
    assert messages(findings, "warning") + messages(findings, "fault") == []

    cuda, holders = details(findings, "cuda"), details(findings, "holder")
    assert [view["devices"] for view in cuda] == [
        [{"uuid": gpu.uuid, "bus_id": gpu.bus_id}] for gpu in driver.gpus
    ]
    assert cuda[1]["context_seconds"] >= 0.2
    assert [holder["context_mib"] for holder in holders] == [300, 420, 300, 300]
    assert details(findings, "versions")[0]["driver"] == "580.00.00"
    assert len(details(findings, "driver start")[0]["gpus"]) == 4
    assert_no_claim_or_holder(USER_STATE)
    assert driver.in_use() == []


@pytest.mark.parametrize(
    "lie",
    [{"cuda_bus_id": "0000:01:00.0"}, {"cuda_uuid": f"GPU-{'0' * 32}"}],
    ids=["bus id", "uuid"],
)
def test_cuda_and_nvml_that_disagree_are_a_fault_and_get_no_context(driver, lie):
    driver.change(1, context_ms=3_600_000, **lie)
    (fault,) = messages(examine(), "fault")
    assert fault.startswith("GPU 1: with CUDA_VISIBLE_DEVICES=1, CUDA sees GPU-")
    assert fault.endswith(f"not {driver.uuids(1)} at {driver.gpus[1].bus_id}")


def test_gpus_that_are_not_free_are_named_and_not_touched(driver):
    holding("1, include=0, placeholder=None", user=BOB)
    outsider(driver, 1)
    driver.change(2, ecc_errors=1)
    for index in range(3):
        driver.change(index, context_ms=3_600_000)  # A context there would stall the doctor.
    findings = examine()
    claimed, busy, unhealthy = messages(findings, "warning")
    assert claimed.startswith("GPU 0 was not tried: claimed by")
    assert busy.startswith("GPU 1 was not tried: in use by")
    assert unhealthy.startswith("GPU 2 was not tried: it has uncorrected ECC errors")
    assert [view["gpu"] for view in details(findings, "cuda")] == [3]


def test_the_doctor_claims_the_gpu_that_it_is_trying(driver):
    driver.change(0, context_ms=3_600_000)
    doctor = machine.start(*DOCTOR, user=ALICE)
    wait_for(lambda: machine.find_processes("--with-context"))
    assert f"claimed by pid {doctor.pid} (gpuclaim doctor" in refusal("1, include=0", user=BOB)
    doctor.send_signal(signal.SIGINT)
    machine.finish(doctor)
    assert machine.claim_files(USER_STATE) == []
    wait_for(lambda: not machine.find_processes("--with-context"))


def test_trying_nothing_is_no_success(driver):
    holding("4", user=BOB)
    assert messages(examine(), "fault") == ["no GPU was tried"]
    driver.unload()
    assert "no GPU was tried" in messages(examine(), "fault")


def test_a_holder_that_fails_is_a_fault_with_its_cause():
    Driver(jetson())
    configure(holder="torch", deadline=4)
    with without_package("torch"):
        faults = messages(examine(), "fault")
    assert "the holder failed: torch made no context" in faults[-1]


def test_a_holder_that_fails_is_a_fault_even_if_the_driver_lists_it():
    """PyTorch opens a GPU before it finds that it has no kernels for it."""
    Driver(jetson())
    configure(holder="torch")
    (WORK / "torch.py").write_text(
        "import ctypes\n"
        "def zeros(*_, **__):\n"
        "    cuda = ctypes.CDLL('libcuda.so.1')\n"
        "    cuda.cuInit(0)\n"
        "    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)\n"
        "    raise RuntimeError('no kernel image')\n"
    )
    fault = messages(examine(PYTHONPATH=str(WORK)), "fault")[-1]
    assert fault.startswith("GPU 0: the holder failed: ")
    assert "no kernel image" in fault


def test_a_holder_that_stays_listed_after_its_end_is_a_fault():
    """This back end forks, and its child keeps the context alive under the holder's pid."""
    Driver(jetson())
    configure(holder="torch", deadline=4)
    (WORK / "torch.py").write_text(
        "import ctypes, os, signal\n"
        "def zeros(*_, **__):\n"
        "    cuda = ctypes.CDLL('libcuda.so.1')\n"
        "    cuda.cuInit(0)\n"
        "    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)\n"
        "    if not os.fork():\n"
        "        os.close(1)\n"
        "        signal.pause()\n"
    )
    faults = messages(examine(PYTHONPATH=str(WORK)), "fault")
    assert faults[-1] == "GPU 0: the driver still lists the holder after its end"


@pytest.mark.parametrize(
    ("state", "warning"),
    [
        ({"pid_offset": 1_000_000}, "the driver lists the holder as pid 10"),
        ({"no_process_list": True}, "not tried, as the driver lists no processes"),
        ({"compute_mode": EXCLUSIVE_PROCESS}, "not tried, as it is in exclusive mode"),
    ],
    ids=["container", "no list", "exclusive"],
)
@pytest.mark.variants
def test_what_limits_a_holder_is_a_warning(driver, state, warning):
    driver.change(0, **state)
    findings = examine()
    assert messages(findings, "fault") == []
    assert messages(findings, "warning")[-1].startswith(f"GPU 0: {warning}")


def test_a_driver_that_opens_every_gpu_for_the_holder_is_noticed(driver):
    driver.load(attaches_all=True)
    assert "GPU 0: the holder also keeps GPUs 1,2,3 open" in messages(examine(), "warning")


@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
@pytest.mark.variants
def test_on_a_schedulers_node_the_doctor_says_to_use_a_job_and_that_works(system):
    submit = ["gpuclaim", "submit", "--scheduler", system, "--gpus", "2", "--wait", "--"]
    output = run(*submit, *DOCTOR, user=ALICE).stdout
    assert [line[:23] for line in output.splitlines() if "was listed" in line] == [
        "ok      holder: GPU 0: ",
        "ok      holder: GPU 1: ",
    ]
    outside = run(*DOCTOR, user=ALICE, check=False)
    assert outside.returncode == 1
    assert "Remedy: run it in a job: `gpuclaim submit" in outside.stdout
