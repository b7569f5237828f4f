"""Gathers newer releases of Slurm into .cache/, and a kernel that has cgroup v2 alone."""

import datetime
import functools
import os
import shutil
import sys
import sysconfig

from tests.lab.rig import build
from tests.lab.rig.build import Unavailable, run, step

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The host's own have to go on matching the rest of it.
_HOSTS_OWN = ("libpam", "libsystemd-shared", "libc-bin")


def apt_for(suite, folder):
    """Returns an apt-get that knows only that Debian suite, and takes nothing to be installed."""
    listed = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next((uri for uri in listed if uri.endswith("/debian/")), None)
    if not mirror:
        raise Unavailable("newer releases of Slurm come from Debian, and apt has no Debian mirror")
    folder.mkdir()
    (folder / "sources.list").write_text(
        f"deb [signed-by={_KEYRING}] {mirror} {suite} main contrib\n"
    )
    (folder / "status").touch()
    sources = [f"-oDir::Etc::sourcelist={folder}/sources.list", "-oDir::Etc::sourceparts=-"]
    return build.private_apt(folder, *sources, f"-oDir::State::status={folder}/status")


def unpack_slurm(suite, plugins, tree):
    """Unpacks the suite's Slurm with every library that it needs, the C library included."""
    apt = apt_for(suite, tree / "apt")
    libraries = build.libraries_for(apt, build.SLURM_PACKAGES)
    libraries = [name for name in libraries if not name.startswith(_HOSTS_OWN)]
    build.unpack(apt, [*build.SLURM_PACKAGES, *plugins, *libraries], tree)
    shutil.rmtree(tree / "apt")
    # Slurm's NVML plug-in asks for the library by this name.
    folder = tree / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    (folder / "libnvidia-ml.so").symlink_to("libnvidia-ml.so.1")


def unpack_kernel(tree):
    build.unpack(build.private_apt(tree / "apt"), ["user-mode-linux", "kmod"], tree)
    shutil.rmtree(tree / "apt")


def build_all():
    stable = functools.partial(unpack_slurm, "trixie", ["slurm-wlm-nvml-plugin"])
    step("slurm-trixie", "unpacking Debian 13's Slurm", build.SLURM_PACKAGES, stable)
    step("kernel", "unpacking User-mode Linux", (), unpack_kernel)
    month = f"{datetime.date.today():%Y-%m}"
    try:
        newest = functools.partial(unpack_slurm, "testing", [])
        step("slurm-testing", "unpacking Debian testing's Slurm", month, newest)
    except Unavailable as problem:
        shutil.rmtree(build.CACHE / "slurm-testing")
        print(
            f"lab: Debian testing's Slurm cannot be had, and is left out: {problem}",
            file=sys.stderr,
        )


if __name__ == "__main__":
    os.umask(0o022)
    try:
        build_all()
    except Unavailable as problem:
        sys.exit(f"The wide tests cannot run: {problem}")
