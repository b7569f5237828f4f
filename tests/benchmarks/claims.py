"""Times users' claims, beside safe-gpu, with 300 ms for each context."""

import time

from gpuclaim.claims.policies import best_group
from tests.benchmarks.hooks import median_ms
from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import BIN, run
from tests.lab.rig.programs import Program, holding, wait_until_queued, with_nvidia_smi
from tests.unit.test_topology import v100_score

# Both have pycuda imported before the clock starts, and use it for the placeholder.
RACER = """
import time, pycuda.driver
from safe_gpu import safe_gpu
say(None)
input()
{}
say(time.monotonic())
input()
"""
CLAIMS = {
    "safe-gpu": "safe_gpu.claim_gpus(1, safe_gpu.PyCudaPlaceholder())",
    "gpuclaim": "gpuclaim.claim(1, placeholder='pycuda')",
}


def eight_at_once(claim):
    racers = [Program(RACER.format(claim), env=with_nvidia_smi()) for _ in range(8)]
    for racer in racers:
        racer.hear()
    began = time.monotonic()
    for racer in racers:
        racer.go_on()
    taken = max(racer.hear() for racer in racers) - began
    for racer in racers:
        racer.end()
    return taken


def hand_over():
    owner = holding("8, placeholder=None")
    waiter = Program(
        "import time; gpuclaim.claim(wait=True, placeholder=None); say(time.monotonic())"
    )
    wait_until_queued(waiter.pid)
    time.sleep(0.3)
    released = time.monotonic()
    owner.end()
    return waiter.hear() - released


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def measure(options):
    Driver(uniform_node(8, context_ms=300))
    seconds = {name: [] for name in CLAIMS}
    for _ in range(rounds := options.rounds // 4):
        for name, claim in CLAIMS.items():
            seconds[name].append(eight_at_once(claim))
    theirs, ours = map(median_ms, seconds.values())
    print(f"Eight claims at once, median of {rounds}, turn about")
    print(f"  safe-gpu {theirs:.0f} ms, gpuclaim {ours:.0f} ms  {theirs / ours:.1f}x sooner")

    machine.reset()
    delays = [hand_over() for _ in range(options.rounds)]
    median, most = median_ms(delays), 1000 * max(delays)
    print(f"From kill -9 to a waiter's grant: median {median:.0f} ms, most {most:.0f} ms")

    scores = [[v100_score(one, other) for other in range(16)] for one in range(16)]
    slowest = max(
        median_ms([timed(best_group, scores, size) for _ in range(5)]) for size in range(1, 16)
    )
    print(f"Topology choice among 16 GPUs, slowest size: {slowest:.1f} ms")

    program = (
        "import time; t = time.perf_counter(); import gpuclaim; print(time.perf_counter() - t)"
    )
    imports = [float(run(BIN / "python", "-c", program).stdout) for _ in range(options.rounds)]
    print(f"import gpuclaim: {median_ms(imports):.1f} ms")
