"""A status document as Prometheus metrics."""

from collections.abc import Callable, Sequence
from typing import Literal

from prometheus_client import CollectorRegistry, Gauge

from gpuclaim.base.text import printable
from gpuclaim.base.units import MIB
from gpuclaim.claims.availability import BUSY, CLAIMED, FREE, UNAVAILABLE
from gpuclaim.status.schema import DeviceEntry, Status

_Field = Literal[
    "memory_total_mib",
    "memory_used_mib",
    "utilization_percent",
    "power_watts",
    "temperature_celsius",
    "age_seconds",
    "idle_seconds",
    "unhealthy",
]
# The field of the status, its factor, and the metric's name and help.
_FIGURES: list[tuple[_Field, float, str, str]] = [
    ("memory_total_mib", MIB, "memory_total_bytes", "The GPU's memory."),
    ("memory_used_mib", MIB, "memory_used_bytes", "Memory in use."),
    ("utilization_percent", 0.01, "utilization_ratio", "The share of time in which a kernel ran."),
    ("power_watts", 1, "power_watts", "The power that the GPU draws."),
    ("temperature_celsius", 1, "temperature_celsius", "The GPU's temperature."),
    ("age_seconds", 1, "claim_age_seconds", "The age of the GPU's oldest claim."),
    ("idle_seconds", 1, "idle_seconds", "For how long a claimed GPU has done nothing."),
    ("unhealthy", 1, "unhealthy", "1 if a fault keeps the GPU from jobs. A drain is no fault."),
]


def registry(document: Status | None) -> CollectorRegistry:
    """Returns the metrics. None stands for a status that failed. Unknown figures are left out."""
    metrics = CollectorRegistry()

    def gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"gpuclaim_{name}", description, labels, registry=metrics)

    gauge("up", "Whether the driver and the configuration work.").set(document is not None)
    if document is None:
        return metrics
    gauge("queue_length", "Users' claims that are waiting.").set(len(document["queue"]))
    gpus = document["gpus"]
    _add_devices(gauge, "gpu", [(str(gpu["index"]), gpu) for gpu in gpus])
    # Under names of their own, so that no sum over the GPUs counts anything twice.
    if instances := [(each["name"], each) for gpu in gpus for each in gpu.get("instances", [])]:
        _add_devices(gauge, "slice", instances)
    return metrics


def _add_devices(
    gauge: Callable[..., Gauge], kind: str, devices: Sequence[tuple[str, DeviceEntry]]
) -> None:
    """Adds the metrics of the GPUs, or of the MIG instances. Each comes with its index."""
    state = gauge(f"{kind}_state", "1 for the state that the GPU is in.", "index", "uuid", "state")
    claims = gauge(f"{kind}_claims", "Who has the GPU.", "index", "uuid", "job_id", "user")
    info = gauge(f"{kind}_info", "Always 1.", "index", "uuid", "model", "short_model")
    intruders = gauge(f"{kind}_intruders", "Processes that were not given it.", "index", "uuid")
    whose = gauge(f"{kind}_intruders_by_user", "Whose they are.", "index", "uuid", "job_id", "user")
    faults = gauge(
        f"{kind}_faults",
        "Faults under running jobs, and under others in the last day.",
        *("index", "uuid", "kind", "xid", "blame"),
    )
    figures = [
        (f, factor, gauge(f"{kind}_{name}", text, "index", "uuid"))
        for f, factor, name, text in _FIGURES
    ]
    for index, gpu in devices:
        labels = (index, gpu["uuid"] or "")
        for name in (FREE, CLAIMED, BUSY, UNAVAILABLE):
            state.labels(*labels, name).set(gpu["state"] == name)
        for claim in gpu["claims"]:
            claims.labels(*labels, claim["job"] or "", printable(claim["user"] or "")).inc()
        intruders.labels(*labels).set(len(gpu["intruders"]))
        for each in gpu["intruders"]:
            whose.labels(*labels, each["job"] or "", printable(each["user"] or "")).inc()
        for fault in gpu.get("faults", []):
            which = fault["kind"], str(fault["xid"] or ""), fault["blame"]
            faults.labels(*labels, *which).inc(fault["count"])
        info.labels(*labels, printable(gpu["model"] or ""), gpu["short_model"] or "").set(1)
        for field, factor, figure in figures:
            if (value := gpu.get(field)) is not None:
                figure.labels(*labels).set(value * factor)
