"""What the soak runs its jobs on, and how it strikes them there."""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter
from subprocess import DEVNULL

from tests.benchmarks.accidents import OUTAGES
from tests.lab.rig import cgroups, machine, upgrades
from tests.lab.rig.cell import HOSTS, Cell, shepherds
from tests.lab.rig.cluster import DEFAULTS, Cluster
from tests.lab.rig.driver import uniform_node
from tests.lab.rig.machine import ALICE, BOB, CAROL, run
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload

GPUS = 8
# qmaster sends a job again after five minutes.
_LONGEST_TRANSFER = 400
_ADMINS_DELAY = 5
_HARDWARE_FAULT = re.compile("ECC|Unknown Error|off the bus|wants it reset|no context|not show")
ON_A_CLUSTER = (
    *("upgrade", "environment gone", "tidy-up", "typo", "driver fault", "unhealthy GPU"),
    *("Xids", *OUTAGES),
)
# A stray waits until its job is over, and then tries for the GPUs that it had. A task's spool
# folder lies in its job's.
_LEAVE_A_STRAY = f"""
    setsid sh -c 'while [ -d "$0" ]; do sleep 1; done; sleep 1; exec "$@"' \\
        "${{SGE_JOB_SPOOL_DIR%/*.node?}}" "$1" "$2" "$3" "$4" {machine.WORK}/strays \\
        open seconds=1 </dev/null >/dev/null 2>&1 &
    exec "$@"
"""
HABITS = {
    "drops its variables": 'env -i "$@"',
    "hard-codes all GPUs": 'env CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 "$@"',
    "leaves a stray": f'{machine.script(_LEAVE_A_STRAY)} "$@"',
}


def signal_any(pids, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(random.choice(pids), number)


class System:
    states = (machine.STATE,)
    findable_holders = staticmethod(machine.holders)

    def take_every_gpu(self):
        return self.submit(GPUS, ALICE, [])

    def log_in(self):
        return None

    def own_results(self):
        """Further counts that must be 0, by name."""
        return {}


class GridEngine(System):
    total = 2000
    accidents = ON_A_CLUSTER
    fates = ("qdel", "qdel -f", "shepherd", "shepherd and job", "holder", "hook")
    version = 2

    def __init__(self):
        self.cell, self.logins = Cell(), []
        # Only root's lab can confine jobs, and so survive their bad habits.
        self.parent = cgroups.ForExecd(self.version) if machine.ROOT else None
        self.cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")  # It would kill the strays.
        self.environment = upgrades.Environment()
        self.cell.reconfigure(load_sensor=upgrades.FOLDER / "bin/gpuclaim-sensor")
        self.failed, self.queue_errors = set(), 0
        self.cell.define_consumables(capacity=GPUS, gpu="JOB")

    def submit(self, size, user, options, tasks=1):
        array = ["-t", f"1-{tasks}"] if tasks > 1 else []
        work, habit = self._work(size)
        job = self.cell.submit(
            "-l", f"gpu={size}", *array, user=user, extra=options, script=f"exec {work}"
        )
        job.habit = habit
        return job

    def _work(self, size):
        """Returns what a job or task runs, and the name of its bad habit if it has one."""
        if not self.parent or size == GPUS or random.random() < 0.5:
            return '"$@"', None
        habit = random.choice(list(HABITS))
        return HABITS[habit], habit

    def log_in(self):
        """Starts an ssh login that opens all that it can, and keeps that for a moment."""
        self.logins = [login for login in self.logins if login.poll() is None]
        if not self.parent or len(self.logins) > 1:
            return None
        login, user = Workload("open", "seconds=1"), random.choice([ALICE, BOB, CAROL])
        host = random.choice(HOSTS[: len(self.states)])
        command = ["ssh", f"{user}@{host}", "env", "-i", *login.command]
        self.logins.append(machine.start(*command, stdout=DEVNULL, stderr=DEVNULL))
        login.user = user
        return login

    def own_results(self):
        if not self.parent:
            return {}
        with contextlib.suppress(TimeoutError):
            machine.wait_for(lambda: not self.parent.children(), timeout=10)
        return {"cgroups left": len(self.parent.children())}

    def strike(self, job, fate):
        """True if the job's own process is meant to die."""
        if fate.startswith("qdel"):
            run(*fate.split(), job.id, check=False)
            return True
        signal_any(shepherds(f"{job.id}.1"))
        if fate == "shepherd and job":
            signal_any([job.started().pid])
        return fate == "shepherd and job"

    def unfinished(self):
        rows = [row.split() for row in run("qstat", "-g", "d", "-u", "*").stdout.splitlines()[2:]]
        for row in rows:
            if "E" in row[4]:
                self.failed.add(row[0])
                run("qmod", "-cj", row[0], check=False)
        if rows and self.cell.queue_errors():
            self.queue_errors += 1
            print(run("qstat", "-f", "-qs", "E", "-explain", "E").stdout)
            run("qmod", "-cq", "*")
        return len(rows)

    def faults(self):
        return self.queue_errors + len(self.cell.queue_errors())

    def stop(self):
        self.cell.stop()
        if self.parent:
            self.parent.remove()


class TwoHosts(GridEngine):
    """Every other job has GPUs on both hosts, and runs a task on the one that is not its master."""

    total = 400
    fates = (*GridEngine.fates, *2 * ("task", "task's shepherd", "execd"))
    _SCRIPT = """qrsh -inherit -V $(tail -n 1 $PE_HOSTFILE | cut -d' ' -f1) {0} & {0}; wait"""

    def __init__(self):
        super().__init__()
        self.states = (machine.STATE, self.cell.add_node2().reset(uniform_node(GPUS)).state)
        self.cell.define_consumables(capacity=GPUS, gpu="YES")
        self.cell.offer_parallel_environment("one-each", "1")
        self.crashes, self._sent = 0, {}

    def unfinished(self):
        # An execd of 8.1.9 that was restarted among tasks may abort later.
        for host in self.cell.dead_execds():
            self.crashes += 1
            self.cell.start_execd(host)
        self._check_transfers()
        return super().unfinished()

    def _check_transfers(self):
        rows = map(str.split, run("qstat", "-u", "*").stdout.splitlines()[2:])
        now = time.monotonic()
        self._sent = {row[0]: self._sent.get(row[0], now) for row in rows if "t" in row[4]}
        stuck = [job for job, since in self._sent.items() if now - since > _LONGEST_TRANSFER]
        assert not stuck, f"these jobs are stuck in transfer: {stuck}"

    def stop(self):
        print(f"{self.crashes} execds crashed")
        super().stop()

    def submit(self, size, user, options, tasks=1):
        if tasks > 1 or (size < GPUS and random.random() < 0.5):
            return super().submit(size, user, options, tasks)
        # A qrsh may wait for ever if its task's execd was killed.
        request = ["-pe", "one-each", "2", "-l", f"gpu={size},h_rt=150"]
        options = [*options, f"on={random.choice(HOSTS)}"]  # A long job works on only one.
        work, habit = self._work(size)
        job = self.cell.submit(*request, user=user, extra=options, script=self._SCRIPT.format(work))
        job.habit = habit
        return job

    def strike(self, job, fate):
        if fate == "task":
            signal_any([job.reports()[-1].pid])
        elif fate == "task's shepherd":
            signal_any(shepherds(f"{job.id}.1/*") or shepherds("*/*"))
        elif fate == "execd":
            self.cell.stop_execd(host := random.choice(["node1", "node2"]))
            self.cell.start_execd(host)
        else:
            return super().strike(job, fate)
        return fate == "task"


class OnVersion1(TwoHosts):
    version = 1


class Slurm(System):
    total = 500
    accidents = ON_A_CLUSTER
    fates = ("scancel", "slurmstepd", "holder", "hook")
    gres, gres_conf = "gpu", f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]"

    def __init__(self):
        self.environment, self.failed, self.drains = upgrades.Environment(), set(), Counter()
        self._reason, self._admin_comes, self.resumed = "", 0, 0
        # A job that is requeued waits this long, and not two minutes.
        self.cluster = Cluster().start(
            gres=f"{self.gres}:{GPUS}",
            gres_conf=self.gres_conf,
            GresTypes=self.gres,
            AuthInfo=f"{DEFAULTS['AuthInfo']},cred_expire=20",
        )

    def submit(self, size, user, options, tasks=1):
        request = [f"--gres={self.gres}:{size}"] if size else []
        array = [f"--array=1-{tasks}"] if tasks > 1 else []
        return self.cluster.submit(*request, *array, user=user, extra=options)

    def strike(self, job, fate):
        if fate == "slurmstepd":
            machine.kill(*job.stepds())
            machine.kill(job.started().pid)
        run("scancel", job.id, check=False)
        return True

    def unfinished(self):
        self._resume_node()
        listed = run("squeue", "-hr", "-t", "all", "-o", "%i %T").stdout
        rows = [row.split() for row in listed.splitlines()]
        self.failed.update(name.partition("_")[0] for name, state in rows if state == "FAILED")
        return sum(state in ("PENDING", "RUNNING", "COMPLETING") for _, state in rows)

    def _resume_node(self):
        """Notes why the node is drained. An admin puts it back if nothing else will."""
        reason = run("sinfo", "-h", "-t", "drain", "-o", "%E").stdout.strip()
        if reason and reason != self._reason:
            self.drains[reason] += 1
        self._reason = reason
        if not reason or machine.node_monitors("recovery"):
            self._admin_comes = time.monotonic() + _ADMINS_DELAY
        elif time.monotonic() > self._admin_comes:
            self.resumed += 1
            run("scontrol", "update", "NodeName=node1", "State=UNDRAIN", check=False)

    def faults(self):
        """Only a fault of the hardware may drain the node."""
        return sum(n for reason, n in self.drains.items() if not _HARDWARE_FAULT.search(reason))

    def stop(self):
        for reason, number in self.drains.items():
            print(f"{number} drains: {reason}")
        print(f"{self.resumed} of those needed an admin")
        self.cluster.stop()


class CountOnlySlurm(Slurm):
    gres, gres_conf = "claim", ""

    def __init__(self):
        machine.configure(slurm_gres=self.gres)
        super().__init__()


class Workstation(System):
    total = 1000
    accidents = ("tidy-up", "unhealthy GPU", "Xids", "lost GPU", "GPU that needs a reset")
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
        with (job.folder / "errors.out").open("w") as errors:
            job.process = machine.start(
                *command, user=user, stdout=DEVNULL, stderr=errors, umask=0o077
            )
        job.id = job.process.pid
        self.processes.append(job.process)
        return job

    def take_every_gpu(self):
        return self.submit(GPUS, "root" if machine.ROOT else ALICE, [])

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


SYSTEMS = {
    "sge": GridEngine,
    "two-hosts": TwoHosts,
    "cgroup-v1": OnVersion1,
    "slurm": Slurm,
    "slurm-count-only": CountOnlySlurm,
    "local": Workstation,
}
