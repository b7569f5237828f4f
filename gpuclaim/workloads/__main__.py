"""Runs a workload on a pool over the job's GPUs, once it is sure that it has them."""

import importlib
import numbers
import os
import sys
from collections.abc import Callable
from typing import cast

import numpy as np

from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import counted, printable
from gpuclaim.pool import ThreadPool, libraries
from gpuclaim.workloads import parse_workload
from gpuclaim.workloads._options import Parser, at_least

Workload = Callable[[ThreadPool, list[str]], object]

# The CUDA libraries without which a shipped workload cannot finish.
_NEEDS = {"kmeans": {libraries.NVRTC, libraries.CUBLAS}, "bandwidth": {libraries.NVRTC}}


def _parser() -> Parser:
    parser = Parser(
        "python -m gpuclaim.workloads",
        usage="%(prog)s --gpus N [--array-module cupy|numpy] WORKLOAD [-- ARGS...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gpus", type=at_least(0), required=True, metavar="N", help="how many GPUs to expect"
    )
    parser.add_argument(
        "--array-module",
        choices=("cupy", "numpy"),
        default="cupy",
        help="numpy runs on CPU workers (default: cupy)",
    )
    parser.add_argument("workload", metavar="WORKLOAD", help="kmeans, bandwidth or MODULE:FUNCTION")
    return parser


def _say(text: str) -> None:
    print(f"gpuclaim: {printable(text)}", file=sys.stderr, flush=True)


def _cpu_pool(gpus: int) -> ThreadPool:
    """Returns a NumPy pool with a worker for each GPU, after checking the claim's size."""
    if (uuids := os.environ.get("GPUCLAIM_UUIDS")) is not None:
        given = len([uuid for uuid in uuids.split(",") if uuid.strip()])
        if given != gpus:
            raise GpuClaimError(
                f"the job asked for {counted(gpus, 'GPU')}, but GPUCLAIM_UUIDS lists {given}"
            )
    pool = ThreadPool(max(gpus, 1), xp=np)
    _say(f"running on {counted(pool.num_workers, 'CPU worker')} with NumPy, not on GPUs")
    return pool


def _gpu_pool(gpus: int) -> ThreadPool:
    """Returns a pool on all visible GPUs, or raises unless CuPy sees exactly `gpus` of them."""
    if not gpus:
        raise RequestError("CuPy needs --gpus 1 or more; --array-module numpy runs on CPUs")
    try:
        pool = ThreadPool()
    except GpuClaimError:
        raise
    except RuntimeError as error:  # CUDA's errors, as when another process holds a GPU alone.
        raise GpuClaimError(f"CuPy cannot use the visible GPUs: {error}") from error
    if pool.device_count != gpus:
        pool.close()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise GpuClaimError(
            f"the job asked for {counted(gpus, 'GPU')}, but CuPy sees {pool.device_count} "
            f"(CUDA_VISIBLE_DEVICES is {'not set' if visible is None else repr(visible)})"
        )
    return pool


def _lacks_a_library(workload: str, pool: ThreadPool) -> bool:
    """Returns whether this is a shipped workload that needs a CUDA library which is missing."""
    if pool.xp is np or workload not in _NEEDS:
        return False
    return not _NEEDS[workload].isdisjoint(libraries.missing(pool.xp))


def _load(module_name: str, function_name: str) -> Workload:
    """Imports and returns a workload's function, looking in the working folder first."""
    sys.path.insert(0, os.getcwd())  # Python leaves it out under -I, -P or PYTHONSAFEPATH.
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module's own import failed, and the traceback shows where.
        raise RequestError(
            f"there is no module {module_name} in {os.getcwd()} or on the path of {sys.executable}"
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        place = getattr(module, "__file__", None) or module_name
        raise RequestError(f"there is no function {function_name} in {place}")
    return cast(Workload, function)


def _exit_status(result: object) -> int:
    """Returns the exit status for a workload's result, which is 0 unless that is an integer."""
    if isinstance(result, bool) or not isinstance(result, numbers.Integral):
        return 0
    return int(result) if 0 <= int(result) <= 255 else 1  # 256 would pass for success.


def main(argv: list[str]) -> int:
    """Runs the workload that `argv` names, and returns the exit status."""
    cut = argv.index("--") if "--" in argv else len(argv)
    keep_traceback = False
    try:
        options, strays = _parser().parse_known_args(argv[:cut])
        if strays:
            raise RequestError(f"unknown argument {strays[0]!r}: the workload's own go after --")
        module, function = parse_workload(options.workload)
        make_pool = _cpu_pool if options.array_module == "numpy" else _gpu_pool
        with make_pool(options.gpus) as pool:
            if _lacks_a_library(options.workload, pool):
                return 1  # The pool has said which, and what to install.
            workload = _load(module, function)
            keep_traceback = not module.startswith("gpuclaim.workloads.")
            return _exit_status(workload(pool, argv[cut + 1 :]))
    except GpuClaimError as error:
        if keep_traceback:
            raise
        _say(str(error))
        return 2 if isinstance(error, RequestError) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
