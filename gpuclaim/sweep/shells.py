"""What a shell would do with a sweep's command, and what goes wrong without one."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError
from gpuclaim.base.quoting import word as quoted
from gpuclaim.sweep.grid import Grid
from gpuclaim.sweep.placeholders import items_of

_SHELL = r"(?:\S*/)?(?:ba|da|z|k|t?c)?sh"
_OPTION_WITH_A_VALUE = r"[-+][A-Za-z]*[oO]|--rcfile|--init-file"
_OPERATOR = r"&&?|\|[|&]?|;|[0-9&]?>>?(&[0-9]|[/.]\S+)?|<"
# Small letters are left to Hydra, whose ${lr} is no variable.
_VARIABLE = r"\$[A-Z_][A-Z0-9_]+\b|\$\{[A-Z_][A-Z0-9_]+(?:\}|:-)"
_READS_ARGUMENTS = r"\$\{?[@*1-9]|\$\{!|\$argv|\bgetopts\b|\bfor \w+ *(?:;|\n|do\b)|trial\.json"
# By the quote that is open: what a shell would not take as text.
_SPECIAL = {"": r"""[\s;&|<>()$`"'\\*?]|^#""", '"': r"""["$`\\]""", "'": "'"}
_SYNTAX = {
    "": r"[;&|<>()*?`\n]|\$[\w(]|(?<!\S)[#~]|^\w+=|" + _VARIABLE,
    '"': r"`|\$[\w(]|" + _VARIABLE,
}
_LONGEST_SCRIPT = 1 << 20


def is_operator(word: str) -> bool:
    return bool(re.fullmatch(_OPERATOR, word))


def has_variable(word: str) -> bool:
    """Whether the word is a path or an option with a variable in it, and not a program's text."""
    return bool(re.search(rf"(?:^|[=/])(?:{_VARIABLE})", word)) and len(word.split()) == 1


def syntax_in_line(line: str) -> str | None:
    """Returns the first thing in the line that only a shell could carry out."""
    line = line.strip()
    patterns = {quote: re.compile(pattern) for quote, pattern in _SYNTAX.items()}
    for position, quote in _quotes(line):
        if quote in patterns and (found := patterns[quote].match(line, position)):
            return found[0] + re.split(r"\s", line[found.end() :], maxsplit=1)[0]
    return None


def _quotes(line: str) -> Iterator[tuple[int, str]]:
    """Yields each position that no backslash escapes, with the quote that is open there."""
    quote, is_escaped = "", False
    for position, character in enumerate(line):
        if is_escaped:
            is_escaped = False
            continue
        yield position, quote
        is_escaped = character == "\\" and quote != "'"
        if character in "'\"" and quote in ("", character):
            quote = "" if quote else character


def _shell_operand(command: Sequence[str]) -> tuple[int, bool] | None:
    """Finds a shell in the command. Returns the place of what it runs, and if that is a line."""
    for start in (n for n, word in enumerate(command) if re.fullmatch(_SHELL, word)):
        place, is_line = start + 1, False
        while place < len(command) and command[place].startswith(("-", "+")):
            is_line = is_line or bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", command[place]))
            place += 2 if re.fullmatch(_OPTION_WITH_A_VALUE, command[place]) else 1
        if place < len(command):
            return place, is_line
    return None


def outside_shell_lines(command: Sequence[str]) -> list[str]:
    """Returns the command's words, but for the LINE of `sh -c LINE`."""
    return [word for n, word in enumerate(command) if (n, True) != _shell_operand(command)]


def check_parameters_arrive(grid: Grid, home: str, workdir: str) -> None:
    """Refuses parameters that a shell's line or script would drop, or would take for syntax."""
    place, is_line = _shell_operand(grid.command) or (0, False)
    operand, arguments = grid.command[place], grid.command[place + 1 :]
    inside = _names_in(grid, grid.command[: place + 1])
    names = [p.name for p in grid.parameters if p.name not in inside]
    if is_line:
        _check_values_stay_text(grid, operand, home)
    if not names:
        return
    if is_line:
        _check_line_takes(names, operand, arguments, grid)
        return
    script = _script(operand, workdir, is_given_to_shell=place > 0)
    if script and not re.search(_READS_ARGUMENTS, re.sub(r"(?m)^\s*#.*", "", script)):
        raise RequestError(
            f"command: {operand} does not use its arguments, so {names[0]} would never "
            "reach the program",
            'pass them on in the script, as in: python train.py "$@"',
        )


def _names_in(grid: Grid, words: Sequence[str]) -> set[str]:
    return {name for word in words for _, name in grid.placeholders.within(word)}


def _check_line_takes(names: list[str], line: str, arguments: Sequence[str], grid: Grid) -> None:
    """The first word after the line becomes $0, and only the rest are in "$@"."""
    zero = arguments[0] if arguments else f"--{names[0]}"
    reads_zero, reads_rest = re.search(r"\$\{?0", line), re.search(_READS_ARGUMENTS, line)
    in_zero = _names_in(grid, [zero]) - _names_in(grid, arguments[1:])
    lost = [name for name in names if not (reads_zero if name in in_zero else reads_rest)]
    if lost or (re.match(r"--?\w", zero) and not reads_zero and "trial.json" not in line):
        name = (lost or names)[0]
        raise RequestError(
            f"command: {name} would go to the shell, and never reach the program",
            f"""write {{{name}}} in the shell's line, or pass it on: sh -c 'PROGRAM "$@"' sh""",
        )


def _check_values_stay_text(grid: Grid, line: str, home: str) -> None:
    if not grid.placeholders.removed_from(line).strip("\0 "):
        return  # The values are the lines to run.
    texts = {p.name: [text for v in p.values for text in items_of(v)] for p in grid.parameters}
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


def _script(name: str, workdir: str, is_given_to_shell: bool) -> str:
    """Returns the text of a shell's script, or nothing if the file is not one or is not here."""
    is_path = is_given_to_shell or "/" in name
    path = os.path.join(workdir, name) if is_path else shutil.which(name)
    with contextlib.suppress(OSError):
        text = files.read_bytes(path or "", _LONGEST_SCRIPT, follow=True).decode(errors="replace")
        if is_given_to_shell or re.match(rf"#! *(?:\S*/env +(?:-S +)?)?{_SHELL}\s", text):
            return text
    return ""
