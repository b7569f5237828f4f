"""GPUs across hosts."""

from gpuclaim.hosts.checking import Check, Rank, check

__all__ = ["Check", "Rank", "check"]
