"""A real Grid Engine cell on the lab machine, as Debian ships it and the README then sets it up.

Its queue is all.q, on node1. A test may add node2.
"""

import contextlib
import getpass
import os
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import ALICE, BIN, run, wait_for
from tests.lab.rig.runs import Workload

FOLDER = machine.LAB / "sge"
COMMON = FOLDER / "root/default/common"
SPOOL = FOLDER / "spool"
SHARE = Path("/usr/share/gridengine")
ENVIRONMENT = {
    "SGE_ROOT": str(FOLDER / "root"),
    "SGE_CELL": "default",
    "SGE_QMASTER_PORT": "6444",
    "SGE_EXECD_PORT": "6445",
}
HOOKS = {"prolog": f"root@{BIN}/gpuclaim-prolog", "epilog": f"root@{BIN}/gpuclaim-epilog"}
HOSTS = ("node1", "node2")
INSTALL = ("gpuclaim", "install", "sge")
# How a test finds the cell. Without the sensor, jobs reach a node that is short of GPUs.
BARE, INSTALLED, NO_SENSOR = "bare", "installed", "no sensor"

# All that differs from a stock cell. The accounting file keeps its 15 s, which can change a result.
SHORT_LOAD_REPORTS = {"load_report_time": "00:00:01"}
QUICK_SCHEDULER = {
    "schedule_interval": "0:0:1",
    "flush_submit_sec": 1,
    "flush_finish_sec": 1,
    "job_load_adjustments": "NONE",
}
NO_MAIL = {"mailer": "/bin/true", "administrator_mail": "none"}
# The labs, and each one's two hosts, share one machine's cores and /tmp.
SHARED_MACHINE = {"slots": 64, "load_thresholds": "NONE", "tmpdir": "/tmp,[node2=/dev/shm]"}


def edited(text, **settings):
    """A Grid Engine object's text with some settings replaced."""
    lines = text.replace("\\\n", "").splitlines()
    kept = [line for line in lines if line.split() and line.split()[0] not in settings]
    return "".join(f"{line}\n" for line in [*kept, *(f"{k} {v}" for k, v in settings.items())])


def qconf(*arguments):
    return run("qconf", *arguments).stdout


def load(option, text, name="global"):
    (FOLDER / name).write_text(text)  # -Mconf takes the file's name for the host's.
    qconf(option, FOLDER / name)


@contextlib.contextmanager
def added_queue(name):
    """A copy of all.q, for the length of the block. Its jobs must have ended by then."""
    load("-Aq", edited(qconf("-sq", "all.q"), qname=name))
    try:
        yield
    finally:
        wait_for(lambda: run("qconf", "-dq", name, check=False).returncode == 0)


def add_queue(name, **settings):
    """A copy of all.q, until the next reset."""
    load("-Aq", edited(qconf("-sq", "all.q"), qname=name, **settings))


def add_quota(name, *rules):
    lines = ["{", f"name {name}", "enabled TRUE", *(f"limit {rule}" for rule in rules), "}"]
    load("-Arqs", "".join(f"{line}\n" for line in lines))


def listed(option):
    done = run("qconf", option, check=False)
    return [] if done.returncode else done.stdout.split()


def remove_policies():
    """Removes all quotas, and all queues but all.q."""
    for name in listed("-srqsl"):
        qconf("-drqs", name)
    queues = [name for name in listed("-sql") if name != "all.q"]
    for name in queues:
        load("-Mq", edited(qconf("-sq", name), subordinate_list="NONE"))
    for name in queues:
        qconf("-dq", name)


def configuration(host="global"):
    """The global configuration, or a host's own. That is empty if it has none."""
    return edited(run("qconf", "-sconf", host, check=False).stdout.partition("\n")[2])


def set_configuration(host, text):
    if text == (before := configuration(host)):
        return
    load("-Mconf" if before else "-Aconf", text, host) if text else qconf("-dconf", host)


def without(text, *keys):
    return "".join(line for line in text.splitlines(True) if line.split()[0] not in keys)


def names_in(text):
    return [line.split()[0] for line in text.splitlines()]


def capacities(host):
    return re.search(r"complex_values +(.*)", edited(qconf("-se", host)))[1].replace(" ", "")


def set_capacities(values, *hosts):
    qconf("-rattr", "exechost", "complex_values", values or "NONE", *hosts)


def set_complexes(text):
    (FOLDER / "complexes").write_text(text)
    done = run("qconf", "-Mc", FOLDER / "complexes", check=False)
    assert done.returncode == 0 or "not been changed" in done.stderr, done.stderr


class SetUp(NamedTuple):
    """All of a cell that an install changes, so that each test can start from a copy."""

    complexes: str
    queue: str
    configurations: dict
    capacities: dict
    submit_hosts: list
    files: dict
    pam: str

    @staticmethod
    def save():
        return SetUp(
            qconf("-sc"),
            edited(qconf("-sq", "all.q"), hostlist="node1"),
            {host: configuration(host) for host in ("global", *HOSTS)},
            {host: capacities(host) for host in HOSTS},
            qconf("-ss").split(),
            machine.save_files(*machine.installed_files(), *COMMON.glob("gpuclaim*")),
            machine.text_of(machine.PAM),
        )

    def without_sensor(self):
        hosts = {host: without(self.configurations[host], "load_sensor") for host in HOSTS}
        return self._replace(configurations={**self.configurations, **hosts})

    def restore(self):
        load("-Mq", self.queue)
        remove_policies()
        for host, text in self.configurations.items():
            set_configuration(host, text)
        set_capacities("", *HOSTS)
        if (defined := qconf("-sc")) != self.complexes:
            # A test's own complex may have taken the name of one of these as its shortcut.
            set_complexes(without(defined, *set(names_in(defined)) - set(names_in(self.complexes))))
            set_complexes(self.complexes)
        for host, values in self.capacities.items():
            set_capacities(values, host)
            run("qconf", "-as" if host in self.submit_hosts else "-ds", host, check=False)
        for path in (*machine.installed_files(), *COMMON.glob("gpuclaim*")):
            path.unlink()
        machine.restore_files(self.files)
        machine.write_atomically(machine.PAM, self.pam)


def shepherds(folder):
    """The running shepherds whose spool folders match the pattern, on any host."""
    texts = map(machine.text_of, SPOOL.glob(f"execd/*/active_jobs/{folder}/pid"))
    running = machine.find_processes("sge_shepherd")
    return [int(text) for text in texts if text.strip() and int(text) in running]


def kill_grid_engine():
    for name in ("/usr/lib/gridengine/sge_", "sge_shepherd", "gpuclaim-sensor"):
        machine.kill(*machine.find_processes(name))


class Job(Workload):
    id = None

    def explain(self):
        said = machine.text_of(SPOOL / "qmaster/messages").splitlines()[-12:]
        return "\n".join([super().explain(), "qmaster:", *said, run("qstat", "-u", "*").stdout])

    def states(self):
        listing = ElementTree.fromstring(run("qstat", "-xml", "-u", "*").stdout)
        rows = [row for row in listing.iter("job_list") if row.findtext("JB_job_number") == self.id]
        return [row.findtext("state") for row in rows]

    def finish(self):
        """Lets the job end, and returns its first report once the epilog is over."""
        self.let_go()
        self.wait_until_gone()
        assert self.reports(), self.explain()
        return self.reports()[0]

    def wait_until_gone(self):
        self.wait_for(lambda: not self.states())

    def wait_until_refused(self):
        """The job's output, once the job is in its error state without having run."""
        self.wait_for(lambda: self.reports() or any("E" in state for state in self.states()))
        assert not self.reports(), self.explain()
        return self.output

    def shepherd(self):
        return int(wait_for(lambda: machine.text_of(self.spool / "pid").strip()))

    @property
    def spool(self):
        return SPOOL / f"execd/node1/active_jobs/{self.id}.1"


class Cell:
    def __init__(self, admin="sgeadmin", set_up=INSTALLED, short_intervals=True):
        """`admin` is the bootstrap file's admin_user: "sgeadmin", as Debian has it, or "none"."""
        self.admin = admin if machine.ROOT else getpass.getuser()
        self._daemons = {}
        os.environ.update(ENVIRONMENT)
        self._spool_defaults(SHORT_LOAD_REPORTS if short_intervals else {})
        self.start_qmaster()
        if short_intervals:
            load("-Msconf", edited(qconf("-ssconf"), **QUICK_SCHEDULER))
        self._add_hosts()
        self._add_parallel_environment("smp", "$pe_slots")
        self._add_parallel_environment("mpi", "$round_robin")
        queue = {"qname": "all.q", "hostlist": "node1", "pe_list": "smp mpi", **SHARED_MACHINE}
        load("-Aq", edited(qconf("-sq"), **queue))
        self._set_ups = {BARE: SetUp.save()}
        self.reset(set_up)

    def _spool_defaults(self, intervals):
        """Does what Debian's init_cluster does, in the lab's folders."""
        machine.remove(FOLDER)
        for folder in (COMMON, SPOOL / "qmaster", SPOOL / "spooldb", SPOOL / "execd"):
            folder.mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (FOLDER / "root" / name).symlink_to(f"/var/lib/gridengine/{name}")
        (COMMON / "act_qmaster").write_text("node1\n")
        (COMMON / "settings.sh").write_text(
            "".join(f"{name}={value}; export {name}\n" for name, value in ENVIRONMENT.items())
        )
        bootstrap = edited(
            (SHARE / "default-bootstrap").read_text(),
            admin_user=self.admin,
            spooling_params=SPOOL / "spooldb",
            qmaster_spool_dir=SPOOL / "qmaster",
        )
        (COMMON / "bootstrap").write_text(bootstrap)
        own = {"execd_spool_dir": SPOOL / "execd", **NO_MAIL, **intervals}
        if not machine.ROOT:  # Every job is the caller's, whatever ids those are.
            own.update(min_uid=0, min_gid=0)
        (FOLDER / "global").write_text(edited((SHARE / "default-configuration").read_text(), **own))
        self._give_to_admin()
        run("spoolinit", "berkeleydb", "libspoolb", SPOOL / "spooldb", "init")
        run("spooldefaults", "configuration", FOLDER / "global")
        run("spooldefaults", "complexes", SHARE / "util/resources/centry")
        run("spooldefaults", "usersets", SHARE / "util/resources/usersets")
        run("spooldefaults", "managers", "root" if self.admin == "none" else self.admin)
        self._give_to_admin()

    def _add_hosts(self):
        unset = ("load_scaling", "complex_values", "user_lists", "xuser_lists", "projects")
        unset += ("xprojects", "usage_scaling", "report_variables")
        for host in HOSTS:
            load("-Ae", edited("", hostname=host, **dict.fromkeys(unset, "NONE")))
        # The hosts share their processes, so each execd would kill the other's by group id.
        set_configuration("node2", edited("", gid_range="30000-30099"))
        qconf("-as", "node1")

    def _install(self):
        """Runs the README's command for both hosts, and keeps what it has made."""
        self._set_ups[BARE].restore()
        start_ssh()
        second_host().reset()
        self.set_queue(hostlist=" ".join(HOSTS))
        # In a lab that root has not started, all the files belong to an ordinary user.
        run(*INSTALL, *([] if machine.ROOT else ["--force"]), timeout=200)
        installed = SetUp.save()
        self._set_ups.update({INSTALLED: installed, NO_SENSOR: installed.without_sensor()})

    def reset(self, set_up=INSTALLED):
        """Undoes all that a test may have done, and starts node1's execd."""
        os.environ.update(ENVIRONMENT)
        self.shut_down()
        if set_up not in self._set_ups:
            self._install()
        self._set_up = self._set_ups[set_up]
        self._set_up.restore()
        self.start_execd()

    def end_jobs(self):
        if self.has_jobs():
            run("qdel", "-f", "-u", "*", check=False)
        machine.kill(*machine.find_processes(f"{machine.LAB}/workload.py"))
        wait_for(lambda: not self.has_jobs() and not machine.find_processes("sge_shepherd"))

    def shut_down(self):
        """Ends all jobs, and the execds. A load sensor would meddle in the next test."""
        self.end_jobs()
        run("qmod", "-cq", "*", check=False)
        self._shut_down_execds(*self._hosts_with_execd())

    def _give_to_admin(self):
        if self.admin == "sgeadmin":
            run("chown", "-R", "sgeadmin:", COMMON.parent, SPOOL)

    def offer_parallel_environment(self, name, rule, **settings):
        """Adds one to the queue, until the next reset."""
        self._add_parallel_environment(name, rule, **settings)
        run("qconf", "-aattr", "queue", "pe_list", name, "all.q", check=False)  # It may be there.

    def _add_parallel_environment(self, name, rule, **own):
        unused = ("user_lists", "xuser_lists", "start_proc_args", "stop_proc_args", "qsort_args")
        settings = {"pe_name": name, "slots": 999, "allocation_rule": rule, "urgency_slots": "min"}
        settings.update(control_slaves=True, job_is_first_task=False, accounting_summary=False)
        option = "-Mp" if name in run("qconf", "-spl", check=False).stdout.split() else "-Ap"
        load(option, edited("", **{**settings, **dict.fromkeys(unused, "NONE"), **own}))

    def _start(self, daemon, pid_file, *prefix):
        # Jobs and hooks inherit the daemon's environment, so it gets a small one.
        variables = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
        pid_file.unlink(missing_ok=True)
        command = ["env", "-i", "PATH=/usr/bin:/bin", *variables, f"/usr/lib/gridengine/{daemon}"]
        others = set(machine.find_processes("", start=command[-1]))

        for _ in range(4):
            run(*prefix, *machine.WITHOUT_CAPABILITIES, *command, stdout=None, stderr=None)
            with contextlib.suppress(TimeoutError):
                pid = wait_for(lambda: machine.text_of(pid_file).strip(), timeout=20)
                self._daemons[pid_file] = int(pid)
                return
            # qmaster may take a new execd for one that has just been killed, and turn it away.
            machine.kill(*set(machine.find_processes("", start=command[-1])) - others)
        raise TimeoutError(f"{daemon} does not start")

    def _stop(self, pid_file):
        if pid := self._daemons.pop(pid_file, None):
            machine.kill(pid)

    def start_qmaster(self):
        self._start("sge_qmaster", SPOOL / "qmaster/qmaster.pid")
        wait_for(lambda: run("qconf", "-sh", check=False).returncode == 0)

    def stop_qmaster(self):
        self._stop(SPOOL / "qmaster/qmaster.pid")

    @property
    def qmaster(self):
        return self._daemons[SPOOL / "qmaster/qmaster.pid"]

    def start_execd(self, host="node1", prefix=()):
        prefix = prefix if host == "node1" else second_host().enter
        self._start("sge_execd", SPOOL / f"execd/{host}/execd.pid", *prefix)
        wait_for(lambda: host not in run("qselect", "-qs", "u", check=False).stdout)

    def stop_execd(self, host="node1"):
        self._stop(SPOOL / f"execd/{host}/execd.pid")

    def dead_execds(self):
        dead = (file for file, pid in self._daemons.items() if not machine.alive(pid))
        return [file.parent.name for file in dead if file.name == "execd.pid"]

    def _hosts_with_execd(self):
        return [host for host in HOSTS if SPOOL / f"execd/{host}/execd.pid" in self._daemons]

    def _shut_down_execds(self, *hosts):
        """Unlike a kill, this makes qmaster forget their load values."""
        if not hosts:
            return
        pids = [self._daemons.pop(SPOOL / f"execd/{host}/execd.pid") for host in hosts]
        sensors = [pid for pid in machine.find_processes("") if machine.descends_from(pid, pids)]
        qconf("-ke", ",".join(hosts))
        wait_for(lambda: not any(map(machine.alive, pids)))
        machine.kill(*(pid for pid in sensors if pid in machine.find_processes("gpuclaim")))

    def add_node2(self):
        """Puts the second host in the queue, as an execution and submit host."""
        node2 = second_host().reset()
        if self._set_up.files:
            node2.state.mkdir()
        self.set_queue(hostlist=" ".join(HOSTS))
        run("qconf", "-as", "node2", check=False)
        if "node2" not in self._hosts_with_execd():
            self.start_execd("node2")
        return node2

    def stop(self):
        kill_grid_engine()

    def reconfigure(self, **settings):
        """Changes the global configuration, and takes any host's own value away."""
        set_configuration("global", edited(configuration(), **settings))
        for host in HOSTS:
            set_configuration(host, without(configuration(host), *settings))
        if "max_aj_tasks" not in settings:
            # execd fetches a new configuration in its own time, but at once when it starts.
            self.restart_execds()

    def restart_execds(self):
        for host in self._hosts_with_execd():
            self.stop_execd(host)
            self.start_execd(host)

    def use_task_hook(self, folder=BIN):
        self.reconfigure(shepherd_cmd=folder / "gpuclaim-shepherd")

    def configure_host(self, host, **settings):
        set_configuration(host, edited(configuration(host), **settings))
        self.restart_execds()

    def uninstall(self, *options, command="gpuclaim", **settings):
        """Runs `gpuclaim uninstall sge`, and follows its advice if a load value stays."""
        process = machine.start(command, "uninstall", "sge", *options, **settings)
        said = []
        for line in process.stdout:
            said.append(line)
            if line.startswith("Waiting") and "".join(said).count("Waiting") > 1:
                self.follow_advice(line)
        done = machine.finish(process)
        assert done.returncode == 0, "".join(said) + done.stderr
        return "".join(said)

    def follow_advice(self, text):
        for host in re.search(r"`qconf -ke (\S+)`", text)[1].split(","):
            self._shut_down_execds(host)
            self.start_execd(host)

    def has_jobs(self):
        return bool(run("qstat", "-u", "*").stdout)

    def queue_errors(self):
        return run("qselect", "-qs", "E", check=False).stdout.split()

    def define_consumables(self, capacity=4, default=0, **kinds):
        """Replaces the cell's own. Each kind is JOB (counted per job) or YES (per slot).

        "gpu" has the shortcut "g".
        """
        set_capacities("", *HOSTS)
        rows = [
            f"{name} {'g' if name == 'gpu' else name} INT <= YES {kind} {default} 0\n"
            for name, kind in kinds.items()
        ]
        set_complexes(without(self._set_up.complexes, "gpu") + "".join(rows))
        for host, values in self._set_up.capacities.items():
            traits = [value for value in values.split(",") if value.startswith("gpu_")]
            set_capacities(",".join([*traits, *(f"{name}={capacity}" for name in kinds)]), host)

    def set_queue(self, **settings):
        load("-Mq", edited(qconf("-sq", "all.q"), **settings))

    def use_hooks(self, folder=BIN, user="root"):
        self.set_queue(**{hook: f"{user}@{folder}/gpuclaim-{hook}" for hook in HOOKS})

    def switch_off(self, *hooks):
        """Wires programs that do nothing under our hooks' names, so the shepherd hook adds none."""
        for hook in hooks:
            path = machine.script("exit 0").rename(machine.LAB / f"gpuclaim-{hook}")
            self.set_queue(**{hook: f"root@{path}"})

    def wire_by_hand(self, user="root"):
        """Gives a bare cell only a consumable and the two hooks, straight from the environment."""
        self.define_consumables(gpu="JOB")
        self.use_hooks(user=user)

    def submit(self, *options, hold=False, open=False, extra=(), script='exec "$@"', **start):
        """Runs qsub. In `script`, "$@" is the workload; False runs that with no shell at all."""
        job = Job(*(["hold"] if hold else []), *(["open"] if open else []), *extra)
        (job.folder / "job.sh").write_text(f"#!/bin/sh\n{script}\n")
        program = [job.folder / "job.sh"] if script else ["-b", "y", "-shell", "n"]
        common = ["-terse", "-wd", job.folder, "-j", "y", "-o", job.folder / "$TASK_ID.out"]
        start.setdefault("user", ALICE)
        answer = run("qsub", *common, *options, *program, *job.command, **start).stdout
        job.id = re.match(r"\d+", answer)[0]
        return job
