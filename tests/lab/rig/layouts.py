"""Random ways to offer a node's GPUs to Slurm, and a check that claims, holders and jobs agree."""

import dataclasses
import random
from pathlib import Path

from tests.lab.rig import device_files, machine
from tests.lab.rig.cluster import version
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, LOG, run, text_of, wait_for
from tests.lab.rig.runs import Workload


def has_nvml_plugin():
    return any(Path("/usr/lib").glob("*/slurm-wlm/gpu_nvml.so"))


@dataclasses.dataclass
class Layout:
    driver: Driver
    types: dict
    """For each type of whole GPU, its devices. Each is a list of places in PCI order."""
    settings: dict
    autodetect: bool

    @property
    def grants_singly(self):
        """Slurm 24.11 itself grants one GPU for two, where it has detected MIG instances too."""
        return self.autodetect and any(gpu.mig for gpu in self.driver.gpus)


def make(seed, confined):
    """Sets up a random node, and returns how Slurm is to be told of it."""
    choose = random.Random(seed)
    gpus = uniform_node(choose.randint(3, 8))
    for gpu, minor in zip(gpus, choose.sample(range(8), len(gpus)), strict=True):
        gpu.minor, gpu.speed = minor, choose.randint(1, 3)
        gpu.model = f"Simulated M{gpu.speed}"
    driver = Driver(choose.sample(gpus, len(gpus)))
    places = choose.sample(range(len(gpus)), len(gpus))
    instances = []
    if choose.random() < 0.3:
        parent = places.pop()
        instances = [(gpus[parent], each) for each in driver.split(parent, "1g.5gb", "1g.5gb")]

    # The draws are the same on every release, so that a seed means one node.
    if autodetect := choose.random() < 0.4 and has_nvml_plugin():
        types = {}
        for place in places:
            types.setdefault(f"m{gpus[place].speed}", []).append([place])
        others, lines = {"1g.5gb": len(instances)}, ["AutoDetect=nvml"]
    else:
        types, others, lines = _by_hand(choose, gpus, places, instances)
    counts = [f"gpu:{name}:{len(devices)}" for name, devices in types.items()]
    counts += [f"gpu:{name}:{count}" for name, count in others.items() if count]
    in_job = choose.random() < 0.5 and confined and version() >= (24, 5)
    settings = {
        "gres": ",".join(choose.sample(counts, len(counts))),
        "gres_conf": "\n".join(choose.sample(lines, len(lines))),
        "confined": confined,
        "PrologFlags": "Contain,RunInJob" if in_job else "Contain",
    }
    return Layout(driver, types, settings, autodetect)


def _by_hand(choose, gpus, places, instances):
    """Returns the types of whole GPU, the counts of other devices, and the lines of gres.conf."""
    if choose.random() < 0.4:
        places.pop()  # Slurm does not offer this one.
    types, lines = {}, []
    while places:
        size = min(len(places), choose.choice([1, 1, 2, 3]))
        taken, name = [places.pop() for _ in range(size)], choose.choice("abcd")
        minors = ",".join(str(gpus[place].minor) for place in taken)
        devices, files = [[place] for place in taken], f"File=/dev/nvidia[{minors}]"
        if size == 1 and choose.random() < 0.4:
            both = [f"/dev/nvidia{minors}", device_files.render_node(int(minors))]
            files = f"MultipleFiles={','.join(choose.sample(both, 2))}"
        elif size == 2 and choose.random() < 0.3:
            name, devices, files = "pair", [taken], f"MultipleFiles=/dev/nvidia[{minors}]"
        types.setdefault(name, []).extend(devices)
        lines.append(f"Name=gpu Type={name} {files}")
    for gpu, instance in instances:
        files = ",".join([f"/dev/nvidia{gpu.minor}", *device_files.capabilities(gpu, instance)])
        lines.append(f"Name=gpu Type=part MultipleFiles={files}")
    if foreign := choose.choice([0, 0, 1]):
        lines.append(f"Name=gpu Type=other File={device_files.render_node(20)}")
    return types, {"part": len(instances), "other": foreign}, lines


def check(cluster, seed, confined):
    """Runs jobs on a random layout. They are judged by what their CUDA opens, never by Slurm."""
    layout = make(seed, confined)
    print(layout.settings, [gpu.minor for gpu in layout.driver.gpus], layout.types, sep="\n")
    with device_files.kernel_module(layout.driver):
        cluster.start(**layout.settings)
        _check_a_full_node(cluster, layout, random.Random(seed))
        if not layout.grants_singly:
            _check_subsets_for_tasks(layout)


def _check_a_full_node(cluster, layout, choose):
    """Fills the node with jobs, some of which ask for several types."""
    driver, types = layout.driver, layout.types
    wanted = [name for name, devices in types.items() for _ in devices]
    choose.shuffle(wanted)
    jobs = []
    while wanted:
        size = 1 if layout.grants_singly else choose.randint(1, 3)
        names, wanted = wanted[:size], wanted[size:]
        request = ",".join(f"gpu:{name}:{names.count(name)}" for name in dict.fromkeys(names))
        jobs.append((cluster.submit("--no-requeue", f"--gres={request}", hold=True), names))

    type_of = {place: name for name in types for device in types[name] for place in device}
    owners = {}
    for job, names in jobs:
        report = job.started()
        opened = driver.indices(report.bus_ids)
        expected = [name for name in names for _ in types[name][0]]
        assert sorted(type_of.get(place, "none") for place in opened) == sorted(expected), opened
        assert report.environment["GPUCLAIM_UUIDS"] == driver.uuids(*opened), job.explain()
        assert owners.keys().isdisjoint(opened), (owners, opened)
        owners.update(dict.fromkeys(opened, job.id))
    claims = {gpu["index"]: gpu["job"] for gpu in machine.status() if gpu["job"]}
    assert claims == owners, (claims, owners)
    for place, owner in owners.items():
        (holder,) = wait_for(lambda place=place: driver.pids(place))
        assert holder in machine.find_processes(f"gpuclaim.holders slurm-{owner}-")
    for job, _ in jobs:
        job.let_go()
    for job, _ in jobs:
        job.finish()
        assert job.output == "", job.output
        job.wait_for(lambda job=job: f"job={job.id} user={ALICE} released" in text_of(LOG))
    assert machine.claim_files() == [], text_of(LOG)


def _check_subsets_for_tasks(layout):
    """Gives each device of the commonest type to a task of its own."""
    name, devices = max(layout.types.items(), key=lambda item: len(item[1]))
    workload = Workload()
    request = [f"-n{len(devices)}", f"--gres=gpu:{name}:{len(devices)}", "--gpu-bind=per_task:1"]
    run("srun", "--overcommit", *request, *workload.command, user=ALICE)
    seen = [sorted(layout.driver.indices(report.bus_ids)) for report in workload.reports()]
    assert sorted(seen) == sorted(map(sorted, devices)), seen
