"""Installing gives working hooks. Every other lab test runs on an install of the built wheel."""

import os
import sys

from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.machine import BIN, run


def test_the_lab_runs_the_wheel_and_not_the_checkout(driver):
    where = run(BIN / "python", "-I", "-c", "import gpuclaim; print(gpuclaim.__file__)").stdout
    assert where.startswith("/run/lab/env/lib/")


def test_installing_from_a_git_url(cell, driver):
    source, environment = machine.WORK / "source", machine.LAB / "from-git"
    source.mkdir()
    shipped = ("gpuclaim", "hooks", "templates")
    run("cp", "-r", *shipped, "pyproject.toml", "README.md", ".gitignore", source, cwd=CHECKOUT)
    identity = ["-c", "user.name=lab", "-c", "user.email=lab@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=source)
    run(BIN / "python", "-m", "venv", "--clear", "--without-pip", environment)
    # The lab has no network: the build tools and the dependencies are those already at hand.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--prefix",
        environment,
        f"git+file://{source}",
    )
    (packages,), (dependencies,) = (
        e.glob("lib/*/site-packages") for e in (environment, BIN.parent)
    )
    (packages / "dependencies.pth").write_text(str(dependencies))

    assert os.access(environment / "bin/gpuclaim-prolog", os.X_OK)
    cell.use_hooks(environment / "bin")
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [0, 1]
