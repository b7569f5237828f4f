"""The doctor's checks of what becomes of idle jobs."""

import contextlib
import pwd
from collections.abc import Iterator

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.base.errors import ConfigError, SchedulerError
from gpuclaim.base.units import format_duration
from gpuclaim.config import Config
from gpuclaim.monitor import idle_command
from gpuclaim.schedulers.client import BatchClient, Client


def examine(settings: Config, client: Client) -> Iterator[Finding]:
    """Says what is in force. A mistyped exemption would end the jobs that it was to spare."""
    if settings.idle_limit:
        yield _limit(settings.idle_limit, settings)
        for kind, name in _unknown_exemptions(settings, client):
            message = f"there is no {kind} {name} here"
            yield Finding("idle limit", WARNING, message, f"correct idle_exempt_{kind}s")
    if settings.idle_command:
        try:
            idle_command.check(settings.idle_command)
            yield Finding("idle command", OK, settings.idle_command[0])
        except ConfigError as error:
            remedy = "name a program that only root can change"
            yield Finding("idle command", FAULT, str(error), remedy)


def _limit(seconds: float, settings: Config) -> Finding:
    spared = ", ".join(
        [*settings.idle_exempt_users, *settings.idle_exempt_queues, *settings.idle_exempt_projects]
    )
    message = f"idle jobs are ended after {format_duration(seconds)}"
    return Finding("idle limit", OK, f"{message}, except for {spared}" if spared else message)


def _unknown_exemptions(settings: Config, client: Client) -> Iterator[tuple[str, str]]:
    """Yields the kind and name of each. What the scheduler will not list is passed over."""
    for user in settings.idle_exempt_users:
        try:
            pwd.getpwnam(user)
        except KeyError:
            yield "user", user
    if not isinstance(client, BatchClient):
        return
    for kind, names, list_all in (
        ("queue", settings.idle_exempt_queues, client.queue_names),
        ("project", settings.idle_exempt_projects, client.project_names),
    ):
        if names:
            with contextlib.suppress(SchedulerError):
                yield from ((kind, name) for name in sorted(set(names) - list_all()))
