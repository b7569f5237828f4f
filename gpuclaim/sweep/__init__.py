"""Runs a command once for each combination of parameters, on whichever GPUs are free."""

# A trial's supervisor imports this package, and must start quickly.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuclaim.sweep.api import Outcome, Trial, load, plan, resume, run

__all__ = ["Outcome", "Trial", "load", "plan", "resume", "run"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpuclaim.sweep' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("gpuclaim.sweep.api"), name)
