"""Times Grid Engine hooks inside real jobs, against a plain hook and any peers."""

import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

from tests.lab.rig import cgroups, machine
from tests.lab.rig.cell import BARE, HOOKS, Cell
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import BIN, WORK

PLAIN_HOOK = """
import os, subprocess, pynvml, fasteners
pynvml.nvmlInit()
qstat = "/usr/lib/gridengine/qstat"
subprocess.run([qstat, "-j", os.environ["JOB_ID"], "-xml"], capture_output=True, check=True)
"""

# Runs as the hook, with the real hook as its child. As a subreaper it can also count the CPU time
# of the probe, which the hook abandons.
STOPWATCH = f"""
import ctypes, json, os, sys, time
label, crowd, *command = sys.argv[1:]
ctypes.CDLL(None).prctl(36, 1)
if int(crowd) > 1:
    open(f"{WORK}/arrived/{{os.getpid()}}", "w").close()
    while len(os.listdir("{WORK}/arrived")) < int(crowd):
        time.sleep(0.2)
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
for pid in open(f"/proc/self/task/{{os.getpid()}}/children").read().split():
    if os.getsid(int(pid)) != int(pid):  # The holder has a session of its own.
        cpu += sum(os.wait4(int(pid), 0)[2][:2])
with open("{WORK}/times", "a") as file:
    print(json.dumps([label, wall, cpu]), file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""

# The hook's Python, with a clock on the calls that take and drop the lock.
LOCK_CLOCK = f"""
import fcntl, json, os, runpy, sys, time
sys.argv, lockf, taken = sys.argv[3:], fcntl.lockf, []
def timed_lockf(file, operation):
    lockf(file, operation)
    taken.append(time.perf_counter())
    if operation == fcntl.LOCK_UN:
        with open("{WORK}/times", "a") as times:
            print(json.dumps(["lock", taken[-1] - taken[-2], 0]), file=times)
fcntl.lockf = timed_lockf
runpy.run_module("gpuclaim.lifecycle", run_name="__main__")
"""


IDLE_JOB = ': >"$SGE_TASK_ID.up"; while [ ! -e go ]; do sleep 1; done'


def python_script(body):
    return machine.script(body, shell=f"{BIN}/python -I")


def timings():
    """Seconds of wall and CPU time by label, since the last call."""
    wall, cpu = defaultdict(list), defaultdict(list)
    for label, *times in map(json.loads, (WORK / "times").read_text().splitlines()):
        wall[label].append(times[0])
        cpu[label].append(times[1])
    (WORK / "times").unlink()
    return wall, cpu


def median_ms(seconds):
    return 1000 * statistics.median(seconds)


def run_quietly(cell, count, *options):
    # Long enough for the holder to have made its contexts, and gone quiet.
    job = cell.submit("-l", f"gpu={count}", *options, extra=["seconds=0.6"])
    # Asking qstat over and over would take a core from the hook.
    job.wait_for(lambda: job.reports() and not job.spool.exists())


def turn_about(cell, stopwatch, peers, rounds):
    ours = (BIN / "gpuclaim-prolog", BIN / "gpuclaim-epilog")
    contestants = {
        "plain": (2, python_script(PLAIN_HOOK), "/bin/true"),
        "gpuclaim": (2, *ours),
        "gpuclaim-no-gpu": (0, *ours),
        **{peer.name: (2, peer / "prolog.sh", peer / "epilog.sh") for peer in peers},
    }
    # Peers list the GPUs with nvidia-smi. This one costs them next to nothing.
    machine.script("for n in 0 1 2 3 4 5 6 7; do echo GPU $n: Simulated; done").rename(
        WORK / "nvidia-smi"
    )
    path = ["-v", f"PATH={WORK}:/usr/bin:/bin"]
    for _ in range(rounds):
        for name, (count, prolog, epilog) in contestants.items():
            cell.set_queue(
                prolog=f"root@{stopwatch} {name}/prolog 1 {prolog}",
                epilog=f"root@{stopwatch} {name}/epilog 1 {epilog}",
            )
            run_quietly(cell, count, *path)
    wall, _ = timings()
    del wall["plain/epilog"]
    plain = median_ms(wall["plain/prolog"])
    print(f"Hooks on 8 GPUs, with no configuration file, median of {rounds}, turn about")
    for label, seconds in wall.items():
        print(f"  {label:24} {median_ms(seconds):6.1f} ms  {median_ms(seconds) / plain:.2f}x")
    both = median_ms(wall["gpuclaim-no-gpu/prolog"]) + median_ms(wall["gpuclaim-no-gpu/epilog"])
    print(f"  {'gpuclaim-no-gpu/both':24} {both:6.1f} ms  {both / plain:.2f}x")


def confined(cell, stopwatch, rounds):
    """Times the hooks with and without `confine`, on each version of cgroups that is mounted."""
    print(f"What confinement adds, median of {rounds}, turn about")
    for version in filter(cgroups.ForExecd.is_possible, (2, 1)):
        parent = cgroups.ForExecd(version)
        for _, count, confine in itertools.product(range(rounds), (2, 0), (False, True)):
            machine.configure(confine=confine)
            cell.set_queue(
                **{h: f"root@{stopwatch} {h}/{count}/{confine} 1 {BIN}/gpuclaim-{h}" for h in HOOKS}
            )
            run_quietly(cell, count)
        parent.remove()
        wall, _ = timings()
        for hook, count in itertools.product(HOOKS, (2, 0)):
            off, on = (median_ms(wall[f"{hook}/{count}/{confine}"]) for confine in (False, True))
            print(f"  v{version} {hook}, {count} GPUs: {off:5.1f} to {on:5.1f} ms  {on - off:+.1f}")


def crowd(cell, stopwatch, rounds):
    Driver(uniform_node(64))
    cell.define_consumables(capacity=64, gpu="JOB")
    machine.configure(holder="none", deadline=60)
    clocked = machine.hooks_with_interpreter(f'exec {python_script(LOCK_CLOCK)} "$@"')

    def run(label, count, hooks=BIN):
        cell.set_queue(
            prolog=f"root@{stopwatch} {label} {count} {hooks}/gpuclaim-prolog",
            epilog=f"root@{BIN}/gpuclaim-epilog",
        )
        machine.remove(WORK / "arrived")
        (WORK / "arrived").mkdir()
        job = cell.submit("-t", f"1-{count}", "-l", "gpu=1", script=IDLE_JOB)
        job.wait_for(lambda: len(list(job.folder.glob("*.up"))) == count)
        job.let_go()
        job.wait_for(lambda: not machine.claim_files())
        job.wait_until_gone()

    for _ in range(rounds // 3):
        run("lone", 1)
    run("crowd", 64)
    _, cpu = timings()
    lone, together = median_ms(cpu["lone"]), median_ms(cpu["crowd"])
    print("CPU time of a prolog on 64 GPUs, median")
    print(f"  alone {lone:.1f} ms, among 64 at once {together:.1f} ms  {together / lone:.2f}x")

    for label, count, repeats in [("alone", 1, rounds // 3), ("among 64 at once", 64, 1)]:
        for _ in range(repeats):
            run("clocked", count, clocked)
        held = timings()[0]["lock"]
        print(
            f"Lock held, {label}: median {median_ms(held):.2f} ms, most {1000 * max(held):.2f} ms"
        )


def measure(options):
    Driver(uniform_node(8))
    # A shepherd hook would add a second, untimed pair of hooks.
    cell, stopwatch = Cell(set_up=BARE), machine.script(STOPWATCH, shell=f"{BIN}/python -IS")
    cell.define_consumables(capacity=8, gpu="JOB")
    turn_about(cell, stopwatch, [Path(peer).resolve() for peer in options.peer], options.rounds)
    confined(cell, stopwatch, options.rounds)
    crowd(cell, stopwatch, options.rounds)
    cell.stop()
