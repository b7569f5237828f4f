"""Short names for GPU models, and the patterns by which users ask for them."""

import fnmatch
import re
from collections.abc import Mapping

NAME = r"[a-z0-9][a-z0-9_.-]{0,39}"
"""What a short name may look like. It also goes into the names of queues and resources."""
MAX_PATTERN = 200

_WORD = r"[^|&!()]+"
_BRANDS = {"nvidia", "tesla", "geforce", "quadro", "grid", "nvgpu"}
_SERIES = {"gt", "gtx", "rtx", "pro", "titan"}
_EDITIONS = {"ti", "super", "ada"}
_USUAL_NAME = (
    r"([abhklmptv][0-9]{2,}|g[bh][0-9]+|([gr]tx|rtxpro)[0-9]+)[a-z]*|[al]2|[lmpt]4|titan.*"
)


def short_name(model: str | None, site_names: Mapping[str, str]) -> str | None:
    """Returns "a100" for "NVIDIA A100-SXM4-40GB", and "rtx3080ti" for "GeForce RTX 3080 Ti".

    `site_names` renames a model, which it knows by its full or short name in lower case.
    """
    if not model:
        return None
    short = _shorten(model.lower())
    return site_names.get(model.lower()) or site_names.get(short) or short


def _shorten(model: str) -> str:
    words = [word for word in re.findall(r"[a-z0-9]+", model) if word not in _BRANDS]
    # The first word with a digit is the model's number, unless it is the size of its memory.
    numbers = [word for word in words if re.search(r"\d", word) and not word.endswith("gb")]
    if not numbers:
        return "".join(words)[:40] or "gpu"
    place = words.index(number := numbers[0])
    series = [word for word in words[:place] if word in _SERIES] if number[0].isdigit() else []
    editions = [word for word in words[place + 1 :] if word in _EDITIONS]
    return "".join([*series, number, *editions])[:40]


def is_usual_name(word: str) -> bool:
    """Whether the word looks like one of NVIDIA's models, and not like "haswell" or "k8s"."""
    return bool(re.fullmatch(_USUAL_NAME, word))


def words_of(pattern: str) -> list[str]:
    """Returns the names and wildcards that a pattern joins."""
    return re.findall(_WORD, pattern)


def respelled(pattern: str, names: Mapping[str, str]) -> str:
    """Returns the pattern with each word that is among `names` replaced."""
    return re.sub(_WORD, lambda word: names.get(word[0], word[0]), pattern)


def parse_pattern(value: object) -> str:
    """Returns the pattern in lower case, or raises ValueError if it is not one."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w.*?\[\]|&!()-]+", value, re.ASCII):
        raise ValueError(f"{value!r} is not a model such as 'a100', or a pattern: 'h100|a100'")
    if len(value) > MAX_PATTERN:
        raise ValueError(f"a pattern can have at most {MAX_PATTERN} characters")
    matches(value, "")
    return value.lower()


def matches(pattern: str, name: str) -> bool:
    """Whether a short name fits one of Grid Engine's patterns. A faulty one raises ValueError.

    A pattern has wildcards as in a shell, and joins them with ! (not), & (and), | (or) and ( ).
    """
    rest = re.findall(r"[|&!()]|[^|&!()\s]+", pattern.lower())

    def take(token: str) -> bool:
        return rest[:1] == [token] and bool(rest.pop(0))

    def either() -> bool:
        fits = both()
        while take("|"):
            fits |= both()
        return fits

    def both() -> bool:
        fits = single()
        while take("&"):
            fits &= single()
        return fits

    def single() -> bool:
        if take("!"):
            return not single()
        if take("("):
            fits = either()
            if take(")"):
                return fits
        elif rest and rest[0] not in "|&)":
            return fnmatch.fnmatchcase(name, rest.pop(0))
        raise ValueError(f"{pattern!r} lacks a name or a bracket")

    fits = either()
    if rest:
        raise ValueError(f"{pattern!r} has a stray {rest[0]!r}")
    return fits
