"""Following a job's logs gives whole lines and whole characters."""

from gpuclaim.jobs.following import Follower


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def test_a_large_burst_splits_no_character_and_splices_no_lines(tmp_path):
    follower, burst = Follower(f"{tmp_path}/{{job}}.{{task}}.log"), "line\n" * 2000
    append(tmp_path / "7.1.log", f"{burst}café".encode()[:-1])
    append(tmp_path / "7.2.log", b"second\n")
    assert follower.read("7") == f"{burst}second\n"
    append(tmp_path / "7.1.log", "é\n".encode()[1:])
    assert follower.read("7") == "café\n"


def test_a_line_with_no_end_is_held_back_only_so_far(tmp_path):
    follower = Follower(f"{tmp_path}/{{job}}.log")
    append(tmp_path / "7.log", b"." * 4095)
    assert follower.read("7") == ""
    append(tmp_path / "7.log", ".é".encode()[:-1])
    assert follower.read("7") == "." * 4096
    append(tmp_path / "7.log", "é".encode()[1:])
    assert follower.read("7", last=True) == "é"


def test_an_earlier_jobs_output_is_left_out(tmp_path):
    append(tmp_path / "shared.log", b"old\n")
    follower = Follower(f"{tmp_path}/shared.log")
    append(tmp_path / "shared.log", b"new\n")
    assert follower.read("7") == "new\n"
