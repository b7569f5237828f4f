"""The files that have sshd, and systemd for each user's own systemd, run the login hook."""

import contextlib
import glob
import os

from gpuclaim import config
from gpuclaim.admin import drop_ins, pam
from gpuclaim.admin.hook_scripts import HEADER
from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, Problem, StateError
from gpuclaim.base.paths import SCRIPTS_FOLDER
from gpuclaim.confinement import systemd
from gpuclaim.lifecycle import logins

DROP_IN = systemd.drop_in("user@.service")
# On cgroup v2 the first line does the work, ahead of anything of the user's. On v1 the second does.
_DROP_IN_TEXT = f"""{HEADER}[Service]
ExecStartPre=-+{SCRIPTS_FOLDER}/gpuclaim-login systemd
ExecStartPost=-+{SCRIPTS_FOLDER}/gpuclaim-login systemd $MAINPID
"""


def _wanted() -> dict[str, str]:
    """Returns the text of each file that can be set up on this host, by path."""
    wanted = {}
    with contextlib.suppress(StateError):
        if text := pam.read():
            wanted[pam.PATH] = pam.with_hook(text)
    if systemd.runs() and not _shows_desktop():
        wanted[DROP_IN] = _DROP_IN_TEXT
    return wanted


def possible() -> list[str]:
    """Returns the files that an install sets up here."""
    return list(_wanted())


def present() -> list[str]:
    """Returns the files that have the hook."""
    return [path for path in (pam.PATH, DROP_IN) if _has_hook(path)]


def outdated() -> list[str]:
    """Returns the files that an install would change."""
    wanted = _wanted()
    changed = [path for path, text in wanted.items() if files.read_or_empty(path) != text]
    return [*changed, *(path for path in present() if path not in wanted)]


def gaps() -> list[Problem]:
    """Returns the ways to the GPUs that an install has to leave open on this host."""
    found = []
    try:
        pam.with_hook(pam.read())
    except StateError as error:
        found.append(Problem(f"ssh logins can open every GPU: {error.cause}", error.remedy))
    if not pam.read() and os.path.exists("/etc/ssh/sshd_config"):
        cause = f"ssh logins can open every GPU, since there is no {pam.PATH}"
        found.append(Problem(cause, "copy the system's own file there, and install again"))
    if systemd.runs() and _shows_desktop():
        cause = "a user's own systemd can open every GPU, since a desktop runs in it and needs one"
        found.append(Problem(cause, "if nobody sits here, disable display-manager.service"))
    return found


def install() -> None:
    """Sets up the files. Users' systemds that run already are restricted too, but no login is."""
    wanted, changed = _wanted(), outdated()
    pam.write(wanted.get(pam.PATH, pam.without_hook(pam.read())))
    if DROP_IN not in wanted:
        drop_ins.remove(list(filter(_has_hook, [DROP_IN])))
        return
    if DROP_IN in changed:
        with files.explained("change", DROP_IN, "are you root?"):
            files.make_folder(os.path.dirname(DROP_IN))
        files.store(DROP_IN, _DROP_IN_TEXT)
        drop_ins.reload()
    for manager in logins.users_systemds():
        with contextlib.suppress(GpuClaimError, OSError):  # The doctor tells of such a host.
            logins.restrict_users_systemd(manager, config.load_leniently()[0])


def uninstall() -> None:
    was_present = present()
    pam.write(pam.without_hook(pam.read()))
    drop_ins.remove([DROP_IN] if DROP_IN in was_present else [])
    if was_present:
        logins.release_all()


def _has_hook(path: str) -> bool:
    return (pam.LINE if path == pam.PATH else HEADER) in files.read_or_empty(path)


def _shows_desktop() -> bool:
    """Whether a display manager is enabled, and the console is on an NVIDIA GPU."""
    consoles = (
        p
        for p in glob.glob("/sys/bus/pci/drivers/nvidia/*/boot_vga")
        if "1" in files.read_or_empty(p)
    )
    return os.path.exists("/etc/systemd/system/display-manager.service") and any(consoles)
