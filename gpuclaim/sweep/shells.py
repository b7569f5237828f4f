"""What a shell would do with a sweep's command, and what goes wrong without one."""

import contextlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError
from gpuclaim.base.quoting import word as quoted
from gpuclaim.sweep.grid import Grid, looks_like_option
from gpuclaim.sweep.placeholders import Value, items_of

_SHELL = r"(?:\S*/)?(?:ba|da|z|k|t?c)?sh"
_OPTION_WITH_A_VALUE = r"[-+][A-Za-z]*[oO]|--rcfile|--init-file"  # As in -eo pipefail
_OPERATOR = r"&&?|\|[|&]?|;|<|[0-9&]?>>?(&[0-9]|[A-Za-z_/.]\S*)?"  # As in &&, 2>&1 and >log
# $HOME, ${HOME} or $(pwd). Small letters are left to Hydra, whose ${lr} is no variable.
_VARIABLE = r"\$[A-Z_][A-Z0-9_]+\b|\$\{[A-Z_][A-Z0-9_]+(?:\}|:-)|\$\(\w"
_READS_ALL_ARGUMENTS = "|".join(
    [
        r"\$\{?[@*]|\$\{!|\$argv|\b(?:getopts|shift)\b",
        r"\bfor \w+ *(?:;|\n|do\b)",  # A loop with no `in`
        r"(?:source|\.) +\S*(?:pars|options|args)",  # As in Kaldi's `. utils/parse_options.sh`
        r"trial\.json",  # That has the parameters too.
    ]
)
# By the quote that is open: what a value in a shell's line must not have, to stay text.
_SPECIAL = {"": r"""[\s;&|<>()$`"'\\*?]|^#""", '"': r"""["$`\\]""", "'": "'"}
# By the quote that is open: what only a shell carries out, such as a pipe, a comment or A=1.
_SYNTAX = {
    "": r"[;&|<>()*?`\n]|\$[\w(]|(?<!\S)(?:#|~/)|^\w+=|" + _VARIABLE,
    '"': r"`|\$[\w(]|" + _VARIABLE,
}
_LONGEST_SCRIPT = 1 << 20
_MOST_LAUNCHER_WORDS = 50


def is_operator(word: str) -> bool:
    return bool(re.fullmatch(_OPERATOR, word))


def has_variable(word: str) -> bool:
    """Whether the word is a path or an option with a variable in it, and not a program's text."""
    return bool(re.search(_VARIABLE, word)) and len(word.split()) == 1


def syntax_in_line(line: str) -> str | None:
    """Returns the first thing in the line that only a shell could carry out."""
    line = line.strip()
    patterns = {quote: re.compile(pattern) for quote, pattern in _SYNTAX.items()}
    for position, quote in _quotes(line):
        if quote in patterns and (found := patterns[quote].match(line, position)):
            return found[0] + re.split(r"\s", line[found.end() :], maxsplit=1)[0]
    return None


def _quotes(line: str) -> Iterator[tuple[int, str]]:
    """Yields each position with the quote that is open there, except after \\ and in comments."""
    quote, skip_to = "", 0
    for position, character in enumerate(line):
        if position < skip_to:
            continue
        yield position, quote
        if character == "\\" and quote != "'":
            skip_to = position + 2
        elif character == "#" and not quote and not line[position - 1 : position].strip():
            skip_to = f"{line}\n".index("\n", position)
        elif character in "'\"" and quote in ("", character):
            quote = "" if quote else character


def _launchers(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields the words that may start a program, as after `env` or `conda run`, with places."""
    return enumerate(itertools.takewhile(lambda word: not word.endswith(".py"), command))


def _shell_operand(command: Sequence[str]) -> tuple[int, bool] | None:
    """Finds a shell in the command. Returns the place of what it runs, and if that is a line."""
    for start in (n for n, word in _launchers(command) if re.fullmatch(_SHELL, word)):
        place, is_line = start + 1, False
        while place < len(command) and command[place].startswith(("-", "+")):
            is_line = is_line or bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", command[place]))
            place += 2 if re.fullmatch(_OPTION_WITH_A_VALUE, command[place]) else 1
        if place < len(command):
            return place, is_line
    return None


def outside_shell_lines(command: Sequence[str]) -> list[str]:
    """Returns the command's words, but for the LINE of `sh -c LINE`."""
    operand = _shell_operand(command)
    return [word for n, word in enumerate(command) if (n, True) != operand]


def check_parameters_arrive(grid: Grid, home: str, workdir: str) -> None:
    """Refuses parameters that a shell's line or script would drop, or would take for syntax."""
    command = grid.command
    place, is_line = _shell_operand(command) or (None, False)
    if place is not None and is_line:
        _check_values_stay_text(grid, command[place], home)
        if name := _first_unread(grid, command[place], place, first_number=0):
            raise RequestError(
                f"command: {name} would go to the shell, and never reach the program",
                f"""write {{{name}}} in the shell's line, or pass it on: sh -c 'PROGRAM "$@"' sh""",
            )
    elif script := _find_script(command, place, workdir):
        place, text = script
        if name := _first_unread(grid, re.sub(r"(?m)^\s*#.*", "", text), place, first_number=1):
            raise RequestError(
                f"command: {command[place]} does not use all its arguments, so {name} would "
                "never reach the program",
                'in the script, write "$@" after the program, or after a file that it sources',
            )


def _first_unread(grid: Grid, code: str, place: int, first_number: int) -> str | None:
    """Returns a parameter that the shell's code, which is at `place` in the command, never reads.

    The word after a script becomes $1. The word after a line becomes $0, which "$@" leaves out.
    """
    numbers = {int(digits) for digits in re.findall(r"\$\{?([0-9]{1,3})", code)}
    reads_all = re.search(_READS_ALL_ARGUMENTS, code)
    arguments = grid.command[place + 1 :]
    for name, are_flags in grid.appended.items():
        arguments += [f"{{{name}}}"] if are_flags else [f"--{name}", f"{{{name}}}"]
    # A list takes several places, so any later number may be the one.
    highest = math.inf if reads_all else max(numbers, default=0)
    read = [w for n, w in enumerate(arguments, first_number) if n in numbers or 0 < n <= highest]
    arrive = _names_in(grid, [*grid.command[: place + 1], *read])
    loses_an_option = not first_number and arguments and re.match(r"--?\w", arguments[0])
    if loses_an_option and 0 not in numbers and "trial.json" not in code:
        arrive -= _names_in(grid, arguments[:2])
    return next((each.name for each in grid.parameters if each.name not in arrive), None)


def _names_in(grid: Grid, words: Sequence[str]) -> set[str]:
    return {name for word in words for _, name in grid.placeholders.within(word)}


def _check_values_stay_text(grid: Grid, line: str, home: str) -> None:
    if not grid.placeholders.removed_from(line).strip("\0 "):
        return  # The values are the lines to run.
    texts = {each.name: list(map(_as_meant_in_a_line, each.values)) for each in grid.parameters}
    texts.setdefault("trial_dir", [home])
    quotes = dict(_quotes(line))
    for position, name in grid.placeholders.within(line):
        special = re.compile(_SPECIAL[quotes.get(position, "")])
        if text := next(filter(special.search, texts.get(name, ())), None):
            raise RequestError(
                f"command: the shell would not take {quoted(text)} as one piece of text",
                f"""pass {name} beside the line, as in sh -c 'PROGRAM "$1"' sh {{{name}}}, """
                "and use eval if the shell is to read it",
            )


def _as_meant_in_a_line(value: Value) -> str:
    """A list would get commas there, but one such as [--lr, 1] is meant as separate arguments."""
    items = items_of(value)
    return (" " if items and looks_like_option(items[0]) else ",").join(items)


def _find_script(
    command: Sequence[str], given_to_shell: int | None, workdir: str
) -> tuple[int, str] | None:
    """Returns the place and the text of a shell's script that the command runs, if it is here."""
    for place, word in itertools.islice(_launchers(command), _MOST_LAUNCHER_WORDS):
        if place == given_to_shell:
            return (place, text) if (text := _read(os.path.join(workdir, word))) else None
        if (not place or word.endswith(".sh")) and (path := find_program(word, workdir)):
            text = _read(path)
            if re.match(rf"#! *(?:\S*/env +(?:-S +)?)?{_SHELL}\s", text):
                return place, text
    return None


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return files.read_bytes(path, _LONGEST_SCRIPT, follow=True).decode(errors="replace")
    return ""


def find_program(name: str, workdir: str) -> str | None:
    """Returns the file that a trial would run."""
    path = os.pathsep.join(os.path.join(workdir, folder) for folder in os.get_exec_path())
    return shutil.which(os.path.join(workdir, name) if "/" in name else name, path=path)
