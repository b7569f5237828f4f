"""make wheels and make hardware. It needs nothing but Python, so that it starts on any GPU host.

tier.py wheels      gathers into wheels/ all that the tests need
tier.py run         runs the tests, offline if wheels/ is there
"""

import argparse
import shutil
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]
# pip picks a wheel's dependencies for the Python that runs it, and Python 3.10 needs the last two.
INSTALL_TOOLS = ["hatchling", "pip", "exceptiongroup", "tomli"]
QUIET = ["--quiet", "--disable-pip-version-check"]


def run(*command, **options):
    """Ends this program if the command fails. The command has said why."""
    done = subprocess.run([str(word) for word in command], cwd=CHECKOUT, text=True, **options)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def gather(wheels, project, python_version):
    for old in wheels.glob("*.whl"):
        old.unlink()
    how = ["wheel", "--wheel-dir", wheels]  # This also builds pycuda, which has no wheel.
    if python_version:
        how = ["download", "--dest", wheels, "--only-binary=:all:"]
        how += ["--python-version", python_version]
    run(sys.executable, "-m", "pip", *QUIET, *how, project, *TEST_TOOLS, *INSTALL_TOOLS)
    for stale in wheels.glob("gpuclaim-*"):  # The host builds it from its own copy of the checkout.
        stale.unlink()
    print(f"Copy the checkout, with {wheels}, to the GPU host, and run `make hardware` there.")


def make_environment(folder, wheels, project):
    """The new environment also sees this Python's packages, such as CuPy and PyTorch."""
    pip_wheel = next(wheels.glob("pip-*.whl"), None)
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True, with_pip=not pip_wheel)
    (packages,) = folder.glob("lib/python*/site-packages")
    inherited = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    inherited += site.getsitepackages()
    (packages / "host.pth").write_text("".join(f"{path}\n" for path in inherited))
    install = ["-m", "pip", "install"]
    if pip_wheel:
        install = [pip_wheel / "pip", "install", "--no-index", "--find-links", wheels]
    run(folder / "bin/python", *install, *QUIET, project, *TEST_TOOLS)
    # CuPy looks for NVIDIA's libraries only in the environment itself. The links come last, so
    # that pip writes nothing through them.
    (packages / "nvidia").mkdir(exist_ok=True)
    for library in (found for path in inherited for found in Path(path).glob("nvidia/*")):
        if not (link := packages / "nvidia" / library.name).exists():
            link.symlink_to(library)


def run_tests(folder, options):
    gpuclaim = folder / "bin/gpuclaim"
    run(gpuclaim, "status")
    count = "from gpuclaim.compat import safe_gpu; print(len(safe_gpu.get_free_gpus()))"
    if not (free := int(run(folder / "bin/python", "-c", count, stdout=subprocess.PIPE))):
        sys.exit("No GPU is free, or CUDA_VISIBLE_DEVICES hides those that are.")
    pytest = [folder / "bin/python", "-m", "pytest", "-q", "-s", "-m", "gpu", *options]
    claimed = [gpuclaim, "run", "--gpus", str(free), "--wait", "1m", "--holder", "none", "--"]
    commands = [
        [*pytest, "tests/hardware/test_gpu.py", "tests/hardware/test_monitor.py"],
        [*claimed, *pytest, "tests/hardware/test_pool.py"],
    ]
    return max([subprocess.run(command, cwd=CHECKOUT).returncode != 0 for command in commands])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=["wheels", "run"])
    parser.add_argument("--extras", default="", help="such as pycuda,torch")
    parser.add_argument("--python-version", default="", help="the GPU host's, such as 3.12")
    parser.add_argument("--wheels", type=Path, default=CHECKOUT / "wheels")
    parser.add_argument("--environment", type=Path, default=CHECKOUT / ".cache/hardware")
    arguments, for_pytest = parser.parse_known_args()
    project = f".[{arguments.extras}]" if arguments.extras else "."
    if arguments.action == "wheels":
        return gather(arguments.wheels, project, arguments.python_version)
    began = time.monotonic()
    make_environment(arguments.environment, arguments.wheels, project)
    failed = run_tests(arguments.environment, for_pytest)
    print(f"The hardware tests {'FAILED' if failed else 'passed'}", end=" ")
    print(
        f"in {time.monotonic() - began:.0f} s. What was skipped is listed above, with the reason."
    )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
