"""Turns a job's requests into what it needs on one host."""

import contextlib
from collections.abc import Callable, Sequence

from gpuclaim.base.errors import RequestError
from gpuclaim.claims.availability import SHARE, WHOLE
from gpuclaim.claims.need import Need
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import host_notes, request, resources
from gpuclaim.schedulers.sge.request import HostShare, Submission

Queues = Callable[[], Sequence[tuple[str, HostShare]]]
"""Returns the job's part of each of its queues on the host."""


def on_host(submission: Submission, share: HostShare, config: Config, queues: Queues) -> Need:
    """Returns the need, or raises RequestError if the requests do not go together."""
    need = _amount(submission, share, config)
    if not need.gpu_count:
        _refuse_model_without_gpu(submission, share, config)
        return need
    notes = host_notes.read()
    if models := notes.queue_models:
        debited = _debited_models(need, submission, config, queues(), models)
        need = need._replace(debited_models=debited)
    return _with_traits(need, submission, config, notes.resources.split())


def has_gpus(submission: Submission, share: HostShare, config: Config) -> bool:
    """Whether the job was debited anything on a host."""
    return bool(_amount(submission, share, config).gpu_count)


def _amount(submission: Submission, share: HostShare, config: Config) -> Need:
    """Returns how much the job gets of which form: whole GPUs, one slice or one share."""
    whole = request.gpus(submission, share, config)
    # The complex's default is not a request, and gives way to one for a slice or a share.
    asks_for_whole = bool(whole and submission.requests_for(config.complex))
    parts, has_shares = {}, bool(config.shared_gpus)
    for name in {each.name for each in submission.requests} - {config.complex}:
        counter = resources.consumable(name, config)
        # The site may have a resource of the same name, which the installer would not have noted.
        is_plausible = counter and not asks_for_whole and (counter.form != SHARE or has_shares)
        if counter and (is_plausible or name in host_notes.read().resources.split()):
            debit = request.debited(submission.requests_for(name), share, submission.parallel)
            parts.update({counter: debit} if debit else {})
    if not parts:
        return Need(whole)
    (counter, debit), *others = sorted(parts.items())
    if asks_for_whole or others:
        other = others[0][0].name if others else config.complex
        raise RequestError(f"{counter.name} and {other} do not go together; ask for one of them")
    if round(debit, 3) != 1:
        raise RequestError(f"{counter.name} comes to {debit:g}, and a job can have only one")
    return Need(1, share=counter.form == SHARE, form=counter.form or WHOLE)


def _refuse_model_without_gpu(submission: Submission, share: HostShare, config: Config) -> None:
    """A job that uses up a model's own consumable surely wants a GPU, but would get none."""
    for each in submission.requests if share.is_master else ():
        is_consumable = each.consumable.lower() in request.KINDS
        if each.name in config.model_resources and is_consumable and float(each.amount):
            raise RequestError(f"{each.name} only chooses a model; add {config.complex}=N")


def _with_traits(need: Need, submission: Submission, config: Config, ours: Sequence[str]) -> Need:
    """Adds the model and the memory. Where a resource is the site's own, that is only a guess."""
    guessed = []
    for each in submission.requests:
        if each.name in config.model_resources:
            if float(each.amount or 0):
                need = need._replace(patterns=(*need.patterns, config.model_resources[each.name]))
        elif each.name in resources.TRAITS and each.name in ours:
            need = resources.TRAITS[each.name].narrow(need, each)
        elif each.name in resources.TRAITS:
            guessed.append(each)
    guess = need
    for each in guessed:
        with contextlib.suppress(RequestError):
            guess = resources.TRAITS[each.name].narrow(guess, each)
    return need._replace(guess=guess) if guessed else need


def _debited_models(
    need: Need,
    submission: Submission,
    config: Config,
    queues: Sequence[tuple[str, HostShare]],
    models: dict[str, str],
) -> tuple[str, ...]:
    """Returns the model of each GPU, by the queue that it was debited in. Empty if in doubt."""
    debited: list[str] = []
    for queue, share in queues:
        with contextlib.suppress(RequestError):  # A queue's part may be a fraction of a GPU.
            if queue in models:
                debited += [models[queue]] * _amount(submission, share, config).gpu_count
    return tuple(debited) if len(debited) == need.gpu_count else ()
