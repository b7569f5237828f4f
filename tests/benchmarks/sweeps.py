"""How well a sweep fills its GPUs, and what a large one costs to plan, resume and read."""

import json
import os
import random
import statistics
import time
from pathlib import Path

from gpuclaim.sweep.planning import SweepPlan
from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import WORK, run

# The lab's own environment has no matplotlib.
WITH_PLOTS = CHECKOUT / ".venv/bin/gpuclaim"
GPUS, TRIALS, SEEDS = 4, 40, 5
TIMED = 'cd "$GPUCLAIM_TRIAL"; date +%s.%N >began; sleep {seconds}; date +%s.%N >ended'


def cost(*command, output=os.devnull):
    """The seconds and peak memory of a command."""
    began = time.perf_counter()
    with open(output, "w") as file:
        process = machine.start(*command, stdout=file)
    peak = 0
    while process.poll() is None:
        status = machine.text_of(Path(f"/proc/{process.pid}/status"))
        peak = max(peak, int((status.partition("VmHWM:")[2].split() or [0])[0]))
        time.sleep(0.02)
    assert process.returncode == 0, process.stderr.read()
    return f"{time.perf_counter() - began:.1f} s, {peak / 1024:.0f} MiB"


def finished_sweep(out, parameters, result_of=None):
    """Writes the folder of a sweep that has run, without running it. Returns its first trial's."""
    planned = SweepPlan(["true"], parameters, WORK / out)
    planned.check(workdir=WORK)
    trials, folder = planned.begin()[0], planned.folder
    for number, trial in enumerate(trials):
        folder.update(trial.name, {**trial._asdict(), "status": "succeeded", "exit_status": 0})
        if result_of:
            Path(folder.result_path(trial.name)).write_text(json.dumps(result_of(number)))
    return Path(folder.trial_path(trials.trial(0).name))


def measure_results():
    choose = random.Random(0)
    curve = [choose.random() for _ in range(10_000)]
    shapes = {
        "a curve of 200 kB": (lambda n: {"curve": curve}, [1000]),
        "200 kB of keys that all have": (
            lambda n: {f"step{k}": round(v, 4) for k, v in enumerate(curve)},
            [1000],
        ),
        "200 kB of keys of its own": (
            lambda n: {f"{n}/{k}": round(v, 4) for k, v in enumerate(curve)},
            [1000],
        ),
        "ten keys of its own": (lambda n: {f"{n}/{k}.pt": 0.5 for k in range(10)}, [1000, 10_000]),
    }
    forms = ["", "--csv", "--json", "--mean-over seed", "--html /dev/stdout"]
    for shape, (rest, counts) in shapes.items():
        for count in counts:
            parameters = {"a": range(count // 5), "seed": range(5)}
            finished_sweep(
                "read", parameters, lambda n, rest=rest: {"loss": choose.random(), **rest(n)}
            )
            print(f"`results --sort loss` on {count:,} results, each with {shape}")
            for form in forms:
                command = [WITH_PLOTS, "results", "read", "--sort", "loss", *form.split()]
                spent = cost(*command, output=WORK / "output")
                print(f"  {form or 'table':19} {spent}, {(WORK / 'output').stat().st_size:,} bytes")
            machine.remove(WORK / "read")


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
        lengths = [round(choose.uniform(1, 5), 6) for _ in range(TRIALS)]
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
    machine.remove(finished_sweep("large", parameters))
    print(f"Resuming them with one left to run, on tmpfs: {cost(*large, 'true')}")
    measure_results()
