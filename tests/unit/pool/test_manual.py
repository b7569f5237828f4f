import doctest
import re
import runpy
from pathlib import Path

import numpy as np

from gpuclaim.pool import ThreadPool

MANUAL = Path(__file__).parents[3] / "docs" / "pool.md"


def example(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return code


def test_the_pools_example():
    session = doctest.DocTestParser().get_doctest(example("pycon"), {}, MANUAL.name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(session)
    assert attempted
    assert not failed


def test_the_workloads_example(rig, tmp_path, capsys):
    (tmp_path / "norm.py").write_text(example("python"))
    np.save(tmp_path / "data.npy", [3.0, 0, 4])
    workload = runpy.run_path(str(tmp_path / "norm.py"))["main"]
    workload(rig.widest_pool(), [str(tmp_path / "data.npy")])
    assert capsys.readouterr().out == "5.0\n"


def test_every_public_name_is_documented():
    names = [name for name in dir(ThreadPool(1, xp=np)) if not name.startswith("_")]
    assert [name for name in names if f"`{name}" not in MANUAL.read_text()] == []
