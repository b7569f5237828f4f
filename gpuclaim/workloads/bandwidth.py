"""Verifies and times every collective, as a check of a node."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuclaim.base.text import comma_list, counted
from gpuclaim.base.units import MIB, parse_size
from gpuclaim.pool import ThreadPool
from gpuclaim.workloads._options import Parser, at_least

__all__ = ["run"]


def _size(text: str) -> int:
    """Parses --size into bytes."""
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not size:
        raise argparse.ArgumentTypeError("it must be more than 0")
    return size


def _parser() -> Parser:
    parser = Parser("bandwidth", description=__doc__)
    parser.add_argument("--size", type=_size, default="64M", help="of the array; default: 64M")
    parser.add_argument(
        "--repeats", type=at_least(1), default=5, metavar="N", help="timed runs; default: 5"
    )
    return parser


def _cases(pool: ThreadPool, whole: Any) -> Iterator[tuple[str, Callable[[], Any], list[Any]]]:
    """Yields each collective's name, a call of it, and the arrays that it should return."""
    count, bind = pool.num_workers, functools.partial
    rows = list(whole)
    yield "split", bind(pool.split, whole.reshape(-1)), rows
    yield "scatter", bind(pool.scatter, rows), rows
    chunks = pool.split(whole)
    yield "gather_host", bind(pool.gather_host, chunks), [whole]
    yield "gather", bind(pool.gather, chunks), [whole]
    yield "all_gather", bind(pool.all_gather, chunks), [whole] * count
    yield "reduce_mean", bind(pool.reduce_mean, chunks, axis=0), [_mean_row(whole)]
    yield "bcast", bind(pool.bcast, pool.gather(chunks)), [whole] * count
    # The terms differ, so that one which is lost or counted twice shows.
    terms = pool.map(lambda copy, n: copy + n, pool.bcast(whole), range(count))
    total = whole * count + sum(range(count))
    yield "reduce_gpu", bind(pool.reduce_gpu, terms), [total]
    yield "reduce_cpu", bind(pool.reduce_cpu, terms), [total]
    yield "allreduce", bind(pool.allreduce, terms), [total] * count


def _mean_row(whole: Any) -> Any:
    return whole.mean(axis=0, dtype=np.float64, keepdims=True).astype(whole.dtype)


def _is_right(result: Any, expected: list[Any]) -> bool:
    """Returns whether a collective's result equals the expected arrays exactly."""
    arrays = result if isinstance(result, list) else [result]
    # CuPy's own download is used, so that the pool does not vouch for itself.
    return len(arrays) == len(expected) and all(
        np.array_equal(array if isinstance(array, np.ndarray) else _download(array), wanted)
        for array, wanted in zip(arrays, expected, strict=True)
    )


def _download(array: Any) -> Any:
    with array.device:
        return array.get()


def _measure(call: Callable[[], Any], expected: list[Any], repeats: int) -> tuple[float, bool]:
    """Returns the median seconds of a call, and whether every result was right.

    A first run, which compiles and allocates, is checked but left out of the median.
    """
    seconds, verdicts = [], []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
        verdicts.append(_is_right(result, expected))
        del result
    return statistics.median(seconds[1:]), all(verdicts)


def run(pool: ThreadPool, args: list[str]) -> int:
    """Prints each collective's time and verdict. Returns 1 if a result or a link was bad."""
    options = _parser().parse_args(args)
    shape = pool.num_workers, max(1, options.size // (4 * pool.num_workers))
    # Sums of small whole numbers are exact in any order.
    whole = np.random.default_rng(0).integers(0, 4096, shape, np.int16).astype(np.float32)
    where = f"GPU devices {comma_list(pool.workers)}"
    if pool.xp is np:
        where = f"{counted(pool.num_workers, 'CPU worker')}, so no GPU is measured"
    print(f"bandwidth: {whole.nbytes / MIB:.2f} MiB on {where}")
    print(f"{'collective':<12}{'median ms':>12}{'GB/s':>10}  result")
    wrong = []
    for name, call, expected in _cases(pool, whole):
        seconds, right = _measure(call, expected, options.repeats)
        verdict = "ok" if right else "WRONG"
        rate = whole.nbytes / seconds / 1e9
        print(f"{name:<12}{seconds * 1e3:>12.3f}{rate:>10.2f}  {verdict}", flush=True)
        if not right:
            wrong.append(name)
    if wrong:
        print(f"bandwidth: wrong results from {', '.join(wrong)}")
    for sender, receiver in sorted(pool.lossy_links):
        print(f"bandwidth: direct copies from GPU {sender} to GPU {receiver} are lost")
    return 1 if wrong or pool.lossy_links else 0
