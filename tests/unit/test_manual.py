import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name if name else page).read_text())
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
