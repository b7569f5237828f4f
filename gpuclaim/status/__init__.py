"""Who has each GPU of this machine, as plain data. It changes nothing, so any user may ask."""

from gpuclaim.status.collecting import collect

__all__ = ["collect"]
