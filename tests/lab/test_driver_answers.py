"""What real drivers answer: odd figures, desktops, pending changes and NVSwitch boards."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import (
    EXCLUSIVE_PROCESS,
    FABRIC_COMPLETED,
    FABRIC_IN_PROGRESS,
    FABRIC_NOT_STARTED,
    GPU_IS_LOST,
    NVSWITCH,
    PROHIBITED,
    UNKNOWN_ERROR,
    Driver,
    jetson,
    uniform_node,
)
from tests.lab.rig.machine import ALICE, BIN, BOB, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import gets, gpuclaim_run, holding, refusal
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.usefixtures("driver")
NOT_UTF8 = b"\xf8\xa1\xb2".decode(errors="surrogateescape")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"error": GPU_IS_LOST}, "fallen off the bus; reset it"),
        ({"error": UNKNOWN_ERROR}, "the driver fails on it (Unknown Error); reset it"),
        ({"hangs": True}, "does not answer the driver; look for Xid errors"),
        ({"ecc_errors": 2}, "uncorrected ECC errors (2); reset it"),
        ({"remap_failed": True}, "failed to remap faulty memory; have it replaced"),
        ({"compute_mode": PROHIBITED}, "prohibited; `nvidia-smi -c DEFAULT`"),
        ({"mig": True}, "MIG mode, but has no instances"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_unhealthy_gpu_has_its_cause_and_remedy(driver, fault, reason):
    driver.change(0, **fault)
    (unhealthy,) = (gpu for gpu in machine.status() if gpu["state"] != "free")
    assert unhealthy["state"] == "unavailable"
    assert reason in unhealthy["reason"]


# Figures that cannot be read


def test_a_name_that_is_not_utf8_costs_only_the_name(driver):
    driver.change(0, model=NOT_UTF8)
    gpu = machine.status()[0]
    assert (gpu["state"], gpu["model"], gpu["memory_total_mib"]) == ("free", None, 16384)
    assert gpu["warnings"][0].startswith("its name cannot be read (UnicodeDecodeError: ")
    assert gets() == [0]


def test_unknown_models_are_not_taken_for_one_model(driver):
    for index in range(4):
        driver.change(index, model=NOT_UTF8)
    assert gets("2", env={"CUDA_VISIBLE_DEVICES": "0,1"}) == [2, 3]  # CUDA's fastest two


@pytest.mark.parametrize(
    "call",
    [
        "GetName",
        "GetMinorNumber",
        "GetPciInfo",
        "GetMemoryInfo",
        "GetUtilizationRates",
        "GetComputeRunningProcesses",
        "GetGraphicsRunningProcesses",
        "GetDisplayActive",
        "GetPersistenceMode",
        "GetRetiredPagesPendingStatus",
        "GetGpuFabricInfo",
    ],
)
def test_an_error_on_one_figure_leaves_the_gpu_in_service(call):
    Driver(uniform_node(1, failing_call=call, call_error=UNKNOWN_ERROR))
    (gpu,) = machine.status()
    (warning,) = gpu["warnings"]
    assert gpu["state"] == "free"
    assert warning.endswith("cannot be read (NVMLError_Unknown: Unknown Error)")


def test_a_gpu_that_is_lost_while_a_figure_is_read_is_lost(driver):
    driver.change(0, failing_call="GetUtilizationRates", call_error=GPU_IS_LOST)
    assert "fallen off the bus" in machine.status()[0]["reason"]


def test_an_exception_is_named_and_not_taken_for_a_hang():
    Driver(uniform_node(2)).change(0, nvml_uuid=NOT_UTF8)
    broken, sound = machine.status()
    assert broken["reason"].startswith("gpuclaim failed to read it (UnicodeDecodeError: ")
    assert "reboot" not in broken["reason"]
    assert sound["state"] == "free"


def test_a_pynvml_that_cannot_be_imported_is_named(cell):
    configure(wait=0, max_rounds=1)
    (module,) = BIN.parent.glob("lib/*/site-packages/pynvml.py")
    (WORK / "broken.py").write_text("import absent_module\n")
    with machine.mounted("--bind", WORK / "broken.py", module):
        complaints = [run("gpuclaim", "status", check=False).stderr]
        complaints += [cell.submit("-l", "gpu=1").wait_until_refused()]
    for complaint in complaints:
        assert "the GPU probe failed: ModuleNotFoundError: No module named 'absent_mod" in complaint


def test_a_gpu_with_no_bus_id_is_claimed_held_and_sampled():
    driver = Driver(jetson())
    (gpu,) = machine.status()
    assert (gpu["state"], gpu["bus_id"], gpu["uuid"]) == ("free", None, driver.uuids(0))
    assert gets("1, policy='topology'") == [0]

    gpuclaim_run().started()
    wait_for(lambda: driver.pids(0) == machine.holders() != [])
    wait_for(lambda: machine.status()[0]["idle_seconds"] is not None)
    assert "GPU 0: claimed by" in refusal(user=BOB)


def test_one_missing_bus_id_among_several_sends_no_job_astray(driver):
    driver.change(0, failing_call="GetPciInfo")  # It keeps NVML's place, which is not its own.
    for _ in driver.gpus:
        report = gpuclaim_run().started()
        assert driver.uuids(*driver.indices(report.bus_ids)) == report.environment["GPUCLAIM_UUIDS"]


def test_a_gpu_with_no_bus_id_is_withheld_if_one_is_excluded_by_bus_id():
    driver = Driver(uniform_node(2))
    driver.change(0, failing_call="GetPciInfo")
    configure(exclude=[driver.gpus[0].bus_id])
    assert machine.states() == ["unavailable", "free"]


def test_without_a_bus_id_the_placeholder_checks_the_uuid():
    Driver(jetson()).change(0, cuda_uuid="GPU-00000000-0000-0000-0000-000000000000")
    assert "CUDA's device 0 is GPU-00000000-0000-0000-0000-000000000000, not GPU-" in refusal()


# Desktops


def daemon(driver, name="gnome-remote-desktop-daemon", draws=True):
    """Starts a program with a context on GPU 0, and returns its pid."""
    shutil.copy(Path(BIN / "python").resolve(), WORK / name)
    work = Workload("open", "hold")
    variables = {"PYTHONHOME": sys.base_prefix, "CUDA_VISIBLE_DEVICES": driver.uuids(0)}
    machine.start(WORK / name, *work.command[2:], user=BOB, env=variables)
    pid = work.started().pid
    if draws:
        driver.change(0, graphics_pid=pid, graphics_mib=100, display=True)
    return pid


def test_a_desktop_daemon_is_listed_but_makes_no_gpu_busy(driver):
    pid = daemon(driver)
    gpu = machine.status()[0]
    assert gpu["state"] == "free"
    assert [process["pid"] for process in gpu["processes"]] == [pid]
    assert gets() == [0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({"context_mib": 4000}, {}, id="large"),
        pytest.param({}, {"no_memory_figures": True}, id="of unknown size"),
        pytest.param({}, {"compute_mode": EXCLUSIVE_PROCESS}, id="in exclusive mode"),
    ],
)
def test_a_process_that_also_draws_can_still_make_a_gpu_busy(driver, before, after):
    driver.change(0, **before)
    pid = daemon(driver, "simulator")
    driver.change(0, **after)
    assert machine.status()[0]["reason"] == f"in use by pid {pid} (simulator, {BOB})"


def test_a_site_names_other_programs_to_ignore(driver):
    driver.change(0, context_mib=4000)
    daemon(driver, "a-long-name-of-a-streamer", draws=False)
    assert machine.states()[0] == "busy"
    configure(ignore_processes=["/opt/stream/a-long-name-of-a-streamer"])
    assert machine.states()[0] == "free"
    nested = gpuclaim_run("--include", "0")
    assert gets(env=nested.started().environment) == [0]


@pytest.mark.parametrize("scheduler", ["cell", "cluster"])
def test_a_job_gets_a_desktops_gpu_with_no_complaint(request, driver, scheduler):
    system = request.getfixturevalue(scheduler)
    daemon(driver)
    job = system.submit("-l", "gpu=1") if scheduler == "cell" else system.start().submit("-G1")
    assert driver.indices(job.finish().bus_ids) == [0]
    assert job.output == ""
    assert "left on" not in text_of(LOG)


def test_a_holder_does_not_step_aside_for_a_desktop(driver):
    configure(holder_steps_aside=True)
    pid = daemon(driver)
    # The holder looks at GPU 0 before GPU 1, where the work arrives.
    work = Workload("open", "hold")
    gate = 'until [ -e start ]; do sleep 0.05; done; CUDA_VISIBLE_DEVICES=1 exec "$@"'
    machine.start("gpuclaim", "run", "-n2", "--", "sh", "-c", gate, "sh", *work.command, user=ALICE)
    (holder,) = wait_for(lambda: driver.pids(1))
    (WORK / "start").touch()
    wait_for(lambda: driver.pids(1) == [work.started().pid])
    assert driver.pids(0) == sorted([pid, holder])


def test_a_gpu_that_runs_flat_out_with_no_listed_process_is_picked_last(cell, driver):
    driver.change(0, utilization=100)
    assert driver.indices(cell.submit("-l", "gpu=3").finish().bus_ids) == [1, 2, 3]
    assert driver.indices(cell.submit("-l", "gpu=4").finish().bus_ids) == [0, 1, 2, 3]
    assert "so it is picked last" in run("gpuclaim", "status").stdout.splitlines()[1]


# Pending changes, and the fabric


@pytest.mark.parametrize(
    ("state", "warning"),
    [
        (
            {"mig_change_pending": True},
            "will enter MIG mode at its next reset; `nvidia-smi -mig 0`",
        ),
        ({"retirement_pending": True}, "a page of its memory is waiting to be retired; reset it"),
        ({"remap_pending": True}, "a row of its memory is waiting to be remapped; reset it"),
        ({"fabric_state": FABRIC_COMPLETED, "fabric_status": 23}, "failed to join the NVLink"),
    ],
    ids=["mig", "page", "row", "fabric"],
)
def test_what_does_not_stop_work_is_shown_and_the_gpu_serves(driver, state, warning):
    driver.change(0, **state)
    assert warning in run("gpuclaim", "status").stdout.splitlines()[1]
    doctor = run("gpuclaim", "doctor", "--scheduler", "local").stdout
    assert warning.partition(";")[0] in next(x for x in doctor.splitlines() if "warning " in x)
    assert gets() == [0]


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"retirement_pending": True, "double_bit_pages": 1}, "it has had a double-bit error"),
        ({"fabric_state": FABRIC_NOT_STARTED}, "its NVLink fabric has not started; check"),
        ({"fabric_state": FABRIC_IN_PROGRESS}, "its NVLink fabric has not started; check"),
    ],
    ids=["page", "fabric not started", "fabric in progress"],
)
def test_what_would_make_work_fail_keeps_the_gpu_from_jobs(cell, driver, state, reason):
    driver.change(0, **state)
    gpu = machine.status()[0]
    assert gpu["state"] == "unavailable"
    assert reason in gpu["reason"]
    assert driver.indices(cell.submit("-l", "gpu=1", open=True).finish().bus_ids) == [1]


def test_pages_retired_long_ago_and_a_working_fabric_are_no_news(driver):
    driver.change(0, double_bit_pages=3, fabric_state=FABRIC_COMPLETED)
    gpu = machine.status()[0]
    assert (gpu["state"], gpu["warnings"]) == ("free", [])


def test_a_gpu_that_is_about_to_leave_mig_mode_is_still_skipped(driver):
    driver.change(0, mig=True, mig_change_pending=True)
    gpu = machine.status()[0]
    assert gpu["state"] == "unavailable"
    assert gpu["warnings"][0].startswith("it will leave MIG mode")


@pytest.mark.parametrize(
    "board",
    [
        pytest.param({"nvlinks": " ".join([NVSWITCH] * 12)}, id="no address"),
        pytest.param(
            {"nvlinks": " ".join([NVSWITCH] * 12), "failing_call": "RemoteDeviceType"}, id="no type"
        ),
        pytest.param(
            {"nvlinks": "0000:C4:00.0 0000:C5:00.0 " * 5 + "0000:C4:00.0"}, id="addresses"
        ),
    ],
)
def test_on_an_nvswitch_board_a_gpu_with_links_down_is_left_out(board):
    driver = Driver(uniform_node(4, **board))
    driver.change(1, nvlinks=" ".join(board["nvlinks"].split()[:2]))
    assert holding("3, policy='topology'").indices == [0, 2, 3]


def test_links_to_a_lost_gpu_do_not_join_its_neighbours():
    driver = Driver(uniform_node(5))
    bus_ids = [gpu.bus_id for gpu in driver.gpus]
    # Taken for links to a switch, those of GPUs 0 and 1 would outweigh the one between 2 and 3.
    for index in (0, 1):
        driver.change(index, nvlinks=f"{bus_ids[4]} {bus_ids[4]}")
    driver.change(2, nvlinks=bus_ids[3])
    driver.change(3, nvlinks=bus_ids[2])
    driver.change(4, error=GPU_IS_LOST)
    assert gets("2, policy='topology'") == [2, 3]
