"""What the soak runs its jobs on, and how it strikes them there."""

import contextlib
import json
import os
import random
import re
import signal
import time
from collections import Counter
from subprocess import DEVNULL

from tests.benchmarks.accidents import OUTAGES
from tests.benchmarks.endings import recording, true_status
from tests.lab.rig import cgroups, machine, upgrades
from tests.lab.rig.cell import COMMON, HOSTS, SPOOL, Cell, shepherds
from tests.lab.rig.cluster import DEFAULTS, FOLDER, Cluster
from tests.lab.rig.driver import uniform_node
from tests.lab.rig.machine import ALICE, BOB, CAROL, run
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload

GPUS = 8
# This share of the jobs goes through `gpuclaim submit`, and the rest through qsub or sbatch.
_SUBMITTED = 0.1
_ADMINS_DELAY = 5
_ACCOUNTING_TIME = 16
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

    def __init__(self):
        self.failed = set()
        """The ids of the jobs that the scheduler would not start."""
        self.bystanders = set()
        """Those of the jobs that a kill has struck besides the one that it was meant for."""

    def take_every_gpu(self):
        return self.submit(GPUS, ALICE, [])

    def log_in(self):
        return None

    def through_gpuclaim(self, options, script, work, user, tasks):
        """Now and then, returns a job that `gpuclaim submit` has submitted."""
        if random.random() > _SUBMITTED:
            return None
        job = Workload(*work)
        (job.folder / "job.sh").write_text(f"{script}\n")
        options = [*options, "--log", "{task}.out" if tasks > 1 else "job.out"]
        options += ["--array", str(tasks)] if tasks > 1 else []
        options += random.choice([["--wait"], []])
        command = ["gpuclaim", "submit", *options, "--", "sh", "job.sh", *job.command]
        with (job.folder / "said").open("w") as said:
            job.submitter = machine.start(*command, user=user, cwd=job.folder, stderr=said)
        job.id = job.submitter.stdout.readline().strip()
        return job if job.id else None  # A typo in the configuration has stopped it.

    def told(self, jobs):
        """Returns the status that each job's submitter is told, or None if there is none."""
        accounts, told = self.accounts(), {}
        listing = ["gpuclaim", "jobs", "--all", "--json"]
        answers = (run(*listing, user=user, timeout=900).stdout for user in (ALICE, BOB, CAROL))
        listed = {job["id"]: job["status"] for text in answers for job in json.loads(text)["jobs"]}
        for job in jobs:
            if not job.submitter:
                told[job] = max(accounts.get(job.id, {}).values(), default=None)
            else:
                status = machine.finish(job.submitter).returncode
                told[job] = status if "--wait" in job.submitter.args else listed.get(job.id, status)
        return told

    true_status = staticmethod(true_status)

    def own_results(self):
        """Further counts that must be 0, by name."""
        return {}


class GridEngine(System):
    accidents = ON_A_CLUSTER
    fates = ("qdel", "qdel -f", "shepherd", "shepherd and job", "holder", "hook")
    version = 2

    def __init__(self):
        super().__init__()
        self.cell, self.logins = Cell(), []
        # Only root's lab can confine jobs, and so survive their bad habits.
        self.parent = cgroups.ForExecd(self.version) if machine.ROOT else None
        self.cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")  # It would kill the strays.
        self.environment = upgrades.Environment()
        self.cell.reconfigure(load_sensor=upgrades.FOLDER / "bin/gpuclaim-sensor")
        self.queue_errors, self._next_check = 0, 0
        self.cell.define_consumables(capacity=GPUS, gpu="JOB")

    def submit(self, size, user, options, tasks=1):
        array = ["-t", f"1-{tasks}"] if tasks > 1 else []
        work, habit = self._work(size)
        script = recording(work)
        job = self.through_gpuclaim(["--gpus", str(size)], script, options, user, tasks)
        job = job or self.cell.submit(
            "-l", f"gpu={size}", *array, user=user, extra=options, script=script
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
        """Returns the state of each job or task that has not ended."""
        rows = [row.split() for row in run("qstat", "-g", "d", "-u", "*").stdout.splitlines()[2:]]
        for row in rows:
            if "E" in row[4]:
                self.failed.add(row[0])
                run("qmod", "-cj", row[0], check=False)
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + 3
            if self.cell.queue_errors():
                self.queue_errors += 1
                print(run("qstat", "-f", "-qs", "E", "-explain", "E").stdout)
                run("qmod", "-cq", "*")
        return {(row[0], row[-1]): "queued" if "qw" in row[4] else row[4] for row in rows}

    def explain(self, number):
        files = [machine.LOG, *SPOOL.glob("execd/*/messages"), SPOOL / "qmaster/messages"]
        return run("grep", "-hE", rf"[ =\"/]{number}\.[0-9]+\b", *files, check=False).stdout

    def delete(self, number):
        run("qdel", "-f", number, check=False)

    def accounts(self):
        """Returns what `qacct` has of each task's last run. 1 stands for a failure around it."""
        time.sleep(_ACCOUNTING_TIME)
        found = {}
        for line in machine.text_of(COMMON / "accounting").splitlines():
            fields = line.split(":")
            if len(fields) > 41 and fields[-4] == "NONE":  # Not a `qrsh -inherit`.
                failed, status = map(int, fields[11:13])
                was_forced = not float(fields[16])  # `qdel -f` leaves 0, and no usage.
                found.setdefault(fields[5], {})[fields[35]] = status or int(
                    failed > 0 or was_forced
                )
        return found

    def faults(self):
        return self.queue_errors + len(self.cell.queue_errors())

    def stop(self):
        self.cell.stop()
        if self.parent:
            self.parent.remove()


class TwoHosts(GridEngine):
    """Every other job has GPUs on both hosts, and runs a task on the one that is not its master."""

    fates = (*GridEngine.fates, "task", "task", "task's shepherd", "execd")
    _SCRIPT = """qrsh -inherit -V $(tail -n 1 $PE_HOSTFILE | cut -d' ' -f1) {0} & {0}; wait $!"""

    def __init__(self):
        super().__init__()
        self.states = (machine.STATE, self.cell.add_node2().reset(uniform_node(GPUS)).state)
        self.cell.define_consumables(capacity=GPUS, gpu="YES")
        self.cell.offer_parallel_environment("one-each", "1")
        self.crashes = 0

    def unfinished(self):
        # An execd of 8.1.9 that was restarted among tasks may abort later.
        for host in self.cell.dead_execds():
            self.crashes += 1
            self._restart_execd(host)
        return super().unfinished()

    def _restart_execd(self, host):
        """Every job that is sent or running meanwhile may lose a task, or its ending."""
        before = super().unfinished()
        self.cell.start_execd(host)
        after = super().unfinished()
        waiting = {key for key in after if after[key] == "queued" == before.get(key)}
        self.bystanders.update(number for number, _ in before.keys() - waiting)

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
        script = recording(self._SCRIPT.format(work))
        on_both = ["--nodes", "2", "--gpus", str(size), "--pe", "one-each", "--time", "150s"]
        job = self.through_gpuclaim(on_both, script, options, user, tasks)
        job = job or self.cell.submit(*request, user=user, extra=options, script=script)
        job.habit = habit
        return job

    def strike(self, job, fate):
        if fate == "task":
            signal_any([job.reports()[-1].pid])
        elif fate == "task's shepherd":
            signal_any(shepherds(f"{job.id}.1/*"))
        elif fate == "execd":
            self.cell.stop_execd(host := random.choice(HOSTS))
            self._restart_execd(host)
        else:
            return super().strike(job, fate)
        return fate == "task"


class OnVersion1(TwoHosts):
    version = 1


class Slurm(System):
    accidents = ON_A_CLUSTER
    fates = ("scancel", "slurmstepd", "holder", "hook")
    gres, gres_conf = "gpu", f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]"

    def __init__(self):
        super().__init__()
        self.environment, self.drains, self._statuses = upgrades.Environment(), Counter(), {}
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
        script = recording('"$@"')
        job = self.through_gpuclaim(["--gpus", str(size)], script, options, user, tasks)
        return job or self.cluster.submit(*request, *array, user=user, extra=options, script=script)

    def strike(self, job, fate):
        if fate == "slurmstepd":
            machine.kill(*machine.find_processes(f"slurmstepd: [{job.id}."))
            machine.kill(job.started().pid)
        run("scancel", job.id, check=False)
        return True

    def unfinished(self):
        self._resume_node()
        listed = run("squeue", "-hr", "-t", "all", "-O", "JobArrayID,State,exit_code").stdout
        states = {}
        for name, state, code in map(str.split, listed.splitlines()):
            number, _, task = name.partition("_")
            if state in ("PENDING", "RUNNING", "COMPLETING"):
                states[number, task] = "queued" if state == "PENDING" else state
            else:
                status = int(code.partition(":")[0]) if ":" in code else int(code) >> 8
                self._statuses.setdefault(number, {})[task] = status or int(state != "COMPLETED")
        return states

    def explain(self, number):
        files = [machine.LOG, *FOLDER.glob("*.log")]
        return run("grep", "-hiE", rf"(job=|jobid=|job |\[){number}\b", *files, check=False).stdout

    def delete(self, number):
        run("scancel", number, check=False)

    def accounts(self):
        return self._statuses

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
    accidents = ("tidy-up", "unhealthy GPU", "Xids", "lost GPU", "GPU that needs a reset")
    fates = ("kill -9", "holder", "any claimant")

    def __init__(self):
        super().__init__()
        self.processes, self.environment = [], None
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
        job.id, job.submitter = str(job.process.pid), job.process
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
            for process in self.processes[-1:]:
                self.bystanders.add(str(process.pid))
                process.kill()
            return False
        job.process.kill()
        return True

    def unfinished(self):
        self.processes = [process for process in self.processes if process.poll() is None]
        queued = {path.name.split("-")[-2] for path in machine.USER_STATE.glob("queue/GPU-*")}
        pids = (str(process.pid) for process in self.processes)
        return {(pid, ""): "queued" if pid in queued else "running" for pid in pids}

    def explain(self, number):
        return ""

    def delete(self, number):
        signal_any([int(number)])

    def accounts(self):
        return {}

    def true_status(self, job):
        """No script stands between the submitter and the program here."""
        return job.status if any(report.ended for report in job.reports()) else None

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
