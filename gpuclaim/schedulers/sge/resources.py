"""The resources by which jobs ask Grid Engine for GPUs.

The hook, the sensor, the installer, the doctor and `submit` all go by this table. Each resource is
defined so that the scheduler's count is exact.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError, SetUpError
from gpuclaim.base.units import MIB, format_capability
from gpuclaim.claims.availability import SHARE, WHOLE, GpuStatus
from gpuclaim.claims.need import Need
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.node.names import PROFILE, parse_name
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.sge.host_resources import Pool
from gpuclaim.schedulers.sge.request import HardRequest


class Offer(NamedTuple):
    """One GPU or MIG instance that a host offers. The installer gets these over ssh."""

    model: str | None
    allocation_type: str
    capacity: int
    mib: int | None
    capability: tuple[int, int] | None = None
    fraction: float = 1
    """The part of a GPU that one job gets."""

    @staticmethod
    def of(status: GpuStatus) -> "Offer":
        mib, kind = status.size and status.size // MIB, status.allocation_type
        fraction = status.part.fraction if status.part else 1
        return Offer(status.model, kind, status.capacity, mib, status.gpu.capability, fraction)


def offers(statuses: Iterable[GpuStatus]) -> list[Offer]:
    return [Offer.of(status) for status in statuses if status.is_offered]


class Consumable(NamedTuple):
    """A resource that is a number of devices. The sensor reports it."""

    name: str
    allocation_type: str | None = None
    """What a job gets for each one that it requests. None if jobs cannot request it."""
    model: str | None = None

    @property
    def columns(self) -> str:
        """Its row in `qconf -mc`, after the name and the shortcut."""
        return "INT <= YES JOB 0 0" if self.allocation_type else "INT <= NO NO 0 0"

    def counts(self, device: Offer | GpuStatus) -> bool:
        is_of_model = self.model in (None, device.model)
        return is_of_model and self.allocation_type in (None, device.allocation_type)

    def value(self, devices: Sequence[Offer]) -> str:
        return str(sum(device.capacity for device in devices if self.counts(device)))


class HostAttribute(NamedTuple):
    """A resource that says what a host's or a queue's GPUs are like. Jobs do not use it up."""

    name: str
    columns: str
    value: Callable[[Sequence[Offer]], str | None]
    """Returns what holds for all these devices, if anything does."""
    request: Callable[[JobSpec], str | None]
    """Returns what `submit` asks of it, if anything."""
    narrow: Callable[[Need, HardRequest], Need]
    """Adds a job's request for it to the job's need."""
    needs_own_type: bool = False
    """A site's complex of this name serves `submit` only if it has the same type and relation."""


def identified(devices: Iterable[Offer]) -> list[Offer]:
    """Leaves out the GPUs that do not tell their model, as a lost one does not."""
    return [device for device in devices if device.model]


def whole_sizes(devices: Iterable[Offer]) -> list[int]:
    """Returns the MiB of each whole GPU, and 0 where that is unknown."""
    return [device.mib or 0 for device in identified(devices) if device.allocation_type == WHOLE]


def _one_model(devices: Sequence[Offer]) -> str | None:
    names = {device.model for device in identified(devices)}
    return names.pop() if len(names) == 1 else None


def _least_memory(devices: Sequence[Offer]) -> str | None:
    sizes = whole_sizes(devices)
    return f"{min(sizes)}M" if sizes and all(sizes) else None


def _least_capability(devices: Sequence[Offer]) -> str | None:
    """Slices and shares count too, since a job may ask for a capability with either."""
    each = [device.capability for device in identified(devices)]
    return format_capability(min(filter(None, each))) if each and all(each) else None


def _capability_asked(job: JobSpec) -> str | None:
    return format_capability(job.min_capability) if job.min_capability else None


def _memory_asked(job: JobSpec) -> str | None:
    if job.min_memory and job.share:
        raise RequestError(
            "min_memory: Grid Engine does not know the size of a share; ask for a model instead"
        )
    # A slice's size follows from its profile.
    return f"{job.min_memory}M" if job.min_memory and not job.slice else None


def _with_model(need: Need, request: HardRequest) -> Need:
    try:
        return need._replace(patterns=(*need.patterns, models.parse_pattern(request.text)))
    except ValueError as error:
        raise RequestError(f"{request.name}: {error}") from None


def _with_memory(need: Need, request: HardRequest) -> Need:
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", request.amount):
        raise RequestError(f"{request.name}={request.text} is not the size of a GPU's memory")
    return need._replace(min_size=max(need.min_size, int(float(request.amount))))


def _with_capability(need: Need, request: HardRequest) -> Need:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]*)?", request.amount):
        raise RequestError(f"{request.name}={request.text} is not a compute capability such as 8.0")
    # To Grid Engine it is any number, so 8.05 means 8.1 or more.
    if not (tenths := math.ceil(round(10 * float(request.amount), 4))):
        return need
    return need._replace(min_capability=max(need.min_capability or (0, 0), divmod(tenths, 10)))


MODEL = HostAttribute(
    "gpu_model", "CSTRING == YES NO NONE 0", _one_model, lambda job: job.model, _with_model
)
MEMORY = HostAttribute(
    "gpu_mem", "MEMORY <= YES NO 0 0", _least_memory, _memory_asked, _with_memory
)
# A minor version has one digit, so capabilities compare as numbers do: 8.6 < 10.0 < 12.0.
# In a site's own INT, the 70 of a V100 would pass for 8.0 or more.
CAPABILITY = HostAttribute(
    "gpu_capability",
    "DOUBLE <= YES NO 0 0",
    _least_capability,
    _capability_asked,
    _with_capability,
    needs_own_type=True,
)
ATTRIBUTES = {attribute.name: attribute for attribute in (MODEL, MEMORY, CAPABILITY)}


def for_allocation_type(kind: str, config: Config) -> Consumable:
    """Returns the consumable for whole GPUs, for shares, or for a MIG profile."""
    # A resource's name cannot have the plus sign of 1g.10gb+me.
    return Consumable(config.complex if kind == WHOLE else f"gpu_{kind.replace('+', '_')}", kind)


def for_model(model: str) -> Consumable:
    """Returns the load value that closes a model's queue while none of its GPUs can be had."""
    return Consumable(f"gpu_free_{model}", model=model)


def of_pool(pool: Pool, config: Config) -> Consumable:
    """Returns the load value that limits the pool, and counts the devices which it may use."""
    kind = (consumable(pool.resource, config) or Consumable("", WHOLE)).allocation_type
    return Consumable(pool.load_value, kind, pool.model or None)


def consumable(name: str, config: Config) -> Consumable | None:
    """Returns the consumable of this name, if it is one of ours."""
    kind = WHOLE if name == config.complex else name.removeprefix("gpu_").replace("_", "+")
    if kind in (WHOLE, SHARE) or re.fullmatch(PROFILE, kind):
        return resource if (resource := for_allocation_type(kind, config)).name == name else None
    return None


def consumables(devices: Iterable[Offer], config: Config) -> list[Consumable]:
    """Returns the consumables that these devices need. That of whole GPUs is always the first."""
    kinds = sorted({device.allocation_type for device in devices} - {WHOLE})
    return [for_allocation_type(kind, config) for kind in (WHOLE, *kinds)]


def fractions(devices: Iterable[Offer], config: Config) -> dict[str, float]:
    """Returns how much of a GPU each consumable for slices or shares stands for, at the most."""
    parts = (d for d in devices if d.allocation_type != WHOLE and config.complex_type == "count")
    by_size = sorted(parts, key=lambda device: device.fraction)
    named = {for_allocation_type(d.allocation_type, config).name: d.fraction for d in by_size}
    return dict(sorted(named.items()))


def parts_within(gpus: float, sizes: Mapping[str, float]) -> dict[str, str]:
    """Returns how many of each of those make so many GPUs."""
    return {name: str(int(gpus / fraction + 1e-3)) for name, fraction in sizes.items()}


def requests(job: JobSpec, config: Config) -> dict[str, str]:
    """Returns what `submit` asks for besides a number of whole GPUs.

    Raises RequestError if the cell has no way to give that.
    """
    kind = SHARE if job.share else job.slice
    attributes = ((name, attribute.request(job)) for name, attribute in ATTRIBUTES.items())
    part = {for_allocation_type(kind, config).name: "1"} if kind else {}
    asked = {**part, **{name: value for name, value in attributes if value}}
    if asked:
        with contextlib.suppress(SchedulerError):  # A script may be rendered away from its cell.
            _check_defined(asked, job, config)
    return asked


def _check_defined(names: Iterable[str], job: JobSpec, config: Config) -> None:
    from gpuclaim.schedulers.sge import qconf

    defined, refusal = qconf.complexes(), f"this cell cannot give {job.describe_gpus()}"
    for name in names:
        if not (entry := defined.get(name)):
            parts = [each for each in defined if consumable(each, config)]
            raise RequestError(
                f"{refusal}, since it has no {name}. It offers {', '.join(parts) or 'no GPUs'}; "
                "`gpuclaim install sge` adds what its hosts have"
            )
        attribute, its_type = ATTRIBUTES.get(name), f"{entry.type} {entry.relation}"
        if (
            attribute
            and attribute.needs_own_type
            and not attribute.columns.startswith(f"{its_type} ")
        ):
            raise RequestError(
                f"{refusal}, since its {name} is the site's own, of type {its_type}. "
                f"Ask for that in the site's way, with the directive -l {name}=VALUE"
            )


def gpu_of_map_id(rsmap_id: str) -> str:
    """Returns the name of the GPU that an id stands for."""
    with contextlib.suppress(ValueError):
        return parse_name(rsmap_id)
    if numbered := re.fullmatch(r"[A-Za-z_/-]+([0-9]{1,4})", rsmap_id):
        return parse_name(numbered[1])
    raise SetUpError(f"the RSMAP id {rsmap_id!r} names no GPU; use ids such as 0, gpu0 or a UUID")


def ids_of_map(complex_values: str, name: str) -> list[str]:
    """Returns the ids in a host's value, such as gpu=2(gpu0 gpu1) or gpu=4(0-3)."""
    # Univa's flavours put an id's properties in square brackets.
    bare = re.sub(r"\[[^\]]*\]", "", complex_values)
    if not (value := re.search(rf"(?:^|[, ]){re.escape(name)}=([0-9]{{1,4}})(?:\((.*?)\))?", bare)):
        return []
    if value[2] is None:
        return list(map(str, range(int(value[1]))))
    ids: list[str] = []
    for word in value[2].replace(",", " ").split():
        if span := re.fullmatch(r"([0-9]{1,3})-([0-9]{1,3})", word):
            ids += map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            ids.append(re.sub(r":[SsCcTt]+$", "", word))  # What follows says which cores are near.
    return ids
