"""A node's status as its load sensor publishes it, for hosts that cannot log in to the node."""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from gpuclaim.claims.availability import CLAIMED
from gpuclaim.schedulers.sge import published
from gpuclaim.status.schema import DeviceEntry, Status


class Publication(NamedTuple):
    """The status, or why there is none."""

    time: float
    status: Status | None
    error: str | None


def pack(status: Status) -> str:
    """Returns the load value. Details that a large node has no room for are left out."""
    for device in devices(status):
        # Users' command lines are not for the whole cell to read.
        for claim in (claim for claim in device["claims"] if claim["command"]):
            claim["command"] = None
            device["reason"] = None if device["state"] == CLAIMED else device["reason"]
    status["queue"] = []
    if len(text := _pack(status, None)) > published.LONGEST:
        for device in devices(status):
            if device["intruders"] or device.get("faults"):
                device["warnings"].append("it has intruders or faults, which only --ssh can show")
            device.update({"processes": None, "intruders": [], "advice": None, "faults": []})
        text = _pack(status, None)
    return text if len(text) <= published.LONGEST else pack_error("its status is too large to send")


def pack_error(error: str) -> str:
    return _pack(None, error[:1000])


def unpack(host: published.Host) -> Publication | None:
    try:
        return _DECODER.decode(host.document() or b"")
    except (msgspec.DecodeError, RecursionError):
        return None


def devices(status: Status) -> Iterator[DeviceEntry]:
    for gpu in status["gpus"]:
        yield gpu
        yield from gpu.get("instances", ())


def _pack(status: Status | None, error: str | None) -> str:
    text = json.dumps(Publication(time.time(), status, error), ensure_ascii=False)
    return published.pack(text.encode(errors="replace"))


_DECODER = msgspec.json.Decoder(Publication)
