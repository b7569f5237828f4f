"""What `status` says of faults, and how it knows a GPU that no longer tells its name."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from gpuclaim.claims.faults import PastFault
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.node import hardware_faults
from gpuclaim.node.gpus import LOST, Gpu, cards
from gpuclaim.status.schema import FaultEntry


def of_claim(claim: AnyClaim, ledger: Ledger[Any]) -> Iterator[PastFault]:
    job, name = (claim.job, claim.shown_as) if isinstance(claim, JobClaim) else (None, None)
    if not claim.parents:  # Otherwise the claim around it has them too.
        for fault in ledger.ending_now(claim).faults:
            yield PastFault(fault, job, name, claim.user)


def with_lost_gpus(
    node: Sequence[Gpu], claims: Sequence[AnyClaim], seen: Sequence[PastFault]
) -> tuple[list[Gpu], dict[str, str]]:
    """Returns the GPUs, with a UUID for each lost one that a claim or a fault names.

    With them comes the UUID under which each lost device is shown. An instance goes by its GPU.
    """
    labels = {each.fault.uuid: each.fault.label for each in seen}
    for claim in claims:
        known = claim.labels if isinstance(claim, JobClaim) else {}
        labels.update({uuid: str(known.get(uuid, labels.get(uuid, ""))) for uuid in claim.uuids})
    gpus, present = list(node), {gpu.uuid for gpu in node}
    missing = {
        uuid: label.partition(".")[0] for uuid, label in labels.items() if uuid not in present
    }
    nameless = {str(gpu.number): n for n, gpu in enumerate(gpus) if not gpu.uuid}
    places: dict[str, int] = {}
    # A lost GPU is listed at its place in NVML, which is not always its index.
    for uuid, index in sorted(missing.items(), key=lambda each: each[1] not in nameless):
        if (card := index or uuid) not in places:
            if nameless:
                places[card] = nameless.pop(index if index in nameless else next(iter(nameless)))
            elif hardware_faults.has_lost_a_gpu(node):  # The driver no longer even counts it.
                places[card] = len(gpus)
                gpus.append(Gpu(len(cards(gpus)), fault=LOST))
    shown_under = {}
    for uuid, index in missing.items():
        if (place := places.get(index or uuid)) is not None:
            gpus[place] = gpus[place]._replace(uuid=gpus[place].uuid or uuid)
            shown_under[uuid] = gpus[place].uuid
    return gpus, shown_under


def describe(past: PastFault) -> FaultEntry:
    fault = past.fault
    entry: FaultEntry = {
        "kind": fault.kind,
        "xid": fault.xid,
        "cause": fault.cause,
        "blame": fault.blame,
        "count": fault.times,
        "age_seconds": max(0, int(time.time() - fault.time)),
        "job": past.job,
        "user": past.user,
    }
    if past.shown_as:
        entry["shown_as"] = past.shown_as
    return entry
