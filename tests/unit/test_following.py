"""Following a job's logs gives whole lines and whole characters."""

from gpuclaim.jobs.waiting import BLOCK, Follower


def follower_of(pattern):
    return Follower(pattern, Follower.ends_of_logs(pattern))


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def read(follower, last=False):
    return "".join(follower.read("7", last))


def test_a_large_burst_splits_no_character_and_splices_no_lines(tmp_path):
    follower, burst = follower_of(f"{tmp_path}/{{job}}.{{task}}.log"), "line\n" * 2000
    append(tmp_path / "7.1.log", f"{burst}café".encode()[:-1])
    append(tmp_path / "7.2.log", b"second\n")
    assert read(follower) == f"{burst}second\n"
    append(tmp_path / "7.1.log", "é\n".encode()[1:])
    assert read(follower) == "café\n"


def test_a_line_with_no_end_is_held_back_only_so_far(tmp_path):
    follower = follower_of(f"{tmp_path}/{{job}}.log")
    append(tmp_path / "7.log", b"." * (BLOCK - 1))
    assert read(follower) == ""
    append(tmp_path / "7.log", ".é".encode()[:-1])
    assert read(follower) == "." * BLOCK
    append(tmp_path / "7.log", "é".encode()[1:])
    assert read(follower, last=True) == "é"


def test_an_earlier_jobs_output_is_left_out(tmp_path):
    append(tmp_path / "shared.log", b"old\n")
    follower = follower_of(f"{tmp_path}/shared.log")
    append(tmp_path / "shared.log", b"new\n")
    assert read(follower) == "new\n"


def test_a_flood_comes_in_bounded_blocks_of_whole_lines(tmp_path):
    follower, flood = follower_of(f"{tmp_path}/{{job}}.log"), f"{'é' * 5000}\n" * 500
    append(tmp_path / "7.log", flood.encode())
    blocks = list(follower.read("7"))
    assert "".join(blocks) == flood
    assert all(block.endswith("\n") and len(block.encode()) <= BLOCK for block in blocks)


def test_tasks_last_lines_are_kept_apart(tmp_path):
    follower = follower_of(f"{tmp_path}/{{job}}.{{task}}.log")
    append(tmp_path / "7.1.log", b"one")
    append(tmp_path / "7.2.log", b"two\n")
    assert read(follower, last=True) == "one\ntwo\n"


def test_a_log_that_the_job_empties_is_read_from_its_start(tmp_path):
    append(tmp_path / "shared.log", b"a long old line\n")
    follower = follower_of(f"{tmp_path}/shared.log")
    (tmp_path / "shared.log").write_text("new\n")
    assert read(follower) == "new\n"
