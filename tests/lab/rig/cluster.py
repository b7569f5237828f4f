"""A real Slurm cluster on the lab machine: slurmctld, and slurmd on node1 and optionally node2."""

import getpass
import os
import re
import time
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BIN, WITHOUT_CAPABILITIES, run, wait_for
from tests.lab.rig.runs import Workload

FOLDER = machine.LAB / "slurm"
CONTROLLERS = [Path("/sys/fs/cgroup/devices"), Path("/sys/fs/cgroup/freezer")]
OWNER = getpass.getuser() if not machine.ROOT else "root"
DEFAULTS = {
    "ClusterName": "lab",
    "SlurmctldHost": "node1",
    "SlurmUser": OWNER,
    "SlurmdUser": OWNER,
    "AuthInfo": f"socket={FOLDER}/munge.socket",
    "MailProg": "/bin/true",
    "StateSaveLocation": FOLDER / "state",
    "SlurmdSpoolDir": FOLDER / "spool-%n",
    "SlurmctldPidFile": FOLDER / "slurmctld.pid",
    "SlurmdPidFile": FOLDER / "slurmd-%n.pid",
    "SlurmctldLogFile": FOLDER / "slurmctld.log",
    "SlurmdLogFile": FOLDER / "slurmd-%n.log",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
    "SlurmdParameters": "config_overrides",
    "ReturnToService": 2,
    "KillWait": 2,
    "GresTypes": "gpu",
    "PrologFlags": "Alloc",
    "Prolog": BIN / "gpuclaim-prolog",
    "Epilog": BIN / "gpuclaim-epilog",
    "TaskProlog": BIN / "gpuclaim-task-prolog",
}
COUNT_ONLY = {"gres": "claim:4", "gres_conf": "", "GresTypes": "claim"}

# Runs slurmd in a cgroup of its own, which it takes for the root of the hierarchy.
CONFINE = """
set -e
for group in {groups}; do echo $$ >"$group/cgroup.procs"; done
exec unshare --cgroup --mount sh -ec '
    mount -t tmpfs -o mode=755 lab /sys/fs/cgroup
    for name in devices freezer; do
        mkdir /sys/fs/cgroup/$name
        mount -t cgroup -o $name lab /sys/fs/cgroup/$name
    done
    exec "$@"' sh "$@"
"""


class Job(Workload):
    id = None

    def field(self, name):
        return run("squeue", "-h", "-t", "all", "-j", self.id, "-O", f"{name}:999").stdout.strip()

    def wait_until(self, *states):
        self.wait_for(lambda: self.field("state") in states)

    def wait_until_gone(self):
        self.wait_until("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def finish(self):
        """Lets the job end, and returns its first report once the epilog is over."""
        self.let_go()
        self.wait_until_gone()
        assert self.reports(), self.explain()
        return self.reports()[0]

    def wait_until_refused(self):
        self.wait_until_gone()
        assert (self.reports(), self.field("state")) == ([], "FAILED"), self.explain()
        return self.output

    def hurry(self, restarts=1):
        """Skips the two minutes that a requeued job would wait."""
        self.wait_for(lambda: self.field("restartcnt") == str(restarts))
        self.wait_until("PENDING")
        # slurmd takes a run that starts in the second of the last one's end for that one.
        ended = int(time.time())
        wait_for(lambda: int(time.time()) > ended + 1)
        run("scontrol", "update", f"JobId={self.id}", "StartTime=now")

    def stepds(self):
        return machine.find_processes(f"slurmstepd: [{self.id}.")


class Cluster:
    def __init__(self):
        self._daemons, self._groups = {}, []
        self.may_drain = False

    def start(
        self,
        gres="gpu:4",
        gres_conf="Name=gpu File=/dev/nvidia[0-3]",
        nodes=1,
        confined=False,
        **settings,
    ):
        machine.remove(FOLDER)
        (FOLDER / "state").mkdir(parents=True)
        os.environ["SLURM_CONF"] = str(FOLDER / "slurm.conf")
        if confined:
            settings.update(ProctrackType="proctrack/cgroup", TaskPlugin="task/cgroup")
            (FOLDER / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
            self._make_groups()
        lines = [f"{key}={value}" for key, value in {**DEFAULTS, **settings}.items() if value]
        lines += [
            f"NodeName=node[1-{nodes}] CPUs=16 Gres={gres}",
            "PartitionName=main Nodes=ALL Default=YES",
        ]
        (FOLDER / "slurm.conf").write_text("\n".join([*lines, ""]))
        (FOLDER / "gres.conf").write_text(f"{gres_conf}\n")
        self._start_munge()
        self.start_controller()
        for number in range(1, nodes + 1):
            self.start_slurmd(f"node{number}")
        wait_for(lambda: self.node_states() == ["idle"] * nodes, explain=self.logs)
        return self

    def _make_groups(self):
        name = f"gpuclaim-lab-{os.urandom(4).hex()}"
        memberships = Path("/proc/self/cgroup").read_text()
        for controller in CONTROLLERS:
            own = re.search(rf"(?m)^\d+:{controller.name}:/(.*)", memberships)[1]
            self._groups.append(controller / own / name)
            self._groups[-1].mkdir()

    def _start(self, name, *command):
        variables = {"PATH": "/usr/bin:/bin", "SLURM_CONF": os.environ["SLURM_CONF"]}
        clean = ["env", "-i", *(f"{key}={value}" for key, value in variables.items())]
        with (FOLDER / f"{name}.out").open("a") as log:
            self._daemons[name] = machine.start(*clean, *command, stdout=log, stderr=log, cwd="/")

    def _start_munge(self):
        key = FOLDER / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = [f"--{part}-file={FOLDER}/munge.{part}" for part in ("key", "pid", "seed")]
        self._start("munged", "/usr/sbin/munged", "-Ff", f"--socket={FOLDER}/munge.socket", *files)
        wait_for((FOLDER / "munge.pid").exists, explain=self.logs)

    def start_controller(self):
        self._start("slurmctld", *WITHOUT_CAPABILITIES, "/usr/sbin/slurmctld", "-D")
        # A client or slurmd that comes too early backs off for seconds.
        wait_for(lambda: ":1AA1 00000000:0000 0A" in Path("/proc/net/tcp").read_text())

    def start_slurmd(self, node="node1"):
        prefix = [] if node == "node1" else second_host().enter
        if self._groups:
            prefix = [
                *prefix,
                machine.script(CONFINE.format(groups=" ".join(map(str, self._groups)))),
            ]
        self._start(node, *prefix, *WITHOUT_CAPABILITIES, "/usr/sbin/slurmd", "-D", "-N", node)

    def pid(self, name):
        return self._daemons[name].pid

    def stop_daemon(self, name):
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def stop(self):
        for name in list(self._daemons):
            self.stop_daemon(name)
        for text in ("slurmstepd", "slurmscriptd", "srun ", "salloc ", "gpuclaim.lifecycle"):
            machine.kill(*machine.find_processes(text))
        while self._groups:
            group = self._groups.pop()
            for members in group.rglob("cgroup.procs"):
                machine.kill(*map(int, members.read_text().split()))
            wait_for(lambda group=group: _remove_group(group))

    def node_states(self):
        return run("sinfo", "-hN", "-o", "%T", check=False).stdout.split()

    def logs(self):
        return "".join(machine.text_of(path)[-2000:] for path in FOLDER.glob("*.out"))

    def submit(self, *options, hold=False, open=False, extra=(), script='exec "$@"', **start):
        """Runs sbatch. In `script`, "$@" is the workload."""
        job = Job(*(["hold"] if hold else []), *(["open"] if open else []), *extra)
        (job.folder / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
        common = ["--parsable", "-D", job.folder, "-o", job.folder / "%j.out", "--open-mode=append"]
        start.setdefault("user", ALICE)
        command = ["sbatch", *common, *options, job.folder / "job.sh", *job.command]
        job.id = run(*command, **start).stdout.strip()
        return job


def _remove_group(group):
    return run("find", group, "-depth", "-type", "d", "-delete", check=False).returncode == 0
