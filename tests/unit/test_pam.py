import pytest

from gpuclaim.admin import pam
from gpuclaim.base.errors import StateError

SYSTEMD, UNIX = "-session optional pam_systemd.so", "session required pam_unix.so"
ENV, USERS_ENV = "session required pam_env.so", "session required pam_env.so user_readenv=1"
HOOK = pam.LINE


@pytest.fixture
def included(tmp_path):
    def write(*lines):
        (path := tmp_path / f"part{len(list(tmp_path.iterdir()))}").write_text("\n".join(lines))
        return path

    return write


@pytest.mark.parametrize(
    "wanted",
    [
        [UNIX, SYSTEMD, HOOK, ENV, USERS_ENV, ""],
        [UNIX, HOOK, USERS_ENV, "password required pam_unix.so"],
        ["auth required pam_env.so", ENV, SYSTEMD, UNIX, HOOK, ""],
        [f"# {USERS_ENV} caf\udce9", UNIX, HOOK],
        [SYSTEMD, HOOK, "session required \\\n  pam_env.so user_readenv=1", ""],
        ["session [success=1 default=ignore] pam_succeed_if.so", UNIX, HOOK, ENV],
    ],
)
def test_the_hook_comes_after_systemd_and_before_the_users_variables(wanted):
    before = "\n".join(line for line in wanted if line != HOOK)
    assert (after := pam.with_hook(before)) == "\n".join(wanted)
    assert pam.with_hook(after) == after
    assert pam.without_hook(after) == before


def test_a_misplaced_hook_is_moved():
    assert pam.with_hook(f"{USERS_ENV}\n{HOOK}\n") == f"{HOOK}\n{USERS_ENV}\n"


@pytest.mark.parametrize("form", ["@include {}", "session include {}", "session substack {}"])
def test_included_files_count(included, form):
    systemd, env = (form.format(included(UNIX, line)) for line in (SYSTEMD, USERS_ENV))
    assert pam.with_hook(f"{ENV}\n{systemd}\n{env}") == f"{ENV}\n{systemd}\n{HOOK}\n{env}"


def test_a_file_that_includes_itself_ends(included):
    (path := included()).write_text(f"@include {path}")
    assert pam.with_hook(f"@include {path}\n").endswith(f"{HOOK}\n")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([USERS_ENV, SYSTEMD], "pam_environment"),
        ([UNIX, ENV, "auth required pam_env.so user_readenv=1"], "pam_environment"),
        (["session [success=1 default=ignore] pam_succeed_if.so", ENV], "would skip"),
    ],
)
def test_a_file_with_no_safe_place_is_refused(lines, cause):
    with pytest.raises(StateError, match=cause):
        pam.with_hook("\n".join(lines))
