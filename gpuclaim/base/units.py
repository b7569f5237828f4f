"""Sizes and durations as people write them."""

import math
import re

MIB = 1 << 20
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# Slurm's DAYS-HOURS[:MINUTES[:SECONDS]], and Grid Engine's [DAYS:]HOURS:MINUTES:SECONDS. There a
# field may be empty, or over 59.
_CLOCKS = (r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", r"(?=.*\d)(?:(\d+):)?(\d*):(\d*):(\d*)")


def parse_size(value: object) -> int:
    """Returns the bytes in a size like "512M" or "1.5GiB". Units are binary, as in nvidia-smi."""
    if value in (0, "0") and value is not False:
        return 0
    match = re.fullmatch(rf"{_NUMBER} ?([KMGT])(?:I?B)?", str(value).strip().upper())
    if not match or len(match[1]) > 20:
        raise ValueError(f"{value!r} is not a size with a unit, such as '512M' or '20G'")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))


def parse_memory(value: object) -> int:
    """Returns the bytes in a size with a unit, or in a plain number of at least 1 MiB.

    A smaller number, other than 0, is refused: it was surely not meant as bytes.
    """
    if isinstance(value, int | float) and MIB <= value < math.inf:
        return int(value)
    return parse_size(value)


def parse_duration(value: object) -> float:
    """Returns the seconds in a duration such as 90, "90s", "1h30m", "1:30:00" or "2-12:00:00"."""
    # A space between two digits stays, so that "1 30m" is not taken for 130 minutes.
    text = re.sub(r"(?<![0-9.]) +| +(?![0-9. ])", "", str(value).lower())
    seconds = math.nan
    if re.fullmatch(_NUMBER, text) or type(value) is float:
        seconds = float(text)
    elif clock := next(filter(None, (re.fullmatch(form, text) for form in _CLOCKS)), None):
        units = zip(clock.groups(), _SECONDS.values(), strict=True)
        seconds = sum(float(amount or 0) * unit for amount, unit in units)
    elif re.fullmatch(rf"(?:{_NUMBER}[dhms])+", text):
        parts = re.findall(rf"{_NUMBER}([dhms])", text)
        if len({unit for _, unit in parts}) == len(parts):
            seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{value!r} is not a duration such as '30s', '1h30m' or '1:30:00'")
    return seconds


def parse_time_limit(value: object) -> float:
    """Returns the seconds in a limit. Slurm reads a bare "30" as minutes, and others as seconds."""
    if isinstance(value, str) and re.fullmatch(r"[0-9. ]+", value):
        raise ValueError(f"{value!r} needs a unit, as in '30m' or '2h'")
    if isinstance(value, str) and re.fullmatch(r"[0-9]+:[0-9]+", value):
        raise ValueError(f"{value!r} could be hours or minutes; write '{value}:00' or '0:{value}'")
    if not (seconds := parse_duration(value)):
        raise ValueError("it must be more than zero")
    return seconds


def parse_capability(value: object) -> tuple[int, int]:
    """Returns (8, 6) for a CUDA compute capability such as 8.6."""
    if not (match := re.fullmatch(r"([1-9]|[12][0-9])(?:\.([0-9]))?", str(value).strip())):
        raise ValueError(f"{value!r} is not a compute capability such as 8.0")
    return int(match[1]), int(match[2] or 0)


def format_capability(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability)


def format_size(size: int) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size >= 1 << 30 else f"{size // MIB} MiB"


def format_duration(seconds: float) -> str:
    """Returns a duration in its two largest units, as in "3h05m"."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
