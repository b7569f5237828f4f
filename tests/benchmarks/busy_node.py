"""Measures a prolog's CPU time with 3,000 other processes on the node, and without."""

import contextlib

from tests.benchmarks.hooks import STOPWATCH, median_ms, timings
from tests.lab.rig import machine
from tests.lab.rig.cell import NO_SENSOR, Cell
from tests.lab.rig.cluster import COUNT_ONLY, Cluster
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, configure

PROCESSES = 3000


@contextlib.contextmanager
def other_processes(count):
    """Processes of the jobs' own user, younger than their claims, which makes each a suspect."""
    script = f"for n in $(seq {count}); do sleep 9999 & done; echo started; wait"
    shell = machine.start("sh", "-c", script, user=ALICE)
    shell.stdout.readline()
    yield
    machine.kill(*machine.find_processes("sleep 9999"))
    shell.wait()


def compare(title, system, request, before, rounds):
    """`before` sets the scene for one job, and returns a function that clears it."""
    medians = []
    for count in (0, PROCESSES):
        seconds = []
        for _ in range(rounds):
            clear = before()
            with other_processes(count):
                (machine.WORK / "times").unlink(missing_ok=True)
                system.submit(*request).finish()
                seconds += timings()[1]["prolog"]
            clear()
        medians.append(median_ms(seconds))
    print(
        f"  {title:44} {medians[0]:4.0f} ms {medians[1]:4.0f} ms  {medians[1] / medians[0]:.2f}x",
        flush=True,
    )


def grid_engine(prolog, rounds):
    cell, request = Cell(set_up=NO_SENSOR), ["-l", "gpu=1"]
    cell.set_queue(prolog=f"root@{prolog}")

    def other_job(shepherd_dies, job_dies):
        job = cell.submit(*request, hold=True)
        pid = job.started().pid
        if shepherd_dies:
            machine.kill(*machine.holders(), job.shepherd(), *([pid] if job_dies else []))
            job.wait_until_gone()
        return lambda: (job.let_go(), job.wait_until_gone())

    for title, fate in [("a running job", (0, 0)), ("an orphan", (1, 0)), ("a dead claim", (1, 1))]:
        compare(f"Grid Engine, beside {title}", cell, request, lambda f=fate: other_job(*f), rounds)
    cell.stop()


def slurm(prolog, rounds):
    for gres, settings in [("gpu", {}), ("claim", {"slurm_gres": "claim"})]:
        machine.reset()
        Driver()
        configure(**settings)
        cluster = Cluster().start(Prolog=prolog, **(COUNT_ONLY if settings else {}))
        request = [f"--gres={gres}:1"]

        def other_job(cluster=cluster, request=request):
            job = cluster.submit(*request, hold=True)
            job.started()
            return job.finish

        compare(
            f"Slurm with gres/{gres}, beside a running job", cluster, request, other_job, rounds
        )
        cluster.stop()


def measure(options):
    Driver(uniform_node(8))
    stopwatch = machine.script(STOPWATCH, shell=f"{BIN}/python -IS")
    prolog = machine.script(f"exec {stopwatch} prolog 1 {BIN}/gpuclaim-prolog")
    rounds = max(1, options.rounds // 7)
    print(f"CPU time of a prolog alone and among {PROCESSES} processes, median of {rounds}")
    grid_engine(prolog, rounds)
    slurm(prolog, rounds)
