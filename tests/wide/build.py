"""Gathers into .cache/ what `make test-wide` needs beyond the lab. Run `make lab` first."""

import functools
import os
import shutil
import sys
from pathlib import Path

import tomlkit

from gpuclaim.base import toml
from tests.lab.rig import build
from tests.lab.rig.build import CACHE, CHECKOUT, run, step
from tests.wide import torch_on_driver

PYPROJECT = toml.load(str(CHECKOUT / "pyproject.toml"))
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
CUPY_EXTRAS = ["cupy-cuda12x", "cupy-cuda13x"]
LOWEST = CACHE / "lowest"
TRAINERS = ["torch==2.13.0", "lightning==2.6.6", "numpy"]
APPTAINER = "apptainer=1.4"
RESEARCH_TOOLS = ["dask-jobqueue", "hydra-core", "ipykernel", "nbclient", "submitit"]


def install_lowest(python, *arguments):
    """Of each package named, takes the lowest allowed version that has a wheel for this Python."""
    options = ["--resolution=lowest-direct", "--only-binary=:all:", "--compile-bytecode"]
    uv = [sys.executable, "-m", "uv", "--no-cache", "--system-certs"]
    run(*uv, "pip", "install", "--python", python, *options, *arguments)


def make_lowest_environment(environment):
    (pycuda,) = (CACHE / "lowest-pycuda").glob("*.whl")
    python = build.make_environment(environment)
    install_lowest(python, *DEPENDENCIES, *EXTRAS["html"], *PYPROJECT["build-system"]["requires"])
    # The unit tests and the browser tests run here too.
    tools = ["hypothesis", "playwright", "pytest", "pytest-timeout"]
    run(*build.PIP, "--python", python, "install", pycuda, build.RIVAL, *tools)


def install_project(folder):
    """The lowest hatchling builds the wheel."""
    run(
        LOWEST / "bin/python", "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=CHECKOUT
    )
    build.install_wheel(LOWEST, folder)


def install_cupy_extra(extra, folder):
    install_lowest(sys.executable, "--target", folder / "download", *EXTRAS[extra])
    build.put_cupy_on_cpu(folder, folder / "download")


def install_torch(environment):
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*build.PIP, "--python", environment / "bin/python", "install", *TRAINERS)


def install_research_tools(folder):
    run(*build.PIP, "install", "--target", folder, *RESEARCH_TOOLS)


def install_apptainer(folder):
    run("micromamba", "create", "--yes", "--prefix", folder / "env", "-c", "conda-forge", APPTAINER)


def gather_wheels(folder):
    run(sys.executable, CHECKOUT / "tests/hardware/tier.py", "wheels", "--wheels", folder)


def gather_for_pip(folder):
    """All that pip needs to build and install this release and the last one, with no network."""
    last = run(
        "git", "-C", CHECKOUT, "show", f"{build.RELEASES[build.LATEST_RELEASE]}:pyproject.toml"
    )
    needed = [*DEPENDENCIES, *tomlkit.loads(last)["project"]["dependencies"], "hatchling"]
    run(*build.PIP, "download", "--dest", folder, *needed)


def build_all():
    python, project = (sys.version, sys.base_prefix, str(CACHE)), PYPROJECT
    (pycuda,) = (floor.replace(">=", "==") for floor in EXTRAS["pycuda"])
    build_pycuda = functools.partial(build.build_pycuda, release=pycuda)
    step(
        "lowest-pycuda", f"building {pycuda} (once, a few minutes)", (pycuda, python), build_pycuda
    )
    step("lowest", "installing the lowest versions", (project, python), make_lowest_environment)
    source = (project, python, build.shipped_files())
    step("lowest-wheel", "installing gpuclaim beside them", source, install_project)
    for extra in CUPY_EXTRAS:
        inputs = (EXTRAS[extra], python, build.contents(build.RIG / "cupy_on_cpu"))
        install = functools.partial(install_cupy_extra, extra)
        step(extra, f"installing the extra {extra} (over 1 GB)", inputs, install)
    step("torch", "installing PyTorch and Lightning", (TRAINERS, python), install_torch)
    recipe = (python, build.contents(torch_on_driver.RUNTIME, Path(torch_on_driver.__file__)))
    step(
        "torch-cuda", "putting PyTorch's CUDA build on the driver", recipe, torch_on_driver.install
    )
    tools = (RESEARCH_TOOLS, python)
    step("research", "installing the recipes' tools", tools, install_research_tools)
    if shutil.which("micromamba"):
        step("apptainer", "installing Apptainer", (APPTAINER, str(CACHE)), install_apptainer)
    if build.has_commit(build.RELEASES[build.LATEST_RELEASE]):
        step("for-pip", "gathering wheels for an upgrade", (project, python), gather_for_pip)
    tier = build.contents(CHECKOUT / "tests/hardware/tier.py")
    step("wheels", "gathering wheels for `make hardware`", (project, python, tier), gather_wheels)


if __name__ == "__main__":
    os.umask(0o022)
    try:
        build_all()
    except build.Unavailable as problem:
        sys.exit(f"The wide tests cannot run: {problem}")
