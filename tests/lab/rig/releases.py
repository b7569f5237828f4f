"""Earlier releases beside today's code, and a site that is upgraded from one to the other."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.machine import ALICE, BOB, LAB, STATE, run, text_of, wait_for

HISTORY = Path("/var/lib/gpuclaim/history.jsonl")


class Release(NamedTuple):
    environment: Path
    version: str | None = None

    @property
    def bin(self):
        return self.environment / "bin"

    @property
    def python(self):
        return self.bin / "python"

    @property
    def command(self):
        return self.bin / "gpuclaim"

    def run(self, *arguments, **options):
        return run(self.command, *arguments, **options)

    def json(self, *arguments, user=ALICE):
        """What a command prints, whatever its exit status."""
        done = self.run(*arguments, user=user, check=False)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def status(self):
        return self.json("status", "--json", user=BOB)


NEW = Release(LAB / "env")
# A link to one release or another. Repointing it is an upgrade in place, as pip would make it.
INSTALLED = Release(LAB / "installed")


def install(release):
    draft = LAB / "installed.draft"
    draft.symlink_to(release.environment)
    draft.replace(INSTALLED.environment)


def run_installed(*arguments, **options):
    """Runs gpuclaim so that the paths which it stores lead to whichever release is installed."""
    return run(INSTALLED.python, "-m", "gpuclaim", *arguments, **options)


_CLUSTERS = {
    "slurm": {},
    "count-only": COUNT_ONLY,
    "misordered": {"gres_conf": "Name=gpu File=/dev/nvidia[0-3]"},
}


def on(*kinds):
    """Runs a test with each of these kinds of `site`: "sge", or one of _CLUSTERS."""
    return pytest.mark.parametrize("site", kinds, indirect=True)


class Site:
    """A scheduler that runs the hooks of the installed release."""

    def __init__(self, kind, system, release):
        self.system = system
        self.scheduler = "sge" if kind == "sge" else "slurm"
        self._request = {"sge": "-l gpu=", "count-only": "--gres=claim:"}.get(kind, "--gres=gpu:")
        self._settings = {"slurm_gres": "claim"} if kind == "count-only" else {}
        self.configure()
        install(release)
        if kind == "sge":
            system.define_consumables(gpu="JOB")
            system.use_hooks(INSTALLED.bin)
        else:
            system.start(
                **_CLUSTERS[kind],
                Prolog=INSTALLED.bin / "gpuclaim-prolog",
                Epilog=INSTALLED.bin / "gpuclaim-epilog",
                TaskProlog=INSTALLED.bin / "gpuclaim-task-prolog",
            )

    def configure(self, **settings):
        machine.configure(**self._settings, **settings)

    def submit(self, gpus, *options, **how):
        return self.system.submit(*f"{self._request}{gpus}".split(), *options, **how)

    def name_of(self, job):
        """The job's name in the status and the history."""
        return f"{job.id}.1" if self.scheduler == "sge" else job.id


def history():
    return [json.loads(line) for line in text_of(HISTORY).splitlines()]


def wait_until_sampled():
    """Waits until a job's holder has stored figures for the history."""

    def seconds():
        stored = "".join(map(text_of, STATE.glob("claims/usage@*")))
        return map(float, re.findall(r'"sampled_seconds": ?([0-9.]+)', stored))

    wait_for(lambda: any(seconds()))


def _losses(old, new, varying=(), path=""):
    """A line for each field of `old` that `new` lacks, or has with another type or value.

    The fields named in `varying`, such as times and wording, need only keep their type.
    """
    if type(old) is not type(new):
        return [f"{path}: {old!r} became {new!r}"]
    if isinstance(old, dict):
        breaks = [f"{path}/{key} is gone" for key in old if key not in new]
        for key in (key for key in old if key in new):
            breaks += _losses(old[key], new[key], varying, f"{path}/{key}")
        return breaks
    if isinstance(old, list) and len(old) == len(new):
        pairs = zip(old, new, strict=True)
        return [line for pair in pairs for line in _losses(*pair, varying, path)]
    may_vary = not isinstance(old, list) and path.rpartition("/")[2] in varying
    return [] if may_vary or old == new else [f"{path}: {old!r} became {new!r}"]


def assert_kept(old, new, varying=()):
    breaks = _losses(old, new, varying)
    assert not breaks, "\n".join(breaks)
