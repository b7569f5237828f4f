"""A frozen view of a node's GPUs. A figure that the driver could not give is None."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class GpuProcess(NamedTuple):
    pid: int
    memory: int | None


class Gpu(NamedTuple):
    number: int
    """The place in PCI order, which users know as the index."""
    uuid: str = ""
    """Empty for a GPU too sick to tell, and so is `bus_id`."""
    bus_id: str = ""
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
    fault: str | None = None
    """Why the GPU must not be handed out, with the remedy."""
    cuda_may_skip: bool = False
    """CUDA may not count this GPU, which would shift the indices after it."""


def parse_bus_id(text: str) -> tuple[int, int, int]:
    """Domain, bus and device. Tools differ in case and width, and some leave out the domain."""
    parts = text.partition(".")[0].split(":")
    domain, bus, device = (int(part, 16) for part in (["0", *parts] if len(parts) == 2 else parts))
    return domain, bus, device


def format_bus_id(domain: int, bus: int, device: int) -> str:
    return f"{domain:04X}:{bus:02X}:{device:02X}.0"


def in_pci_order(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Sorts and renumbers. A GPU with no known address keeps the place that NVML gave it."""
    located = iter(sorted((g for g in gpus if g.bus_id), key=lambda g: parse_bus_id(g.bus_id)))
    ordered = [next(located) if gpu.bus_id else gpu for gpu in gpus]
    return tuple(gpu._replace(number=number) for number, gpu in enumerate(ordered))


def with_uuids(gpus: Iterable[Gpu], uuids: Iterable[str]) -> list[Gpu]:
    """Those of `uuids` that are present, in the order of `uuids`."""
    known = {gpu.uuid: gpu for gpu in gpus}
    return [known[uuid] for uuid in uuids if uuid in known]
