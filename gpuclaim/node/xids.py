"""What an Xid, the driver's number for an error on a GPU, says about its cause.

This follows NVIDIA's Xid catalog. It only words messages: no Xid takes a GPU out of service.
"""

PROGRAM, HARDWARE, UNCLEAR = "program", "hardware", "unclear"
"""Who is to blame. HARDWARE includes the driver and the firmware."""

_BLAME = {
    **dict.fromkeys((11, 13, 25, 31, 32, 43, 69, 80), PROGRAM),
    **dict.fromkeys((46, 48, 54, 62, 63, 64, 74, 79, 92, 93, 94, 95, 110, 119, 120), HARDWARE),
    **dict.fromkeys((136, 140, 143, *range(144, 151), 154, 155, 156, 158), HARDWARE),
}
_MEANINGS = {
    13: "a kernel did something illegal",
    31: "a kernel used a bad address",
    43: "a kernel was stopped after an error",
    45: "work was cut short, as by a kill or an earlier error",
    48: "a double-bit ECC error",
    54: "a power cable is loose",
    63: "a row of memory is to be remapped",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    92: "many single-bit ECC errors",
    94: "an ECC error that was contained",
    95: "an ECC error that was not contained",
    109: "a context switch took too long",
    119: "the GPU's firmware does not answer",
    120: "the GPU's firmware has failed",
    140: "an ECC error from which it has not recovered",
    154: "the driver's recovery action has changed",
}


def blame(xid: int) -> str:
    return _BLAME.get(xid, UNCLEAR)


def describe(xid: int) -> str:
    """Returns text such as "Xid 48 (a double-bit ECC error)"."""
    return f"Xid {xid} ({_MEANINGS[xid]})" if xid in _MEANINGS else f"Xid {xid}"
