"""Measures how long GPUs stand idle between back-to-back jobs, with 40 s load reports."""

import itertools

from tests.lab.rig import machine
from tests.lab.rig.cell import BARE, Cell, qconf
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import wait_for

JOBS, SECONDS = 4, 45


def gaps(cell):
    job = cell.submit("-l", "gpu=4", "-t", f"1-{JOBS}", extra=[f"seconds={SECONDS}"])
    wait_for(lambda: len(list(job.folder.glob("*.json"))) == JOBS, timeout=3 * JOBS * SECONDS)
    found = [b.began - a.ended for a, b in itertools.pairwise(job.reports())]
    machine.run("qdel", job.id)
    job.wait_until_gone()
    return ", ".join(f"{gap:.1f}" for gap in found)


def measure(options):
    Driver(uniform_node(4))
    cell = Cell(set_up=BARE)
    cell.define_consumables(gpu="JOB")
    print(f"Seconds between {JOBS} jobs of {SECONDS} s that each take the whole node")
    cell.reconfigure(load_report_time="00:00:40")
    print(f"  no gpuclaim       {gaps(cell)}", flush=True)
    cell.reset()
    cell.reconfigure(load_report_time="00:00:40")
    wait_for(lambda: "gpu=" in qconf("-se", "node1").partition("load_values")[2], timeout=150)
    print(f"  hooks and sensor  {gaps(cell)}")
    cell.stop()
