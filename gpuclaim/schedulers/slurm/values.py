"""Numbers as Slurm's programs print them."""

import re

AMOUNT = "[0-9]+[KMGTP]?"
"""A pattern for an amount of a GRES. Slurm shortens multiples of 1024."""


def amount(text: str) -> int:
    """Returns 4 for "4", and 2048 for "2K"."""
    digits = text.rstrip("KMGTP")
    return int(digits) << 10 * " KMGTP".index(text[len(digits) :] or " ")


def version(text: str) -> tuple[int, ...]:
    """Returns (22, 5) for "slurm 22.05.8", as `--version` prints it."""
    return tuple(map(int, re.findall(r"[0-9]+", text)[:2]))
