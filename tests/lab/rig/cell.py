"""A real Grid Engine cell on the lab machine: host node1, queue all.q and consumable gpu."""

import contextlib
import getpass
import os
import re
from pathlib import Path
from xml.etree import ElementTree

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host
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
SLOTS = 64


def edited(text, **settings):
    """A Grid Engine object's text with some settings replaced."""
    lines = text.replace("\\\n", "").splitlines()
    kept = [line for line in lines if line.split() and line.split()[0] not in settings]
    return "".join(f"{line}\n" for line in [*kept, *(f"{k} {v}" for k, v in settings.items())])


def qconf(*arguments):
    return run("qconf", *arguments).stdout


def load(option, text):
    (FOLDER / "global").write_text(text)  # -Mconf takes the file's name for the host's.
    qconf(option, FOLDER / "global")


def shepherds(folder):
    """The running shepherds whose spool folders match the pattern, on any host."""
    texts = map(machine.text_of, SPOOL.glob(f"execd/*/active_jobs/{folder}/pid"))
    running = machine.find_processes("sge_shepherd")
    return [int(text) for text in texts if text.strip() and int(text) in running]


class Job(Workload):
    id = None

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
    def __init__(self, admin="sgeadmin"):
        """`admin` is the bootstrap file's admin_user: "sgeadmin", as Debian has it, or "none"."""
        self.admin = admin if machine.ROOT else getpass.getuser()
        self._daemons = {}
        os.environ.update(ENVIRONMENT)
        self._spool_defaults()
        self.start_qmaster()
        scheduler = {"schedule_interval": "0:0:1", "flush_submit_sec": 1, "flush_finish_sec": 1}
        load("-Msconf", edited(qconf("-ssconf"), job_load_adjustments="NONE", **scheduler))
        self._add_parallel_environment("smp", "$pe_slots")
        self._add_parallel_environment("mpi", "$round_robin")
        self._queue = edited(
            qconf("-sq"),
            qname="all.q",
            hostlist="node1",
            slots=SLOTS,
            pe_list="smp mpi",
            load_thresholds="NONE",
            shell="/bin/sh",
            tmpdir="/tmp,[node2=/dev/shm]",  # Each execd removes a job's folder there.
            shell_start_mode="unix_behavior",
            **HOOKS,
        )
        load("-Aq", self._queue)
        self._complexes, self._original = qconf("-sc"), {}
        self.start_execd()
        self.reset()

    def _spool_defaults(self):
        machine.remove(FOLDER)
        for folder in (COMMON, SPOOL / "qmaster", SPOOL / "execd"):
            folder.mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (FOLDER / "root" / name).symlink_to(f"/var/lib/gridengine/{name}")
        (COMMON / "act_qmaster").write_text("node1\n")
        (COMMON / "settings.sh").write_text(
            "".join(f"{name}={value}; export {name}\n" for name, value in ENVIRONMENT.items())
        )
        spooling = f"{COMMON};{SPOOL}/qmaster"
        bootstrap = edited(
            (SHARE / "default-bootstrap").read_text(),
            admin_user=self.admin,
            spooling_method="classic",
            spooling_lib="libspoolc",
            spooling_params=spooling,
            qmaster_spool_dir=SPOOL / "qmaster",
        )
        (COMMON / "bootstrap").write_text(bootstrap)
        configuration = edited(
            (SHARE / "default-configuration").read_text(),
            execd_spool_dir=SPOOL / "execd",
            mailer="/bin/true",
            administrator_mail="none",
            min_uid=0,
            min_gid=0,
            load_report_time="00:00:01",
            login_shells="none",
            reporting_params="accounting=true reporting=false accounting_flush_time=00:00:00",
        )
        (FOLDER / "global").write_text(configuration)
        self._give_to_admin()
        run("spoolinit", "classic", "libspoolc", spooling, "init")
        run("spooldefaults", "configuration", FOLDER / "global")
        run("spooldefaults", "complexes", SHARE / "util/resources/centry")
        run("spooldefaults", "usersets", SHARE / "util/resources/usersets")
        run("spooldefaults", "managers", "root" if self.admin == "none" else self.admin)
        self._give_to_admin()

    def _give_to_admin(self):
        if self.admin == "sgeadmin":
            run("chown", "-R", "sgeadmin:", COMMON.parent, SPOOL)

    def offer_parallel_environment(self, name, rule, **settings):
        """Adds one to the queue, until the next reset."""
        self._add_parallel_environment(name, rule, **settings)
        qconf("-aattr", "queue", "pe_list", name, "all.q")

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
        machine.kill(self._daemons.pop(pid_file))

    def start_qmaster(self):
        self._start("sge_qmaster", SPOOL / "qmaster/qmaster.pid")
        wait_for(lambda: run("qconf", "-sh", check=False).returncode == 0)

    def stop_qmaster(self):
        self._stop(SPOOL / "qmaster/qmaster.pid")

    @property
    def qmaster(self):
        return self._daemons[SPOOL / "qmaster/qmaster.pid"]

    def start_execd(self, host="node1"):
        prefix = [] if host == "node1" else second_host().enter
        self._start("sge_execd", SPOOL / f"execd/{host}/execd.pid", *prefix)
        wait_for(lambda: host not in run("qselect", "-qs", "u", check=False).stdout)

    def stop_execd(self, host="node1"):
        self._stop(SPOOL / f"execd/{host}/execd.pid")

    def dead_execds(self):
        dead = (file for file, pid in self._daemons.items() if not machine.alive(pid))
        return [file.parent.name for file in dead if file.name == "execd.pid"]

    def add_node2(self, capacity=True):
        """Puts the second host in the queue, as an execution and submit host."""
        if SPOOL / "execd/node2/execd.pid" not in self._daemons:
            unset = ("load_scaling", "complex_values", "user_lists", "xuser_lists", "projects")
            unset += ("xprojects", "usage_scaling", "report_variables")
            load("-Ae", edited("", hostname="node2", **dict.fromkeys(unset, "NONE")))
            # The hosts share their processes, so each execd would kill the other's by group id.
            self._configure_host("-Aconf", "node2", edited("", gid_range="30000-30099"))
            self.set_queue(hostlist="node1 node2")
            self.start_execd("node2")
        self.set_queue(hostlist="node1 node2")
        run("qconf", "-as", "node2", check=False)
        self._set_capacities("gpu=4" if capacity else "NONE")
        return second_host().reset()

    def stop(self):
        machine.kill(*self._daemons.values(), *machine.find_processes("sge_shepherd"))

    def reset(self):
        """Undoes what a test may do to a cell, short of stopping its daemons."""
        if self.has_jobs():
            run("qdel", "-f", "-u", "*", check=False)
        machine.kill(*machine.find_processes(f"{machine.LAB}/workload.py"))
        wait_for(lambda: not self.has_jobs() and not machine.find_processes("sge_shepherd"))
        run("qmod", "-cq", "*", check=False)
        run("qconf", "-as", "node1", check=False)
        load("-Mq", self._queue)
        self.define_consumables(gpu="JOB")
        if self._original:
            self.reconfigure(**self._original)
            self._original = {}
        self._forget_sensors()

    def reconfigure(self, **settings):
        """Changes the global configuration until the next reset."""
        text = edited(qconf("-sconf").partition("\n")[2])
        current = dict(line.split(None, 1) for line in text.splitlines())
        self._original = {**{key: current[key] for key in settings}, **self._original}
        load("-Mconf", edited(text, **settings))
        if "max_aj_tasks" not in settings:
            # execd fetches a new configuration in its own time, but at once when it starts.
            self.restart_execds()

    def restart_execds(self):
        for host in ("node1", "node2"):
            if SPOOL / f"execd/{host}/execd.pid" in self._daemons:
                self.stop_execd(host)
                self.start_execd(host)

    def use_task_hook(self, folder=BIN):
        self.reconfigure(shepherd_cmd=folder / "gpuclaim-shepherd")

    @contextlib.contextmanager
    def host_setting(self, host, **settings):
        """Changes one host's own configuration, for the length of the block."""
        own = run("qconf", "-sconf", host, check=False).stdout.partition("\n")[2]
        self._configure_host("-Mconf" if own else "-Aconf", host, edited(own, **settings))
        self.restart_execds()
        try:
            yield
        finally:
            self._configure_host("-Mconf", host, own) if own else qconf("-dconf", host)
            self.restart_execds()

    def _configure_host(self, option, host, text):
        (FOLDER / host).write_text(text)
        qconf(option, FOLDER / host)

    def uninstall(self, queue="all.q", command="gpuclaim", **options):
        """Runs `gpuclaim uninstall sge`, and follows its advice if a load value stays."""
        process = machine.start(command, "uninstall", "sge", "--queue", queue, **options)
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
            self._clear_load_values(host)

    def _clear_load_values(self, host):
        pid = self._daemons[SPOOL / f"execd/{host}/execd.pid"]
        qconf("-ke", host)
        wait_for(lambda: not machine.alive(pid))
        self.start_execd(host)

    def _forget_sensors(self, name="gpu"):
        """qmaster may keep the last report of an earlier test's sensor."""
        for host in qconf("-sel").split():
            if f"{name}=" in qconf("-se", host).partition("load_values")[2]:
                self._clear_load_values(host)

    def remove_complex(self, name="gpu"):
        self._forget_sensors(name)
        self.define_consumables()
        assert f"\n{name} " not in qconf("-sc")

    def has_jobs(self):
        return bool(run("qstat", "-u", "*").stdout)

    def queue_errors(self):
        return run("qselect", "-qs", "E", check=False).stdout.split()

    def define_consumables(self, capacity=4, default=0, **kinds):
        """Each kind is JOB (counted per job) or YES (per slot). "gpu" has the shortcut "g"."""
        self._set_capacities("NONE")
        rows = [
            f"{name} {'g' if name == 'gpu' else name} INT <= YES {kind} {default} 0\n"
            for name, kind in kinds.items()
        ]
        (FOLDER / "complexes").write_text(self._complexes + "".join(rows))
        run("qconf", "-Mc", FOLDER / "complexes", check=False)  # It fails if nothing changes.
        self._set_capacities(",".join(f"{name}={capacity}" for name in kinds) or "NONE")

    def _set_capacities(self, values):
        qconf("-rattr", "exechost", "complex_values", values, *qconf("-sel").split())

    def set_queue(self, **settings):
        load("-Mq", edited(qconf("-sq", "all.q"), **settings))

    def use_hooks(self, folder=BIN, user="root"):
        self.set_queue(**{hook: f"{user}@{folder}/gpuclaim-{hook}" for hook in HOOKS})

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
