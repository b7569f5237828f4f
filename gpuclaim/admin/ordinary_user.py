"""Lets root's doctor submit its job as an ordinary user, where root may not submit."""

import contextlib
import os
import pwd
from collections.abc import Iterator

from gpuclaim.schedulers import environment

# The job gets the submitter's variables, and the rest of root's are no business of that user's.
_NEEDED = ("PATH", "LD_LIBRARY_PATH", "SGE_*", "SLURM_CONF*", "SBATCH_*")


def find() -> pwd.struct_passwd | None:
    """Returns the user behind sudo, or else `nobody`."""
    for name in (os.environ.get("SUDO_USER", ""), "nobody"):
        with contextlib.suppress(KeyError):
            if (user := pwd.getpwnam(name)).pw_uid:
                return user
    return None


@contextlib.contextmanager
def acting_as(user: pwd.struct_passwd) -> Iterator[None]:
    """Makes this process the user's, for the block. What it starts cannot become root again."""
    roots, needed = dict(os.environ), environment.matching(_NEEDED)
    with contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir("/")
        undo.callback(os.environ.update, roots)
        undo.callback(os.environ.clear)
        os.environ.clear()
        os.environ.update({name: roots[name] for name in needed})
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
        undo.callback(os.setgroups, os.getgroups())
        os.initgroups(user.pw_name, user.pw_gid)
        undo.callback(os.setresgid, *os.getresgid())
        os.setresgid(user.pw_gid, user.pw_gid, 0)
        undo.callback(os.setresuid, *os.getresuid())
        os.setresuid(user.pw_uid, user.pw_uid, 0)
        yield
