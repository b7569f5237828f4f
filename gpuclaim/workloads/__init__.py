"""Functions that a job runs on a pool, and the runner that starts them."""

from gpuclaim.base.errors import RequestError

__all__ = ["parse_workload"]

_SHIPPED = ("kmeans", "bandwidth")


def parse_workload(text: str) -> tuple[str, str]:
    """Returns the module and the function that `text` names, without importing them."""
    if text in _SHIPPED:
        return f"{__name__}.{text}", "run"
    module, _, function = text.partition(":")
    if module.endswith(".py") or "/" in module:
        raise RequestError(
            f"workload {text!r} names a file: write MODULE:FUNCTION, as in train:main for train.py"
        )
    if not all(name.isidentifier() for name in (*module.split("."), function)):
        raise RequestError(f"workload {text!r} is not {', '.join(_SHIPPED)} or MODULE:FUNCTION")
    return module, function
