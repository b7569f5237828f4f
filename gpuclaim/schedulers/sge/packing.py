"""Unpacks the binary records in which Son of Grid Engine 8.1.9 spools its objects.

A record is a state, its number of fields, a bit for each field, and then the fields' values.
A list first gives the id and the type of each field that its records have. Numbers are big-endian.
"""

import struct
from collections.abc import Sequence
from typing import Any

# The types of a field.
NUMBER, LONG_NUMBER, REAL, TEXT, LIST, RECORD, NOT_STORED = "NLRTlr-"

Record = dict[int, Any]
"""A record's values, by field id."""
Layout = Sequence[tuple[int, str]]
"""The id and the type of each field."""

_VERSION = 0x1002_0000
_TYPES = {
    2: REAL,
    3: NUMBER,
    6: NUMBER,  # A Boolean.
    8: TEXT,
    9: LIST,
    10: RECORD,
    11: NOT_STORED,
    12: TEXT,  # A host's name.
    13: LONG_NUMBER,
}
_FORMATS = {NUMBER: ">I", LONG_NUMBER: ">Q", REAL: ">d"}
# A record in this state belongs to no list, so it gives its own layout.
_STANDS_ALONE = 1
_MAX_DEPTH = 16


def unpack(content: bytes, types: str) -> Record:
    """Returns the file's one record, by each field's place. Raises ValueError if anything is odd.

    A file does not give the `types` of its outermost record.
    """
    reader = _Reader(content)
    if reader.number(LONG_NUMBER) != _VERSION:
        raise ValueError("it is of another version")
    record = reader.record(list(enumerate(types)), depth=0)
    if reader.position != len(content):
        raise ValueError("it goes on after its record")
    return record


class _Reader:
    """A position in the packed bytes. Each method reads one thing there, and moves past it."""

    def __init__(self, content: bytes) -> None:
        self._content, self.position = content, 0

    def number(self, kind: str = NUMBER) -> Any:
        try:
            (value,) = struct.unpack_from(_FORMATS[kind], self._content, self.position)
        except struct.error:
            raise ValueError("it is cut short") from None
        self.position += struct.calcsize(_FORMATS[kind])
        return value

    def record(self, layout: Layout, depth: int) -> Record:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self.number() == _STANDS_ALONE:
            self._layout()
        if self.number() != len(layout):
            raise ValueError("a record has another number of fields")
        self.position += (len(layout) + 7) // 8
        return {field: self._value(kind, depth) for field, kind in layout}

    def _value(self, kind: str, depth: int) -> Any:
        if kind in _FORMATS:
            return self.number(kind)
        if kind == TEXT:
            return self._text()
        if kind == NOT_STORED or not self.number():  # Lists and records may be absent.
            return None
        if kind == RECORD:
            return self.record(self._layout(), depth + 1)
        count, _name, _changed = self.number(), self._text(), self.number()
        layout = self._layout()
        return [self.record(layout, depth + 1) for _ in range(count)]

    def _text(self) -> str:
        start, self.position = self.position, self._content.index(0, self.position) + 1
        return self._content[start : self.position - 1].decode(errors="replace")

    def _layout(self) -> Layout:
        fields = [(self.number(), self.number() & 0xFF) for _ in range(self.number())]
        if any(code not in _TYPES for _, code in fields):
            raise ValueError("a field is of an unknown type")
        return [(field, _TYPES[code]) for field, code in fields]
