import re
from pathlib import Path

import pytest

from gpuclaim import config
from gpuclaim.admin import node_setup
from gpuclaim.base.errors import ConfigError

TEXT = '# café\nholder = "driver"\nexclude = [3, "gpu-AB12", "3b:00.0"]\nwait = "1m"\n'


def load(tmp_path, content):
    path = tmp_path / "config.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load(str(path))


def test_no_file_means_the_defaults(tmp_path):
    assert config.load(str(tmp_path / "missing")) == config.Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    loaded = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert loaded == config.Config(
        holder="driver", exclude=("3", "GPU-ab12", "0000:3B:00.0"), wait=60
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("max-round = 3", "unknown key 'max-round'; did you mean 'max_rounds'?"),
        ('holder = "pycdua"', "holder: 'pycdua' is not one of"),
        ('device_ids = "uuid"', "did you mean 'uuids'?"),
        ('kill_leftovers = "false"', "kill_leftovers: 'false' is not true or false"),
        ("max_unexplained_memory = 256", "256 is not a size with a unit"),
        ("deadline = 0", "deadline: 0 is not between 3 and 3600 seconds"),
        ("max_rounds = true", "not a whole number"),
        ("complex_default = nan", "not a number from 0"),
        ('complex = "a b"', "not a resource's name"),
        ('exclude = "0,1"', "is not a list"),
        ("exclude = [-1]", "-1 is not a GPU's index"),
        ('exclude = ["3-1"]', "the range 3-1 runs backwards"),
        ('exclude = ["0-99999"]', "not a GPU's index"),
        ('shared_gpus = ["2.0"]', "only a whole GPU can be shared"),
        ("shares_per_gpu = 0", "not a whole number from 1 to 64"),
        ('model_names = { a100 = "big one" }', "'big one' is not a name"),
        ('[model_name]\na100 = "x"', "did you mean 'model_names'?"),
        ('[model_names]\na100 = "x"\npolicy = "pci"', "policy is a setting of its own; move it"),
        ('model_resources = ["a100"]', "is not a table"),
        ('model_resources = { big = "a100|" }', "lacks a name"),
        ('exclude = ["GPU-"]', "not a GPU's index"),
        ('ignore_processes = "sunshine"', "is not a list"),
        ("ignore_processes = [4242]", "4242 is not a program's name"),
        ('ignore_processes = [" "]', "is not a program's name"),
        ("[sge]\nwait = 1", "remove the section [sge]"),
        ("wait = 1\nwait = 2", "line 2"),
        ("# café".encode("latin-1"), "save the file as UTF-8"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="huge"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_mistakes_are_named_with_the_file(tmp_path, content, complaint):
    with pytest.raises(ConfigError, match=re.escape(complaint)) as caught:
        load(tmp_path, content)
    assert str(caught.value).startswith(f"{tmp_path}/config.toml: ")


def test_a_list_of_gpus_takes_ranges(tmp_path):
    loaded = load(tmp_path, 'exclude = ["0-2", "4, 6 - 7", 9, "10.1"]\nshared_gpus = ["3-3"]')
    assert loaded.exclude == ("0", "1", "2", "4", "6", "7", "9", "10.1")
    assert loaded.shared_gpus == ("3",)


def test_a_dangling_link_is_not_taken_for_no_file(tmp_path):
    (tmp_path / "config.toml").symlink_to("unmounted")
    with pytest.raises(ConfigError, match="No such file"):
        config.load(str(tmp_path / "config.toml"))


def test_the_manual_lists_every_key_with_its_default(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \| (`.+?`|unset) \|", manual))
    assert set(rows) == set(config.Config._fields)
    stated = "".join(f"{key} = {v.strip('`')}\n" for key, v in rows.items() if v != "unset")
    assert load(tmp_path, stated) == config.Config()


@pytest.mark.parametrize("content", ["cgroups = true", 'policy = "random"'])
def test_there_is_no_guess_when_nothing_is_close(tmp_path, content):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, content)
    assert "did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'complex = "ngpu"\npolcy = "pci"', {"complex": "ngpu"}),
        (b"[sge]\r\n  complx = ngpu # caf\xe9\r\n", {"complex": "ngpu"}),
        ("Complex: \u201cngpu\u201d".encode("utf-16"), {"complex": "ngpu"}),
        (b'complex = "a"\ncomplx = "b"\n# complex = "c"', {"complex": "a"}),
        (
            b'complex_default = "1"\nslurm-gres = claim',
            {"complex_default": 1, "slurm_gres": "claim"},
        ),
        (b'complex_type = rsmap\nkill_leftovers = true\nslurm_gres = "gpu"', {}),
    ],
)
def test_what_tells_whether_a_job_needs_gpus_is_saved_from_a_faulty_file(
    tmp_path, content, expected
):
    with pytest.raises(ConfigError):
        load(tmp_path, content)
    assert config.load_partial(str(tmp_path / "config.toml")) == config.Config(**expected)


@pytest.mark.parametrize(
    ("text", "confines"),
    [
        ("confine = true\npolcy = 1\n", True),
        ("confine = yes\n", True),
        ("confine = False\n", False),
        ("# confine = true\nconfig = 1\nconfirm = true\n", None),
    ],
)
def test_a_faulty_file_confines_jobs_only_if_it_says_so(tmp_path, text, confines):
    (tmp_path / "config.toml").write_text(text)
    assert config.load_partial(str(tmp_path / "config.toml")).confine == confines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_installers_line_comes_and_goes_without_a_loss(tmp_path, monkeypatch, encoding):
    own = '# Café\r\nwait = 7\r\n[model_names]\r\nv100 = "volta"'
    (tmp_path / "real").write_bytes(own.encode(encoding))
    (path := tmp_path / "link").symlink_to("real")
    monkeypatch.setattr(config, "PATH", str(path))
    monkeypatch.setattr(node_setup, "SCRIPTS_FOLDER", str(tmp_path / "hooks"))
    before = config.load(str(path))
    for name in ("ngpus", "cards"):
        node_setup.apply(node_setup.NodeChanges(settings={"complex": f'"{name}"'}))
        assert config.load(str(path)) == before._replace(complex=name)
    node_setup.apply(node_setup.NodeChanges(settings={"complex": None}))
    assert (tmp_path / "real").read_text().splitlines() == own.splitlines()
