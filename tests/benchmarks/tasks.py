"""Times a 16-task srun with gpuclaim's TaskProlog and with an empty one."""

import time

from tests.benchmarks.hooks import median_ms
from tests.lab.rig import machine
from tests.lab.rig.cluster import Cluster
from tests.lab.rig.driver import Driver
from tests.lab.rig.machine import ALICE, BIN, WORK, run


def measure(options):
    Driver()
    link = WORK / "task-prolog"
    contestants = {"empty": machine.script(""), "gpuclaim": BIN / "gpuclaim-task-prolog"}
    link.symlink_to(contestants["gpuclaim"])
    # These files are not in PCI order, so each task's numbers have to be translated.
    cluster = Cluster().start(gres_conf="Name=gpu File=/dev/nvidia[0-3]", TaskProlog=link)
    job = cluster.submit("-n16", "--gres=gpu:4", script='"$@"; sleep infinity')
    job.started()
    seconds = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, script in contestants.items():
            link.unlink()
            link.symlink_to(script)
            began = time.perf_counter()
            run("srun", f"--jobid={job.id}", "--overlap", "-n16", "true", user=ALICE)
            seconds[name].append(time.perf_counter() - began)
    run("scancel", job.id)
    job.wait_until_gone()
    cluster.stop()
    empty, ours = map(median_ms, seconds.values())
    print(f"srun -n16 in an allocation, median of {options.rounds}, turn about")
    print(f"  empty TaskProlog {empty:.0f} ms, gpuclaim's {ours:.0f} ms  {ours / empty:.2f}x")
