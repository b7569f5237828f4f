"""Runs the code on a page of the manual, and compares its samples with what is really printed."""

import re

from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.machine import ALICE, BIN, run
from tests.lab.rig.terminal import on_terminal

# What may differ from a sample, and the pattern that it stands for.
VARYING = {
    r"\d{4}-\d\d-\d\dT\S+": r"\S+",
    r"\b(?:47\d\d|31\d{3})\b": r"\d+",
    r"\b\d+[smh](?:\d\d[sm])?\b": r"\d+[smh](?:\d\d[sm])?",
    r"\b\d\.\d\d(?=\s+s\b)": r"[\d.]+",
    r"/opt/gpuclaim": re.escape(str(BIN.parent)),
    r"(?m:^\.\.\.$\s*)": r"(?s:.*)",
    r"\s+": r"\s+",
}
PROMPT = r"\$|root#"
# These change nothing, and may come before the job that they are to show has started.
REPEATABLE = ("gpuclaim status", "gpuclaim jobs", "gpuclaim logs", "qstat")


def blocks(page, language):
    return [text for kind, text in all_blocks(page) if kind == language]


def all_blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (CHECKOUT / page).read_text())


def matches(sample, printed):
    parts = re.split(f"({'|'.join(VARYING)})", sample.strip())
    patterns = (
        next(v for k, v in VARYING.items() if re.fullmatch(k.partition("(?=")[0], part))
        if number % 2
        else re.escape(part)
        for number, part in enumerate(parts)
    )
    return re.fullmatch("".join(patterns), printed.strip())


def check_samples(block, prefix=()):
    """Runs each command of a `console` block on a terminal."""
    ids = {}
    for prompt, command, sample in re.findall(
        rf"(?ms)^({PROMPT}) (.*?)\n(.*?)(?=^(?:{PROMPT}) |\Z)", block
    ):
        words = [*prefix, "bash", "-c", re.sub(r"47\d\d", lambda n: ids.get(n[0], n[0]), command)]
        printed = _check(words, ALICE if prompt == "$" else None, command, sample)
        shown, real = (re.match(r"(?:Your job )?(\d+)\s", text) for text in (sample, printed))
        if shown and real:
            ids[shown[1]] = real[1]


def _check(words, user, command, sample):
    seen = []

    def is_as_shown():
        seen.append(on_terminal(*words, columns=80, user=user))
        return matches(sample, seen[-1])

    if command.startswith(REPEATABLE):
        machine.wait_for(is_as_shown, explain=lambda: f"$ {command}\n{seen[-1]}")
    else:
        assert is_as_shown(), f"$ {command}\n{seen[-1]}"
    return seen[-1]


def run_page(page, user, kinds=("console", "sh", "python"), skip="(?!)", prefix=()):
    """Runs the page's blocks in their order, and returns what those without a sample print."""
    chosen = [(k, text) for k, text in all_blocks(page) if k in kinds and not re.search(skip, text)]
    assert chosen
    output = ""
    for kind, text in chosen:
        if kind == "console":
            check_samples(text, prefix)
        else:
            program = ["bash", "-ec"] if kind == "sh" else ["python", "-c"]
            output += run(*prefix, *program, text, user=user).stdout
    return output
