"""Copies of a claim's variables, by which they reach a container that starts with none.

Apptainer and Singularity pass PREFIX_NAME on as NAME even under --cleanenv, and prefer it to NAME.
"""

from collections.abc import Mapping

PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")


def with_copies(variables: Mapping[str, str]) -> dict[str, str]:
    return {prefix + name: value for prefix in ("", *PREFIXES) for name, value in variables.items()}


def within(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Returns what a claim must set in this environment. Its job's copies would otherwise win."""
    has_copies = any(f"{prefix}GPUCLAIM_CLAIM" in environment for prefix in PREFIXES)
    return with_copies(variables) if has_copies else dict(variables)
