"""make demo"""

import shlex

import numpy

from tests.lab.rig import machine
from tests.lab.rig.cell import Cell
from tests.lab.rig.driver import Driver
from tests.lab.rig.machine import ALICE, BOB, WORK, run, wait_for


def show(*command, user=ALICE):
    print(f"\n$ {shlex.join(command)}", flush=True)
    output = run(*command, user=user).stdout
    print(output, end="", flush=True)
    return output


def write_points(folder):
    centres = numpy.array([[-20.0, 0.0], [0.0, 30.0], [25.0, 5.0]])
    noise = numpy.random.default_rng(0).normal(size=(3, 2000, 2))
    numpy.save(folder / "points.npy", (centres[:, None] + noise).reshape(-1, 2))
    print(f"\npoints.npy has 6,000 points around {centres.tolist()}.")


def print_centres(folder):
    print(f"Centres found: {sorted(numpy.load(folder / 'centres.npy').round(1).tolist())}")


KMEANS = ["--workload", "kmeans", "--array-module", "numpy", "--", "points.npy", "-k", "3"]


def main():
    print("Starting a real Grid Engine in private namespaces. Its four GPUs are SIMULATED.")
    machine.reset()
    driver, cell = Driver(), Cell()
    jobs = []
    for user in (ALICE, BOB):
        print(f"\n{user}$ qsub -l gpu=2 job.sh")
        jobs.append(cell.submit("-l", "gpu=2", hold=True, user=user))
        report = jobs[-1].started()
        visible = report.environment["CUDA_VISIBLE_DEVICES"]
        print(
            f"Job {jobs[-1].id} has CUDA_VISIBLE_DEVICES={visible}, and CUDA finds {report.bus_ids}"
        )
    wait_for(lambda: len(driver.in_use()) == 4)
    show("gpuclaim", "status")
    for job in jobs:
        job.finish()
    print("\nBoth jobs have ended.")
    show("gpuclaim", "status")

    write_points(WORK)
    print("Simulated GPUs run no kernels, so this job computes on NumPy workers.")
    show("gpuclaim", "submit", "--scheduler", "sge", "--gpus", "2", "--wait", *KMEANS)
    print_centres(WORK)


if __name__ == "__main__":
    main()
