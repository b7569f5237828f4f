"""Single settings of a Grid Engine cell, each of which can be read, set and unset.

The install journal stores each class's name and its fields in order, so neither may change.
"""

import contextlib
import re
import tempfile
from typing import NamedTuple, Protocol

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qconf, queues
from gpuclaim.schedulers.sge.cell import common_folder


class Setting(Protocol):
    """One setting. Its value is text, or None if it is not set."""

    def read(self) -> str | None: ...

    def write(self, value: str | None) -> None: ...


def _load(option: str, lines: list[str], name: str = "object") -> None:
    """Gives the lines to a qconf option that reads a file."""
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/{name}", "w") as file:
            file.writelines(f"{line}\n" for line in lines)
        commands.output("qconf", option, f"{folder}/{name}")


def _as_lines(settings: dict[str, str]) -> list[str]:
    return [f"{key} {value}" for key, value in settings.items()]


def unless_none(value: str | None) -> str | None:
    """Turns Grid Engine's NONE into None."""
    return None if value is None or value.lower() == "none" else value


def pairs(text: str | None) -> dict[str, str]:
    """Reads a list of NAME=VALUE, as qconf shows it for a host, or for a queue on one host."""
    return dict(re.findall(r"([^\s,=]+)=([^\s,]+)", unless_none(text) or ""))


def pairs_text(*settings: dict[str, str]) -> str:
    """Writes a list of NAME=VALUE. Later settings outrank earlier ones."""
    merged = {name: value for each in settings for name, value in each.items()}
    return ",".join(f"{name}={value}" for name, value in merged.items())


def admin_user() -> str | None:
    """Returns the user as whom the daemons run, or None if that is root."""
    try:
        with open(f"{common_folder()}/bootstrap") as file:
            match = re.search(r"(?m)^admin_user\s+(\S+)", file.read())
    except OSError as error:
        raise SchedulerError(f"cannot read {error.filename}: {error.strerror}") from None
    return unless_none(match[1]) if match and match[1] != "root" else None


def host_configuration(host: str) -> dict[str, str]:
    return qconf.show("-sconf", host) if host in local_configurations() else {}


def local_configurations() -> list[str]:
    """Returns the hosts that have a configuration of their own."""
    with contextlib.suppress(SchedulerError):  # It fails when there are none.
        return qconf.lines("-sconfl")
    return []


def configured(host: str, key: str) -> str | None:
    """Returns the host's own setting, or else the global one."""
    return unless_none({**qconf.show("-sconf"), **host_configuration(host)}.get(key))


def _configure_host(host: str, key: str, value: str | None) -> None:
    exists, settings = host in local_configurations(), host_configuration(host)
    settings.pop(key, None)
    if settings := {**settings, **({key: value} if value else {})}:
        _load("-Mconf" if exists else "-Aconf", _as_lines(settings), host)
    else:
        commands.output("qconf", "-dconf", host)
    if exists != bool(settings):
        # execd notices that a configuration has changed, but not that one has come or gone.
        _load("-Mconf", _as_lines(qconf.show("-sconf")), "global")


def other_sensors(sensors: str | None) -> list[str]:
    """Returns the paths in a load_sensor setting that are not gpuclaim's."""
    paths = (sensors or "").replace(",", " ").split()
    return [path for path in paths if not path.endswith("/gpuclaim-sensor")]


def effective_hook(queue: str, host: str, hook: str) -> str | None:
    """Returns the hook that jobs there run: the queue's, or else the configuration's."""
    return unless_none(qconf.show("-sq", f"{queue}@{host}").get(hook)) or configured(host, hook)


class ComplexEntry(NamedTuple):
    """A row of the cell's table of resources."""

    name: str

    def __str__(self) -> str:
        return f"complex {self.name}"

    def read(self) -> str | None:
        entry = qconf.complexes().get(self.name)
        return " ".join(entry) if entry else None

    def write(self, value: str | None) -> None:
        # Newer flavours have more columns, which are left as they are.
        others = [line for line in qconf.lines("-sc") if line.split()[0] != self.name]
        _load("-Mc", [*others, *filter(None, [value])])


class Capacity(NamedTuple):
    """How much of a consumable a host offers."""

    name: str
    host: str

    def __str__(self) -> str:
        return f"{self.host}: capacity of {self.name}"

    def read(self) -> str | None:
        values = qconf.show("-se", self.host).get("complex_values", "")
        match = re.search(rf"(?:^|[, ]){re.escape(self.name)}=([^, ]+)", values)
        return match[1] if match else None

    def write(self, value: str | None) -> None:
        action, amount = ("-dattr", self.read()) if value is None else ("-mattr", value)
        commands.output(
            "qconf", action, "exechost", "complex_values", f"{self.name}={amount}", self.host
        )


class HostValue(Capacity):
    """A host's value for a resource that is not consumable."""

    def __str__(self) -> str:
        return f"{self.host}: {self.name}"


class SubmitHost(NamedTuple):
    """Whether a host may submit jobs, and so run qstat."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: submit host"

    def read(self) -> str | None:
        return "yes" if self.host in commands.run(["qconf", "-ss"]).stdout.split() else None

    def write(self, value: str | None) -> None:
        commands.output("qconf", "-as" if value else "-ds", self.host)


class LoadSensors(NamedTuple):
    """The load_sensor line of a host's own configuration."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: load_sensor"

    def read(self) -> str | None:
        return host_configuration(self.host).get("load_sensor")

    def write(self, value: str | None) -> None:
        _configure_host(self.host, "load_sensor", value)


class ShepherdCommand(NamedTuple):
    """The shepherd_cmd line of a host's own configuration."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: shepherd_cmd"

    def read(self) -> str | None:
        return host_configuration(self.host).get("shepherd_cmd")

    def write(self, value: str | None) -> None:
        _configure_host(self.host, "shepherd_cmd", value)


class QueueHook(NamedTuple):
    """A queue's prolog or epilog, for one host alone."""

    queue: str
    host: str
    hook: str

    def __str__(self) -> str:
        return f"{self.queue}@{self.host}: {self.hook}"

    @property
    def _pattern(self) -> str:
        return rf",\s*\[{re.escape(self.host)}=([^\]]*)\]"

    def read(self) -> str | None:
        if self.queue not in qconf.lines("-sql"):
            return None
        match = re.search(self._pattern, qconf.show("-sq", self.queue)[self.hook])
        return match[1] if match else None

    def write(self, value: str | None) -> None:
        settings = qconf.show("-sq", self.queue)
        entry = f",[{self.host}={value}]" if value else ""
        changed, count = re.subn(self._pattern, lambda _: entry, settings[self.hook])
        _load("-Mq", _as_lines({**settings, self.hook: changed if count else changed + entry}))


class QueueValue(QueueHook):
    """Any other setting of a queue's, for one host alone."""

    def without_ours(self, now: str | None, ours: str | None, before: str | None) -> str | None:
        """Takes gpuclaim's entries out of a list that someone has edited, and keeps theirs."""
        if self.hook != "complex_values" or not now:
            return now
        for_all_hosts = qconf.show("-sq", self.queue)[self.hook].partition(",[")[0]
        earlier, written = pairs(before or for_all_hosts), pairs(ours)
        kept = {
            name: earlier.get(name, "") if written.get(name) == value else value
            for name, value in pairs(now).items()
        }
        return pairs_text({name: value for name, value in kept.items() if value}) or "NONE"


class ModelQueue(NamedTuple):
    """A queue for one model. It starts as a copy of the `original`, with no hosts."""

    queue: str
    original: str

    def __str__(self) -> str:
        return f"queue {self.queue}"

    def read(self) -> str | None:
        return "present" if self.queue in qconf.lines("-sql") else None

    def write(self, value: str | None) -> None:
        if value:
            own = {"qname": self.queue, "hostlist": "NONE"}
            _load("-Aq", _as_lines({**qconf.show("-sq", self.original), **own}))
            return
        try:
            commands.output("qconf", "-dq", self.queue)
        except SchedulerError as error:
            raise SchedulerError(
                f"{str(error).rstrip('.')}. Once no job is in {self.queue} or asks for it, "
                "run this command again to finish."
            ) from None

    def check_is_empty(self) -> None:
        """Raises SchedulerError if jobs are running in it, so that it could not be deleted."""
        if queues.states_of_jobs(queue=self.queue):
            raise SchedulerError(f"{self.queue} has running jobs, so a real run would stop there")


class QueueMember(NamedTuple):
    """Whether a host is in the list of a model's queue."""

    queue: str
    host: str

    def __str__(self) -> str:
        return f"{self.host}: in {self.queue}"

    def read(self) -> str | None:
        exists = self.queue in qconf.lines("-sql")
        hosts = qconf.show("-sq", self.queue)["hostlist"] if exists else ""
        return "yes" if self.host in hosts.replace(",", " ").split() else None

    def write(self, value: str | None) -> None:
        action = "-aattr" if value else "-dattr"
        commands.output("qconf", action, "queue", "hostlist", self.host, self.queue)


KINDS = (ComplexEntry, Capacity, SubmitHost, LoadSensors, QueueHook)
KINDS_OF_VERSION_2 = (ShepherdCommand, HostValue, QueueValue, ModelQueue, QueueMember)
