"""The examples on the page of recipes."""

import re

from tests.lab.rig.build import CHECKOUT


def recipe(heading):
    """The code blocks under the heading."""
    section = (CHECKOUT / "docs/recipes.md").read_text().split(f"\n## {heading}\n")[1]
    return re.findall(r"(?ms)^```\w+\n(.*?)^```", section.partition("\n## ")[0])
