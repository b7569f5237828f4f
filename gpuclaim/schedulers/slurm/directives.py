"""Reads the #SBATCH lines of a script, and the SBATCH_ variables that would overrule them."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator

from gpuclaim.base.units import parse_duration, parse_size
from gpuclaim.config import Config
from gpuclaim.schedulers.directives import Directive, lines_of, number
from gpuclaim.schedulers.slurm import gres

_TOPICS = {
    **dict.fromkeys(["gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"], "gpus"),
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], "memory"),
    **dict.fromkeys(["cpus-per-task", "cpus-per-gpu"], "cpus"),
    **dict.fromkeys(["requeue", "no-requeue"], "requeue"),
    **{name: name for name in ("array", "chdir", "nodes", "time")},
    "dependency": "after",
    "job-name": "name",
    "output": "log",
    "partition": "queue",
    "tres-per-task": "gpus",
}
_LONG_NAMES = {
    "A": "account",
    "C": "constraint",
    "D": "chdir",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "S": "core-spec",
    "a": "array",
    "c": "cpus-per-task",
    "d": "dependency",
    "i": "input",
    "m": "distribution",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}

# gpuclaim decides a job's GPUs, tasks, variables and log even where the script has no line for it.
_NEVER_FOR_SBATCH = """
    ARRAY_INX ERROR EXPORT GET_USER_ENV GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GRES
    OPEN_MODE OUTPUT TRES_PER_TASK WAIT
"""
_MEMORY = "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU"
# For most options the variable is SBATCH_ and the option's name. These are the others.
_VARIABLES_OF_OPTION = {
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], _MEMORY),
    **dict.fromkeys(["requeue", "no-requeue"], "REQUEUE NO_REQUEUE"),
    "bb": "BURST_BUFFER",
    "cpu-freq": "CPU_FREQ_REQ",
    "cpus-per-task": "CPUS_PER_GPU",
    "oversubscribe": "EXCLUSIVE",
    "switches": "REQ_SWITCH",
    "time": "TIMELIMIT",
}


def read(script: str, site: Config) -> list[Directive]:
    """Returns the script's directives on what `submit` has options for."""
    return [each for name, value in _options(script) for each in _meaning(name, value, site)]


def defaults(site: Config) -> list[Directive]:
    limit = os.environ.get("SBATCH_TIMELIMIT")
    return list(_meaning("time", limit, site)) if limit else []


def value_in(directives: Iterable[str], option: str) -> str | None:
    """Returns what a job's `directives` give to the option with this long name."""
    return dict(_options("".join(f"#SBATCH {text}\n" for text in directives))).get(option)


def with_one_gres(script: str) -> str:
    """Adds a --gres that has all the script's resources. sbatch heeds only the last."""
    lists = [value for name, value in _options(script) if name == "gres"]
    if len(lists) < 2:
        return script
    entries: dict[str, list[str]] = {}
    for listed in lists:
        named = [(gres.parse(entry)[0].name, entry) for entry in listed.split(",") if entry]
        entries.update({name: [e for own, e in named if own == name] for name, _ in named})
    head = _header(script).rstrip("\n")
    joined = ",".join(entry for each in entries.values() for entry in each)
    return f"{head}\n#SBATCH --gres={joined}{script[len(head) :]}"


def variables_against(script: str) -> set[str]:
    """Returns the SBATCH_ variables that would overrule the script. Any others stay as defaults."""
    names = _NEVER_FOR_SBATCH.split()
    for option, _ in _options(script):
        names += _VARIABLES_OF_OPTION.get(option, option.upper().replace("-", "_")).split()
    return {f"SBATCH_{name}" for name in names}


def seconds(text: str) -> float | None:
    """Reads a time as Slurm does, where 30 is minutes and 30:00 is too. None is no limit."""
    if short := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text):
        return 60 * int(short[1]) + int(short[2] or 0)
    with contextlib.suppress(ValueError):
        return parse_duration(text)
    return None


def _header(script: str) -> str:
    """Returns the lines before the first command. sbatch reads no further."""
    return re.split(r"(?m)^[ \t]*[^#\s]", script, maxsplit=1)[0]


def _options(script: str) -> Iterator[tuple[str, str]]:
    """Yields each option's long name, and its value."""
    for words in lines_of(_header(script), "#SBATCH"):
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if long := re.fullmatch(r"--([^=]+)(?:=(.*))?", word):
                yield _unabridged(long[1]), following if long[2] is None else long[2]
            elif short := re.fullmatch(r"-(\w)(.*)", word):
                yield _LONG_NAMES.get(short[1], short[1]), short[2] or following


def _unabridged(name: str) -> str:
    fitting = [option for option in _TOPICS if option.startswith(name)]
    return fitting[0] if len(fitting) == 1 else name


def _meaning(name: str, value: str, site: Config) -> Iterator[Directive]:
    topic, text = _TOPICS.get(name), f"--{name}={value}"
    if topic == "gpus":
        yield from _gpus(name, value, site)
    elif topic == "requeue":
        yield Directive(topic, "", name, f"--{name}")
    elif topic == "time":
        limit = seconds(value)  # Slurm rounds it up to whole minutes.
        yield Directive(topic, name, 60 * math.ceil(limit / 60) if limit else None, text)
    elif name == "mem":
        yield Directive("memory", name, _bytes(value), text)
    elif topic == "log":
        yield Directive(topic, name, _log_pattern(value), text)
    elif topic:
        is_per_node = name in ("nodes", "cpus-per-task")
        yield Directive(topic, name, number(value) if is_per_node else value, text)


def _gpus(name: str, value: str, site: Config) -> Iterator[Directive]:
    listed = value if name in ("gres", "tres-per-task") else f"gpu:{value}"
    for each in gres.parse(listed):
        if each.name in ("gpu", "shard", site.slurm_gres):
            text, key = f"--{name}={value}", f"{name} {each.name}"
            is_per_node = name in ("gres", "gpus-per-node")
            yield Directive(
                "gpus", f"{key} {each.type}", each.amount if is_per_node else text, text
            )
            yield Directive("kind", key, (each.name, each.type), text)


def _bytes(text: str) -> object:
    with contextlib.suppress(ValueError):
        return parse_size(f"{text}M" if text.isdecimal() else text)
    return text


def _log_pattern(path: str) -> str:
    meanings = {"%": "%", "A": "{job}", "a": "{task}", "j": "{job}", "u": "{user}", "x": "{name}"}
    return re.sub(r"%(.)", lambda found: meanings.get(found[1], found[0]), path)
