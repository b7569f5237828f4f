"""A scheduler's options in a job script, and what each of them decides."""

import contextlib
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple


class Directive(NamedTuple):
    """One option, or one resource in an option's list."""

    topic: str
    """The keyword of `submit` that decides the same thing, such as "time"."""
    key: str
    """A later directive with the same topic and key takes this one's place."""
    value: object
    """It is the same however the amount was spelled."""
    text: str
    """As written, for messages."""


def in_effect(directives: Iterable[Directive], topic: str) -> list[Directive]:
    """Returns the directives on a topic that no later one replaces."""
    return list({each.key: each for each in directives if each.topic == topic}.values())


def lines_of(text: str, prefix: str) -> list[list[str]]:
    """Returns the words of each line that starts with the prefix."""
    found = []
    for line in re.findall(rf"(?m)^{re.escape(prefix)}(.*)", text):
        with contextlib.suppress(ValueError):  # The scheduler will name a stray quote.
            found.append(shlex.split(line, comments=True))
    return found


def number(text: str) -> object:
    """Returns the number that the text is, or else the text."""
    return float(text) if re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", text) else text
