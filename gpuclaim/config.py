"""The site's settings. They come from one fixed file, and every one has a default."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from gpuclaim.base import toml
from gpuclaim.base.checks import one_of, switch, whole_number
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.text import closest, suggestion
from gpuclaim.base.units import MIB, parse_duration, parse_size, parse_time_limit
from gpuclaim.node import models
from gpuclaim.node.names import parse_names

PATH = "/etc/gpuclaim/config.toml"
HOLDERS = ("auto", "pycuda", "driver", "torch", "cupy", "none")
POLICIES = ("pci", "memory", "topology")


class Config(NamedTuple):
    """The site's settings, each with its default. docs/configuration.md explains them."""

    exclude: tuple[str, ...] = ()
    max_unexplained_memory: int = 256 * MIB
    policy: str = "pci"
    device_ids: str = "indices"
    holder: str = "auto"
    holder_steps_aside: bool = False
    kill_leftovers: bool = True
    record_usage: bool = True
    idle_after: float = 600
    idle_warning: float | None = 3600
    idle_limit: float | None = None
    idle_exempt_users: tuple[str, ...] = ()
    idle_exempt_queues: tuple[str, ...] = ()
    idle_exempt_projects: tuple[str, ...] = ()
    idle_command: tuple[str, ...] = ()
    wait: float = 5
    max_rounds: int = 10
    deadline: float = 20
    complex: str = "gpu"
    complex_type: str = "count"
    complex_default: float = 0
    complex_default_per: str = "job"
    allow_multi_host: bool = False
    print_summary: bool = False
    slurm_gres: str | None = None
    slurm_on_busy: str = "warn"
    slurm_on_unhealthy: str | None = None
    """None drains the node, unless the fault is in a configuration file."""
    ignore_processes: tuple[str, ...] = ()
    confine: bool | None = None
    """None confines jobs wherever that works. True also keeps them from running elsewhere."""
    confine_logins: bool = True
    bind_cpus: bool = False
    model_names: Mapping[str, str] = MappingProxyType({})
    model_resources: Mapping[str, str] = MappingProxyType({})
    shared_gpus: tuple[str, ...] = ()
    shares_per_gpu: int = 4
    kill_over_share: bool = False

    @property
    def driver_wait(self) -> float:
        """Seconds that anything but a hook waits for the driver, which may have to start."""
        return 3 * self.deadline

    @property
    def confines_logins(self) -> bool:
        return self.confine_logins and self.confine is not False


def _seconds(least: int, most: int) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if not least <= (seconds := parse_duration(value)) <= most:
            raise ValueError(f"{value!r} is not between {least} and {most} seconds")
        return seconds

    return parse


def _idle_time(value: object) -> float | None:
    """Needs a unit, since a 2 that was meant as hours would end jobs after two seconds."""
    if value is False or value in (0, "0"):
        return None
    return _seconds(1, 100_000_000)(parse_time_limit(str(value)))


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list such as ["first", "second"]')
    for name in value:
        if not isinstance(name, str) or not re.fullmatch(r"[^\s,*@%][^\s,*]*", name.strip()):
            raise ValueError(f"{name!r} is not one whole name; list each, with no pattern or group")
    return tuple(name.strip() for name in value)


def _queue_names(value: object) -> tuple[str, ...]:
    for name in (names := _names(value)):
        if "@" in name:
            raise ValueError(f"{name!r} is a queue on one host; name the whole queue")
    return names


def _command(value: object) -> tuple[str, ...]:
    import shlex

    words = shlex.split(value) if isinstance(value, str) else value
    if not (isinstance(words, list) and all(isinstance(w, str) and "\0" not in w for w in words)):
        raise ValueError(f'{value!r} is not a command such as "/usr/local/sbin/mail-idle"')
    if words and not words[0].startswith("/"):
        raise ValueError(f"{words[0]!r} is not a program's full path")
    if isinstance(value, str) and any(re.match(r"[|<>;&]|\$GPUCLAIM_", word) for word in words):
        raise ValueError("no shell runs this command; put it in a script")
    return tuple(words)


def _amount(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1024:
        raise ValueError(f"{value!r} is not a number from 0 to 1024")
    return value


def _resource_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", value):
        raise ValueError(f"{value!r} is not a resource's name")
    return value


def _count_only_gres(value: object) -> str:
    if value == "gpu":
        raise ValueError("this key names a count-only GRES; for Slurm's own `gpu`, remove it")
    return _resource_name(value)


def _gpu_names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list such as [0, "2-3", "GPU-5e2f", "0000:3B:00.0"]')
    return parse_names(value)


def _whole_gpu_names(value: object) -> tuple[str, ...]:
    for name in (names := _gpu_names(value)):
        if re.fullmatch(r"MIG-.*|[0-9]+\.[0-9]", name):
            raise ValueError(f"{name} is a MIG instance, and only a whole GPU can be shared")
    return names


def _table(value: object, example: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r} is not a table such as {{ {example} }}")
    if strays := sorted(value.keys() & _PARSERS.keys()):
        raise ValueError(f"{strays[0]} is a setting of its own; move it above this section")
    return value


def _model_names(value: object) -> Mapping[str, str]:
    names = {}
    for model, name in _table(value, '"NVIDIA A100-SXM4-80GB" = "a100-80"').items():
        if not isinstance(name, str) or not re.fullmatch(models.NAME, name.lower()):
            raise ValueError(f"{name!r} is not a name of up to 40 letters, digits and _.-")
        names[model.strip().lower()] = name.lower()
    return names


def _model_resources(value: object) -> Mapping[str, str]:
    table = _table(value, 'ampere = "a100|a40"')
    return {_resource_name(name): models.parse_pattern(model) for name, model in table.items()}


def _program_names(value: object) -> tuple[str, ...]:
    """Parses programs' names. A path, as nvidia-smi shows it, stands for its last part."""
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list such as ["sunshine", "nxnode.bin"]')
    for name in value:
        if not isinstance(name, str) or not os.path.basename(name.strip()):
            raise ValueError(f"{name!r} is not a program's name")
    return tuple(os.path.basename(name.strip()) for name in value)


_PARSERS: dict[str, Callable[[object], Any]] = {
    "exclude": _gpu_names,
    "max_unexplained_memory": parse_size,
    "ignore_processes": _program_names,
    "policy": one_of(*POLICIES),
    "device_ids": one_of("indices", "uuids"),
    "holder": one_of(*HOLDERS),
    "holder_steps_aside": switch,
    "kill_leftovers": switch,
    "record_usage": switch,
    "idle_after": _seconds(1, 1_000_000),
    "idle_warning": _idle_time,
    "idle_limit": _idle_time,
    "idle_exempt_users": _names,
    "idle_exempt_queues": _queue_names,
    "idle_exempt_projects": _names,
    "idle_command": _command,
    "print_summary": switch,
    "wait": _seconds(0, 3600),
    "max_rounds": whole_number(1, 10_000),
    "deadline": _seconds(3, 3600),
    "complex": _resource_name,
    "complex_type": one_of("count", "rsmap", "shared-rsmap"),
    "complex_default": _amount,
    "complex_default_per": one_of("job", "slot"),
    "allow_multi_host": switch,
    "confine": switch,
    "confine_logins": switch,
    "bind_cpus": switch,
    "model_names": _model_names,
    "model_resources": _model_resources,
    "shared_gpus": _whole_gpu_names,
    "shares_per_gpu": whole_number(1, 64),
    "kill_over_share": switch,
    "slurm_gres": _count_only_gres,
    "slurm_on_busy": one_of("warn", "refuse", "drain"),
    "slurm_on_unhealthy": one_of("warn", "refuse", "drain"),
}
# Stored files may have these keys, which no longer change anything.
_RETIRED = ("container_variables",)
_TABLES = ("model_names", "model_resources")
_SWITCHES = ("confine", "confine_logins", "kill_leftovers")
# What `load_partial` looks for, with how it reads each value, and how many lines it reads.
_ESSENTIAL: dict[str, Callable[[str], object]] = {
    "complex": str,
    "complex_default": float,
    "slurm_gres": str,
    "max_rounds": int,
    **dict.fromkeys(_SWITCHES, lambda word: word.lower() not in ("false", "no", "off", "0")),
}
_MOST_LINES = 1000


def load(path: str = PATH) -> Config:
    """Returns the file's settings, or the defaults if there is no file."""
    return parse(stated(path), path)


def load_leniently() -> tuple[Config, ConfigError | None]:
    """Returns the site's settings, or else what can be read of them and what is wrong."""
    try:
        return load(), None
    except ConfigError as error:
        return load_partial(), error


def stated(path: str = PATH) -> dict[str, Any]:
    """Returns the file's keys and values as they stand, or none if there is no file."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    return toml.load(path)


def parse(table: Mapping[str, Any], path: str = PATH) -> Config:
    """Returns the settings that the file at `path` means by these keys and values."""
    settings = {}
    for key, value in table.items():
        if key in _RETIRED:
            continue
        if isinstance(value, dict) and closest(key, _PARSERS) not in _TABLES:
            raise ConfigError(f"{path}: remove the section [{key}]; every key is at the top level")
        if key not in _PARSERS:
            raise ConfigError(f"{path}: unknown key {key!r}{suggestion(key, _PARSERS)}")
        try:
            settings[key] = _PARSERS[key](value)
        except ValueError as error:
            raise ConfigError(f"{path}: {key}: {error}") from None
    return Config(**settings)


def load_partial(path: str = PATH) -> Config:
    """Returns the defaults, with the settings that cannot wait until a faulty file is mended.

    It reads each line by itself, and forgives a misspelt key or wrong quotes. Otherwise a job that
    asks for GPUs by the site's own name would seem to need none, and start without them.
    """
    settings = {}
    with contextlib.suppress(ConfigError):
        text = toml.read_text(path, errors="replace")
        lines = re.findall(r"(?m)^[^\w#\n]*([\w-]{1,40})[^\w#\n]+([\w.-]+)", text)[:_MOST_LINES]
        for key, word in sorted(lines, key=lambda line: line[0] in _PARSERS):  # Exact keys win.
            meant = closest(key, _PARSERS) or ""
            # A stray key such as `config` must not be taken for `confine`.
            if meant in _ESSENTIAL and (key == meant or meant != "confine"):
                with contextlib.suppress(ValueError):
                    settings[meant] = _PARSERS[meant](_ESSENTIAL[meant](word))
    return Config(**settings)
