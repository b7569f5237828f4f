"""A node with every kind of device, and a cell on which the installer has set it up."""

from tests.lab.rig.cell import qconf
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import run, wait_for

A100 = {"model": "NVIDIA A100-SXM4-40GB", "total_mib": 40960, "capability": 80, "speed": 2}
SHARES = {"shared_gpus": [5], "shares_per_gpu": 3}


def varied_node():
    """GPUs 0 and 1 are V100s, and the rest A100s. GPU 4 is split, and SHARES sets GPU 5 aside."""
    gpus = uniform_node(6, model="Tesla V100-PCIE-16GB")
    for gpu in gpus[2:]:
        vars(gpu).update(A100)
    driver = Driver(gpus)
    driver.split(4, "3g.20gb", None, "1g.5gb", "1g.5gb")
    return driver


def install(*options, queue="all.q", **settings):
    return run("gpuclaim", "install", "sge", "--queue", queue, *options, **settings)


def wait_for_load_value(name, host="node1"):
    wait_for(lambda: f"{name}=" in qconf("-se", host).partition("load_values")[2])
