"""Checks that no ordinary user can change what the hooks run as root."""

import itertools
import os
import stat
import sys
import sysconfig
from collections.abc import Iterator

import gpuclaim
from gpuclaim import config
from gpuclaim.admin.hook_scripts import BIN


def writable_by_users() -> str | None:
    """Returns a path through which an ordinary user could change what the hooks run as root."""
    trees = {
        BIN,
        sysconfig.get_path("purelib"),
        sysconfig.get_path("stdlib"),
        os.path.dirname(config.PATH),
    }
    trees.add(os.path.dirname(gpuclaim.__file__))
    singles = [*trees, sys.executable, f"{sys.prefix}/pyvenv.cfg"]
    paths = itertools.chain(*map(with_parents, singles), *map(_contents, sorted(trees)))
    return next(filter(_is_open_to_users, paths), None)


def with_parents(path: str) -> Iterator[str]:
    for part in (os.path.abspath(path), os.path.realpath(path)):
        while part != "/":
            yield part
            part = os.path.dirname(part)


def _contents(tree: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(tree):
        # The base interpreter's packages are not in use, and its tests never run.
        if folder == sysconfig.get_path("stdlib"):
            subfolders[:] = [name for name in subfolders if name not in ("site-packages", "test")]
        yield from (f"{folder}/{name}" for name in (*subfolders, *names))


def _is_open_to_users(path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
    sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return status.st_uid != 0 or (bool(status.st_mode & writers) and not sticky)
