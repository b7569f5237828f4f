"""make soak [ARGS="NAME... --scale 0.1 --without-lock"]

Runs many jobs on 8 GPUs with random kills and accidents, and judges by what the jobs' own CUDA saw.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from subprocess import DEVNULL

from tests.benchmarks.accidents import Accidents
from tests.lab.rig import machine, upgrades
from tests.lab.rig.cell import Cell
from tests.lab.rig.cluster import DEFAULTS, Cluster
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, BOB, CAROL, LAUNCHERS, run, wait_for
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload, overlaps

GPUS = 8
SIZES = [0, 1, 1, 1, 1, 1, 2, 2, 4]
IN_FLIGHT = 24
ARRAY_SIZE = 6
NO_LOCK = "import fcntl; fcntl.lockf = lambda *arguments: None\n"


def signal_any(pids, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(random.choice(pids), number)


class GridEngine:
    total = 2000
    findable_holders = staticmethod(machine.holders)
    accidents = ("upgrade", "environment gone", "tidy-up", "typo", "driver fault", "sick GPU")
    fates = ("qdel", "qdel -f", "shepherd", "shepherd and job", "holder", "hook")

    def __init__(self):
        self.environment = upgrades.Environment()
        self.cell = Cell()
        self.cell.use_hooks(LAUNCHERS)
        self.cell.reconfigure(load_sensor=upgrades.FOLDER / "bin/gpuclaim-sensor")
        self.failed = set()
        self.cell.define_consumables(capacity=GPUS, gpu="JOB")

    def submit(self, size, user, options, tasks=1):
        array = ["-t", f"1-{tasks}"] if tasks > 1 else []
        return self.cell.submit("-l", f"gpu={size}", *array, user=user, extra=options)

    def strike(self, job, fate):
        """True if the job's own process is meant to die."""
        if fate.startswith("qdel"):
            run(*fate.split(), job.id, check=False)
            return True
        signal_any([job.shepherd()])
        if fate == "shepherd and job":
            signal_any([job.started().pid])
        return fate == "shepherd and job"

    def unfinished(self):
        rows = [row.split() for row in run("qstat", "-g", "d", "-u", "*").stdout.splitlines()[2:]]
        for row in rows:
            if "E" in row[4]:
                self.failed.add(row[0])
                run("qmod", "-cj", row[0], check=False)
        return len(rows)

    def faults(self):
        return len(self.cell.queue_errors())

    def stop(self):
        self.cell.stop()


class Slurm:
    total = 500
    findable_holders = staticmethod(machine.holders)
    accidents = ("upgrade", "environment gone", "tidy-up", "typo", "driver fault", "sick GPU")
    fates = ("scancel", "slurmstepd", "holder", "hook")

    def __init__(self):
        machine.configure(slurm_gres="claim", holder="driver")
        self.environment, self.failed = upgrades.Environment(), set()
        settings = {"GresTypes": "claim", "PrologFlags": "Contain", **upgrades.SLURM_HOOKS}
        # A job that is requeued waits this long, and not two minutes.
        settings["AuthInfo"] = f"{DEFAULTS['AuthInfo']},cred_expire=20"
        self.cluster = Cluster().start(gres=f"claim:{GPUS}", gres_conf="", **settings)

    def submit(self, size, user, options, tasks=1):
        request = [f"--gres=claim:{size}"] if size else []
        array = [f"--array=1-{tasks}"] if tasks > 1 else []
        return self.cluster.submit(*request, *array, user=user, extra=options)

    def strike(self, job, fate):
        if fate == "slurmstepd":
            machine.kill(*job.stepds())
            machine.kill(job.started().pid)
        run("scancel", job.id, check=False)
        return True

    def unfinished(self):
        listed = run("squeue", "-hr", "-t", "all", "-o", "%i %T").stdout
        rows = [row.split() for row in listed.splitlines()]
        self.failed.update(name.partition("_")[0] for name, state in rows if state == "FAILED")
        return sum(state in ("PENDING", "RUNNING", "COMPLETING") for _, state in rows)

    def faults(self):
        return sum("drain" in state for state in self.cluster.node_states())

    def stop(self):
        self.cluster.stop()


class Workstation:
    total = 1000
    accidents = ("tidy-up", "sick GPU")
    fates = ("kill -9", "holder", "any claimant")

    def __init__(self):
        self.processes, self.failed, self.environment = [], set(), None
        self.in_python = write_program("""
            import workload
            with gpuclaim.claim(int(sys.argv[1]), wait=True):
                workload.main(*sys.argv[6:])
        """)

    def submit(self, size, user, options, tasks=1):
        job = Workload(*options)
        under_run = ["gpuclaim", "run", "--wait", "forever", "-n"]
        command = [*random.choice([under_run, self.in_python]), str(size), *job.command]
        job.process = machine.start(
            *command, user=user, stdout=DEVNULL, stderr=DEVNULL, umask=0o077
        )
        job.id = job.process.pid
        self.processes.append(job.process)
        return job

    def findable_holders(self):
        """Nothing would end a stopped holder whose claim has been deleted, and then dies."""
        return [
            int(text.split()[0])
            for text in map(machine.text_of, machine.USER_STATE.glob("claims/holder@*"))
            if text
        ]

    def strike(self, job, fate):
        if fate == "any claimant":  # At any step: starting, queueing or claiming.
            self.processes[-1].kill()
            return False
        job.process.kill()
        return True

    def unfinished(self):
        self.failed.update(p.pid for p in self.processes if (p.poll() or 0) > 0)
        self.processes = [process for process in self.processes if process.returncode is None]
        return len(self.processes)

    def faults(self):
        return 0

    def stop(self):
        pass


def run_jobs(system, total, accidents):
    """Returns the jobs, how many met each fate, and when each one that was killed ended."""
    jobs, doomed, struck, ended_at, submitted = [], {}, Counter(), {}, 0
    while (unfinished := system.unfinished()) or submitted < total:
        accidents.go_on(may_begin=submitted < total)
        for _ in range(min(IN_FLIGHT - unfinished, total - submitted, 8)):
            fate = random.choice(system.fates) if random.random() < 0.15 else None
            seconds = 1.5 if fate else random.uniform(0.05, 0.5)
            options = [f"seconds={seconds}", *random.choice([[], ["open"]])]
            size, user = random.choice(SIZES), random.choice([ALICE, BOB, CAROL])
            is_array = system.environment and not fate and random.random() < 0.05
            tasks = min(ARRAY_SIZE if is_array else 1, total - submitted)
            if not tasks:
                break
            jobs.append(system.submit(size, user, options, tasks))
            jobs[-1].size, jobs[-1].tasks, jobs[-1].fate = size, tasks, fate
            submitted += tasks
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
        time.sleep(0.1)
    accidents.end()
    del struck["too late"]
    return jobs, struck, ended_at


def soak(name, system_class, scale):
    machine.reset()
    driver = Driver(uniform_node(GPUS))
    machine.configure(holder="driver")
    system, began = system_class(), time.monotonic()
    accidents = Accidents(system.accidents, driver, system.environment)
    jobs, struck, ended_at = run_jobs(system, round(system.total * scale), accidents)
    wait_for(lambda: not machine.find_processes(f"{machine.LAB}/workload.py"))
    # A dead claim's files stay until someone needs the GPUs.
    last = system.submit(
        GPUS, "root" if system_class is Workstation and machine.ROOT else ALICE, []
    )
    all_served = len(last.started().bus_ids) == GPUS
    wait_for(lambda: not system.unfinished())
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not machine.holders(), timeout=5)

    runs = [
        (job, report._replace(ended=report.ended or ended_at.get(job, report.began)))
        for job in jobs
        for report in job.reports()
    ]
    # Fates that strike a hook or a holder pick any, and so excuse nobody.
    spared = [job for job in jobs if job.fate in (None, "hook", "holder")]
    wronged = [job for job in spared if job.id in system.failed]
    for job in wronged:
        print(f"Job {job.id} was not struck, but failed:\n{job.output}")
    results = {
        "double bookings": len(overlaps([report for _, report in runs])),
        "wrong counts": sum(len(r.bus_ids) != job.size for job, r in runs) + (not all_served),
        "claims left": sum(len(gpu["claims"]) for gpu in machine.status())
        + len(machine.claim_files()),
        "holders left": len(machine.holders()),
        "queue errors or drains": system.faults(),
        "jobs in error that were not struck": len(wronged),
    }
    system.stop()
    tasks = sum(job.tasks for job in jobs)
    print(f"{name}: {tasks} jobs, {len(runs)} runs, {time.monotonic() - began:.0f} s")
    print(f"  {struck.total()} kills: " + ", ".join(f"{n} {fate}" for fate, n in struck.items()))
    print("  accidents: " + ", ".join(f"{n} {name}" for name, n in accidents.count.items()))
    print("  " + ", ".join(f"{number} {what}" for what, number in results.items()), flush=True)
    return not any(results.values())


def main():
    systems = {"sge": GridEngine, "slurm": Slurm, "local": Workstation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(systems)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of jobs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-lock", action="store_true", help="to see the soak fail")
    options = parser.parse_args()
    random.seed(options.seed)
    if options.without_lock:
        (packages,) = BIN.parent.glob("lib/*/site-packages")
        (layer := machine.LAB / "no-lock").mkdir()
        (layer / "no_lock.pth").write_text(NO_LOCK)
        overlay = ["-t", "overlay", "-o", f"ro,lowerdir={layer}:{packages}"]
        run("mount", *overlay, "lab", packages, cwd="/")
    print("Simulated GPUs")
    passed = [soak(name, systems[name], options.scale) for name in options.names or systems]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
