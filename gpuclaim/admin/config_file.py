"""Adds the installer's own lines to this host's configuration, and leaves the rest as it is."""

import os
import re

from gpuclaim import config
from gpuclaim.base import files, toml

_REMARK = "# Set by `gpuclaim install`."


def set_key(key: str, value: str | None) -> None:
    """Sets the key to a value that is written as in TOML. None removes the installer's line."""
    path = os.path.realpath(config.PATH)
    before = toml.read_text(path) if os.path.exists(path) else ""
    rest = re.sub(rf"(?m)^{re.escape(key)} = .*{re.escape(_REMARK)}\n?", "", before)
    # At the top, since below a section's heading it would belong to that section.
    text = f"{key} = {value}  {_REMARK}\n{rest}" if value else rest
    with files.explained("change", path, "are you root?"):
        if text and text != before:
            files.make_folder(os.path.dirname(path))
            files.replace(path, text, durably=True)
        elif before and not text:
            os.unlink(path)
