"""Controls the simulated NVIDIA driver, whose libraries are built from simulated/."""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import threading
import time
import uuid
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE

PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
NOT_SUPPORTED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN_ERROR = 3, 15, 18, 999
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3
RESET, REBOOT = 1, 2  # Recovery actions.
NVSWITCH = "FFFFFFFF:FF:FF.0"


@dataclasses.dataclass
class SimulatedGpu:
    bus_id: str
    minor: int
    model: str = "Simulated V100"
    total_mib: int = 16384
    capability: int = 70  # for 7.0; 0: the driver does not tell
    speed: int = 1  # CUDA counts the fastest first unless told otherwise
    numa_node: int = 0
    nvlinks: str = ""  # the bus id at the far end of each link
    reserved_mib: int = 480  # kept by the driver for itself
    unlisted_mib: int = 1  # in use by no listed process
    context_mib: int = 300
    context_ms: int = 0
    compute_mode: int = 0
    utilization: int = 0
    video: int = 0  # the utilisation of its encoder and decoder
    watts: int = 200  # 0: no power reading, and no energy counter
    celsius: int = 40  # 0: no sensor
    display: bool = False
    graphics_pid: int = 0
    graphics_mib: int = 0
    phantom_pid: int = 0  # listed without a context, as a pid of another namespace would be
    cuda_bus_id: str = ""  # what CUDA reports, if that is to differ from NVML's answer
    cuda_uuid: str = ""  # likewise
    nvml_uuid: str = ""  # what NVML reports, if it spells the UUID in another way
    pid_offset: int = 0  # added to each listed pid, as if the caller were in a container
    no_persistence: bool = False
    wake_ms: int = 0  # without persistence, how long the GPU takes to start for its first user
    error: int = 0  # NVML's answer to every call
    failing_call: str = ""  # NVML's calls whose names contain this answer `call_error`
    call_error: int = NOT_SUPPORTED
    hangs: bool = False
    ecc_errors: int = 0  # negative: not supported
    ecc_contained: bool = False  # otherwise those errors make the recovery action a reset
    recovery_action: int = 0
    no_context: bool = False  # CUDA makes none, although NVML finds nothing wrong
    no_events: bool = False
    burst_time: int = 0  # when it last worked between two readings, in microseconds
    remap_failed: bool = False
    remap_pending: bool = False
    retirement_pending: bool = False
    double_bit_pages: int = 0  # retired or pending
    fabric_state: int = 0  # 0: it is on no NVSwitch board
    fabric_status: int = 0  # the error with which it failed to join the fabric
    mig: bool = False  # Driver.split also makes instances
    no_totals: bool = False  # as in a container, only its instances show memory and processes
    mig_change_pending: bool = False
    no_memory_figures: bool = False
    no_process_list: bool = False

    @property
    def uuid(self):
        return f"GPU-{uuid.UUID(bytes=hashlib.md5(self.bus_id.encode()).digest())}"

    @property
    def address(self):
        return [int(part, 16) for part in self.bus_id.removesuffix(".0").split(":")]


@dataclasses.dataclass
class SimulatedInstance:
    """A MIG device. What is not here, it has from its GPU."""

    place: int
    profile: str
    gpu_instance: int
    compute_instance: int
    uuid: str
    total_mib: int
    reserved_mib: int = 0
    unlisted_mib: int = 11
    compute_mode: int = 0
    ecc_errors: int = 0
    nvml_uuid: str = ""


def mixed_node():
    """Four GPUs whose PCI order, NVML order, minors and default CUDA order all differ."""
    a100 = {"model": "Simulated A100", "total_mib": 40960, "capability": 80, "speed": 2}
    return [
        SimulatedGpu("0000:86:00.0", minor=3),
        SimulatedGpu("0000:3B:00.0", minor=2),
        SimulatedGpu("0001:05:00.0", minor=1, numa_node=1, **a100),
        SimulatedGpu("0000:AF:00.0", minor=0, numa_node=1, **a100),
    ]


def uniform_node(count, **settings):
    return [
        SimulatedGpu(f"0000:{0x10 + 3 * n:02X}:00.0", minor=count - 1 - n, **settings)
        for n in range(count)
    ]


class Driver:
    """One node's driver. Methods name a GPU by its place in PCI order."""

    def __init__(self, gpus=None, folder=machine.LAB / "node"):
        self.folder = folder
        self._in_nvml_order = mixed_node() if gpus is None else gpus
        self.gpus = sorted(self._in_nvml_order, key=lambda gpu: gpu.address)
        self.instances = [[] for _ in self.gpus]
        for part in ("gpus", "contexts", "limits", "dev", "lib"):
            machine.remove(folder / part)
            (folder / part).mkdir(parents=True)
        (folder / "events").write_text("")
        for index, gpu in enumerate(self.gpus):
            self._allow_contexts(gpu)
            (folder / "dev" / f"nvidia{gpu.minor}").touch(0o644)
            self.change(index)
        self._install("libcuda.so.1", "libcuda.so")
        self._install("libnvidia-ml.so.1", "libnvidia-ml.so")
        self.load()

    def _allow_contexts(self, device):
        (self.folder / "contexts" / device.uuid).mkdir(exist_ok=True)
        (self.folder / "contexts" / device.uuid).chmod(0o777)

    def _install(self, name, built):
        (self.folder / "lib" / name).write_bytes((CACHE / "driver" / built).read_bytes())

    def load(self, error=0, hangs=False, attaches_all=False, counts_all=False, version=580):
        """With `attaches_all`, NVML opens every GPU as it starts, not at its first handle.

        With `counts_all`, it also counts those that a cgroup hides, and refuses their handles.
        """
        state = f"error {error}\nhangs {hangs:d}\nattaches_all {attaches_all:d}\n"
        state += f"counts_all {counts_all:d}\nversion {version}\n"
        machine.write_atomically(self.folder / "driver", state)

    def unload(self):
        (self.folder / "driver").unlink()

    def uninstall(self):
        for library in (self.folder / "lib").iterdir():
            library.unlink()

    def downgrade(self):
        self._install("libnvidia-ml.so.1", "libnvidia-ml-old.so")

    def change(self, index, **settings):
        gpu = self.gpus[index]
        for name, value in settings.items():
            assert hasattr(gpu, name), name
            setattr(gpu, name, value)
        fields = {"uuid": gpu.uuid, **dataclasses.asdict(gpu)}
        lines = [f"{k} {v if isinstance(v, str) else int(v)}\n" for k, v in fields.items() if v]
        number = self._in_nvml_order.index(gpu)
        machine.write_atomically(self.folder / "gpus" / str(number), "".join(lines))

    def break_up_pair(self):
        """Gives a mixed node's last GPU a third model, so that a job may get GPUs 1 and 2."""
        self.change(3, model="Simulated H100")
        return self

    def xid(self, index, number, instance=None):
        """Raises an Xid on the GPU, or on one of its instances."""
        gpu = self._in_nvml_order.index(self.gpus[index])
        with (self.folder / "events").open("a") as events:
            events.write(f"{gpu} {number} {instance.gpu_instance if instance else 0xFFFFFFFF}\n")

    def burst(self, index):
        """Has the GPU work for so short a time that no reading of its utilisation shows it."""
        self.change(index, burst_time=time.time_ns() // 1000)

    def split(self, index, *profiles):
        """Puts the GPU in MIG mode with just these instances, and returns them.

        None leaves a place empty. Neighbours such as "1c.3g.20gb" share one GPU instance.
        """
        gpu, made = self.gpus[index], []
        for place, profile in enumerate(profiles):
            if profile:
                sibling = (
                    made[-1] if made and "c." in profile and "c." in made[-1].profile else None
                )
                ids = (
                    (sibling.gpu_instance, sibling.compute_instance + 1)
                    if sibling
                    else (place + 1, 0)
                )
                digest = hashlib.md5(f"{gpu.uuid} {place} {profile}".encode()).digest()
                mib = 1024 * int(re.search(r"(\d+)gb", profile)[1]) - 256
                made.append(
                    SimulatedInstance(place, profile, *ids, f"MIG-{uuid.UUID(bytes=digest)}", mib)
                )
        for file in self.folder.glob(f"gpus/{self._in_nvml_order.index(gpu)}.*"):
            file.unlink()
        self.instances[index] = made
        for instance in made:
            self._allow_contexts(instance)
            self.change_instance(instance)
        self.change(index, mig=True)
        return made

    def change_instance(self, instance, **settings):
        vars(instance).update(settings)
        (gpu,) = (
            gpu for gpu, own in zip(self.gpus, self.instances, strict=True) if instance in own
        )
        lines = [f"{key} {value}\n" for key, value in vars(instance).items() if value != ""]
        name = f"{self._in_nvml_order.index(gpu)}.{instance.place}"
        machine.write_atomically(self.folder / "gpus" / name, "".join(lines))

    def labels(self, uuids):
        """What `gpuclaim status` calls the devices in a workload's report, such as "2.0"."""
        known = {gpu.uuid[4:]: str(index) for index, gpu in enumerate(self.gpus)}
        for index, instances in enumerate(self.instances):
            known.update({each.uuid[4:]: f"{index}.{each.place}" for each in instances})
        return [known[each] for each in uuids]

    def indices(self, bus_ids):
        known = [gpu.bus_id for gpu in self.gpus]
        return [known.index(bus_id) for bus_id in bus_ids]

    def uuids(self, *indices):
        return ",".join(self.gpus[index].uuid for index in indices)

    def pids(self, index):
        """The processes that have a context on the GPU, or on the instance that is given."""
        device = self.gpus[index] if isinstance(index, int) else index
        records = (self.folder / "contexts" / device.uuid).iterdir()
        return sorted(pid for record in records if machine.alive(pid := int(record.name)))

    def opened_by(self, pid):
        """The GPUs that the process has open. Each of them could not be reset."""
        names = set()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.add(descriptor.readlink().name)
        return [index for index, gpu in enumerate(self.gpus) if f"nvidia{gpu.minor}" in names]

    def kept_awake_by(self, pid):
        """Those of its open GPUs that have finished waking. The driver then locks their files."""
        inodes = set()
        for details in Path(f"/proc/{pid}/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):
                inodes.update(map(int, re.findall(r"OFDLCK .*:(\d+) ", details.read_text())))
        files = [self.folder / "dev" / f"nvidia{gpu.minor}" for gpu in self.gpus]
        return [index for index, file in enumerate(files) if file.stat().st_ino in inodes]

    @contextlib.contextmanager
    def serving_others_first(self, seconds, awake):
        """For that long the driver wakes no GPU for a newcomer, and only `awake` answers."""
        gate = os.open(self.folder / "dev", os.O_RDONLY)
        fcntl.flock(gate, fcntl.LOCK_EX)
        threading.Timer(seconds, os.close, [gate]).start()
        with (self.folder / "dev" / f"nvidia{self.gpus[awake].minor}").open() as device:
            fcntl.lockf(device, fcntl.LOCK_SH)
            yield

    def in_use(self):
        return [index for index in range(len(self.gpus)) if self.pids(index)]


def v100_mesh():
    """A DGX-1. Each GPU has two links to two others, and one link to two more."""
    gpus = uniform_node(8)
    double, single = "03 04 12 15 23 47 56 67".split(), "01 02 13 26 37 45 46 57".split()
    for index, gpu in enumerate(gpus):
        pairs = [pair for pair in double * 2 + single if str(index) in pair]
        gpu.nvlinks = " ".join(gpus[int(pair.replace(str(index), ""))].bus_id for pair in pairs)
        gpu.numa_node = index // 4
    return gpus


def jetson():
    """One GPU with no PCI address, whose UUID lacks the usual prefix."""
    (gpu,) = uniform_node(1, model="Orin (nvgpu)", failing_call="GetPciInfo")
    gpu.nvml_uuid = gpu.uuid.removeprefix("GPU-")
    return [gpu]


# Where a cold driver's time may go.
COLD_STARTS = ["at NVML's start", "at each handle"]


def cold_driver(count, seconds, where):
    """A driver without persistence mode, whose GPUs take `seconds` in all to start."""
    driver = Driver(uniform_node(count, no_persistence=True, wake_ms=1000 * seconds // count))
    driver.load(attaches_all=where == COLD_STARTS[0])
    return driver
