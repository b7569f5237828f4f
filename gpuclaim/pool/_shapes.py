"""Checks and arithmetic on the shapes and dtypes of parts."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpuclaim.pool._devices import Array

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice, ...]
DType: TypeAlias = np.dtype[Any]


def check_axis(axis: int, dimensions: int) -> int:
    """Returns the axis counted from 0, or raises ValueError if it is out of range."""
    axis = operator.index(axis)
    if not -dimensions <= axis < dimensions:
        raise ValueError(f"axis {axis} is out of range for a {dimensions}-dimensional array")
    return axis % dimensions


def spans(lengths: Sequence[int], axis: int = 0) -> list[Index]:
    """Returns the indices of consecutive chunks with these lengths along `axis`."""
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [(*[slice(None)] * axis, slice(*edge)) for edge in edges]


def even_spans(length: int, count: int, axis: int = 0) -> list[Index]:
    """Returns the indices of `count` chunks, the longer ones first, as `numpy.array_split` cuts."""
    short, extra = divmod(length, count)
    return spans([short + 1] * extra + [short] * (count - extra), axis)


def slabs(shape: Shape, limit: int) -> Iterator[Index]:
    """Yields indices that cover an array in C order, with at most `limit` elements each."""
    if math.prod(shape) <= limit:
        yield ()
    elif rows := limit // math.prod(shape[1:]):
        for start in range(0, shape[0], rows):
            yield (slice(start, start + rows),)
    else:
        for row in range(shape[0]):
            for rest in slabs(shape[1:], limit):
                yield (slice(row, row + 1), *rest)


def joined(parts: Sequence[Array], axis: int) -> tuple[Shape, list[Index]]:
    """Returns the shape of the parts' concatenation, and each part's place in it."""
    first = parts[0].shape
    axis = check_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for position, part in enumerate(parts):
        if part.ndim != len(first) or part.shape != (*before, part.shape[axis], *after):
            raise ValueError(
                f"parts may differ only along axis {axis}, "
                f"but part 0 has shape {first} and part {position} has {part.shape}"
            )
    lengths = [part.shape[axis] for part in parts]
    return (*before, sum(lengths), *after), spans(lengths, axis)


def check_same_shape(parts: Sequence[Array]) -> None:
    for position, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                "parts of a sum must have one shape, "
                f"but part 0 has {parts[0].shape} and part {position} has {part.shape}"
            )


def common_dtype(parts: Sequence[Array]) -> DType:
    return np.result_type(*[part.dtype for part in parts])


def sum_dtype(parts: Sequence[Array]) -> DType:
    """Returns the dtype that `+` gives the parts, or int64 for booleans, which are counted."""
    dtype = common_dtype(parts)
    return np.dtype(np.int64) if dtype.kind == "b" else dtype
