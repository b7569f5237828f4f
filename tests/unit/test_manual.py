import pkgutil
import re
from pathlib import Path

import click
import pytest

from gpuclaim.cli import main

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / name if name else page).read_text(errors="replace")
        headings = re.findall(r"(?m)^#+ (.*)", text)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


def test_troubleshooting_quotes_real_messages():
    source = "".join(
        path.read_text() for path in [*ROOT.glob("gpuclaim/**/*.py"), *ROOT.glob("hooks/*")]
    )
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = [message for row in rows for message in re.findall("`(.*?)`", row)]
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


def code_in(page):
    """Yields each line of the page's code blocks, and each `span`."""
    text = page.read_text()
    for block in re.findall(r"(?s)```\w*\n(.*?)```", text):
        yield from block.replace("\\\n", "").splitlines()
    yield from re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text))


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_each_command_and_option_that_is_shown_exists(page):
    for line in code_in(page):
        if not (shown := re.match(r"(?:\S*[$#] |\S*/)?gpuclaim ([a-z].*?)(?: -- | [#|>]|$)", line)):
            continue
        command, words = main, re.sub(r"'.*?'|\".*?\"", "", shown[1]).split()
        while isinstance(command, click.Group) and words:
            command = command.commands[words.pop(0)]
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        used = {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)}
        assert used <= options, line


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_each_python_name_that_is_shown_exists(page):
    for line in code_in(page):
        names = re.findall(r"(?<![\w/.])gpuclaim(?:\.\w+)+", line)
        if imported := re.match(r"from (gpuclaim\S*) import (.*)", line):
            names += [f"{imported[1]}.{name.split()[0]}" for name in imported[2].split(",")]
        for name in (name for name in names if not re.search(r"\.(log|prom|conf|env)$", name)):
            pkgutil.resolve_name(name)
