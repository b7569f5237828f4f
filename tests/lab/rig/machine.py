"""The throw-away machine that tests/lab/enter provides: its paths, users and processes."""

import contextlib
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.lab.rig.build import CACHE

LAB = Path("/run/lab")
BIN = LAB / "env/bin"
STATE = Path("/run/gpuclaim")
USER_STATE = Path("/tmp/gpuclaim")
CONFIG = Path("/etc/gpuclaim/config.toml")
LAUNCHERS = Path("/etc/gpuclaim/hooks")
LOG = Path("/var/log/gpuclaim.log")
PAM = Path("/etc/pam.d/sshd")
STOCK_PAM = CACHE / "tree/etc/pam.d/sshd"
WORK = LAB / "work"
CUPY = LAB / "cupy"

INSIDE = BIN.is_dir()
ROOT = os.geteuid() == 0
ALICE, BOB, CAROL = ("alice", "bob", "carol") if ROOT else (getpass.getuser(),) * 3
WITHOUT_CAPABILITIES = [] if ROOT else ["setpriv", "--ambient-caps=-all", "--inh-caps=-all"]


def wait_for(condition, timeout=60, explain=lambda: ""):
    """The first true value that `condition` returns."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if began > deadline:
            place = getattr(condition, "__code__", condition)
            raise TimeoutError(f"still waiting for {place} after {timeout} s\n{explain()}")
        # A check that runs a program must not take the cores from what it is waiting for.
        pause = min(1.3 * pause, 0.2)
        time.sleep(max(pause, min(8 * (time.monotonic() - began), 1)))


def as_user(user):
    """The prefix that makes a command run as `user`, with none of the lab's privileges."""
    if not ROOT:
        return WITHOUT_CAPABILITIES
    home = f"HOME={LAB}/home/{user}"
    identity = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return ["setpriv", *identity, "env", home, f"USER={user}", f"LOGNAME={user}"]


def start(*command, user=None, env=None, **options):
    words = [*(as_user(user) if user else []), *map(os.fspath, command)]
    pipe = subprocess.PIPE
    defaults = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, "cwd": WORK}
    return subprocess.Popen(
        words, env={**os.environ, **(env or {})}, errors="replace", **{**defaults, **options}
    )


def finish(process, input=None, timeout=90):
    try:
        stdout, stderr = process.communicate(input, timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*command, check=True, input=None, timeout=90, **options):
    if input is not None:
        options["stdin"] = subprocess.PIPE
    done = finish(start(*command, **options), input, timeout)
    assert not (check and done.returncode), f"{done.args} failed:\n{done.stdout}{done.stderr}"
    return done


def write_atomically(path, text):
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, errors="surrogateescape")
    draft.replace(path)


def script(body, shell="/bin/sh"):
    """The path of a new script that every user can run."""
    with tempfile.NamedTemporaryFile("w", dir=LAB, prefix="script-", delete=False) as file:
        file.write(f"#!{shell}\n{body}\n")
    os.chmod(file.name, 0o755)
    return Path(file.name)


def hooks_with_interpreter(body):
    """A folder with copies of the launchers, in which a shell script stands in for Python."""
    folder = Path(tempfile.mkdtemp(dir=LAB, prefix="hooks-"))
    folder.chmod(0o755)
    for launcher in BIN.glob("gpuclaim-*"):
        shutil.copy(launcher, folder)
    script(body).rename(folder / "python3")
    return folder


def wrapped(program, body):
    """Variables under which `program` is a shell script. In `body`, "$@" runs the real one."""
    folder = Path(tempfile.mkdtemp(dir=LAB, prefix="wrapper-"))
    folder.chmod(0o755)
    script(f'set -- {shutil.which(program)} "$@"\n{body}').rename(folder / program)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def configure(**settings):
    CONFIG.parent.mkdir(exist_ok=True)
    write_atomically(CONFIG, "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))


def install_cupy(folder=CACHE / "cupy"):
    """Adds the real CuPy to the lab's environment, with its kernels on the CPU."""
    CUPY.symlink_to(folder / "packages")


def text_of(path):
    return path.read_text(errors="replace") if path.exists() else ""


def status(user=BOB, **options):
    return json.loads(run("gpuclaim", "status", "--json", user=user, **options).stdout)["gpus"]


def states():
    return [gpu["state"] for gpu in status()]


def claim_files(state=STATE):
    return sorted([*state.glob("claims/GPU-*"), *state.glob("claims/MIG-*")])


def stat_fields(pid):
    """/proc/PID/stat from the state on, or None for a process that has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields
    return None


def alive(pid):
    return stat_fields(pid) is not None


def parent_of(pid):
    return int(stat_fields(pid)[1])


def descends_from(pid, ancestors):
    while fields := stat_fields(pid):
        if (pid := int(fields[1])) in ancestors:
            return True
    return False


def has_open(pid, path):
    with contextlib.suppress(FileNotFoundError):
        return path in [descriptor.readlink() for descriptor in Path(f"/proc/{pid}/fd").iterdir()]
    return False


def command_lines():
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield int(entry.name), (entry / "cmdline").read_bytes().decode(errors="replace")


def find_processes(text, start=""):
    """Only the lab's own processes are in sight. Not pytest, whose arguments may be anything."""
    ours = (1, os.getpid())
    lines = ((pid, line.replace("\0", " ")) for pid, line in command_lines() if pid not in ours)
    return [pid for pid, line in lines if text in line and line.startswith(start)]


def holders():
    return find_processes("gpuclaim.holders ")


def monitors():
    """Those of jobs."""
    return find_processes("gpuclaim.monitor ")


def node_monitors(name=""):
    return find_processes(f"gpuclaim.monitor.{name}")


def warm_ups():
    return find_processes("gpuclaim.node.nvml.awake")


def kill(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, pids)))


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def mounted(*arguments):
    """A mount for the length of the block. The last argument is the mount point."""
    run("mount", *arguments)
    try:
        yield
    finally:
        run("umount", "--lazy", arguments[-1])


@contextlib.contextmanager
def syslog():
    """Gives a function that returns what has been sent to syslog since its last call."""

    def received():
        messages = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                messages += listener.recv(1 << 16, socket.MSG_DONTWAIT) + b"\n"
        return messages.decode()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("/dev/log")
        os.chmod("/dev/log", 0o666)
        try:
            yield received
        finally:
            os.unlink("/dev/log")


def installed_files():
    return [
        *Path("/etc").glob("*.d/gpuclaim*"),
        *Path("/etc/csh").glob("*.d/gpuclaim*"),
        *LAUNCHERS.glob("*"),
    ]


def save_files(*paths):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in paths}


def restore_files(saved):
    """Puts back what an install wrote, with the folder that it made for the ledger."""
    for path, (content, mode) in saved.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(mode)
    if saved:
        STATE.mkdir(exist_ok=True)


def reset():
    """Back to a machine that has never run gpuclaim."""
    kill(*find_processes("gpuclaim.lifecycle.late_epilog "))
    kill(*monitors(), *node_monitors())
    kill(*holders(), *warm_ups(), *find_processes(f"{LAB}/workload.py"))
    kill(*find_processes(f"{WORK}/"))
    for path in (
        STATE,
        USER_STATE,
        Path("/tmp/safe_gpu"),
        Path("/tmp/gpu_allocation_lock"),
        CONFIG.parent,
        LOG,
        WORK,
        CUPY,
        Path("/var/lib/gpuclaim"),
        *LAB.glob("home/*/.local/state/gpuclaim/jobs"),  # Job ids may start again.
        LAB / "state/gpuclaim/jobs",
        *LAB.glob("home/*/.local/state/gpuclaim/usage"),
        *LAB.glob("home/*/.local/state/gpuclaim/withheld"),
        LAB / "state/gpuclaim/withheld",
    ):
        remove(path)
    for path in installed_files():
        path.unlink()
    write_atomically(PAM, STOCK_PAM.read_text())
    WORK.mkdir()
    WORK.chmod(0o777)
    shutil.copy(Path(__file__).with_name("workload.py"), LAB)
