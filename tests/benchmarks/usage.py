"""What sampling costs a job's holder and monitor."""

import re
import time
from pathlib import Path

from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import holders, monitors, wait_for

SETTLING, WATCHED = 25, 60


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def private_mib(pid):
    sizes = re.findall(r"Private_\w+: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return sum(map(int, sizes)) / 1024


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
