"""A frozen view of a node's GPUs. A figure that the driver could not give is None."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuclaim.base.errors import Problem
from gpuclaim.base.units import MIB

HIDDEN = Problem("a cgroup hides it from this process")
"""The fault of a GPU that is left out of the snapshot, as CUDA leaves it out."""
SPLIT = Problem("it is split into MIG instances")
"""The fault of a sound GPU that serves through its instances."""
NO_FABRIC = Problem(
    "its NVLink fabric has not started", "check `systemctl status nvidia-fabricmanager`"
)
"""A fault that every GPU of an NVSwitch board has for a while after a boot."""
RESET = "reset it (nvidia-smi --gpu-reset) or reboot"
LOST = Problem("it has fallen off the bus", RESET)
PROHIBITED = Problem("its compute mode is prohibited", "`nvidia-smi -c DEFAULT` ends that")
DENIED = Problem("access to its device file is denied")
ECC_ERRORS = "it has uncorrected ECC errors"
NO_CONTEXT = "CUDA can make no context on it"
"""These two begin a fault, which goes on with the details."""
UNREADABLE = "gpuclaim failed to read it"
"""Begins a fault that is gpuclaim's own, and says nothing of the GPU."""
NO_LIBRARY = Problem("libnvidia-ml.so.1 is missing", "install the NVIDIA driver")
NO_MODULE = Problem("the NVIDIA driver is not loaded", "try `modprobe nvidia`")
"""The driver's two errors that a host without GPUs gives too."""
# A remote-desktop daemon takes up to about 500 MiB, most of it for the bare context.
_MOST_DESKTOP_MEMORY = 640 * MIB
# The kernel cuts a process's name to this many bytes.
_NAME_LENGTH = 15


class GpuProcess(NamedTuple):
    """A process that the driver lists on a GPU, with the bytes that it uses there."""

    pid: int
    memory: int | None
    name: str | None = None
    """As the kernel keeps it: the first 15 bytes of the program's name."""
    graphics: bool = False
    """It is in the driver's list of graphics processes."""


class Identity(NamedTuple):
    """What NVML or CUDA calls a GPU. A part that it cannot tell is empty."""

    uuid: str
    bus_id: str

    def matches(self, other: "Identity") -> bool:
        """Returns whether both are the same device. The bus id decides, if both have one.

        A GPU's instances all have its bus id, and CUDA's UUIDs do not tell the two kinds apart.
        """
        if self.uuid.startswith("MIG-") or other.uuid.startswith("MIG-"):
            return self.uuid.partition("-")[2] == other.uuid.partition("-")[2]
        if self.bus_id and other.bus_id:
            return self.bus_id == other.bus_id
        return bool(self.uuid) and self.uuid == other.uuid


class Instance(NamedTuple):
    """What a MIG instance has that a whole GPU has not."""

    place: int
    """Its number among its GPU's instances, as in nvidia-smi."""
    profile: str
    """Its size, such as 1g.10gb."""
    parent: str
    """Its GPU's UUID."""
    fraction: float
    """Its part of the GPU's processors."""
    shares_memory: bool = False
    """Its profile is like 1c.3g.20gb, so other instances may use the same memory."""
    files: Sequence[str] = ()
    """The device files that it needs besides its GPU's."""


class Gpu(NamedTuple):
    """One GPU or MIG instance at one moment: its names, load, modes and health.

    Memory is in bytes. An instance has the number, bus id, model, capability and minor of its GPU.
    A snapshot is stored as lists, so a new field goes at the end.
    """

    number: int
    """The place in PCI order, which users know as the index."""
    uuid: str = ""
    """Empty for a GPU too broken to tell."""
    bus_id: str = ""
    """Empty for such a GPU too, and for one that is not on a PCI bus, such as a Jetson's."""
    model: str | None = None
    minor: int | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    memory_free: int | None = None
    explained_memory: int | None = None
    """The part of `memory_used` that is no sign of work, such as a desktop's."""
    utilization: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    """Compute processes only."""
    exclusive: bool = False
    display: bool = False
    mig: bool = False
    """It is in MIG mode, so only its instances can be used."""
    persistent: bool | None = None
    """Persistence mode is on, so the driver keeps the GPU started while nobody uses it."""
    warnings: tuple[Problem, ...] = ()
    """What an admin should know, although it does not keep the GPU from jobs."""
    fault: Problem | None = None
    """Why the GPU must not be handed out, with the remedy."""
    cuda_may_skip: bool = False
    """CUDA may not count this GPU, or not in this place, which would shift other indices."""
    instance: Instance | None = None
    milliwatts: int | None = None
    celsius: int | None = None
    capability: tuple[int, int] | None = None
    """Its CUDA compute capability, such as (8, 6)."""
    ecc_errors: int | None = None
    """The uncorrected ones since its last reset."""

    @property
    def label(self) -> str:
        """What users call it: "2" for a GPU, and "2.0" for that GPU's first instance."""
        return f"{self.number}.{self.instance.place}" if self.instance else str(self.number)

    @property
    def card_uuid(self) -> str:
        """The UUID of the whole GPU. An instance's own may change when it is made again."""
        return self.instance.parent if self.instance else self.uuid

    @property
    def identity(self) -> Identity:
        return Identity(self.uuid, self.bus_id)

    def without(self, processes: Sequence[GpuProcess]) -> "Gpu":
        """Returns the GPU with those processes unlisted, and their memory explained.

        One that also draws is counted from both lists, since each may give only its own part.
        """
        if not processes:
            return self
        theirs, explained = total_memory(processes), self.explained_memory
        return self._replace(
            processes=tuple(other for other in self.processes or () if other not in processes),
            explained_memory=None if theirs is None or explained is None else explained + theirs,
        )


def total_memory(processes: Iterable[GpuProcess]) -> int | None:
    """Returns the bytes that the processes use, or None if that is unknown for any of them."""
    sizes = [process.memory for process in processes]
    return None if None in sizes else sum(size or 0 for size in sizes)


def parse_bus_id(text: str) -> tuple[int, int, int]:
    """Returns the domain, bus and device of a bus id such as "0000:3B:00.0".

    Tools differ in case and width, and some leave out the domain.
    """
    parts = text.partition(".")[0].split(":")
    domain, bus, device = (int(part, 16) for part in (["0", *parts] if len(parts) == 2 else parts))
    return domain, bus, device


def format_bus_id(domain: int, bus: int, device: int) -> str:
    return f"{domain:04X}:{bus:02X}:{device:02X}.0"


def in_pci_order(devices: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Returns the GPUs sorted by bus id and renumbered, each followed by its instances.

    A GPU without a bus id keeps its place in NVML.
    """
    gpus = cards(devices)
    located = iter(sorted((g for g in gpus if g.bus_id), key=lambda g: parse_bus_id(g.bus_id)))
    # Among several GPUs, that place need not be the one that CUDA gives it.
    in_doubt = len(gpus) > 1
    ordered = [
        next(located) if gpu.bus_id else gpu._replace(cuda_may_skip=gpu.cuda_may_skip or in_doubt)
        for gpu in gpus
    ]
    return tuple(
        device._replace(number=number)
        for number, gpu in enumerate(ordered)
        for device in (gpu, *instances_of(gpu, devices))
    )


def cards(devices: Iterable[Gpu]) -> list[Gpu]:
    """Returns the physical GPUs, whether they are split or not."""
    return [device for device in devices if not device.instance]


def instances_of(gpu: Gpu, devices: Iterable[Gpu]) -> list[Gpu]:
    return [device for device in devices if device.instance and device.card_uuid == gpu.uuid]


def with_uuids(gpus: Iterable[Gpu], uuids: Iterable[str]) -> list[Gpu]:
    """Returns the GPUs that `uuids` name, in that order, skipping any that are absent."""
    known = {gpu.uuid: gpu for gpu in gpus}
    return [known[uuid] for uuid in uuids if uuid in known]


def ignored_processes(
    processes: Iterable[GpuProcess], ignored_names: Collection[str]
) -> list[GpuProcess]:
    """Returns a desktop's daemons, which are small and also draw, and those with these names."""
    names = {name.encode()[:_NAME_LENGTH].decode(errors="replace") for name in ignored_names}
    return [process for process in processes if process.name in names or _is_desktop(process)]


def _is_desktop(process: GpuProcess) -> bool:
    small = process.memory is not None and process.memory <= _MOST_DESKTOP_MEMORY
    return process.graphics and small
