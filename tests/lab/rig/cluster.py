"""A real Slurm cluster on the lab machine, set up as the README says.

It has slurmctld, and slurmd on node1 and optionally node2.
"""

import functools
import getpass
import os
import re
import time
from datetime import datetime
from pathlib import Path

from tests.lab.rig import cgroups, machine
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, LAUNCHERS, WITHOUT_CAPABILITIES, run, wait_for
from tests.lab.rig.runs import Workload

FOLDER = machine.LAB / "slurm"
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
    # Only some tests can have cgroups.
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    # Jobs share a node, which claims more cores than the machine has.
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "SlurmdParameters": "config_overrides",
    "GresTypes": "gpu",
}
SHORT_INTERVALS = {
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
    "KillWait": 2,
}
WITH_SLURMDBD = {
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageHost": "node1",
    "AccountingStorageTRES": "gres/gpu",
}
SLURMDBD = {
    "AuthInfo": DEFAULTS["AuthInfo"],
    "DbdHost": "node1",
    "SlurmUser": OWNER,
    "PidFile": FOLDER / "slurmdbd.pid",
    "StorageType": "accounting_storage/mysql",
    "StorageHost": "127.0.0.1",
    "StorageUser": "root",
}
IN_PCI_ORDER = "Name=gpu File=/dev/nvidia[2,3,0,1]"
DYNAMIC = {"MaxNodeCount": 4, "TreeWidth": 65533}
COUNT_ONLY = {"gres": "claim:4", "gres_conf": "", "GresTypes": "claim"}


def version():
    """Returns the lab's release of Slurm, such as (22, 5)."""
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", run("slurmd", "-V", cwd="/").stdout).groups()))


def _is_listening(port):
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


@functools.cache
def _installation():
    """Runs the README's commands, once. Returns the node's files, and the lines for slurm.conf."""
    earlier = machine.save_files(*machine.installed_files())
    run("gpuclaim", "install", "node")
    files = machine.save_files(*machine.installed_files())
    machine.restore_files(earlier)
    printed = run("gpuclaim", "install", "slurm").stdout.splitlines()
    return files, dict(line.split("=") for line in printed if not line.startswith("#"))


class Job(Workload):
    id = submitted = None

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

    def delay(self):
        """The seconds from its sbatch to the start that a hook has set for a requeued job."""
        self.wait_until("PENDING")
        assert "setting begin to" in DEFAULTS["SlurmctldLogFile"].read_text()
        return datetime.fromisoformat(self.field("eligibletime")).timestamp() - self.submitted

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


def _make_key(name):
    (FOLDER / name).write_bytes(os.urandom(1024))
    (FOLDER / name).chmod(0o600)


class Cluster:
    def __init__(self):
        self._daemons, self._cgroups, self._slurmd_options = {}, None, ()
        self.may_drain = False

    def start(
        self,
        gres="gpu:4",
        gres_conf=IN_PCI_ORDER,
        nodes=1,
        confined=False,
        partitions=("main Nodes=ALL Default=YES",),
        cgroup_conf="",
        slurmd_options=(),
        node_settings="",
        short_intervals=True,
        **settings,
    ):
        """With -Z among `slurmd_options`, the node is dynamic: slurm.conf has no line for it."""
        machine.remove(FOLDER)
        (FOLDER / "state").mkdir(parents=True)
        os.environ["SLURM_CONF"] = str(FOLDER / "slurm.conf")
        self._slurmd_options = slurmd_options
        if confined:
            self._cgroups = cgroups.for_slurmd()
            settings.update(ProctrackType="proctrack/cgroup", TaskPlugin="task/cgroup")
            cgroup_conf = f"{self._cgroups.settings}\nConstrainDevices=yes\n{cgroup_conf}"
        elif version() >= (23, 11):
            cgroup_conf = "CgroupPlugin=disabled"
        if cgroup_conf:
            (FOLDER / "cgroup.conf").write_text(f"{cgroup_conf}\n")
        files, hooks = _installation()
        if not (LAUNCHERS / "gpuclaim-environment").exists():  # A test may have installed another.
            machine.restore_files(files)
        settings = {**DEFAULTS, **(SHORT_INTERVALS if short_intervals else {}), **hooks, **settings}
        lines = [f"{key}={value}" for key, value in settings.items() if value]
        cpus = "CPUs=16"
        if "AutoDetect" in gres_conf:
            # Slurm checks a GPU's cores against the real ones, which the jobs then have to share.
            cpus = re.search(r"CPUs=.*ThreadsPerCore=\d+", run("slurmd", "-C").stdout)[0]
            partitions = [f"{partition} OverSubscribe=FORCE:16" for partition in partitions]
        if "-Z" not in slurmd_options:
            lines.append(f"NodeName=node[1-{nodes}] {cpus} Gres={gres} {node_settings}")
        lines += [f"PartitionName={partition}" for partition in partitions]
        (FOLDER / "slurm.conf").write_text("\n".join([*lines, ""]))
        (FOLDER / "gres.conf").write_text(f"{gres_conf}\n")
        self._start_munge()
        if settings.get("AuthType") == "auth/slurm":  # A configless slurmd uses any key it finds.
            _make_key("slurm.key")
        if settings.get("AccountingStorageType"):
            self._start_database()
            self.start_slurmdbd()
        self.start_controller()
        for number in range(1, nodes + 1):
            self.start_slurmd(f"node{number}")
        wait_for(lambda: self.node_states() == ["idle"] * nodes, explain=self.logs)
        return self

    def _start(self, name, *command):
        variables = {"PATH": "/usr/bin:/bin", "SLURM_CONF": os.environ["SLURM_CONF"]}
        clean = ["env", "-i", *(f"{key}={value}" for key, value in variables.items())]
        with (FOLDER / f"{name}.out").open("a") as log:
            self._daemons[name] = machine.start(*clean, *command, stdout=log, stderr=log, cwd="/")

    def _start_munge(self):
        _make_key("munge.key")
        files = [f"--{part}-file={FOLDER}/munge.{part}" for part in ("key", "pid", "seed")]
        self._start("munged", "/usr/sbin/munged", "-Ff", f"--socket={FOLDER}/munge.socket", *files)
        wait_for((FOLDER / "munge.pid").exists, explain=self.logs)
        # A configless slurmd needs munge before it has read where that is.
        Path("/run/munge").mkdir()
        Path("/run/munge/munge.socket.2").symlink_to(FOLDER / "munge.socket")

    def start_controller(self):
        self._start("slurmctld", *WITHOUT_CAPABILITIES, "/usr/sbin/slurmctld", "-D")
        # A client or slurmd that comes too early backs off for seconds.
        wait_for(lambda: _is_listening(6817))

    def _start_database(self):
        """With no grant tables, MariaDB starts on an empty folder. The loopback is private."""
        (data := FOLDER / "mariadb").mkdir()
        options = [f"--datadir={data}", f"--socket={data}/socket", "--bind-address=127.0.0.1"]
        options += ["--skip-grant-tables", f"--user={OWNER}", "--innodb-log-file-size=8M"]
        self._start("mariadbd", "/usr/sbin/mariadbd", "--no-defaults", *options)
        wait_for((data / "socket").exists, explain=self.logs)

    def start_slurmdbd(self):
        conf = FOLDER / "slurmdbd.conf"
        conf.write_text("".join(f"{key}={value}\n" for key, value in SLURMDBD.items()))
        conf.chmod(0o600)
        self._start("slurmdbd", *WITHOUT_CAPABILITIES, "/usr/sbin/slurmdbd", "-D")
        wait_for(lambda: _is_listening(6819), explain=self.logs)

    def start_slurmd(self, node="node1"):
        prefix = [] if node == "node1" else second_host().enter
        if self._cgroups:
            prefix = [*prefix, self._cgroups.entry]
        name = [] if "-N" in self._slurmd_options else ["-N", node]
        slurmd = ["/usr/sbin/slurmd", "-D", *name, *self._slurmd_options]
        self._start(node, *prefix, *WITHOUT_CAPABILITIES, *slurmd)

    def reconfigure(self):
        """Has the daemons read their files again, and waits for slurmd. It must be verbose."""

        def loads():
            return len(re.findall("slurmd started|got reconfigure", machine.text_of(log)))

        log = FOLDER / "slurmd-node1.log"
        before = loads()
        run("scontrol", "reconfigure")
        wait_for(lambda: loads() > before, explain=self.logs)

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
        if self._cgroups:
            self._cgroups.remove()
            self._cgroups = None
        for folder in ("/run/munge", "/run/slurm"):
            machine.remove(Path(folder))
        os.environ.pop("SLURM_CONF", None)

    def node_states(self):
        """Returns each node's state. sinfo repeats a node for each of its partitions."""
        listed = run("sinfo", "-ahN", "-o", "%N %T", check=False).stdout
        return list(dict(line.split() for line in listed.splitlines()).values())

    def logs(self):
        return "".join(machine.text_of(path)[-2000:] for path in FOLDER.glob("*.out"))

    def submit(self, *options, hold=False, open=False, extra=(), script='exec "$@"', **start):
        """Runs sbatch. In `script`, "$@" is the workload."""
        job = Job(*(["hold"] if hold else []), *(["open"] if open else []), *extra)
        (job.folder / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
        common = ["--parsable", "-D", job.folder, "-o", job.folder / "%j.out", "--open-mode=append"]
        start.setdefault("user", ALICE)
        command = ["sbatch", *common, *options, job.folder / "job.sh", *job.command]
        job.submitted = int(time.time())
        job.id = run(*command, **start).stdout.strip()
        return job
