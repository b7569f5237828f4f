"""Unpacks Debian's Chromium and a few fonts into .cache/browser, installing nothing on the host."""

import fcntl
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from tests.lab.rig import build

TREE = build.CACHE / "browser"
CHROMIUM = TREE / "usr/lib/chromium/chromium"
PROGRAMS = ["chromium", "chromium-common"]
# Latin and Persian, Chinese and Japanese, and emoji.
FONTS = ["fonts-dejavu-core", "fonts-liberation", "fonts-wqy-microhei", "fonts-noto-color-emoji"]
# The host's fonts are left out, so that text takes the same room on every machine.
FONT_SETTINGS = """<fontconfig>
  <dir prefix="relative">usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <alias><family>sans-serif</family><prefer><family>Liberation Sans</family></prefer></alias>
  <alias><family>monospace</family><prefer><family>Liberation Mono</family></prefer></alias>
</fontconfig>
"""


def environment(home):
    """Returns the variables with which Chromium finds its libraries and fonts."""
    libraries = TREE / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    folders = [libraries, libraries / "pulseaudio", CHROMIUM.parent]
    return {
        "HOME": str(home),
        "PATH": os.defpath,
        "LD_LIBRARY_PATH": ":".join(map(str, folders)),
        "FONTCONFIG_FILE": str(TREE / "fonts.conf"),
    }


def unpack_browser(tree):
    if not shutil.which("apt-get"):
        raise build.Unavailable("they take Chromium and its fonts from apt: use Debian or Ubuntu")
    apt = build.private_apt(tree / "apt")
    # Ubuntu has Chromium only as a snap.
    is_ubuntu = "ubuntu" in Path("/etc/os-release").read_text()
    programs = [] if is_ubuntu else [*PROGRAMS, *build.libraries_for(apt, PROGRAMS)]
    build.unpack(apt, [*programs, *FONTS], tree)
    shutil.rmtree(tree / "apt")
    (tree / "fonts.conf").write_text(FONT_SETTINGS)


def main():
    os.umask(0o022)
    build.CACHE.mkdir(exist_ok=True)
    inputs = (PROGRAMS, FONTS, FONT_SETTINGS, Path("/etc/os-release").read_text())
    with (build.CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            build.step(TREE.name, "unpacking Chromium", inputs, unpack_browser)
        except build.Unavailable as problem:
            sys.exit(f"The browser tests cannot run: {problem}")


if __name__ == "__main__":
    main()
