"""make soak-site [ARGS="--jobs 100 --without-sums"]

Installs gpuclaim on a cell like a department's, as the README says, and runs mixed jobs there. The
cell has a CPU queue, owners' and scavengers' queues over two mixed nodes, a project, quotas, a
prolog of its own and running jobs. After the uninstall it must be just as it was.
"""

import argparse
import random
import re
import sys
import threading
import time
from collections import Counter

from tests.benchmarks.mixed_soak import most_at_once
from tests.lab.rig import machine, sites
from tests.lab.rig.cell import BARE, SPOOL, Cell, add_queue, add_quota, edited, load
from tests.lab.rig.driver import mixed_node
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.kinds import SHARES, varied_node
from tests.lab.rig.machine import ALICE, BOB, CAROL, LOG, WORK, run, text_of, wait_for
from tests.lab.rig.runs import overlaps

USERS_QUOTA, SCAVENGERS_QUOTA = 4, 7
# Each request, with how often it is made, how many devices it must get, and of how many GPUs.
REQUESTS = {
    "": (2, 0, 0),
    "gpu=1": (6, 1, 1),
    "gpu=2": (3, 2, 2),
    "gpu=1,gpu_model=a100": (2, 1, 1),
    "gpu=2,gpu_model=v100": (1, 2, 2),
    "gpu_1g.5gb=1": (1, 1, 1 / 7),
    "gpu_3g.20gb=1": (1, 1, 3 / 7),
    "gpu_share=1": (2, 1, 1 / 3),
    "two hosts": (1, 1, 1),
}
# With or without gpuclaim, a task that is suspended as it starts may end with 0 and not have run.
ON_BOTH = """other=$(tail -n 1 $PE_HOSTFILE | cut -d" " -f1)
until qrsh -inherit $other "$@" "&&" echo ran | grep -q ran; do sleep 1; done &
"$@"; wait"""
IN_FLIGHT, LONGEST_STALL = 16, 300


def build_cell():
    cell = Cell(set_up=BARE)
    start_ssh()
    cell.add_node2().reset(mixed_node())
    cell.offer_parallel_environment("one-each", "1")
    sites.add_gpu_complex("FORCED YES 0")
    load("-Aprj", edited("", name="lab", oticket=0, fshare=0, acl="NONE", xacl="NONE"))
    cell.set_queue(prolog=machine.script(f"echo $JOB_ID >>{WORK}/prologs"))
    (WORK / "prologs").touch()
    (WORK / "prologs").chmod(0o666)
    add_queue("low.q", complex_values="gpu=4", seq_no=20)
    add_queue("own.q", complex_values="gpu=4", projects="lab", subordinate_list="low.q=1")
    add_quota("each_user", f"users {{*}} to gpu={USERS_QUOTA}")
    add_quota("scavengers", f"queues low.q to gpu={SCAVENGERS_QUOTA}")
    return cell


def submit(cell):
    (request,) = random.choices(list(REQUESTS), [often for often, _, _ in REQUESTS.values()])
    is_owner = bool(request) and random.random() < 0.2
    options = ["-P", "lab", "-q", "own.q*"] if is_owner else ["-q", "low.q*"] if request else []
    script = {"script": ON_BOTH} if request == "two hosts" else {}
    if script:
        options += ["-pe", "one-each", "2", "-l", "gpu=1"]
    elif request:  # The complex is forced.
        options += ["-l", request if "gpu=" in request else f"gpu=0,{request}"]
    user = ALICE if is_owner else random.choice([BOB, CAROL])
    seconds = f"seconds={random.uniform(0.1, 1 if is_owner else 4):.2f}"
    job = cell.submit(*options, user=user, open=True, extra=[seconds], **script)
    job.request, job.user, job.is_owner = request, user, is_owner
    return job


class Watcher(threading.Thread):
    """Notes when each run was last seen alive. One that is killed cannot say so itself."""

    def __init__(self):
        super().__init__(daemon=True)
        self.jobs, self.last_seen = [], {}

    def run(self):
        while not time.sleep(0.05):
            for path in (path for job in self.jobs for path in job.folder.glob("*.json")):
                now = time.monotonic()
                if machine.alive(int(path.stem)):
                    self.last_seen[path.parent, int(path.stem)] = now

    def runs_of(self, job):
        return [
            each._replace(
                ended=each.ended or self.last_seen.get((job.folder, each.pid), each.began)
            )
            for each in job.reports()
        ]


def run_jobs(cell, total, watcher, earlier):
    jobs, progress = [], (None, 0)
    while True:
        listed = {row.split()[0] for row in run("qstat", "-u", "*").stdout.splitlines()[2:]}
        watcher.jobs = [job for job in (*earlier, *jobs) if job.id in listed]
        if (state := (len(jobs), len(listed))) != progress[0]:
            progress = state, time.monotonic()
        if (len(jobs) == total and not listed) or time.monotonic() > progress[1] + LONGEST_STALL:
            return jobs, listed
        for _ in range(min(IN_FLIGHT - len(listed), total - len(jobs))):
            jobs.append(submit(cell))
            watcher.jobs = [*watcher.jobs, jobs[-1]]
        for job in earlier if len(jobs) > min(total - 1, 2 * IN_FLIGHT) else ():
            job.let_go()
        time.sleep(0.2)


def most_gpus(runs):
    """The largest sum of their sizes at any moment."""
    moments = (each.began for _, each in runs)
    at = (sum(size for size, each in runs if each.began <= t < each.ended) for t in moments)
    return max(at, default=0)


def was_dropped_in_transfer(job):
    """8.1.9 ends a parallel job if a queue's signal reaches its master host before the job does."""
    logs = "".join(map(text_of, SPOOL.glob("execd/*/messages")))
    sign = f'can\'t find active jobs directory "active_jobs/{job.id}.1" for reaping'
    return job.request == "two hosts" and sign in logs and f'"{job.id}.1" is unknown' in logs


def count_faults(jobs, earlier, watcher, shared_uuid):
    runs = [(job, each) for job in (*earlier, *jobs) for each in watcher.runs_of(job)]
    shares = [each for job, each in runs if shared_uuid in each.uuids]
    sized = [(job, REQUESTS[job.request][2], each) for job, each in runs]
    by_user = [[(n, r) for job, n, r in sized if job.user == u] for u in (ALICE, BOB, CAROL)]
    scavenged = [(size, each) for job, size, each in sized if not job.is_owner]
    prologs = Counter(text_of(WORK / "prologs").split())
    parts = {job: 2 if job.request == "two hosts" else 1 for job in (*earlier, *jobs)}
    finished = {job: sum(bool(each.ended) for each in job.reports()) for job in parts}
    lost = [job for job in parts if finished[job] < parts[job]]
    if dropped := [job for job in lost if was_dropped_in_transfer(job)]:
        print(f"Grid Engine itself dropped jobs in transfer: {' '.join(j.id for j in dropped)}")
    for job in (lost := [job for job in lost if job not in dropped]):
        messages = text_of(SPOOL / "qmaster/messages") + text_of(LOG)
        about = re.findall(rf".*[ =]{job.id}\.1\b.*", messages)
        own = [(each.host, each.began, each.ended) for each in job.reports()]
        print(f"Job {job.id} ({job.request}) was lost:", own, job.output, *about, sep="\n")
    return {
        "double bookings": len(overlaps([each for _, each in runs if each not in shares])),
        "shares over the count": max(0, most_at_once(shares) - SHARES["shares_per_gpu"]),
        "wrong devices": sum(len(r.uuids) != REQUESTS[job.request][1] for job, r in runs),
        "users over their quota": sum(most_gpus(own) > USERS_QUOTA + 1e-6 for own in by_user),
        "queues over their quota": int(most_gpus(scavenged) > SCAVENGERS_QUOTA + 1e-6),
        "lost jobs": len(lost),
        "owners' or earlier jobs that ran twice": sum(
            len(job.reports()) > parts[job] for job in parts if job.is_owner or job in earlier
        ),
        "displaced jobs not told": sum(
            len(job.reports()) > parts[job] and "was displaced" not in job.output for job in jobs
        ),
        "runs without the site's prolog": sum(
            prologs[job.id] < len(job.reports()) / parts[job] for job in jobs
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-sums", action="store_true", help="in quotas, to see it fail")
    options = parser.parse_args()
    random.seed(options.seed)
    machine.reset()
    driver, cell, watcher = varied_node(), build_cell(), Watcher()
    machine.configure(**SHARES)  # Only so does a node have shares.
    earlier = []
    for host, user in (("node1", BOB), ("node2", CAROL)):
        request = ["-q", f"low.q@{host}", "-l", "gpu=1", "-v", "CUDA_VISIBLE_DEVICES=1"]
        earlier.append(job := cell.submit(*request, hold=True, user=user))
        job.request, job.user, job.is_owner = "gpu=1", user, False
        job.started()
    before = sites.everything()
    sites.install("--preempt", "--queue-per-model")
    doctor = run("gpuclaim", "doctor", "--hosts", "@all", check=False)
    if options.without_sums:
        for notes in machine.installed_files():
            if "gpuclaim-notes" in notes.name:
                notes.write_text(re.sub(r'"quotas": "[^"]*"', '"quotas": ""', notes.read_text()))
    watcher.start()
    began = time.monotonic()
    jobs, stuck = run_jobs(cell, options.jobs, watcher, earlier)
    seconds, log = time.monotonic() - began, text_of(LOG)
    print(run("qstat", "-u", "*").stdout, end="")

    results = count_faults(jobs, earlier, watcher, driver.uuids(5).removeprefix("GPU-"))
    results.update({"stuck jobs": len(stuck), "queue errors": len(cell.queue_errors())})
    cell.end_jobs()
    wait_for(lambda: not machine.holders() and not machine.claim_files())
    cell.uninstall()
    results["faults that the doctor found"] = doctor.returncode
    results["lines that the uninstall left changed"] = len(set(sites.everything()) ^ set(before))
    cell.stop()
    print(f"Simulated GPUs: {len(jobs)} jobs, {seconds:.0f} s")
    print(
        f"  {sum(job.is_owner for job in jobs)} were owners'; {log.count(' displaced by ')} runs "
        f"were displaced; prologs requeued {log.count(' requeued: ')}, "
        f"{log.count('exceed the quota')} of them for a quota"
    )
    print("  " + ", ".join(f"{number} {what}" for what, number in results.items()))
    sys.exit(any(results.values()))


if __name__ == "__main__":
    main()
