"""gpuclaim.claim() on a machine with no scheduler."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, GPU_IS_LOST, Driver, mixed_node, v100_mesh
from tests.lab.rig.helpers import without_package
from tests.lab.rig.machine import ALICE, BOB, USER_STATE, configure, run, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    holding,
    queue,
    refusal,
    says,
    wait_until_queued,
)
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.usefixtures("driver")


def test_a_claim_shows_cuda_its_gpus_and_gives_them_back(driver):
    outsider(driver, 0)
    program = Program("""
        before = dict(os.environ)
        with gpuclaim.claim(2) as claim:
            say(claim.indices, claim.uuids, visible_gpus(False))
            input()
        say(before == os.environ)
        input()
    """)
    indices, uuids, seen = program.hear()
    assert indices == driver.indices(seen) == [1, 2]
    assert ",".join(uuids) == driver.uuids(1, 2)
    assert driver.pids(1) == driver.pids(2) == [program.pid]
    (claim,) = machine.status()[1]["claims"]
    assert (claim["pid"], claim["user"], claim["command"]) == (program.pid, ALICE, "train.py")
    assert "no claim, but in use by" in run("gpuclaim", "status").stdout

    program.go_on()
    assert program.hear() is True
    assert machine.states() == ["busy", "free", "free", "free"]


def test_importing_starts_nothing():
    loaded, maps = says("""
        ours = [name for name in sys.modules if name.startswith(("gpuclaim.", "pynvml"))]
        gpuclaim.claim
        say(ours, open("/proc/self/maps").read())
    """)
    assert loaded == []
    assert "libcuda" not in maps
    assert "libnvidia" not in maps


def test_simultaneous_users_with_closed_umasks_get_different_gpus():
    users = [ALICE, BOB] * 2
    programs = [claimant("placeholder=None", user=user, umask=0o077) for user in users]
    assert sorted(program.hear() for program in programs) == [[0], [1], [2], [3]]
    message = refusal(user=machine.CAROL, umask=0o077)
    assert message.startswith("NotEnoughGpusError: 1 GPU needed, 0 available. GPU 0: claimed by")
    for program, user in zip(programs, users, strict=True):
        assert f"pid {program.pid} (train.py, {user})" in message


def test_no_existing_file_is_opened_in_a_way_that_protected_regular_refuses():
    holding(user=BOB)
    opened = says("""
        opened = []
        sys.addaudithook(lambda event, details: event == "open" and opened.append(details))
        gpuclaim.claim(1)
        say([(str(path), flags) for path, _, flags in opened if "/tmp/gpuclaim" in str(path)])
    """)
    assert f"{USER_STATE}/lock" in dict(opened)
    assert [path for path, flags in opened if flags & os.O_CREAT and not flags & os.O_EXCL] == []


def test_a_claim_ends_with_its_last_process():
    program = Program("""
        gpuclaim.claim(4, placeholder=None)
        if child := os.fork():
            say(child)
        input()
    """)
    child = program.hear()
    machine.kill(program.pid)
    assert "claimed by" in refusal(user=BOB)
    machine.kill(child)
    assert gets("4", user=BOB) == [0, 1, 2, 3]


def test_a_forked_child_that_leaves_the_block_releases_nothing():
    program = Program("""
        with gpuclaim.claim(4, placeholder=None):
            if os.fork():
                say(os.wait()[1])
                input()
    """)
    assert program.hear() == 0
    assert machine.states() == ["claimed"] * 4


def test_one_claim_at_a_time_from_any_thread():
    same, other, afterwards = says("""
        from concurrent.futures import ThreadPoolExecutor
        with gpuclaim.claim(1):
            same = failure(gpuclaim.claim, 1)
            other = ThreadPoolExecutor().submit(failure, gpuclaim.claim, 1).result()
        say(same, other, gpuclaim.claim(1).indices)
    """)
    assert same == other
    assert same.startswith("RequestError: this process already has a claim")
    assert afterwards == [0]


def test_cuda_that_has_started_is_not_moved():
    assert "CUDA has already started" in says("visible_gpus(False); say(failure(gpuclaim.claim))")


def test_after_a_release_only_the_same_gpus_can_be_claimed():
    program = Program("""
        gpuclaim.claim(1).release()
        say(failure(gpuclaim.claim, 2))
        input()
        say(failure(gpuclaim.claim, 1))
    """)
    assert "it can only claim GPU-" in program.hear()
    assert holding().indices == [0]
    program.go_on()
    assert "GPU 1: CUDA has already started in this process without it" in program.hear()


@pytest.mark.parametrize(
    ("visible", "order", "expected"),
    [
        ("3,1", "PCI_BUS_ID", [3, 1]),
        ("0,1", "FASTEST_FIRST", [2, 3]),
        ("1,nonsense,2", "PCI_BUS_ID", [1]),
        ("{2},{0:.9}", "FASTEST_FIRST", [2, 0]),
        ("", "PCI_BUS_ID", []),
        ("-1", "FASTEST_FIRST", []),
        ("1,1", "FASTEST_FIRST", []),
    ],
)
def test_an_inherited_list_is_only_narrowed(driver, visible, order, expected):
    value = visible.format(*(gpu.uuid for gpu in driver.gpus))
    env = {"CUDA_VISIBLE_DEVICES": value, "CUDA_DEVICE_ORDER": order}
    assert driver.indices(says("say(visible_gpus(False))", env=env)) == expected
    assert gets(len(expected), env=env) == expected
    assert f"allowed by CUDA_VISIBLE_DEVICES='{value}'" in refusal(len(expected) + 1, env=env)


def test_a_lost_gpu_does_not_shift_the_claim(driver):
    driver.change(1, error=GPU_IS_LOST)
    assert driver.indices(says("gpuclaim.claim(2); say(visible_gpus(False))")) == [0, 2]


def test_filters(driver):
    assert gets("2, min_memory='20G'") == gets("2, model='a100'") == [2, 3]
    assert gets(f"1, include=[1, 3], exclude={driver.uuids(1)!r}") == [3]
    assert gets("2, include='3,0'") == [3, 0]
    driver.change(2, graphics_pid=1, graphics_mib=30_000)
    assert "GPU 2: only 10.2 GiB is free" in refusal("2, min_memory='20G'")
    assert gets("3, policy='memory'") == [3, 0, 1]
    configure(exclude=[0])
    assert gets() == [1]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [("5", "5 GPUs needed, 4 available"), ("3, min_memory='20G'", "GPU 0: it has only 15.5 GiB")],
)
def test_a_request_that_can_never_be_met_does_not_wait(arguments, reason):
    message = refusal(f"{arguments}, wait=True")
    assert "can never be met" in message
    assert reason in message


def test_topology_gives_four_pairs_two_links_each():
    Driver(v100_mesh())
    pairs = [holding("2, policy='topology'").indices for _ in range(4)]
    assert sorted(pairs) == [[0, 3], [1, 2], [4, 7], [5, 6]]


@pytest.mark.parametrize(
    ("policy", "node", "expected"),
    [("topology", v100_mesh, [0, 3]), ("memory", mixed_node, [2, 3])],
)
def test_the_hooks_follow_the_sites_policy(cell, policy, node, expected):
    driver = Driver(node())
    configure(policy=policy)
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == expected


def waiter(arguments, **options):
    program = claimant(f"{arguments}, wait='1h'", **options)
    wait_until_queued(program.pid)
    return program


def test_a_large_request_is_not_starved():
    first = holding("2")
    large = waiter("4", user=BOB)
    assert f"kept for pid {large.pid} (train.py, {BOB}), which has waited longer" in refusal()
    small = waiter("1")
    assert [(w["pid"], w["count"]) for w in queue()] == [(large.pid, 4), (small.pid, 1)]
    assert "4 of 0,1,2,3" in run("gpuclaim", "status").stdout
    wait_for(
        lambda: (
            f"waiting: 4 GPUs needed, 2 available. GPU 0: claimed by pid {first.pid}"
            in large.errors
        )
    )

    first.end()
    assert large.hear() == [0, 1, 2, 3]
    large.go_on()
    assert small.hear() == [0]
    assert queue() == []


def test_a_waiter_blocks_only_what_it_could_use_and_not_while_stopped():
    holding("1, include=2")
    picky = waiter("2, model='A100'")
    assert gets("2") == [0, 1]
    assert "kept for" in refusal("3")
    os.kill(picky.pid, signal.SIGSTOP)
    wait_for(lambda: queue()[0]["stopped"])
    assert gets("3") == [0, 1, 3]


def test_a_waiter_notices_an_outsider_leave(driver):
    pid = outsider(driver, 0)
    program = waiter("4")
    machine.kill(pid)
    assert program.hear() == [0, 1, 2, 3]


def test_a_waiter_that_gives_up_leaves_the_queue():
    holding("4")
    error, queued = says("""
        say(failure(gpuclaim.claim, 1, wait=0.3), os.listdir("/tmp/gpuclaim/queue"))
    """)
    assert "NotEnoughGpusError: gave up after 0s: 1 GPU needed" in error
    assert queued == []


def test_ctrl_c_in_the_queue_leaks_nothing():
    first = holding("4")
    program = Program("""
        try:
            gpuclaim.claim(1, wait=True)
        except KeyboardInterrupt:
            say(os.listdir("/tmp/gpuclaim/queue"), open("/proc/thread-self/children").read())
        input()
        say(gpuclaim.claim(4).indices)
    """)
    wait_until_queued(program.pid)
    os.kill(program.pid, signal.SIGINT)
    assert program.hear() == [[], ""]
    first.end()
    program.go_on()
    assert program.hear() == [0, 1, 2, 3]


def test_sharing_takes_the_least_loaded_but_never_an_unwilling_claims_gpu(driver):
    holding("1, include=3")
    driver.change(2, unlisted_mib=30_000)
    assert holding("1, share=True", user=BOB).indices == [0]
    assert gets("2, share=True") == [1, 0]
    assert gets("3, share=True") == [1, 0, 2]
    assert "GPU 3: claimed by" in refusal("4, share=True")
    assert "GPU 0: claimed by" in refusal("2")
    driver.change(0, compute_mode=EXCLUSIVE_PROCESS)
    assert gets("2, share=True") == [1, 2]


@pytest.mark.parametrize("placeholder", ["'driver'", "'pycuda'"])
def test_the_placeholder_holds_an_exclusive_gpu_for_its_own_process(driver, placeholder):
    driver.change(0, compute_mode=EXCLUSIVE_PROCESS)
    program = Program(f"""
        with gpuclaim.claim(1, placeholder={placeholder}):
            say(None)
            input()
        say(None)
        input()
        with gpuclaim.claim(1, placeholder={placeholder}):
            say(visible_gpus(True))
    """)
    program.hear()
    assert driver.pids(0) == [program.pid]
    program.go_on()
    program.hear()
    assert driver.pids(0) == []
    program.go_on()
    assert driver.indices(program.hear()) == [0]


def test_releasing_a_pycuda_placeholder_leaves_no_context_current():
    current = says("""
        import ctypes
        gpuclaim.claim(2, placeholder="pycuda").release()
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        say(context.value)
    """)
    assert current is None


def test_the_tensorflow_placeholder_turns_memory_growth_on_before_it_starts_tensorflow():
    """TensorFlow cannot run on the simulated driver, so a mock takes down the calls."""
    calls = says("""
        from unittest import mock
        tensorflow = sys.modules["tensorflow"] = mock.MagicMock()
        tensorflow.config.list_physical_devices.return_value = ["first", "second"]
        gpuclaim.claim(2, placeholder="tensorflow")
        say([str(call) for call in tensorflow.mock_calls])
    """)
    assert calls[1:4] == [
        "call.config.experimental.set_memory_growth('first', True)",
        "call.config.experimental.set_memory_growth('second', True)",
        "call.device('/GPU:0')",
    ]


def test_a_function_as_the_placeholder():
    assert says("say(gpuclaim.claim(2, placeholder=lambda n: -n).placeholders)") == [0, -1]


def failed_claim(placeholder):
    """Returns the error of a claim whose placeholder fails, after checking that nothing is left."""
    error, claims, visible = says(f"""
        error = failure(gpuclaim.claim, 2, placeholder={placeholder})
        say(error, os.listdir("/tmp/gpuclaim/claims"), os.environ.get("CUDA_VISIBLE_DEVICES"))
    """)
    assert claims == []
    assert visible is None
    return error


@pytest.mark.parametrize("package", ["pycuda", "torch", "cupy", "tensorflow"])
def test_a_placeholder_whose_package_is_missing_leaves_no_claim(package):
    with without_package(package):
        assert f"No module named {package!r}" in failed_claim(repr(package))


def test_a_placeholder_that_raises_leaves_no_claim():
    assert "ZeroDivisionError" in failed_claim("lambda n: 1 / 0")


def test_without_a_driver_the_answer_is_an_error_and_not_the_cpu(driver):
    driver.uninstall()
    assert refusal().startswith("DriverError: libnvidia-ml.so.1 is missing")
    assert says("gpuclaim.claim(0); say(os.environ['CUDA_VISIBLE_DEVICES'])") == ""


@pytest.mark.root
def test_other_users_files_are_not_believed(driver):
    victim = holding("1, placeholder=None")
    (record,) = machine.claim_files(USER_STATE)
    victims_id, start = record.name.partition("@")[2], int(machine.stat_fields(victim.pid)[19])
    forger = Program(
        f"""
        import fcntl
        os.chdir("/tmp/gpuclaim/claims")
        mine = f"local-{{os.getuid()}}"
        open("{driver.uuids(1)}@{victims_id}", "w").close()
        open("{driver.uuids(1)}@" + mine + ".a-{victim.pid}-{start}", "w").write("[" * 99999)
        open("holder@" + mine + ".a-{victim.pid}-{start}", "w").write("{victim.pid} {start}")
        os.mkfifo("{driver.uuids(2)}@" + mine + ".b-1-1")
        os.symlink("/dev/zero", "{driver.uuids(2)}@" + mine + ".c-1-1")
        loud = open("{driver.uuids(3)}@" + mine + ".d-1-1", "w")
        lies = dict(user="root", label="\\x1b[2J")
        json.dump(dict(version=1, created=1, uuids=["{driver.uuids(3)}"], **lies), loud)
        loud.flush()
        fcntl.lockf(loud, fcntl.LOCK_EX)
        say(None)
        input()
        """,
        user=BOB,
    )
    forger.hear()
    assert gets("2", user=None) == [1, 2]
    assert machine.alive(victim.pid)
    assert r"GPU 3: claimed by pid 1 (\x1b[2J, bob)" in refusal("3")


@pytest.mark.root
def test_a_folder_that_another_user_closed_is_named():
    run("mkdir", USER_STATE, user=BOB)
    assert "must be drwxrwxrwt for users to share it; ask bob or root" in refusal()
    assert gets(user=BOB) == gets() == [0]
