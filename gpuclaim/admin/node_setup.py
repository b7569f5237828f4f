"""The part of an installation that lies on each node."""

import contextlib
import importlib.metadata
import os
import re
import shutil
from collections.abc import Sequence
from typing import Any

import msgspec

from gpuclaim import config, schedulers
from gpuclaim.admin import drop_ins, execd_unit, hook_scripts, login_setup, permissions
from gpuclaim.admin.hook_scripts import BIN, HEADER, REMARK
from gpuclaim.base import files, toml
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, GpuClaimError, Problem, RequestError
from gpuclaim.base.paths import RUNTIME_FOLDER, SCRIPTS_FOLDER
from gpuclaim.base.text import comma_list
from gpuclaim.claims import log
from gpuclaim.claims.availability import WHOLE, Rules, assess
from gpuclaim.confinement import systemd
from gpuclaim.lifecycle import confining, node_faults, shell_settings
from gpuclaim.node import presence
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers.liveness import daemons
from gpuclaim.schedulers.sge import earlier_jobs, host_resources, resources
from gpuclaim.schedulers.sge.host_resources import HostResources
from gpuclaim.schedulers.sge.resources import Offer

_INSTALLERS_LINE = rf"(?m)^{{}} = .*{re.escape(REMARK)}\n?"
_SH, _CSH = (f"'{SCRIPTS_FOLDER}/gpuclaim-profile.{shell}'" for shell in ("sh", "csh"))
# Debian's csh has a folder of its own.
_CSH_FOLDER = "/etc/csh/login.d" if os.path.isdir("/etc/csh/login.d") else "/etc/profile.d"
FILES = {
    "/etc/profile.d/gpuclaim.sh": f"{HEADER}[ ! -r {_SH} ] || . {_SH}\n",
    f"{_CSH_FOLDER}/gpuclaim.csh": f"{HEADER}if (-r {_CSH}) source {_CSH}\n",
    "/etc/tmpfiles.d/gpuclaim.conf": f"{HEADER}d {RUNTIME_FOLDER} 0755 root root\n",
    "/etc/logrotate.d/gpuclaim": (
        f"{HEADER}{log.PATH} {{\n    monthly\n    rotate 12\n    compress\n    delaycompress\n"
        "    missingok\n    notifempty\n}\n"
    ),
}


def _content(path: str) -> str | None:
    """Returns the file's text, or None if it is missing. A link is never ours, so it is empty."""
    with contextlib.suppress(OSError):
        return files.read_text(path)
    return "" if os.path.lexists(path) else None


def _is_ours(path: str) -> bool:
    return (_content(path) or "").startswith(HEADER)


def _wanted() -> dict[str, str]:
    """Returns each file's text, by path. execd's unit gets a drop-in unless `confine` is off."""
    if config.load_leniently()[0].confine is not False and (unit := execd_unit.name()):
        return {**FILES, systemd.drop_in(unit): HEADER + execd_unit.SETTINGS}
    return FILES


def missing_files() -> list[str]:
    """Returns the files that are missing or outdated. An admin's own version counts as present."""
    missing = hook_scripts.outdated()
    for path, wanted in _wanted().items():
        content = _content(path)
        if content is None or (content.startswith(HEADER) and content != wanted):
            missing.append(path)
    return missing if os.path.isdir(RUNTIME_FOLDER) else [*missing, RUNTIME_FOLDER]


def install() -> None:
    with files.explained("change", "/etc", "are you root?", precise=True):
        hook_scripts.install()
        wanted, missing = _wanted(), missing_files()
        for path in missing:
            files.make_folder(os.path.dirname(path) if path in wanted else path)
            if path in wanted:
                files.replace(path, wanted[path])
    shell_settings.load_and_store()
    if set(missing) & set(execd_unit.drop_ins()):
        drop_ins.reload()


def wants_login_hook() -> bool:
    """Whether `install sge` has set this host up, and its logins are to be confined."""
    return bool(hook_scripts.next_shepherd()) and config.load_leniently()[0].confines_logins


def uninstall() -> str:
    """Removes our files. The history and the drains stay, and the ledger while jobs are in it.

    Returns what else remains and how to finish, or nothing.
    """
    with files.explained("change", "/etc", "are you root?", precise=True):
        for path in filter(_is_ours, FILES):
            os.unlink(path)
        if not daemons("sge_shepherd"):  # Running jobs' numbers are right only in their cgroups.
            drop_ins.remove(list(filter(_is_ours, execd_unit.drop_ins())))
        login_setup.uninstall()
        confining.remove_abandoned(kill=False)
        confining.remove_no_gpu_cgroup()
        shell_settings.remove()
        if os.path.isdir(RUNTIME_FOLDER) and not schedulers.job_ledger().drop_dead(Deadline(5)):
            shutil.rmtree(RUNTIME_FOLDER)
        return hook_scripts.uninstall()


def offers(node: Sequence[Gpu], settings: config.Config) -> list[Offer]:
    """Returns what the node has to give. Unhealthy and drained GPUs are left to the sensor."""
    return resources.offers(assess(node, [], Rules.as_configured(settings)))


def schedulable(node: Sequence[Gpu], settings: config.Config) -> int:
    """Returns how many whole GPUs the node has to give."""
    return sum(offer.allocation_type == WHOLE for offer in offers(node, settings))


class NodeFacts(msgspec.Struct):
    """What an installer on another host needs to know of this node."""

    release: str = ""
    bin: str = BIN
    error: Problem | None = None
    """Why its GPUs could not be read."""
    has_gpu_on_bus: bool = False
    snapshot: tuple[Gpu, ...] = ()
    devices: list[Offer] = []
    missing: list[str] = []
    login_files: list[str] = []
    """The files that would have the login hook after an install."""
    logins: str | None = None
    """None if no file has it now, and else "present" or "outdated"."""
    writable: str | None = None
    """A path through which an ordinary user could change what the hooks run."""
    read_only: str | None = None
    """A folder that the installer has to write to, and this user may not."""
    read_only_spool: str | None = None
    next_shepherd: str | None = None
    installed: HostResources = HostResources()
    settings: dict[str, Any] = {}
    """What its configuration file states."""
    installers_keys: list[str] = []
    """Those of the settings that an install has put there."""

    @property
    def gpus(self) -> int:
        return sum(device.allocation_type == WHOLE for device in self.devices)


class NodeChanges(msgspec.Struct):
    """What an installer on another host wants changed here. None leaves a thing as it is."""

    files: bool | None = None
    logins: bool | None = None
    next_shepherd: str | None = None
    """Empty to remove it."""
    installed: dict[str, str] = {}
    settings: dict[str, str | None] = {}
    """Each value as in TOML, or None to remove the installer's line."""


def inspect() -> NodeFacts:
    facts = NodeFacts(
        release=importlib.metadata.version("gpuclaim"),
        has_gpu_on_bus=presence.has_gpu_on_bus(),
        missing=missing_files(),
        login_files=login_setup.possible(),
        writable=permissions.writable_by_users(),
        read_only=read_only_folder(),
        read_only_spool=read_only_spool(),
        next_shepherd=hook_scripts.next_shepherd(),
    )
    if login_setup.present():
        facts.logins = "outdated" if login_setup.outdated() else "present"
    try:
        facts.installed, facts.settings = host_resources.read(), config.stated()
        facts.installers_keys = re.findall(_INSTALLERS_LINE.format(r"(\w+)"), _config_text())
        settings = config.load()
        if schedulers.is_confined():
            raise RequestError(
                "this command is inside a job or its login, so it cannot count the node's GPUs"
            )
        facts.snapshot = take_snapshot(settings.driver_wait)
        facts.devices = offers(facts.snapshot, settings)
    except GpuClaimError as error:
        facts.error = Problem(error.cause, error.remedy)
    return facts


def apply(changes: NodeChanges) -> str:
    """Makes the changes. Returns what has to remain and how to finish, or nothing."""
    for key, value in changes.settings.items():
        _set_config_key(key, value)
    if changes.files:
        install()
    elif changes.settings and os.path.isdir(SCRIPTS_FOLDER):
        shell_settings.load_and_store()
    if changes.logins:
        login_setup.install()
    elif changes.logins is not None:
        login_setup.uninstall()
    if changes.installed:
        host_resources.write(changes.installed)
    is_first_install = bool(changes.next_shepherd) and not hook_scripts.next_shepherd()
    if changes.next_shepherd is not None:
        hook_scripts.set_next_shepherd(changes.next_shepherd)
    if is_first_install:
        return _spare_running_jobs()
    return uninstall() if changes.files is False else ""


def _spare_running_jobs() -> str:
    """Keeps new jobs off the GPUs of those that are running. Returns which have any."""
    ledger, settings = schedulers.job_ledger(), config.load_leniently()[0]
    for spool in _spools():
        earlier_jobs.keep_hook_off_tasks(spool)
    ledger.folder.prepare()
    node_faults.note(ledger.folder.root, node_faults.HAS_EARLIER_JOBS)
    with contextlib.suppress(DriverError):  # The sensor and the first prolog try again.
        node, deadline = take_snapshot(settings.driver_wait), Deadline(settings.driver_wait)
        kept = earlier_jobs.adopt(ledger, node, settings, deadline)
        return " ".join(
            f"The running {claim.describe()} keeps GPU {comma_list(claim.labels.values())}."
            for claim in kept
        )
    return ""


def _config_text() -> str:
    return toml.read_text(config.PATH) if os.path.exists(config.PATH) else ""


def _set_config_key(key: str, value: str | None) -> None:
    """Sets or removes the installer's own line, and leaves the rest of the file as it is."""
    path, before = os.path.realpath(config.PATH), _config_text()
    rest = re.sub(_INSTALLERS_LINE.format(re.escape(key)), "", before)
    # At the top, since below a section's heading it would belong to that section.
    text = f"{key} = {value}  {REMARK}\n{rest}" if value else rest
    if text != before:
        with files.explained("change", path, "are you root?"):
            files.make_folder(os.path.dirname(path))
        files.store(path, text)


def read_only_spool() -> str | None:
    """Returns execd's spool folder if root cannot write there, as on an export with root_squash."""
    spools = _spools() if os.geteuid() == 0 else []
    return next((spool for spool in spools if not os.access(spool, os.W_OK)), None)


def _spools() -> list[str]:
    """Returns the spool folder of each execd on this host."""
    found = []
    for execd in daemons("sge_execd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/{execd.id.pid}/cwd"))
    return list(filter(os.path.isdir, found))


def read_only_folder() -> str | None:
    """Returns a folder that an install has to write to, if this user may not."""
    for path in (f"{SCRIPTS_FOLDER}/*", *missing_files()):
        folder = next(filter(os.path.isdir, permissions.with_parents(os.path.dirname(path))), "/")
        if not os.access(folder, os.W_OK):
            return folder
    return None
