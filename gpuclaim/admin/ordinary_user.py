"""Lets root's doctor submit its job as an ordinary user, where root may not submit."""

import contextlib
import os
import pwd
import signal
import subprocess
from collections.abc import Sequence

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


def run(user: pwd.struct_passwd, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs the command as the user. If we are interrupted, so is it, and it may clean up first."""
    variables = {name: os.environ[name] for name in environment.matching(_NEEDED)}
    process = subprocess.Popen(
        command,
        user=user.pw_uid,
        group=user.pw_gid,
        extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
        env={**variables, "HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name},
        cwd="/",
        start_new_session=True,  # It must not reach root's terminal.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        said, complained = process.communicate()
    except BaseException:
        process.send_signal(signal.SIGINT)
        process.communicate()
        raise
    return subprocess.CompletedProcess(command, process.returncode, said, complained)
