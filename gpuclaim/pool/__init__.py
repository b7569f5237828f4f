"""Spreads array work over the GPUs of one machine."""

from gpuclaim.pool._thread_pool import ThreadPool

__all__ = ["ThreadPool"]
