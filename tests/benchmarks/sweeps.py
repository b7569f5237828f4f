"""How well a sweep fills its GPUs, and what a large one costs to plan and to resume."""

import os
import random
import statistics
import time
from pathlib import Path

from gpuclaim.sweep import grid
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.trials import Stage
from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import WORK, run

GPUS, TRIALS, SEEDS = 4, 40, 5
TIMED = 'cd "$GPUCLAIM_TRIAL"; date +%s.%N >began; sleep {seconds}; date +%s.%N >ended'


def cost(*command):
    """The seconds and peak megabytes of a command whose output is thrown away."""
    began = time.perf_counter()
    with open(os.devnull, "w") as nowhere:
        process = machine.start(*command, stdout=nowhere)
    peak = 0
    while process.poll() is None:
        status = machine.text_of(Path(f"/proc/{process.pid}/status"))
        peak = max(peak, int((status.partition("VmHWM:")[2].split() or [0])[0]))
        time.sleep(0.02)
    assert process.returncode == 0, process.stderr.read()
    return f"{time.perf_counter() - began:.1f} s, {peak / 1000:.0f} MB"


def occupancy(spans):
    """The share of the slots in use, from the first start to the last."""
    first, last = min(began for began, _ in spans), max(began for began, _ in spans)
    return sum(min(ended, last) - began for began, ended in spans) / (GPUS * (last - first))


def round_robin(lengths):
    """Worked out, not run: trial i waits for slot i mod 4, with no overhead at all."""
    spans, free_at = [], [0.0] * GPUS
    for number, length in enumerate(lengths):
        spans.append((free_at[number % GPUS], free_at[number % GPUS] + length))
        free_at[number % GPUS] += length
    return spans


def swept(lengths, out):
    seconds = ",".join(map(str, lengths))
    run("gpuclaim", "sweep", "--out", out, "-p", f"seconds={seconds}", "sh", "-c", TIMED)
    trials = (WORK / out / "trials").iterdir()
    return [[float((trial / end).read_text()) for end in ("began", "ended")] for trial in trials]


def measure(options):
    Driver(uniform_node(GPUS))
    shares = {"gpuclaim": [], "fixed round-robin": []}
    for seed in range(SEEDS):  # How well round-robin does is a matter of luck.
        choose = random.Random(seed)
        lengths = [round(choose.uniform(1, 5), 3) for _ in range(TRIALS)]
        shares["gpuclaim"].append(occupancy(swept(lengths, f"timed-{seed}")))
        shares["fixed round-robin"].append(occupancy(round_robin(lengths)))
    print(f"{TRIALS} trials of 1 to 5 s on {GPUS} GPUs: slots occupied while work is waiting")
    for name, found in shares.items():
        print(f"  {name:18} {statistics.median(found):.1%} ({min(found):.1%} to {max(found):.1%})")

    parameters = {name: [str(n) for n in range(10)] for name in "abcde"}
    large = [
        "gpuclaim",
        "sweep",
        "--out",
        "large",
        *(f"-p{k}={','.join(v)}" for k, v in parameters.items()),
    ]
    print(f"Listing 100,000 trials: {cost(*large, '--dry-run', 'true')}")
    folder, trials = SweepFolder(WORK / "large"), grid.parse(["true"], parameters, 1)
    folder.prepare(Stage(trials))
    for name in list(trials.names())[1:]:
        os.mkdir(f"{folder.path}/trials/{name}")
        folder.update(name, {"status": "succeeded"})
    print(f"Resuming them with one left to run, on tmpfs: {cost(*large, 'true')}")
