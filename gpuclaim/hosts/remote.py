"""Asks other hosts for their `gpuclaim status --json`, all at once."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpuclaim.base import commands
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import printable
from gpuclaim.base.units import parse_duration

MAX_HOSTS = 1024
_MOST_AT_ONCE = 64
_OPTIONAL_NUMBER, _OPTIONAL_TEXT = (int, type(None)), (str, type(None))
_GPU_FIELDS: dict[str, tuple[type, ...]] = {
    "index": (int,),
    "state": (str,),
    "claims": (list,),
    **dict.fromkeys(("uuid", "bus_id", "model", "reason", "user"), _OPTIONAL_TEXT),
    **dict.fromkeys(("utilization_percent", "age_seconds"), _OPTIONAL_NUMBER),
    **{f"memory_{kind}_mib": _OPTIONAL_NUMBER for kind in ("total", "used", "free")},
}


def survey(hosts: Sequence[str], timeout: float | str) -> list[dict[str, Any]]:
    """A status document for each host, with an `error` that is None if it answered."""
    seconds = checked("timeout", parse_duration, timeout)
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise RequestError(f"name from 1 to {MAX_HOSTS} hosts")
    for position, host in enumerate(hosts):
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", host, re.ASCII):
            raise RequestError(f"{host!r} is not a host's name")
        if host in hosts[:position]:
            raise RequestError(f"{host} is named twice")
    if not (ssh := shutil.which("ssh")):
        raise RequestError("ssh is not installed")
    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        return list(threads.map(lambda host: _ask(ssh, host, seconds), hosts))


def _ask(ssh: str, host: str, seconds: float) -> dict[str, Any]:
    # A login shell may lack the virtual environment, which is usually at the same path there.
    here = shlex.quote(os.path.dirname(sys.executable))
    script = f'PATH={here}:"$PATH" exec gpuclaim status --json'
    command = [ssh, "-T", "-o", "BatchMode=yes", "--", host, shlex.join(["sh", "-c", script])]
    try:
        result = commands.run(command, os.environ, Deadline(seconds), name="ssh")
        if result.status:
            raise GpuClaimError((result.errors.strip() or "ssh failed").splitlines()[-1])
        return {"queue": [], **_parse(result.output), "host": host, "error": None}
    except GpuClaimError as error:
        return {"host": host, "gpus": [], "queue": [], "error": printable(str(error))}


def _parse(output: bytes) -> dict[str, Any]:
    # Shell start-up files may print something first.
    text = "\n" + output.decode(errors="replace")
    try:
        document: dict[str, Any] = json.JSONDecoder().raw_decode(text, text.index("\n{\n") + 1)[0]
        if all(
            isinstance(g[key], kinds)
            for g in document["gpus"]
            for key, kinds in _GPU_FIELDS.items()
        ) and all(isinstance(c, dict) for g in document["gpus"] for c in g["claims"]):
            return document
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise GpuClaimError("its answer is not gpuclaim's status")
