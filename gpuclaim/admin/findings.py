"""What `gpuclaim doctor` has to say."""

from collections.abc import Mapping
from typing import NamedTuple

OK, WARNING, FAULT = "ok", "warning", "fault"


class Finding(NamedTuple):
    """The result of one check. Its `level` is OK, WARNING or FAULT."""

    check: str
    level: str
    message: str
    remedy: str | None = None
    details: Mapping[str, object] | None = None
    """Figures for a bug report. Only --json prints them."""
