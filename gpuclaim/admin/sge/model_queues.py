"""A queue for each model on a mixed host. Only so does Grid Engine count each model exactly."""

from collections.abc import Sequence

from gpuclaim.admin.sge.cell_settings import (
    Capacity,
    ModelQueue,
    QueueMember,
    QueueValue,
    Setting,
    pairs,
    pairs_text,
)
from gpuclaim.base import commands
from gpuclaim.claims.availability import WHOLE
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.schedulers.sge import qconf, resources
from gpuclaim.schedulers.sge.queues import instances
from gpuclaim.schedulers.sge.resources import Offer

COST = (
    "A job then gets GPUs of one model, so none can have all of that host's. Only a parallel job "
    "that counts GPUs per slot can span the queues. Jobs that name their queue need -q '{queue}*' "
    "to get GPUs there, and so does `qmod -d`. Quotas that name it do not cover the new queues."
)


def names(queue: str, devices: Sequence[Offer]) -> dict[str, str]:
    """Returns the model of each queue. The one with the least memory comes first."""
    by_size = sorted(devices, key=lambda device: (device.form != WHOLE, device.mib or 0))
    return {f"{queue}.{device.model}": device.model for device in by_size if device.model}


def values(model: str | None, devices: Sequence[Offer], config: Config) -> dict[str, str]:
    """Returns what a model's queue offers. The queue that was copied has no model, and no GPU.

    A consumable that a queue does not name would be unlimited there, so each is named.
    """
    own = [device for device in devices if model and device.model == model]
    offered = {each.name: each.value(own) for each in resources.consumables(devices, config)}
    traits = ((name, trait.value(own)) for name, trait in resources.TRAITS.items())
    return {**offered, **{name: value for name, value in traits if value}}


def wanted(
    queue: str, host: str, devices: Sequence[Offer], config: Config
) -> list[tuple[Setting, str]]:
    """Returns the settings that move the host's GPUs from the queue to a copy for each model."""
    base, queues = qconf.show("-sq", f"{queue}@{host}"), names(queue, devices)
    sites_own = {
        name: value
        for name, value in pairs(base["complex_values"]).items()
        if name not in resources.TRAITS and not resources.consumable(name, config)
    }
    settings: list[tuple[Setting, str]] = [
        (Capacity("slots", host), Capacity("slots", host).read() or _slots(host, queues)),
        (
            QueueValue(queue, host, "complex_values"),
            pairs_text(sites_own, values(None, devices, config)),
        ),
    ]
    for rank, (name, model) in enumerate(queues.items(), start=1):
        offered = pairs_text(
            sites_own, _other_models(model, config), values(model, devices, config)
        )
        thresholds = pairs_text(
            pairs(base["load_thresholds"]), {resources.for_model(model).name: "0"}
        )
        settings += [
            (ModelQueue(name, queue), "present"),
            (QueueValue(name, host, "complex_values"), offered),
            (QueueValue(name, host, "load_thresholds"), thresholds),
            (QueueValue(name, host, "seq_no"), str(int(base["seq_no"]) + rank)),
        ]
    return settings


def members(queue: str, host: str, devices: Sequence[Offer]) -> list[tuple[Setting, str]]:
    """Returns the settings that open the queues to jobs on this host."""
    return [(QueueMember(name, host), "yes") for name in names(queue, devices)]


def disable_like_original(queue: str, member: QueueMember) -> bool:
    """Disables a new copy if the original is disabled on that host. Returns whether it was."""
    is_disabled = bool(instances(f"{queue}@{member.host}", "-qs", "d"))
    if is_disabled:
        commands.output("qmod", "-d", f"{member.queue}@{member.host}")
    return is_disabled


def uncounted(host: str, ours: Sequence[str], config: Config) -> list[str]:
    """Returns the host's other queues that give out GPUs. Their jobs are debited to no model."""
    others = [queue for queue, _ in instances(f"*@{host}") if queue not in ours]
    return [queue for queue in others if offered_by(queue, host).get(config.complex) != "0"]


def offered_by(queue: str, host: str) -> dict[str, str]:
    return pairs(qconf.show("-sq", f"{queue}@{host}")["complex_values"])


def _slots(host: str, new_queues: dict[str, str]) -> str:
    """Returns the slots of the host's present queues. Each copy would otherwise add as many."""
    queues = [name for name, _ in instances(f"*@{host}") if name not in new_queues]
    return str(sum(int(qconf.show("-sq", f"{name}@{host}")["slots"]) for name in queues))


def _other_models(model: str, config: Config) -> dict[str, str]:
    """Returns 0 for each of the site's own resources that is tied to other models."""
    defined = qconf.complexes() if config.model_resources else {}
    tied = config.model_resources.items()
    return {name: "0" for name, fit in tied if name in defined and not models.matches(fit, model)}
