"""GPUs across hosts, asked over ssh."""

from gpuclaim.hosts.checking import Check, Rank, check

__all__ = ["Check", "Rank", "check"]
