"""The site's own prolog, epilog and load sensors, which gpuclaim's must not hide."""

import re

from gpuclaim.admin.sge import cell_settings
from gpuclaim.admin.sge.cell_settings import LoadSensors, QueueHook, other_sensors, unless_none
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.base.errors import RequestError
from gpuclaim.schedulers.sge import qconf, queues

HOOKS = ("prolog", "epilog")


def names_ours(command: str, hook: str) -> bool:
    """Whether the command is gpuclaim's launcher, or its chain. The files may be another host's."""
    return bool(re.match(rf"\S*/gpuclaim-({hook}$|chain {hook} )", command))


def displaced(setting: QueueHook, journal: Journal) -> str | None:
    """Returns the hook that jobs would run there, if it were not for gpuclaim's.

    One that was chained by hand is returned with its chain.
    """
    own = setting.read()
    if own and own == journal.our_value(setting):
        own = journal.first_value(setting)
    in_queue = unless_none(own or _for_group_or_all(setting))
    for command in (in_queue, cell_settings.configured(setting.host, setting.hook)):
        if command and not re.fullmatch(rf"\S*/gpuclaim-{setting.hook}", command):
            return command
    return None


def chained(folder: str, hook: str, existing: str | None) -> str:
    """Returns our hook, around the site's."""
    if not existing:
        return f"root@{folder}/gpuclaim-{hook}"
    if by_hand := re.fullmatch(r"root@\S*/gpuclaim-chain (.*)", existing):
        return f"root@{folder}/gpuclaim-chain {by_hand[1]}"
    if re.search(r"[,\[\]]", existing):
        raise RequestError(f"a queue cannot hold the {hook} {existing!r}; wrap it in a script")
    user, command = split_user(existing)
    return f"root@{folder}/gpuclaim-chain {hook} {user} {command}"


def split_user(hook: str) -> tuple[str, str]:
    """Returns the user as whom a hook runs, and its command."""
    prefixed = re.fullmatch(r"([^\s/@]+)@(.*)", hook)
    return (prefixed[1], prefixed[2]) if prefixed else ("$job_owner", hook)


def sensors(host: str, journal: Journal) -> list[str]:
    """Returns the site's own load sensors that the host is meant to run."""
    found, setting = other_sensors(cell_settings.configured(host, "load_sensor")), LoadSensors(host)
    if journal.has(setting) and not journal.first_value(setting):  # Our line hides the global one.
        found += other_sensors(unless_none(qconf.show("-sconf").get("load_sensor")))
    return list(dict.fromkeys(found))


def _for_group_or_all(setting: QueueHook) -> str:
    """Returns the queue's hook for a host group that has the host, or else for all its hosts."""
    text = qconf.show("-sq", setting.queue)[setting.hook]
    for group, command in re.findall(r"\[(@[^=\]]+)=([^\]]*)\]", text):
        if setting.host in queues.hosts(f"{setting.queue}@{group}"):
            return str(command)
    return re.split(r",\s*\[", text)[0]
