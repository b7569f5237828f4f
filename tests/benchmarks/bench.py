"""make bench [ARGS="NAME... --peer FOLDER"]"""

import argparse
import importlib
import os
import platform

from tests.lab.rig import machine

BENCHMARKS = (
    *("hooks", "shepherd_hook", "busy_node", "idle_time", "idle_limit", "tasks"),
    *("claims", "waiting", "sweeps", "usage", "reports", "installer"),
)


def main():
    parser = argparse.ArgumentParser(description="Measures gpuclaim in the lab.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        help="a folder outside /tmp with another tool's prolog.sh and epilog.sh",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for hook in (f"{peer}/{name}.sh" for peer in options.peer for name in ("prolog", "epilog")):
        if not os.access(hook, os.X_OK):
            parser.error(f"{hook} is missing, or is not executable")
    print(f"Simulated GPUs, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in options.names or BENCHMARKS:
        machine.reset()
        importlib.import_module(f"tests.benchmarks.{name}").measure(options)


if __name__ == "__main__":
    main()
