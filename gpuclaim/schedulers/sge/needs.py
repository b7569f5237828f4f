"""Turns a job's requests into what it needs on one host."""

import contextlib
from collections.abc import Callable, Sequence

from gpuclaim.base.errors import RequestError
from gpuclaim.claims.availability import SHARE, WHOLE
from gpuclaim.claims.need import Need
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import host_resources, request, resources
from gpuclaim.schedulers.sge.request import HostShare, JobRequest

Queues = Callable[[], Sequence[tuple[str, HostShare]]]
"""Returns the job's part of each of its queues on the host."""


def on_host(requested: JobRequest, share: HostShare, config: Config, queues: Queues) -> Need:
    """Returns the need, or raises RequestError if the requests do not go together."""
    need = _amount(requested, share, config)
    if not need.gpu_count:
        _refuse_model_without_gpu(requested, share, config)
        return need
    installed = host_resources.read()
    if models := installed.queue_models:
        counted = _counted_models(need, requested, config, queues(), models)
        need = need._replace(counted_models=counted)
    return _with_attributes(need, requested, config, installed.resources.split())


def has_gpus(requested: JobRequest, share: HostShare, config: Config) -> bool:
    """Whether Grid Engine has counted any GPU, slice or share on a host for the job."""
    return bool(_amount(requested, share, config).gpu_count)


def _amount(requested: JobRequest, share: HostShare, config: Config) -> Need:
    """Returns what the job gets: whole GPUs, one slice or one share."""
    whole = request.gpus(requested, share, config)
    # The complex's default is not a request, and gives way to one for a slice or a share.
    asks_for_whole = bool(whole and requested.requests_for(config.complex))
    parts, has_shares = {}, bool(config.shared_gpus)
    for name in {each.name for each in requested.requests} - {config.complex}:
        if not (resource := resources.consumable(name, config)):
            continue
        # The site may have a resource of the same name, which the installer would not have noted.
        is_plausible = not asks_for_whole and (resource.allocation_type != SHARE or has_shares)
        if is_plausible or name in host_resources.read().resources.split():
            amount = request.counted(requested.requests_for(name), share, requested.parallel)
            parts.update({resource: amount} if amount else {})
    if not parts:
        return Need(whole)
    (resource, amount), *others = sorted(parts.items())
    if asks_for_whole or others:
        other = others[0][0].name if others else config.complex
        raise RequestError(f"{resource.name} and {other} do not go together; ask for one of them")
    if round(amount, 3) != 1:
        raise RequestError(f"{resource.name} comes to {amount:g}, and a job can have only one")
    kind = resource.allocation_type or WHOLE
    return Need(1, share=kind == SHARE, allocation_type=kind)


def _refuse_model_without_gpu(requested: JobRequest, share: HostShare, config: Config) -> None:
    """A job that uses up a model's own consumable surely wants a GPU, but would get none."""
    for each in requested.requests if share.is_master else ():
        is_consumable = each.consumable.lower() in request.COUNTED_PER
        if each.name in config.model_resources and is_consumable and float(each.amount):
            raise RequestError(f"{each.name} only chooses a model; add {config.complex}=N")


def _with_attributes(
    need: Need, requested: JobRequest, config: Config, ours: Sequence[str]
) -> Need:
    """Adds what the GPUs must be like. Where a resource is the site's own, that is only a guess."""
    guessed = []
    for each in requested.requests:
        if each.name in config.model_resources:
            if float(each.amount or 0):
                need = need._replace(patterns=(*need.patterns, config.model_resources[each.name]))
        elif each.name in resources.ATTRIBUTES and each.name in ours:
            need = resources.ATTRIBUTES[each.name].narrow(need, each)
        elif each.name in resources.ATTRIBUTES:
            guessed.append(each)
    guess = need
    for each in guessed:
        with contextlib.suppress(RequestError):
            guess = resources.ATTRIBUTES[each.name].narrow(guess, each)
    return need._replace(guess=guess) if guessed else need


def _counted_models(
    need: Need,
    requested: JobRequest,
    config: Config,
    queues: Sequence[tuple[str, HostShare]],
    models: dict[str, str],
) -> tuple[str, ...]:
    """Returns the model of each GPU, by the queue that it was counted in. Empty if in doubt."""
    counted: list[str] = []
    for queue, share in queues:
        with contextlib.suppress(RequestError):  # A queue's part may be a fraction of a GPU.
            if queue in models:
                counted += [models[queue]] * _amount(requested, share, config).gpu_count
    return tuple(counted) if len(counted) == need.gpu_count else ()
