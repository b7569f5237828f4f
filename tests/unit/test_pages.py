"""Writing a page, and living with matplotlib. tests/browser checks what the page shows."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.pages.scales import Scale
from gpuclaim.sweep import page
from tests.unit.page_contents import against, sampled

CHECKOUT = Path(__file__).parents[2]
PLAIN = against("1")
WRITE = """
import sys
from gpuclaim.sweep import page
from tests.unit.page_contents import MARKUP, SCRIPTS, everywhere
page.write(sys.argv[1], everywhere(MARKUP + SCRIPTS))
"""


def python(code, *arguments, variables=(), **options):
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT), **dict(variables)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, encoding="utf-8", **options)


def test_a_link_and_its_files_mode_stay(tmp_path):
    target, link = tmp_path / "target.html", tmp_path / "link.html"
    link.symlink_to(target.name)
    page.write(str(link), PLAIN)
    target.chmod(0o640)
    page.write(str(link), PLAIN._replace(title="again"))
    assert link.is_symlink()
    assert "<h1>again</h1>" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o640


def test_standard_output_may_be_a_file_that_is_added_to(tmp_path):
    log = tmp_path / "log"
    log.write_text("before\n")
    with log.open("a") as output:
        python(WRITE, "/dev/stdout", stdout=output, check=True)
    assert log.read_text().startswith("before\n<!DOCTYPE html>")


def test_a_pipe_gets_the_page():
    reading, writing = os.pipe()
    with open(reading) as reader:
        page.write(f"/dev/fd/{writing}", PLAIN)
        os.close(writing)
        assert reader.read().endswith("</html>\n")


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        (".", RequestError, "names a folder"),
        ("new/", RequestError, "names a folder"),
        ("missing/a.html", StateError, "cannot write missing/a.html: No such file"),
        ("/dev/full", StateError, "No space left"),
    ],
)
def test_a_path_that_cannot_be_written_is_explained(tmp_path, monkeypatch, path, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        page.write(path, PLAIN)
    assert os.listdir() == []


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_write_protected_file_stays(tmp_path):
    (tmp_path / "a.html").touch(0o444)
    with pytest.raises(StateError, match="Permission denied"):
        page.write(str(tmp_path / "a.html"), PLAIN)


def test_a_write_that_fails_leaves_the_old_page(tmp_path):
    page.write(str(tmp_path / "a.html"), PLAIN)
    old = (tmp_path / "a.html").read_text()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = python(WRITE, "a.html", cwd=tmp_path, preexec_fn=limit)
    assert "cannot write a.html: File too large" in done.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == [old]


def test_without_matplotlib_the_error_names_the_extra():
    code = "import sys; sys.modules['matplotlib'] = None\n"
    code += "from gpuclaim.pages import drawing; drawing.check_library()"
    last_line = python(code).stderr.splitlines()[-1]
    assert "RequestError: a page needs matplotlib, which is not installed" in last_line
    assert "pip install '.[html]'" in last_line


def test_only_drawing_imports_matplotlib():
    code = "import sys, gpuclaim.cli, gpuclaim.sweep.page; print('matplotlib' in sys.modules)"
    assert python(code).stdout == "False\n"


def test_the_users_settings_and_home_change_nothing_and_nothing_is_printed(tmp_path):
    expected = python(WRITE, "/dev/stdout", check=True).stdout
    (tmp_path / "matplotlibrc").write_text(
        "text.usetex: True\naxes.facecolor: black\nxtick.labelsize: 30\nfont.family: Missing\n"
        "svg.fonttype: path\nsavefig.bbox: tight\nbackend: TkAgg\nunknown.key: 1\n"
    )
    (tmp_path / "fc-list").write_text("#!/bin/sh\necho 'No writable cache directories' >&2\n")
    (tmp_path / "fc-list").chmod(0o755)
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR"], "/dev/null/home")
    variables = {
        **homes,
        "MPLBACKEND": "unknown",
        "PATH": str(tmp_path),
        "PYTHONWARNINGS": "always",
    }
    done = python(WRITE, "/dev/stdout", variables=variables, cwd=tmp_path)
    assert done.stderr == ""
    assert done.stdout == expected


def test_settings_that_matplotlib_cannot_read_are_explained(tmp_path):
    (tmp_path / "matplotlibrc").write_bytes(b"# \xff\n")
    last_line = python(WRITE, "a.html", cwd=tmp_path).stderr.splitlines()[-1]
    assert "RequestError: matplotlib cannot start" in last_line


def test_plots_stop_growing_with_the_trials(tmp_path):
    page.write(str(tmp_path / "a.html"), sampled(10_000, 2)._replace(rows=[]))
    assert (tmp_path / "a.html").stat().st_size < 2 * 200_000


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.lists(st.floats(allow_nan=False)),
)
@example([5e-324, 1e-323], [])
@example([0.0, 5e-324, 1.0, 1.7e308], [-1.0, float("inf")])
@example([-1.7e308, 1.7e308], [float("-inf"), float("inf")])
@example([1.0, 1.0000000000000002], [])
@example([0.0], [])
def test_any_numbers_lie_in_order_on_a_scale_with_true_ticks(numbers, wishes):
    scale = Scale(numbers, wishes)
    places = [scale.place(number) for number in sorted(numbers)]
    assert places == sorted(places)
    assert 0 <= places[0] <= places[-1] <= 1
    ticks = scale.round_ticks()
    assert 1 <= len(ticks) <= 8
    assert [scale.place(float(label)) for label in ticks.values()] == list(ticks)
