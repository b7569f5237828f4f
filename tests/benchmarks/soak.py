"""make soak [ARGS="NAME... --scale 0.1 --without-lock"]

Runs many jobs on 8 GPUs with random kills, and judges by what the jobs' own CUDA saw.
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

from tests.lab.rig import machine
from tests.lab.rig.cell import Cell
from tests.lab.rig.cluster import Cluster
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, BOB, CAROL, run, wait_for
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload, overlaps

GPUS = 8
SIZES = [0, 1, 1, 1, 1, 1, 2, 2, 4]
IN_FLIGHT = 24
NO_LOCK = """
class InterProcessLock:
    def __init__(self, path): pass
    def acquire(self, **options): return True
    def release(self): pass
"""


def signal_any(pids, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(random.choice(pids), number)


class GridEngine:
    total = 2000
    fates = ("qdel", "qdel -f", "shepherd", "shepherd and job", "holder", "hook")

    def __init__(self):
        self.cell = Cell()
        self.cell.define_consumables(capacity=GPUS, gpu="JOB")

    def submit(self, size, user, options):
        return self.cell.submit("-l", f"gpu={size}", user=user, extra=options)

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
        rows = [row.split() for row in run("qstat", "-u", "*").stdout.splitlines()[2:]]
        for row in rows:
            if "E" in row[4]:  # A killed prolog does that.
                run("qmod", "-cj", row[0], check=False)
        return len(rows)

    def faults(self):
        return len(self.cell.queue_errors())

    def stop(self):
        self.cell.stop()


class Slurm:
    total = 500
    fates = ("scancel", "slurmstepd", "holder", "hook")

    def __init__(self):
        machine.configure(slurm_gres="claim", holder="driver")
        settings = {"GresTypes": "claim", "PrologFlags": "Contain"}
        self.cluster = Cluster().start(gres=f"claim:{GPUS}", gres_conf="", **settings)

    def submit(self, size, user, options):
        request = [f"--gres=claim:{size}"] if size else []
        return self.cluster.submit(*request, "--no-requeue", user=user, extra=options)

    def strike(self, job, fate):
        if fate == "slurmstepd":
            machine.kill(*job.stepds())
            machine.kill(job.started().pid)
        run("scancel", job.id, check=False)
        return True

    def unfinished(self):
        return len(run("squeue", "-h").stdout.splitlines())

    def faults(self):
        return sum("drain" in state for state in self.cluster.node_states())

    def stop(self):
        self.cluster.stop()


class Workstation:
    total = 1000
    fates = ("kill -9", "holder", "any claimant")

    def __init__(self):
        self.processes = []
        self.in_python = write_program("""
            import workload
            with gpuclaim.claim(int(sys.argv[1]), wait=True):
                workload.main(*sys.argv[6:])
        """)

    def submit(self, size, user, options):
        job = Workload(*options)
        under_run = ["gpuclaim", "run", "--wait", "forever", "-n"]
        command = [*random.choice([under_run, self.in_python]), str(size), *job.command]
        job.process = machine.start(
            *command, user=user, stdout=DEVNULL, stderr=DEVNULL, umask=0o077
        )
        self.processes.append(job.process)
        return job

    def strike(self, job, fate):
        if fate == "any claimant":  # At any step: starting, queueing or claiming.
            self.processes[-1].kill()
            return False
        job.process.kill()
        return True

    def unfinished(self):
        self.processes = [process for process in self.processes if process.poll() is None]
        return 2 * len(self.processes)  # These take CPU time while they wait.

    def faults(self):
        return 0

    def stop(self):
        pass


def run_jobs(system, total):
    jobs, doomed, struck, ended_at = [], {}, Counter(), {}
    while (unfinished := system.unfinished()) or len(jobs) < total:
        for _ in range(min(IN_FLIGHT - unfinished, total - len(jobs), 8)):
            fate = random.choice(system.fates) if random.random() < 0.15 else None
            seconds = 1.5 if fate else random.uniform(0.05, 0.5)
            options = [f"seconds={seconds}", *random.choice([[], ["open"]])]
            size, user = random.choice(SIZES), random.choice([ALICE, BOB, CAROL])
            jobs.append(system.submit(size, user, options))
            jobs[-1].size = size
            if fate:
                doomed[jobs[-1]] = fate
        for job, fate in list(doomed.items()):
            if fate == "hook":
                # The probe is a child of the hook's Python. Its launcher is a shell, and is spared.
                if not (
                    hooks := machine.find_processes(
                        "python3 -I -m gpuclaim.lifecycle", start=str(BIN)
                    )
                ):
                    continue
                signal_any(hooks)
            elif not (reports := job.reports()):
                continue
            elif time.monotonic() > reports[-1].began + 1:
                fate = "too late"
            elif fate == "holder":
                signal_any(machine.holders(), random.choice([signal.SIGKILL, signal.SIGSTOP]))
            else:
                now = time.monotonic()
                if system.strike(job, fate):
                    ended_at[job] = now
            struck[fate] += 1
            del doomed[job]
        time.sleep(0.1)
    del struck["too late"]
    return jobs, struck, ended_at


def soak(name, system_class, scale):
    machine.reset()
    Driver(uniform_node(GPUS))
    machine.configure(holder="driver")
    system, began = system_class(), time.monotonic()
    jobs, struck, ended_at = run_jobs(system, round(system.total * scale))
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
    results = {
        "double bookings": len(overlaps([report for _, report in runs])),
        "wrong counts": sum(len(r.bus_ids) != job.size for job, r in runs) + (not all_served),
        "claims left": sum(len(gpu["claims"]) for gpu in machine.status())
        + len(machine.claim_files()),
        "holders left": len(machine.holders()),
        "queue errors or drains": system.faults(),
    }
    system.stop()
    print(f"{name}: {len(jobs)} jobs, {len(runs)} runs, {time.monotonic() - began:.0f} s")
    print(f"  {struck.total()} kills: " + ", ".join(f"{n} {fate}" for fate, n in struck.items()))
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
        (module,) = BIN.parent.glob("lib/*/site-packages/fasteners")
        run("mount", "-t", "tmpfs", "-o", "mode=755", "empty", module, cwd="/")
        (module / "__init__.py").write_text(NO_LOCK)
    print("Simulated GPUs")
    passed = [soak(name, systems[name], options.scale) for name in options.names or systems]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
