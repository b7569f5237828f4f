"""Either scheduler on two nodes, for jobs that `gpuclaim submit` spreads over them."""

from typing import ClassVar

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BOB

# The lab's nodes share their host's two cores, /dev/shm and /tmp, which Open MPI does not expect.
VARIABLES = {"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_pml": "ob1", "PMIX_MCA_gds": "hash"}


def submit(scheduler, *arguments):
    """Starts `gpuclaim submit --wait`."""
    command = ["gpuclaim", "submit", "--scheduler", scheduler, "--wait", *arguments]
    return machine.start(*command, user=ALICE, env=VARIABLES)


class TwoNodes:
    FIXTURES: ClassVar = {"sge": "cell", "slurm": "cluster"}

    def __init__(self, name, scheduler, driver):
        self.name, self.scheduler = name, scheduler
        if name == "sge":
            node2 = scheduler.add_node2()
            scheduler.define_consumables(gpu="YES")
            scheduler.offer_parallel_environment("two-each", "2")
            others_job = ["-q", "all.q@node2", "-l", "gpu=1"]
        else:
            node2 = second_host().reset()
            scheduler.start(nodes=2)
            others_job = ["-w", "node2", "--gres=gpu:1"]
        self.drivers = {"node1": driver, "node2": node2.driver.break_up_pair()}
        self.states = {"node1": machine.STATE, "node2": node2.state}
        assert self.opened(scheduler.submit(*others_job, hold=True, user=BOB).started()) == [0]

    def submit(self, *arguments):
        return submit(self.name, "--nodes", "2", *arguments)

    def opened(self, report):
        return self.drivers[report.host].indices(report.bus_ids)

    def seen(self, workload):
        """Each run's host, with the GPUs that its CUDA saw."""
        return sorted((report.host, self.opened(report)) for report in workload.reports())
