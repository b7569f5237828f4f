"""Replays one mix of working and abandoned jobs, without `idle_limit` and with it."""

import random

from tests.lab.rig import machine
from tests.lab.rig.batch import HISTORY, history
from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import wait_for

JOBS, GPUS, ABANDONED = 32, 8, 0.25
# A second here stands for ten minutes: a limit of two hours, and jobs that are left overnight.
LIMIT, WORK, WORK_BEFORE_LEAVING, LEFT_FOR = 12, (12, 48), (0, 6), 72


def mix():
    """Yields each job's GPUs, and the seconds for which it works and then does nothing."""
    choose = random.Random(0)
    for _ in range(JOBS):
        gpus, is_abandoned = choose.choice([1, 1, 2, 4]), choose.random() < ABANDONED
        work = choose.randint(*(WORK_BEFORE_LEAVING if is_abandoned else WORK))
        yield gpus, work, LEFT_FOR if is_abandoned else 0


def replay(cell):
    jobs = {}
    for gpus, work, left in mix():
        extra = [f"work={work}", f"seconds={left}"]
        jobs[cell.submit("-l", f"gpu={gpus}", open=True, extra=extra)] = gpus, work, left
    wait_for(lambda: not cell.has_jobs(), timeout=3600)
    lines = history()
    HISTORY.unlink()
    booked = sum((line["end"] - line["start"]) * len(line["gpus"]) for line in lines)
    cut_short = [job for job in jobs if not job.reports()[0].ended]
    lost = [job for job in cut_short if not jobs[job][2]]
    worked = sum(gpus * work for job, (gpus, work, _) in jobs.items() if job not in lost)
    span = max(line["end"] for line in lines) - min(line["start"] for line in lines)
    return (
        f"{worked / booked:.1%} of {booked:.0f} booked GPU-seconds did work, in {span:.0f} s; "
        f"{len(cut_short) - len(lost)} abandoned and {len(lost)} working jobs were ended"
    )


def measure(options):
    Driver(uniform_node(GPUS))
    cell = Cell()
    cell.define_consumables(capacity=GPUS, gpu="JOB")
    print(
        f"{JOBS} jobs on {GPUS} GPUs, of which {sum(left > 0 for *_, left in mix())} are abandoned"
    )
    print(f"  no limit           {replay(cell)}", flush=True)
    machine.configure(idle_limit=f"{LIMIT}s")
    print(f"  idle_limit = {LIMIT} s  {replay(cell)}")
    cell.stop()
