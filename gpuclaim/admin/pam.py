"""Reads sshd's PAM file, and adds or removes the login hook's line.

The place matters. After pam_systemd, which would move the login again. And before any pam_env that
reads ~/.pam_environment: pam_exec passes those variables on, and the hook runs as root.
"""

import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from gpuclaim.admin.hook_scripts import REMARK
from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import SCRIPTS_FOLDER

PATH = "/etc/pam.d/sshd"
LINE = (
    f"session optional pam_exec.so quiet type=open_session {SCRIPTS_FOLDER}/gpuclaim-login"
    f"  {REMARK}"
)
_FOLDERS = ("/etc/pam.d", "/usr/lib/pam.d", "/usr/etc/pam.d")
_RULE = re.compile(r"\s*-?(\w+)\s+(\[[^]]*\]|\S+)\s+(.*)", re.IGNORECASE | re.DOTALL)
_DEEPEST = 8


class Rule(NamedTuple):
    """One line of a PAM file."""

    kind: str
    """Such as auth, account or session."""
    control: str
    module: str
    """With its arguments."""


def rules() -> list[Rule]:
    """Returns all of sshd's rules, with those that its file includes."""
    return list(_rules("@include sshd"))


def read() -> str:
    return files.read_or_empty(PATH)


def write(text: str) -> None:
    path = os.path.realpath(PATH)
    if text != read():
        with files.explained("change", path, "are you root?"):
            mode = stat.S_IMODE(os.stat(path).st_mode)
            with files.replacing(path, mode, durably=True) as file:
                file.write(os.fsencode(text))


def without_hook(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if line.rstrip() != LINE)


def with_hook(text: str) -> str:
    """Returns the text with the hook's line in its place, or raises if it has no safe one."""
    lines = _lines(without_hook(text))
    by_line = [list(_rules(line)) for line in lines]
    sessions = [" ".join(r.module for r in each if r.kind == "session") for each in by_line]
    earliest = max((n + 1 for n, s in enumerate(sessions) if "pam_systemd.so" in s), default=0)
    end = len(lines) - (lines[-1] == "")
    place = next((n for n in range(earliest, end) if "pam_env.so" in sessions[n]), end)
    earlier = [rule for each in by_line[:place] for rule in each if rule.kind == "session"]
    auth = [rule for each in by_line for rule in each if rule.kind == "auth"]
    if any(re.search(r"pam_env\.so.*user_readenv=0*[1-9]", r.module) for r in (*auth, *earlier)):
        raise StateError(
            f"{PATH} would give users' ~/.pam_environment to the login hook, which runs as root",
            "take user_readenv=1 out of its `auth` lines, and out of those before pam_systemd",
        )
    for distance, (_, control, _) in enumerate(reversed(earlier)):
        if any(int(skipped) > distance for skipped in re.findall(r"=([0-9]{1,4})", control)):
            raise StateError(
                f"{PATH} has a rule, {control}, that would skip the login hook instead of another",
                "move that rule, with those that it skips, above another session rule",
            )
    return "\n".join([*lines[:place], LINE, *lines[place:]])


def _lines(text: str) -> list[str]:
    return re.split(r"(?<!\\)\n", text)  # A backslash continues a line.


def _rules(line: str, depth: int = 0) -> Iterator[Rule]:
    """Yields the line's rule, or those that it includes."""
    line = line.partition("#")[0].replace("\\\n", " ")
    kind, included = "", ""
    if rule := _RULE.match(line):
        kind, control = rule[1].lower(), rule[2].lower()
        if control not in ("include", "substack"):
            yield Rule(kind, control, rule[3])
            return
        included = rule[3].strip()
    elif line.split()[:1] == ["@include"]:
        included = line.split()[-1]
    if included and depth < _DEEPEST:
        texts = (files.read_or_empty(os.path.join(folder, included)) for folder in _FOLDERS)
        for inner in _lines(next(filter(None, texts), "")):
            yield from (each for each in _rules(inner, depth + 1) if kind in ("", each.kind))
