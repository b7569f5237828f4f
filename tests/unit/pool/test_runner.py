import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpuclaim
from gpuclaim.base.errors import RequestError
from gpuclaim.pool import ThreadPool
from gpuclaim.workloads import parse_workload
from gpuclaim.workloads.__main__ import main
from tests.unit.pool.strict_cupy import Pointer, strict_cupy

MINE = """
from gpuclaim.base.errors import RequestError

def show(pool, args):
    print(pool.xp.__name__, pool.workers, args)

def give(pool, args):
    return eval(args[0])

def fail(pool, args):
    raise RequestError("my own")
"""
ON_CPUS = ["--array-module", "numpy"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "needy.py").write_text("import absent_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "cupy", strict_cupy(2))
    monkeypatch.delenv("GPUCLAIM_UUIDS", raising=False)
    yield
    sys.modules.pop("mine", None)


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(gpuclaim.__file__).parents[1])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_a_module_in_the_working_folder_gets_its_arguments_unchanged():
    args = ["a b", "--", "--gpus", ""]
    done = python("-m", "gpuclaim.workloads", "--gpus", "3", *ON_CPUS, "mine:show", "--", *args)
    assert (done.returncode, done.stdout) == (0, f"numpy (0, 1, 2) {args}\n")
    assert "3 CPU workers" in done.stderr


def test_parsing_imports_no_numpy():
    code = "import sys, gpuclaim.workloads as w; print(*w.parse_workload('kmeans'), *sys.modules)"
    module, function, *imported = python("-c", code).stdout.split()
    assert (module, function) == ("gpuclaim.workloads.kmeans", "run")
    assert "numpy" not in imported


@pytest.mark.parametrize("text", ["", "kmean", "a:", ":f", "a:b:c", "a.py:f", "x/a:f", ".a:f"])
def test_bad_names(text):
    with pytest.raises(RequestError, match="MODULE:FUNCTION"):
        parse_workload(text)


def test_the_pool_has_the_visible_gpus(capsys):
    assert main(["--gpus", "2", "mine:show"]) == 0
    assert capsys.readouterr() == ("cupy (0, 1) []\n", "")


@pytest.mark.parametrize(("result", "status"), [("3", 3), ("256", 1), ("True", 0), ("0.5", 0)])
def test_an_int_is_the_exit_status(result, status):
    assert main(["--gpus", "2", "mine:give", "--", result]) == status


@pytest.mark.parametrize(
    ("uuids", "gpus", "status"), [("", 0, 0), ("", 1, 1), ("GPU-a,GPU-b", 2, 0), ("GPU-a", 2, 1)]
)
def test_cpu_workers_check_the_grant(monkeypatch, uuids, gpus, status):
    monkeypatch.setenv("GPUCLAIM_UUIDS", uuids)
    assert main(["--gpus", str(gpus), *ON_CPUS, "mine:show"]) == status


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpus 1 mine:show", "asked for 1 GPU, but CuPy sees 2"),
        ("--gpus 3 mine:show", "asked for 3 GPUs, but CuPy sees 2"),
        ("--gpus 0 mine:show", "--gpus 1 or more"),
        ("--gpus two mine:show", "not a whole number"),
        ("mine:show", "required: --gpus"),
        ("--gpus 2 absent.module:f", "no module absent.module"),
        ("--gpus 2 mine:absent", "no function absent in"),
        ("--gpus 2 kmeans data.npy -k 2", "go after --"),
        ("--gpus 2 kmeans -- data.npy -k 2", "cannot read data.npy"),
        ("--gpus 2 bandwidth -- --size 12", "not a size"),
    ],
)
def test_a_mistake_takes_one_line(capsys, line, message):
    assert main(line.split()) != 0
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said


def test_a_users_own_errors_keep_their_tracebacks():
    with pytest.raises(RequestError, match="my own"):
        main(["--gpus", "2", "mine:fail"])
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        main(["--gpus", "2", "needy:f"])


BANDWIDTH = ["bandwidth", "--", "--size", "4K", "--repeats", "1"]


@pytest.mark.parametrize("module", ["cupy", "numpy"])
def test_bandwidth_verifies_every_collective(capsys, module):
    assert main(["--gpus", "2", "--array-module", module, *BANDWIDTH]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    others = {"map", "submit", "close", "shutdown"}
    collectives = {name for name in vars(ThreadPool) if name[0] != "_"} - others
    assert {row[0]: row[-1] for row in rows} == dict.fromkeys(collectives, "ok")


def test_bandwidth_fails_on_a_link_that_loses_data(capsys, monkeypatch):
    copy = "tests.unit.pool.strict_cupy.Pointer.copy_from_device_async"
    monkeypatch.setattr(copy, lambda *_: None)
    assert main(["--gpus", "2", *BANDWIDTH]) == 1
    printed = capsys.readouterr().out
    assert "direct copies from GPU 0 to GPU 1 are lost" in printed
    assert "WRONG" not in printed


def test_bandwidth_fails_on_a_link_that_goes_bad_after_its_proof(capsys, monkeypatch):
    copy = Pointer.copy_from_device_async

    def copy_only_patterns(pointer, source, size):
        if pointer.array.dtype == "u1":
            copy(pointer, source, size)

    monkeypatch.setattr(Pointer, "copy_from_device_async", copy_only_patterns)
    assert main(["--gpus", "2", *BANDWIDTH]) == 1
    assert "wrong results from gather, all_gather" in capsys.readouterr().out
