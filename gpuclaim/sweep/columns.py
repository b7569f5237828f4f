"""Lays trials' parameters and results side by side, under names that are the same for all."""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gpuclaim.sweep.reading import FIGURES

COMMIT, OTHERS = "git_commit", "other_results"
_TAKEN = {*FIGURES, "cause", "log", COMMIT, OTHERS}
_DEEPEST = 10
_COMMON = 10
"""A key is common if at least one result in so many has it."""
_MANY_KEYS = 50_000


def parameter_header(name: str) -> str:
    return f"parameters.{name}" if name in _TAKEN else name


def flat_result(result: Mapping[str, Any] | None, parameters: Collection[str]) -> dict[str, Any]:
    """Returns nested values side by side, as in {"test.loss": 0.1}. No two get one header."""
    leaves = dict(_leaves(result or {}, ()))
    flat = {".".join(path): value for path, value in leaves.items()}
    if len(flat) < len(leaves):  # It has both "a.b" and {"a": {"b": ...}}.
        uses = Counter(map(".".join, leaves))
        flat = {
            ".".join(path if uses[".".join(path)] == 1 else map(_quoted, path)): value
            for path, value in leaves.items()
        }
    taken, renamed = _TAKEN.union(parameters), {}
    for key in flat.keys() & taken:
        header = key
        while header in flat or header in taken:
            header = f"result.{header}"
        renamed[key] = header
    return {renamed.get(key, key): value for key, value in flat.items()} if renamed else flat


def _quoted(key: str) -> str:
    return f'"{key}"' if "." in key else key


def _leaves(
    values: Mapping[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        if value and isinstance(value, dict) and len(path) < _DEEPEST:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def number(value: object) -> float | None:
    """Returns the value as a number if it is one, or spells one. It may be NaN or infinite."""
    with contextlib.suppress(ValueError):
        if isinstance(value, int | float | str):
            try:
                return float(value)
            except OverflowError:
                return float(str(value))
    return None


def strict_json(value: Any, path: str, not_finite: dict[str, str]) -> Any:
    """Returns the value with None for NaN and infinity, which go into `not_finite` by path."""
    if isinstance(value, dict):
        dot = f"{path}." if path else ""
        return {key: strict_json(each, dot + key, not_finite) for key, each in value.items()}
    if isinstance(value, list):
        return [strict_json(each, f"{path}[{n}]", not_finite) for n, each in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        not_finite[path] = str(value)
        return None
    return value


class KeyCounts:
    """Counts the results that have each key, to decide which keys deserve a column.

    A column for every key would square the table where each trial has keys of its own.
    """

    def __init__(self) -> None:
        self._counts, self._results, self._limit = Counter[str](), 0, _MANY_KEYS
        self.is_complete = True
        """No rare key has been forgotten to save memory."""

    def add(self, keys: Collection[str]) -> None:
        self._results += bool(keys)
        self._counts.update(iter(keys))
        if len(self._counts) > self._limit and self._results > _COMMON:
            self._counts = Counter({key: self._counts[key] for key in self._common()})
            self._limit, self.is_complete = max(_MANY_KEYS, 2 * len(self._counts)), False

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def columns(self, few: int) -> list[str]:
        """Returns all the keys if there are only so `few`, and otherwise the common ones."""
        return list(self._counts if self.is_complete and len(self) <= few else self._common())

    def _common(self) -> Iterable[str]:
        least = max(2, self._results / _COMMON) if self._results > 1 else 1
        return (key for key, count in self._counts.items() if count >= least)
