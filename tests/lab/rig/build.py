"""Gathers everything that the lab runs into .cache/, installing nothing on the host.

Each step is skipped while its inputs are unchanged.
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

RIG = Path(__file__).resolve().parent
CHECKOUT = RIG.parents[2]
CACHE = CHECKOUT / ".cache"

SLURM_PACKAGES = ["slurmd", "slurmctld", "slurm-client", "slurm-wlm-basic-plugins", "munge"]
DEBIAN_PACKAGES = [
    *(f"gridengine-{part}" for part in ("master", "exec", "client", "common")),
    *SLURM_PACKAGES,
    *("iproute2", "openssh-client", "openssh-server", "shellcheck", "tcsh", "tmux"),
    *("slurmdbd", "slurm-wlm-mysql-plugin", "mariadb-server-core"),
    *("openmpi-bin", "openmpi-common"),
]
HEADER_PACKAGES = [
    "nvidia-nvml-dev==13.*",
    "nvidia-cuda-runtime==13.*",
    "nvidia-cuda-profiler-api==13.*",
]
PYCUDA = "pycuda==2026.1"
# cupy_on_cpu/ depends on the internals of this version.
CUPY = ["cupy-cuda13x==14.2.0", "cuda-pathfinder==1.*"]
ALICE_UID = 42001
# Those of the README's command.
EXTRAS = "pycuda,html"
RIVAL = "safe-gpu==2.0.0"
# The commit of each release whose stored data today's code must open.
RELEASES = {
    "0.1.0": "9706756b55b229e02379d37ea5524550eb380087",
    "0.2.0": "d13f3a45c1f4ff9caa6d962b8ebd405d93757bde",
}
LATEST_RELEASE = list(RELEASES)[-1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


class Unavailable(Exception):
    """The lab cannot run here. The message gives the remedy."""


def run(*command, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    if done.returncode:
        raise Unavailable(f"`{' '.join(done.args)}` failed:\n{done.stdout[-3000:]}{done.stderr}")
    return done.stdout


def check_prerequisites():
    for program, package in [("gcc", "gcc"), ("g++", "g++"), ("unshare", "util-linux")]:
        if not shutil.which(program):
            raise Unavailable(f"{program} is missing: sudo apt-get install {package}")
    if not shutil.which("apt-get"):
        raise Unavailable("it takes its schedulers from apt: use Debian or Ubuntu")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Unavailable("Python's headers are missing: sudo apt-get install python3-dev")


def check_namespaces():
    user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    trial = ["unshare", *user, "--mount", "--net", "--pid", "--fork", "--mount-proc", "true"]
    done = subprocess.run(trial, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(
            f"private namespaces are refused ({done.stderr.strip()}). Run as root, give a "
            "container --privileged, or on Ubuntu 24.04 allow user namespaces: "
            "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
        )


def step(name, description, inputs, make):
    """The folder .cache/NAME, filled afresh by `make` if `inputs` have changed."""
    folder, stamp = CACHE / name, CACHE / f"{name}.stamp"
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not (folder.is_dir() and stamp.exists() and stamp.read_text() == digest):
        print(f"lab: {description}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        make(folder)
        stamp.write_text(digest)
    return folder


def contents(*paths):
    files = [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
    return [(f.name, f.stat().st_mode, f.read_bytes()) for f in files if f.suffix != ".pyc"]


def private_apt(folder, *options):
    """Returns an apt-get with lists and a cache of its own, which installs nothing."""
    for part in ("lists/partial", "cache/archives/partial"):
        (folder / part).mkdir(parents=True)
    private = [
        f"-oDir::State::lists={folder}/lists",
        f"-oDir::State::extended_states={folder}/extended_states",
        f"-oDir::Cache={folder}/cache",
        "-oDebug::NoLocking=1",
    ]
    apt = functools.partial(run, "apt-get", *private, *options)
    apt("update")
    return apt


def libraries_for(apt, packages):
    """Returns the libraries that apt would install along with the packages."""
    plan = apt("-s", "install", "--no-install-recommends", *packages)
    return re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE)


def unpack(apt, packages, tree):
    with tempfile.TemporaryDirectory(dir=tree) as downloads:
        apt("download", *packages, cwd=downloads)
        for package in Path(downloads).iterdir():
            run("dpkg", "--extract", package, tree)
    for name in ("bin", "sbin", "lib"):
        if (tree / name).is_dir():
            run("cp", "-a", f"{tree / name}/.", tree / "usr" / name)
    # The packages' own set-up scripts would have made these links.
    for daemon in (tree / "usr/sbin").glob("*-wlm"):
        daemon.with_name(daemon.name.removesuffix("-wlm")).symlink_to(daemon.name)


def unpack_debian_packages(tree):
    apt = private_apt(tree / "apt")
    unpack(apt, [*DEBIAN_PACKAGES, *libraries_for(apt, DEBIAN_PACKAGES)], tree)
    shutil.rmtree(tree / "apt")
    (tree / "usr/bin/mpirun").symlink_to("mpirun.openmpi")
    # Hooks and jobs find the driver where they would find a real one, with no variable set.
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        link = tree / "usr/lib" / sysconfig.get_config_var("MULTIARCH") / library
        link.symlink_to(f"/run/lab/node/lib/{library}")


def unpack_promtool(folder):
    apt = private_apt(folder / "apt")
    # Newer releases of Debian have it in a package of its own.
    plan = apt("-s", "install", "--no-install-recommends", "prometheus")
    unpack(apt, ["promtool" if "Inst promtool " in plan else "prometheus"], folder / "apt")
    (folder / "apt/usr/bin/promtool").rename(folder / "promtool")
    shutil.rmtree(folder / "apt")


def download_headers(root):
    run(*PIP, "install", "--no-deps", "--target", root / "wheels", *HEADER_PACKAGES)
    (root / "wheels/nvidia/cu13/include").rename(root / "include")
    shutil.rmtree(root / "wheels")


def compile_driver(folder):
    include, source = f"-I{CACHE}/headers/include", RIG / "simulated"
    # pycuda binds every function that it knows when it is imported.
    headers = "#include <cuda.h>\n#include <cudaProfiler.h>\n"
    declared = run("gcc", include, "-E", "-xc", "-", input=headers)
    names = sorted(set(re.findall(r"CUresult\s+(cu\w+)\s*\(", declared)))
    stubs = folder / "stubs.c"
    stubs.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 801; }}\n" for n in names))

    def link(output, soname, *arguments):
        shared = ["-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-Bsymbolic,-soname,{soname}"]
        run("gcc", *shared, include, "-o", folder / output, *arguments)

    link("libcuda.so", "libcuda.so.1", source / "cuda.c", stubs)
    link("libnvidia-ml.so", "libnvidia-ml.so.1", source / "nvml.c")
    link("libnvidia-ml-old.so", "libnvidia-ml.so.1", source / "nvml.c", "-DOLD_DRIVER")


def build_pycuda(folder, release=PYCUDA):
    toolkit = CACHE / "headers"
    environment = {**os.environ, "CUDA_ROOT": str(toolkit)}
    run(*PIP, "download", "--no-deps", "--no-binary=pycuda", "-d", folder, release, env=environment)
    (archive,) = folder.glob("*.tar.gz")
    run("tar", "--no-same-owner", "-C", folder, "-xf", archive)
    source = folder / archive.name.removesuffix(".tar.gz")
    (source / "siteconf.py").write_text(
        f"CUDA_ROOT = {str(toolkit)!r}\n"
        "CUDA_ENABLE_CURAND = False\n"
        f"CUDADRV_LIB_DIR = [{str(CACHE / 'driver')!r}]\n"
        "CXXFLAGS = ['-O0', '-g0']\n"
    )
    run(*PIP, "wheel", "--no-deps", "-w", folder, source, env=environment)
    archive.unlink()
    shutil.rmtree(source)


def download_cupy(folder):
    run(*PIP, "install", "--no-deps", "--target", folder, *CUPY)


def put_cupy_on_cpu(folder, source=CACHE / "cupy-download"):
    """Makes FOLDER/packages, with a CuPy that runs on the CPU, and FOLDER/kernels, its cache."""
    packages = folder / "packages"
    shutil.copytree(source, packages, copy_function=os.link)
    shutil.copytree(RIG / "cupy_on_cpu", packages / "cupy_on_cpu")
    start = packages / "cupy/__init__.py"
    future = "from __future__ import annotations\n"
    hook = "import cupy_on_cpu; cupy_on_cpu.{}_import()\n".format
    text = start.read_text().replace(future, future + hook("before")) + hook("after")
    start.unlink()  # It is a link to the download.
    start.write_text(text)
    precompile = "from cupy_on_cpu import kernels; kernels.precompile_prelude()"
    run(sys.executable, "-c", precompile, cwd=packages)
    (folder / "kernels").mkdir()
    if os.geteuid() == 0:
        os.chown(folder / "kernels", ALICE_UID, -1)  # Her jobs compile kernels too.


def build_wheel(folder, source=CHECKOUT):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=source)


def make_environment(environment):
    """Makes an empty environment for the lab's cluster, and returns its interpreter."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # Nothing is at that path until a test calls machine.install_cupy().
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "lab-cupy.pth").write_text("/run/lab/cupy\n")
    (packages / "nvidia").symlink_to("/run/lab/cupy/nvidia")  # CuPy seeks its libraries only here.
    return environment / "bin/python"


def install_dependencies(environment):
    (wheel,), (pycuda,) = (CACHE / "wheel").glob("*.whl"), (CACHE / "pycuda").glob("*.whl")
    python = make_environment(environment)
    run(*PIP, "--python", python, "install", pycuda, f"{wheel}[{EXTRAS}]", RIVAL)


def install_wheel(environment, wheel_folder):
    (wheel,) = wheel_folder.glob("*.whl")
    python = environment / "bin/python"
    run(*PIP, "--python", python, "install", "--force-reinstall", "--no-deps", wheel)
    relocate_commands(environment, "/run/lab/env")


def relocate_commands(environment, mount_point):
    """Corrects the path that pip wrote into the commands: the lab mounts them elsewhere."""
    for command in (environment / "bin/gpuclaim", environment / "bin/gpuclaim-sensor"):
        command.write_text(command.read_text().replace(str(environment), mount_point))


def has_commit(commit):
    lookup = ["git", "-C", CHECKOUT, "cat-file", "-e", f"{commit}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(lookup, capture_output=True).returncode == 0


def install_release(version, environment):
    """Builds a release's wheel from the git history, and installs it with its own dependencies."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        run("git", "-C", CHECKOUT, "archive", "-o", source / "source.tar", RELEASES[version])
        run("tar", "--no-same-owner", "-C", source, "-xf", source / "source.tar")
        build_wheel(source / "dist", source)
        (wheel,) = source.glob("dist/*.whl")
        run(*PIP, "--python", make_environment(environment), "install", wheel)
    relocate_commands(environment, f"/run/lab/{environment.name}")


def build_releases(python):
    for version, commit in RELEASES.items():
        name = f"release-{version}"
        if has_commit(commit):
            install = functools.partial(install_release, version)
            step(name, f"installing release {version}", (commit, python, str(CACHE)), install)
        else:
            shutil.rmtree(CACHE / name, ignore_errors=True)
            print(f"lab: no release {version}: git cannot find {commit[:7]}", file=sys.stderr)


def shipped_files():
    return contents(CHECKOUT / "gpuclaim", CHECKOUT / "hooks", CHECKOUT / "templates")


def debian_tree():
    release = Path("/etc/os-release").read_text()
    return step(
        "tree", "unpacking Debian's packages", (DEBIAN_PACKAGES, release), unpack_debian_packages
    )


def build_all():
    check_prerequisites()
    check_namespaces()
    debian_tree()
    step("promtool", "unpacking promtool", (), unpack_promtool)
    python = (sys.version, sys.base_prefix)
    step("headers", "downloading the CUDA and NVML headers", HEADER_PACKAGES, download_headers)
    step("driver", "compiling the simulated driver", contents(RIG / "simulated"), compile_driver)
    step("pycuda", "building pycuda (once, a few minutes)", (PYCUDA, python), build_pycuda)
    step("cupy-download", "downloading CuPy", (CUPY, python), download_cupy)
    shim = (CUPY, python, contents(RIG / "cupy_on_cpu"), str(CACHE))
    step("cupy", "putting CuPy's kernels on the CPU", shim, put_cupy_on_cpu)
    project = contents(CHECKOUT / "pyproject.toml")
    source = shipped_files()
    step("wheel", "building gpuclaim's wheel", (project, source), build_wheel)
    needs = (project, python, PYCUDA, EXTRAS, RIVAL, str(CACHE))
    step("env", "making the cluster's environment", needs, install_dependencies)
    step(
        "installed",
        "installing the wheel there",
        (needs, source),
        lambda _: install_wheel(CACHE / "env", CACHE / "wheel"),
    )
    build_releases(python)


def main():
    os.umask(0o022)  # The lab's users must be able to read all of it.
    CACHE.mkdir(exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            debian_tree() if sys.argv[1:] == ["tools"] else build_all()
        except Unavailable as problem:
            sys.exit(f"The lab cannot run: {problem}")


if __name__ == "__main__":
    main()
