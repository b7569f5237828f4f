"""Reads TOML files as people's editors save them."""

import io
import json
import sys
from collections.abc import Callable
from typing import Any

from gpuclaim.base.errors import ConfigError

MAX_SIZE = 1 << 20


def _parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return dict(tomllib.loads(text))


def load(path: str, parse: Callable[[str], dict[str, Any]] = _parse) -> dict[str, Any]:
    """Returns the file's contents. `parse` raises ValueError if the text is not TOML."""
    try:
        # With a final newline, an error on the last line is reported by its number too.
        return parse(read_text(path) + "\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: save the file as UTF-8 ({error})") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None


def read_text(path: str, errors: str = "strict") -> str:
    """Returns the file's text. It may be UTF-8 or UTF-16, with any kind of line ending."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_SIZE:
        raise ConfigError(f"{path}: larger than the limit of 1 MiB")
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
