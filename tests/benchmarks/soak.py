"""make soak [ARGS="NAME... --jobs 100 --idle-limit"]

Runs many jobs on 8 GPUs with random kills and accidents, and judges by what the jobs' own CUDA saw.
"""

import argparse
import contextlib
import functools
import json
import random
import re
import signal
import sys
import time
from collections import Counter

from tests.benchmarks import endings
from tests.benchmarks.accidents import Accidents
from tests.benchmarks.systems import GPUS, SYSTEMS, signal_any
from tests.lab.rig import machine, upgrades
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, BOB, CAROL, run, wait_for
from tests.lab.rig.runs import Workload, overlaps

SIZES = [0, 1, 1, 1, 1, 1, 2, 2, 4]
IN_FLIGHT = 24
ARRAY_SIZE = 6
# With --idle-limit, some jobs are abandoned, and some work for longer than the limit.
IDLE_LIMIT = "15s"
LONG_JOBS = {"abandoned": ["open", "work=1", "seconds=120"], "working": ["open", "work=25"]}
# qmaster sends a job again only after five minutes, and a prolog waits for a host for ten.
LONGEST_STALL = 720
# Each breaks one thing in every Python of gpuclaim's, to show that the soak can fail.
SABOTAGE = {
    # Writing a claim is also slowed down, since two prologs seldom meet within its millisecond.
    "lock": "import fcntl, os, time; fcntl.lockf = lambda *arguments: None; link = os.link; "
    "os.link = lambda *paths, **options: time.sleep(0.1) or link(*paths, **options)",
    "context-check": "import os, sys; sys.orig_argv[-1].endswith('context_check') and os._exit(1)",
    "status": "import os; os.waitstatus_to_exitcode = lambda status: 0",
    "history": "import os; real = os.write; os.write = lambda fd, text: len(text) "
    "if os.getpid() % 10 == 0 and b'end_is_upper_bound' in text else real(fd, text)",
}


class Stalls:
    """Finds the jobs that make no progress, and deletes them so that the soak can end."""

    def __init__(self, system):
        self._system, self._since, self._last_change = system, {}, time.monotonic()
        self.stuck = set()

    def look(self):
        """Returns how many jobs and tasks have not ended."""
        states, now = self._system.unfinished(), time.monotonic()
        if states.items() != self._since.keys():
            self._last_change = now
        self._since = {each: self._since.get(each, now) for each in states.items()}
        for ((number, _), state), since in self._since.items():
            # One that is queued may wait for as long as others come and go.
            stalled = now - (self._last_change if state == "queued" else since)
            if stalled > LONGEST_STALL and number not in self.stuck:
                print(f"Job {number} is stuck in state {state}:\n{self._system.explain(number)}")
                self.stuck.add(number)
                self._system.delete(number)
        return len(states)


def run_jobs(system, total, accidents, stalls, with_long_jobs):
    """Returns the jobs, the logins, how many jobs met each fate, and when each killed one ended."""
    logins = []
    jobs, doomed, struck, ended_at, submitted = [], {}, Counter(), {}, 0
    while (unfinished := stalls.look()) or submitted < total:
        accidents.go_on(may_begin=submitted < total)
        for _ in range(min(IN_FLIGHT - unfinished, total - submitted, 8)):
            fate = random.choice(system.fates) if random.random() < 0.15 else None
            seconds = 1.5 if fate else random.uniform(0.05, 0.5)
            options = [f"seconds={seconds}", *random.choice([[], ["open"]])]
            size, user = random.choice(SIZES), random.choice([ALICE, BOB, CAROL])
            is_array = system.environment and not fate and random.random() < 0.05
            kind = None
            if with_long_jobs and size == 1 and not (fate or is_array) and random.random() < 0.12:
                kind = random.choice(list(LONG_JOBS))
                options = LONG_JOBS[kind]
            tasks = min(ARRAY_SIZE if is_array else 1, total - submitted)
            if not tasks:
                break
            status = random.choice(endings.STATUSES)
            jobs.append(system.submit(size, user, [*options, f"exit={status}"], tasks))
            jobs[-1].size, jobs[-1].tasks, jobs[-1].fate = size, tasks, fate
            jobs[-1].user, jobs[-1].kind, jobs[-1].status = user, kind, status
            logins += filter(None, [system.log_in() if random.random() < 0.15 else None])
            if (submitted := submitted + tasks) % 250 < tasks:
                print(f"{submitted} jobs are submitted", flush=True)
            if fate:
                doomed[jobs[-1]] = fate
        for job, fate in list(doomed.items()):
            if fate == "hook":
                # The probe is a child of the hook's Python. Its launcher is a shell, and is spared.
                if not (
                    hooks := machine.find_processes(
                        "python3 -I -m gpuclaim.lifecycle", start=str(upgrades.FOLDER)
                    )
                ):
                    continue
                signal_any(hooks)
            elif not (reports := job.reports()):
                continue
            elif time.monotonic() > reports[-1].began + 1:
                fate = "too late"
            elif fate == "holder":
                signal_any(
                    system.findable_holders(), random.choice([signal.SIGKILL, signal.SIGSTOP])
                )
            else:
                now = time.monotonic()
                if system.strike(job, fate):
                    ended_at[job] = now
            struck[fate] += 1
            del doomed[job]
        time.sleep(0.2)
    accidents.end()
    del struck["too late"]
    return jobs, logins, struck, ended_at


def trespasses(login, runs):
    """Whether the login had a GPU while another user's job had it. A killed one has no end."""
    others = [report for job, report in runs if job.user != login.user]
    for report in (r._replace(ended=r.ended or r.began + 0.01) for r in login.reports()):
        if any(overlaps([report, other]) for other in others):
            return True
    return False


@functools.cache
def lockouts(job):
    """The GPU and the time of each run that got no context."""
    found = [json.loads(path.read_text()) for path in job.folder.glob("*.locked")]
    # claim() fails before the workload begins.
    if failed := re.search(r"placeholder failed on (\S+): ", job.output):
        age = time.time() - (job.folder / "errors.out").stat().st_mtime
        found.append([failed[1], time.monotonic() - age])
    return found


def victims(outage, jobs):
    return [
        job
        for job in jobs
        for bus_id, when in lockouts(job)
        if bus_id == outage.bus_id and outage.began <= when <= outage.ended + 1
    ]


def ended_as_idle(jobs):
    ended = re.findall(r"job=(\d+)\S* user=\S+ idle end", machine.text_of(machine.LOG))
    return [job for job in jobs if job.id in ended]


def judge_endings(system, statuses, excused):
    """Returns the jobs that did not do their work, and those whose submitters were misled."""
    lost, misled = [], []
    for job, told in statuses.items():
        # Fates that strike a hook or a holder pick any, and so excuse nobody.
        was_struck = job.fate not in (None, "hook", "holder") or job.id in excused
        true = system.true_status(job)
        if not (was_struck or lockouts(job)) and (true != job.status or job.id in system.failed):
            lost.append(job)
        elif not endings.is_truthful(told, true, was_struck):
            misled.append(job)
        else:
            continue
        print(f"Job {job.id} ({job.fate}) was to end with {job.status}: it had {true}, told {told}")
        print(job.output + machine.text_of(job.folder / "said") + system.explain(job.id))
    return lost, misled


def soak(name, system_class, total, unconfined, idle_limit):
    machine.reset()
    driver = Driver(uniform_node(GPUS))
    if unconfined:
        machine.configure(confine=False, kill_leftovers=False)
    strays = Workload()
    strays.folder = strays.folder.rename(machine.WORK / "strays")
    system, began = system_class(), time.monotonic()
    if idle_limit and system.environment:
        machine.CONFIG.parent.mkdir(exist_ok=True)
        with machine.CONFIG.open("a") as settings:
            settings.write(f'idle_limit = "{IDLE_LIMIT}"\n')
    accidents = Accidents(system, driver)
    stalls = Stalls(system)
    jobs, logins, struck, ended_at = run_jobs(
        system, total, accidents, stalls, idle_limit and system.environment
    )
    wait_for(lambda: not machine.find_processes(f"{machine.LAB}/workload.py"))
    # A dead claim's files stay until someone needs the GPUs.
    last = system.take_every_gpu()
    last.started(len(system.states))
    all_served = all(len(report.bus_ids) == GPUS for report in last.reports())
    wait_for(lambda: not system.unfinished())
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not machine.holders() + machine.monitors(), timeout=5)

    runs = [
        (job, report._replace(ended=report.ended or ended_at.get(job, report.began)))
        for job in jobs
        for report in job.reports()
    ]
    idle = ended_as_idle(jobs)
    excused = {*system.bystanders, *stalls.stuck, *(job.id for job in idle)}
    told = system.told(jobs)
    lost, misled = judge_endings(system, told, excused)
    unrecorded = endings.missing_from_history(jobs) if system.environment else []
    for number, host in unrecorded:
        print(f"Job {number} is not in the history of {host}:\n{system.explain(number)}")
    survivors = [report for report in strays.reports() if report.uuids]
    for report in survivors:
        number = report.environment["JOB_ID"]
        print(f"A stray of job {number} opened GPUs on {report.host}:")
        print(run("grep", rf"job={number}\b", machine.LOG, check=False).stdout)
    failed_by = {outage: victims(outage, jobs) for outage in accidents.outages}
    for outage, failed in failed_by.items():
        if len(failed) > 1:
            print(f"{outage} failed jobs {[(job.id, job.fate) for job in failed]}")
    results = {
        "double bookings": len(overlaps([report for _, report in runs])),
        "logins on another's GPU": sum(trespasses(login, runs) for login in logins),
        "strays that outlived their job on a GPU": len(survivors),
        "wrong counts": sum(len(r.bus_ids) != job.size for job, r in runs) + (not all_served),
        "claims left": sum(len(gpu["claims"]) for gpu in machine.status())
        + sum(len(machine.claim_files(state)) for state in system.states),
        "holders or monitors left": len(machine.holders() + machine.monitors()),
        "faulty GPUs that failed several jobs": sum(len(each) > 1 for each in failed_by.values()),
        "working jobs ended as idle": sum(job.kind != "abandoned" for job in idle),
        "queue errors or needless drains": system.faults(),
        "stuck jobs": len(stalls.stuck),
        "jobs that failed and were not struck": len(lost),
        "submitters told a wrong status": len(misled),
        "lost history lines": len(unrecorded),
        **system.own_results(),
    }
    system.stop()
    tasks = sum(job.tasks for job in jobs)
    print(f"{name}: {tasks} jobs, {len(runs)} runs, {time.monotonic() - began:.0f} s")
    ours = [told[job] for job in jobs if job.submitter]
    unknown = ours.count(None) + ours.count(endings.UNKNOWN)
    print(f"  {len(ours)} statuses came from gpuclaim, {unknown} of them unknown")
    if spanning := sum(
        len({report.host for report in job.reports()}) > 1 for job in jobs if job.tasks == 1
    ):
        print(f"  {spanning} jobs ran on both hosts")
    if habits := Counter(filter(None, (getattr(job, "habit", None) for job in jobs))):
        joined = sum(bool(report.uuids) for login in logins for report in login.reports())
        print("  habits: " + ", ".join(f"{n} {habit}" for habit, n in habits.items()))
        print(f"  {len(logins)} logins, of which {joined} opened GPUs")
    print(f"  {struck.total()} kills: " + ", ".join(f"{n} {fate}" for fate, n in struck.items()))
    print("  accidents: " + ", ".join(f"{n} {name}" for name, n in accidents.count.items()))
    print(f"  {len(failed_by)} faulty GPUs failed {sum(map(len, failed_by.values()))} jobs")
    if kinds := Counter(job.kind for job in jobs if job.kind and job.reports()):
        print(
            f"  {len(idle)} of {kinds['abandoned']} abandoned jobs were ended; "
            f"{kinds['working']} worked for longer than the limit"
        )
    print("  " + ", ".join(f"{number} {what}" for what, number in results.items()), flush=True)
    return not any(results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SYSTEMS)} (default: all)")
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--idle-limit", action="store_true", help="sets one, and adds idle jobs")
    parser.add_argument("--break", dest="broken", choices=SABOTAGE, help="to see the soak fail")
    parser.add_argument("--unconfined", action="store_true", help="likewise")
    options = parser.parse_args()
    random.seed(options.seed)
    if options.broken:
        (packages,) = BIN.parent.glob("lib/*/site-packages")
        (layer := machine.LAB / "sabotage").mkdir()
        (layer / "sabotage.py").write_text(SABOTAGE[options.broken])
        (layer / "sabotage.pth").write_text("import sabotage\n")
        overlay = ["-t", "overlay", "-o", f"ro,lowerdir={layer}:{packages}"]
        run("mount", *overlay, "lab", packages, cwd="/")
    print("Simulated GPUs")
    passed = [
        soak(name, SYSTEMS[name], options.jobs, options.unconfined, options.idle_limit)
        for name in options.names or SYSTEMS
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
