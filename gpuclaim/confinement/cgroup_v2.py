"""Denies devices on cgroup v2, where the kernel asks a BPF program at each open.

The numbers and layouts are those of linux/bpf.h.
"""

import contextlib
import ctypes
import os
import resource
import struct
import sys
from collections.abc import Collection

from gpuclaim.base import files
from gpuclaim.base.errors import ConfinementError

_SYSTEM_CALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_LOAD, _ATTACH, _DETACH, _OPEN_BY_ID, _DESCRIBE, _QUERY = 5, 8, 9, 13, 15, 16
_DEVICE_PROGRAM, _ON_DEVICE_ACCESS, _ALLOW_MULTI = 15, 6, 2
_ATTACHED, _IN_FORCE = 0, 1
_MOST_PROGRAMS = 1024
# The name of our programs, and where a program's description has its name.
_NAME, _NAME_OFFSET = b"gpuclaim".ljust(16, b"\0"), 64

# Instructions, and the registers that the program uses. A call keeps only the last of those.
_READ, _AND, _SKIP_UNLESS, _SET, _RETURN = 0x61, 0x57, 0x55, 0xB7, 0x95
_CALL, _COPY, _COPY_LOWER_HALF = 0x85, 0xBF, 0xBC
_RESULT, _REQUEST, _KIND, _MAJOR, _MINOR, _, _SAVED = range(7)
_CHARACTER_DEVICE, _GET_GID_AND_UID = 2, 15


def deny(folder: str, numbers: Collection[int], spares_root: bool) -> None:
    """Adds these character devices to what the cgroup has inherited, in place of earlier ones."""
    with files.opened(folder) as cgroup:
        inherited, earlier = _programs(cgroup, _IN_FORCE), _programs(cgroup, _ATTACHED)
        _attach(cgroup, _load((_for_root() if spares_root else b"") + _program(numbers)))
        # A parent's program that allows overriding has just given way to ours. Put it back.
        for program_id in inherited - _programs(cgroup, _IN_FORCE):
            _attach(cgroup, _open(program_id))
        _detach_ours(cgroup, earlier)


def allow_again(folder: str) -> None:
    """Undoes `deny`."""
    with files.opened(folder) as cgroup:
        _detach_ours(cgroup, _programs(cgroup, _ATTACHED))


def _detach_ours(cgroup: int, program_ids: Collection[int]) -> None:
    for program_id in program_ids:
        with contextlib.suppress(FileNotFoundError):  # Another hook has just done it.
            program = _open(program_id)
            about = ctypes.create_string_buffer(_NAME_OFFSET + len(_NAME))
            try:
                _bpf(_DESCRIBE, _arguments("IIQ", program, len(about), ctypes.addressof(about)))
                if about.raw.endswith(_NAME):
                    _bpf(_DETACH, _arguments("III", cgroup, program, _ON_DEVICE_ACCESS))
            finally:
                os.close(program)


def _for_root() -> bytes:
    """Returns a beginning for a program, which answers 1 at once if the real user is root."""
    code = [
        _instruction(_COPY, _SAVED, source=_REQUEST),
        _instruction(_CALL, value=_GET_GID_AND_UID),
        _instruction(_COPY_LOWER_HALF, _RESULT, source=_RESULT),
        _instruction(_SKIP_UNLESS, _RESULT, offset=2, value=0),
        _instruction(_SET, _RESULT, value=1),
        _instruction(_RETURN),
        _instruction(_COPY, _REQUEST, source=_SAVED),
    ]
    return b"".join(code)


def _program(numbers: Collection[int]) -> bytes:
    """Returns a program that answers 0 for these devices, and 1 for all others."""
    code = [
        _instruction(_READ, _KIND, source=_REQUEST, offset=0),
        _instruction(_AND, _KIND, value=0xFFFF),  # The upper half is the kind of access.
        _instruction(_READ, _MAJOR, source=_REQUEST, offset=4),
        _instruction(_READ, _MINOR, source=_REQUEST, offset=8),
        _instruction(_SET, _RESULT, value=1),
        _instruction(_SKIP_UNLESS, _KIND, offset=4 * len(numbers), value=_CHARACTER_DEVICE),
    ]
    for number in numbers:
        code += [
            _instruction(_SKIP_UNLESS, _MAJOR, offset=3, value=os.major(number)),
            _instruction(_SKIP_UNLESS, _MINOR, offset=2, value=os.minor(number)),
            _instruction(_SET, _RESULT, value=0),
            _instruction(_RETURN),
        ]
    return b"".join([*code, _instruction(_RETURN)])


def _instruction(
    operation: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("<BBhi", operation, source << 4 | register, offset, value)


def _load(program: bytes) -> int:
    # Before Linux 5.11, all of root's programs together count against this, which is often 64 KiB.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"")
    addresses = map(ctypes.addressof, (code, licence))
    return _bpf(
        _LOAD, _arguments("IIQQ24x", _DEVICE_PROGRAM, len(program) // 8, *addresses) + _NAME
    )


def _open(program_id: int) -> int:
    return _bpf(_OPEN_BY_ID, _arguments("I", program_id))


def _attach(cgroup: int, program: int) -> None:
    """Attaches the program, and closes its descriptor."""
    try:
        _bpf(_ATTACH, _arguments("IIII", cgroup, program, _ON_DEVICE_ACCESS, _ALLOW_MULTI))
    except PermissionError:
        raise ConfinementError(
            "a parent cgroup has a device program that allows no other",
            "attach that with BPF_F_ALLOW_MULTI",
        ) from None
    finally:
        os.close(program)


def _programs(cgroup: int, which: int) -> set[int]:
    ids = (ctypes.c_uint32 * _MOST_PROGRAMS)()
    query = (cgroup, _ON_DEVICE_ACCESS, which, 0, ctypes.addressof(ids), len(ids))
    _bpf(_QUERY, _arguments("IIIIQI", *query))
    return set(ids) - {0}


def _arguments(layout: str, *values: int) -> bytes:
    return struct.pack(f"={layout}", *values)


def _bpf(command: int, arguments: bytes) -> int:
    machine = os.uname().machine
    if machine not in _SYSTEM_CALL or sys.maxsize < 1 << 32:
        raise ConfinementError(f"gpuclaim cannot load a BPF program on {machine}")
    buffer = ctypes.create_string_buffer(arguments, 128)
    call, words = ctypes.CDLL(None, use_errno=True).syscall, (_SYSTEM_CALL[machine], command)
    if (result := call(*map(ctypes.c_long, words), buffer, ctypes.c_long(len(buffer)))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "bpf()")
    return int(result)
