"""The placeholders in a sweep's command, such as {lr}."""

import re
from collections.abc import Iterable, Iterator, Mapping

Value = str | list[str]
"""A parameter's value: one argument, or a list of them."""

BUILT_IN = ("name", "repeat", "trial_dir")


def items_of(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else value


class Placeholders:
    """Finds and fills {NAME}. ${...} is left alone, since it is Hydra's or a shell's.

    With escapes, {{word}} gives {word} and {{{NAME}}} the value in braces, as in Python. Other
    braces stay as they are, so JSON needs no escape.
    """

    def __init__(self, parameters: Iterable[str], has_escapes: bool) -> None:
        self.names = [*BUILT_IN, *parameters]
        known = "|".join(map(re.escape, self.names))
        forms = [rf"\{{(?P<plain>{known})\}}"]
        if has_escapes:
            forms += [rf"\{{\{{\{{(?P<braced>{known})\}}\}}\}}"]
            forms += [r"\{(?P<escaped>\{ *[A-Za-z_][^{}]*\})\}"]
        self._pattern = re.compile(rf"(?<!\$)(?:{'|'.join(forms)})")

    def within(self, word: str) -> Iterator[tuple[int, str]]:
        """Yields each placeholder's position and name."""
        for match in self._pattern.finditer(word):
            if match.lastgroup != "escaped":
                yield match.start(), match[0].strip("{}")

    def removed_from(self, word: str) -> str:
        """Returns the word with a NUL, which no word can have, for each placeholder and escape."""
        return self._pattern.sub("\0", word)

    def fill(self, word: str, values: Mapping[str, Value]) -> list[str]:
        """Returns the arguments that the word becomes. Within a word, a list has commas."""

        def replacement(match: re.Match[str]) -> str:
            if match.lastgroup == "escaped":
                return match["escaped"]
            text = ",".join(items_of(values[match[0].strip("{}")]))
            return f"{{{text}}}" if match.lastgroup == "braced" else text

        if (whole := self._pattern.fullmatch(word)) and whole.lastgroup == "plain":
            return items_of(values[whole["plain"]])
        return [self._pattern.sub(replacement, word)]
