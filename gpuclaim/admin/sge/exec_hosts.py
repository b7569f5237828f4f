"""Asks and changes the execution hosts themselves: this one directly, and the others over ssh."""

import threading
from collections.abc import Mapping, Sequence

import msgspec

from gpuclaim.admin import node_setup
from gpuclaim.admin.hook_scripts import BIN
from gpuclaim.admin.node_setup import NodeChanges, NodeFacts
from gpuclaim.base.errors import GpuClaimError, StateError
from gpuclaim.hosts import remote
from gpuclaim.node import presence
from gpuclaim.schedulers.sge.cell import host_name

_SSH_TIME = 90


def survey(hosts: Sequence[str]) -> tuple[dict[str, NodeFacts], dict[str, str]]:
    """Asks all the hosts at once. Returns the answers, and why each that failed has done so.

    A host that is in neither table has no GPU, and no gpuclaim.
    """
    here = host_name()

    def ask(host: str, cancel: threading.Event) -> NodeFacts | str | None:
        try:
            try:
                return node_setup.inspect() if host == here else inspect(host, cancel)
            except remote.NotInstalledError:
                if remote.succeeds(host, presence.HAS_GPU, _SSH_TIME):
                    raise
        except GpuClaimError as error:
            return (
                f"cannot ask {host} about its GPUs ({error}). It needs ssh access for you and, if "
                f"it has GPUs, gpuclaim in {BIN}; --hosts leaves it out"
            )
        return None

    answers = list(zip(hosts, remote.on_each(hosts, ask), strict=True))
    return (
        {host: answer for host, answer in answers if isinstance(answer, NodeFacts)},
        {host: answer for host, answer in answers if isinstance(answer, str)},
    )


def inspect(host: str, cancel: threading.Event | None = None) -> NodeFacts:
    answer = remote.run(host, ["install", "node", "--inspect"], _SSH_TIME, cancel)
    return remote.decode(answer, NodeFacts, same_release=True)


def apply(changes: Mapping[str, NodeChanges]) -> dict[str, str]:
    """Changes all the hosts at once. Returns the remark of each that has one."""
    here, failures = host_name() if changes else "", []

    def change(host: str, cancel: threading.Event) -> str:
        try:
            if host == here:
                return node_setup.apply(changes[host])
            option = f"--apply={msgspec.json.encode(changes[host]).decode()}"
            return remote.run(host, ["install", "node", option], _SSH_TIME, cancel).strip()
        except GpuClaimError as error:
            failures.append(f"cannot change {host}: {error}")
        return ""

    remarks = dict(zip(changes, remote.on_each(list(changes), change), strict=True))
    if failures:
        raise StateError("\n".join([*sorted(failures), "Mend that, and run this command again."]))
    return {host: remark for host, remark in remarks.items() if remark}
