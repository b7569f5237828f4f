"""The document that `gpuclaim status --json` prints. None means unknown, or does not apply.

Users' programs read it, so no field may go. Other hosts' answers are checked against these types.
"""

from typing_extensions import NotRequired, TypedDict


class ClaimEntry(TypedDict):
    """A job's claim, which has a `job`, or a user's, which has a `pid`."""

    scheduler: str
    job: str | None
    pid: int | None
    command: str | None
    user: str | None
    age_seconds: int | None
    shared: bool
    nested: bool
    shown_as: NotRequired[str]
    """The job as its scheduler shows it, if not by its id: 7 for 7.1, or 22_3 under Slurm."""
    # These are there only if the claim has booked a share of the GPU.
    share_mib: NotRequired[int | None]
    memory_mib: NotRequired[int | None]
    over_share: NotRequired[bool | None]


class WaiterEntry(ClaimEntry):
    """A user's claim that is queueing for `count` of its `candidates`."""

    count: int
    candidates: list[int]
    stopped: bool


class ProcessEntry(TypedDict):
    """A process that the driver lists on a GPU."""

    pid: int
    name: str | None
    user: str | None
    memory_mib: int | None
    age_seconds: int | None


class IntruderEntry(TypedDict):
    """A process on a GPU that it was not given."""

    pid: int
    job: str | None
    user: str | None
    shown_as: NotRequired[str]


class FaultEntry(TypedDict):
    """One kind of fault that a claim has met on a GPU. A job's is kept for a day after its end."""

    kind: str
    xid: int | None
    cause: str
    blame: str
    count: int
    age_seconds: int
    job: str | None
    user: str | None
    shown_as: NotRequired[str]


class DeviceEntry(TypedDict):
    """A GPU or a MIG instance. Its `job`, `user` and `age_seconds` are its oldest claim's."""

    index: int
    uuid: str | None
    bus_id: str | None
    model: str | None
    short_model: str | None
    compute_capability: NotRequired[str | None]
    """Such as "8.6". Another host's answer may lack it."""
    memory_total_mib: int | None
    memory_used_mib: int | None
    memory_free_mib: int | None
    utilization_percent: int | None
    power_watts: float | None
    temperature_celsius: int | None
    state: str
    reason: str | None
    advice: str | None
    """What would free a busy GPU."""
    warnings: list[str]
    unhealthy: NotRequired[bool | None]
    """It is unavailable for a fault, and not only drained, excluded or split."""
    job: str | None
    user: str | None
    age_seconds: int | None
    idle: bool
    idle_seconds: int | None
    intruders: list[IntruderEntry]
    faults: NotRequired[list[FaultEntry]]
    """The latest comes last. Another host's answer may lack them."""
    claims: list[ClaimEntry]
    processes: list[ProcessEntry] | None
    # These are there only if the GPU is set aside for shares.
    shares: NotRequired[int]
    free_shares: NotRequired[int]


class InstanceEntry(DeviceEntry):
    """A MIG instance. Its `index` is its GPU's, and its `name` is like "2.0"."""

    name: str
    slice: str


class GpuEntry(DeviceEntry):
    """A physical GPU. It has `instances` only in MIG mode."""

    instances: NotRequired[list[InstanceEntry]]


class Status(TypedDict):
    """One machine."""

    host: str
    gpus: list[GpuEntry]
    queue: list[WaiterEntry]
    confined: NotRequired[bool]
    """It is there only inside a job from which some GPUs are hidden."""
    age_seconds: NotRequired[int]
    """How old the driver's figures are. It is missing if the driver has just been asked."""


SILENT = "it is silent"
"""How a host's `error` begins if its scheduler has lost touch with it."""


class RemoteStatus(Status):
    """Another machine. If there is an `error`, it has no GPUs."""

    error: str | None
    source: NotRequired[str]
    """How this is known: "ssh", "sensor", or "slurm" for what Slurm's controller knows."""
