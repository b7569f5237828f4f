"""What sampling costs a job's holder and monitor, and what a report costs."""

import json
import random
import re
import time
from pathlib import Path

from tests.benchmarks.sweeps import cost
from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import WORK, holders, monitors, wait_for

SETTLING, WATCHED = 25, 60


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def private_mib(pid):
    sizes = re.findall(r"Private_\w+: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return sum(map(int, sizes)) / 1024


def write_history(path, count):
    choose = random.Random(0)
    with path.open("w") as file:
        for job in range(count):
            figures = {"sampled_seconds": 3590.0, "peak_memory_mib": 9000, "energy_joules": 7.2e5}
            gpus = [
                {"uuid": f"GPU-{n:036}", "utilization_percent": choose.randrange(100), **figures}
                for n in range(choose.choice([1, 1, 2, 4]))
            ]
            entry = {"version": 1, "host": "node1", "scheduler": "sge", "job": f"{job}.1"}
            entry.update(user=f"user{job % 200}", start=1.79e9 + job, end=1.79e9 + job + 3600)
            file.write(json.dumps({**entry, "end_is_upper_bound": False, "gpus": gpus}) + "\n")


def measure(options):
    driver, cell = Driver(uniform_node(8)), Cell()
    cell.submit("-l", "gpu=8", script="exec sleep 600")
    wait_for(lambda: len(driver.in_use()) == 8)
    ((holder,), (monitor,)) = holders(), monitors()
    time.sleep(SETTLING)
    before = {pid: cpu_seconds(pid) for pid in (holder, monitor)}
    time.sleep(WATCHED)
    holding, watching = ((cpu_seconds(pid) - then) / WATCHED for pid, then in before.items())
    print(
        f"A job on 8 GPUs, over {WATCHED} s: {holding + watching:.3%} of a core, of which the "
        f"monitor has {watching:.3%}, and {private_mib(monitor):.0f} MiB of its own"
    )
    cell.end_jobs()
    cell.stop()

    write_history(WORK / "history", 1_000_000)
    for by in ("user", "job"):
        taken = cost("gpuclaim", "report", "history", "--by", by, "--csv")
        print(f"A report by {by} on a million lines: {taken}")
