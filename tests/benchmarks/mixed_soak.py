"""make soak-kinds [ARGS="--jobs 100 --without-counts"]

Runs mixed requests on a node with two models, a split GPU and a shared one, as the installer sets
it up. Nothing is wrong with the node, so a job that is requeued has met a miscount.
"""

import argparse
import random
import sys
import time
from collections import Counter

from tests.lab.rig import machine
from tests.lab.rig.cell import BARE, Cell, qconf
from tests.lab.rig.kinds import SHARES, install, varied_node, wait_for_load_value
from tests.lab.rig.machine import ALICE, BOB, CAROL, LOG, run, text_of, wait_for
from tests.lab.rig.runs import overlaps

V100, A100, SHARED = {"0", "1"}, {"2", "3"}, "5"
# Each request, with how many devices it must get, and from among which.
REQUESTS = {
    "gpu=0": (0, set()),
    "gpu=1": (1, V100 | A100),
    "gpu=2": (2, V100 | A100),
    "gpu=1,gpu_model=v100": (1, V100),
    "gpu=1,gpu_model=h100|a100": (1, A100),
    "gpu=2,gpu_model=a100": (2, A100),
    "gpu=1,gpu_mem=30G": (1, A100),
    "gpu_1g.5gb=1": (1, {"4.2", "4.3"}),
    "gpu_3g.20gb=1": (1, {"4.0"}),
    "gpu_share=1": (1, {SHARED}),
}
WEIGHTS = [1, 3, 1, 1, 1, 1, 1, 3, 1, 6]
IN_FLIGHT = 30


def run_jobs(cell, total):
    """Returns the jobs, and when each one that was deleted ended."""
    jobs, doomed, ended_at = [], [], {}
    while (unfinished := len(run("qstat", "-u", "*").stdout.splitlines()[2:])) or len(jobs) < total:
        for _ in range(min(IN_FLIGHT - unfinished, total - len(jobs))):
            (request,) = random.choices(list(REQUESTS), WEIGHTS)
            is_doomed = random.random() < 0.1
            seconds = f"seconds={60 if is_doomed else random.uniform(0.05, 2)}"
            user, opens = random.choice([ALICE, BOB, CAROL]), random.random() < 0.5
            jobs.append(cell.submit("-l", request, user=user, open=opens, extra=[seconds]))
            jobs[-1].request = request
            doomed += [jobs[-1]] * is_doomed
        for job in [job for job in doomed if job.reports()]:
            ended_at[job] = time.monotonic()
            run("qdel", job.id, check=False)
            doomed.remove(job)
        for job in run("qstat", "-u", "*", "-s", "p").stdout.splitlines()[2:]:
            if "E" in job.split()[4]:
                run("qdel", job.split()[0], check=False)
        time.sleep(0.1)
    return jobs, ended_at


def most_at_once(reports):
    return max((sum(o.began <= r.began < o.ended for o in reports) for r in reports), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-counts", action="store_true", help="of models, to see it fail")
    options = parser.parse_args()
    random.seed(options.seed)
    machine.reset()
    driver, cell = varied_node(), Cell(set_up=BARE)
    # With no time to wait, even a miscount that would soon pass requeues its job.
    machine.configure(holder="driver", wait=0, **SHARES)
    install("--queue-per-model")
    wait_for_load_value("gpu_free_a100")
    if options.without_counts:
        for queue in ("all.q.v100", "all.q.a100"):
            qconf("-mattr", "queue", "complex_values", "gpu=4", f"{queue}@node1")
    began = time.monotonic()
    jobs, ended_at = run_jobs(cell, options.jobs)

    runs = [
        (job, driver.labels(r.uuids), r._replace(ended=r.ended or ended_at[job]))
        for job in jobs
        for r in job.reports()
    ]
    shares = [report for _, opened, report in runs if SHARED in opened]
    others = [report for _, opened, report in runs if SHARED not in opened]
    wait_for(lambda: not machine.holders())
    results = {
        "wrong devices": sum(
            len(opened) != REQUESTS[job.request][0] or not set(opened) <= REQUESTS[job.request][1]
            for job, opened, _ in runs
        ),
        "double bookings": len(overlaps(others)),
        "shares over the count": max(0, most_at_once(shares) - SHARES["shares_per_gpu"]),
        "jobs requeued": text_of(LOG).count(" requeued: "),
        "jobs that never ran": sum(not job.reports() for job in jobs),
        "claims left": len(machine.claim_files()),
        "queue errors": len(cell.queue_errors()),
    }
    cell.stop()
    print(f"Simulated GPUs: {len(jobs)} jobs, {time.monotonic() - began:.0f} s")
    print(f"  {len(ended_at)} deleted as they ran; at most {most_at_once(shares)} shares at once")
    print("  " + ", ".join(f"{n} {name}" for name, n in Counter(j.request for j in jobs).items()))
    print("  " + ", ".join(f"{number} {what}" for what, number in results.items()))
    sys.exit(any(results.values()))


if __name__ == "__main__":
    main()
