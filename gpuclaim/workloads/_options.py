"""Command lines whose mistakes take one line of a job's log."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from gpuclaim.base.errors import RequestError


class Parser(argparse.ArgumentParser):
    """A parser that raises RequestError instead of printing its usage."""

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message} (see `{self.prog} --help`)")


def at_least(least: int) -> Callable[[str], int]:
    """Returns an argparse type for whole numbers from `least` up."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse
