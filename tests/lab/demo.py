"""make demo"""

import shlex
import sys
from pathlib import Path

import fasteners
import numpy

from tests.lab.rig import machine
from tests.lab.rig.cell import BARE, INSTALL, Cell
from tests.lab.rig.driver import Driver
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import ALICE, BOB, STATE, WORK, run, wait_for

# A first run compiles CuPy's kernels with g++.
COMPILE_TIME = 800


def show(*command, user=ALICE):
    print(f"\n{f'{user}$' if user else 'root#'} {shlex.join(command)}", flush=True)
    print(run(*command, user=user, timeout=COMPILE_TIME).stdout, end="", flush=True)


CENTRES = numpy.array([[-20.0, 0.0], [0.0, 30.0], [25.0, 5.0]])


def write_points(folder):
    noise = numpy.random.default_rng(0).normal(size=(3, 2000, 2))
    numpy.save(folder / "points.npy", (CENTRES[:, None] + noise).reshape(-1, 2))
    print(f"\npoints.npy has 6,000 points around {CENTRES.tolist()}.")


def check_centres(folder):
    found = numpy.array(sorted(numpy.load(folder / "centres.npy").tolist()))
    print(f"Centres found: {(found.round(1) + 0.0).tolist()}")  # Adding 0 turns -0.0 into 0.0.
    if not numpy.allclose(found, CENTRES, atol=0.1):
        sys.exit("Those are the wrong centres.")


KMEANS = ["--workload", "kmeans", "--", "points.npy", "-k", "3"]


def install():
    if machine.ROOT:
        start_ssh()
        show(*INSTALL, user=None)
        show("gpuclaim", "doctor", "--hosts", "@all", "--submit", user=None)
    else:
        print("Without root, the cell's files are an ordinary user's, which takes --force.")
        show(*INSTALL, "--force")


def qsub(cell, user):
    print(f"\n{user}$ qsub -l gpu=2 job.sh", flush=True)
    return cell.submit("-l", "gpu=2", hold=True, user=user)


def show_gpus_of(job):
    report = job.started()
    visible = report.environment["CUDA_VISIBLE_DEVICES"]
    print(f"Job {job.id} has CUDA_VISIBLE_DEVICES={visible}, and CUDA finds {report.bus_ids}")


def wait_for_prolog_at_lock():
    def waiting():
        prologs = machine.find_processes("gpuclaim.lifecycle prolog")
        return [pid for pid in prologs if machine.has_open(pid, STATE / "lock")]

    print(f"Its prolog, pid {wait_for(waiting)[0]}, waits while the demo has the fasteners lock.")


def show_contexts(driver):
    wait_for(lambda: len(driver.in_use()) == len(driver.gpus))
    print("\nThe jobs have not opened their GPUs yet. The driver lists these contexts:")
    for gpu in machine.status():
        (holder,) = gpu["processes"]
        if "/pycuda/_driver" not in Path(f"/proc/{holder['pid']}/maps").read_text():
            sys.exit(f"Pid {holder['pid']} is no pycuda holder.")
        owner = f"the pycuda holder of job {gpu['job']}"
        print(f"GPU {gpu['index']}: {holder['memory_mib']} MiB, pid {holder['pid']}, {owner}")


def main():
    print("Starting a real, stock Grid Engine in private namespaces. Its four GPUs are SIMULATED.")
    machine.reset()
    driver, cell = Driver(), Cell(set_up=BARE)
    install()

    show_gpus_of(first := qsub(cell, ALICE))
    with fasteners.InterProcessLock(STATE / "lock"):
        second = qsub(cell, BOB)
        wait_for_prolog_at_lock()
    show_gpus_of(second)
    show_contexts(driver)
    show("gpuclaim", "status")
    first.finish()
    second.finish()
    print("\nBoth jobs have ended.")
    show("gpuclaim", "status")

    write_points(WORK)
    machine.install_cupy()
    print("The next job's pool uses the real CuPy. A first run compiles its kernels with g++.")
    show("gpuclaim", "submit", "--gpus", "2", "--wait", *KMEANS)
    check_centres(WORK)
    print("\nGrid Engine, the hooks, fasteners, pycuda and CuPy were real.")
    print("The GPUs were SIMULATED, and CuPy's kernels ran on the CPU.")


if __name__ == "__main__":
    main()
