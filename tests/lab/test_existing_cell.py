"""The installer and the doctor, on a cell with queues, groups and consumables of its own."""

import contextlib
import json
import re

import pytest

from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.gpu_complex import why_reserved
from tests.lab.rig import machine
from tests.lab.rig.cell import COMMON, configuration, edited, load, qconf, set_configuration
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.kinds import install
from tests.lab.rig.machine import ALICE, CONFIG, WORK, configure, run, text_of

pytestmark = pytest.mark.root
UNINSTALL = ("gpuclaim", "uninstall", "sge", "--queue", "all.q")


@pytest.fixture
def node2(bare):
    start_ssh()
    return bare.add_node2()


@contextlib.contextmanager
def added(kind, name, text):
    """An object of qconf's, such as a queue (q) or a host group (hgrp), for the block's length."""
    load(f"-A{kind}", text)
    try:
        yield
    finally:
        qconf(f"-d{kind}", name)


def add_complex(row, capacity=None):
    load("-Mc", f"{qconf('-sc')}{row}\n")
    if capacity:
        qconf("-mattr", "exechost", "complex_values", f"{row.split()[0]}={capacity}", "node1")


def refusal(*options, **settings):
    """What the install says as it fails. A dry run must fail too, and neither may change it."""
    before = qconf("-sc") + qconf("-sq", "all.q")
    dry, real = (install(*options, *more, check=False, **settings) for more in (["--dry-run"], []))
    assert (dry.returncode, real.returncode) == (1, 1), dry.stdout + real.stdout
    assert qconf("-sc") + qconf("-sq", "all.q") == before
    return real.stderr


def amiss(**options):
    said = run("gpuclaim", "doctor", "--scheduler", "sge", "--json", check=False, **options)
    findings = json.loads(said.stdout or pytest.fail(said.stderr))["findings"]
    return [f"{each['level']}: {each['message']}" for each in findings if each["level"] != "ok"]


@pytest.mark.slow
def test_a_host_group_picks_hosts_and_keeps_its_own_hook(bare, node2):
    own = machine.script(f"touch {WORK}/ran")
    with added("hgrp", "@new", "group_name @new\nhostlist node2\n"):
        bare.set_queue(prolog=f"NONE,[@new={own}]")
        try:
            assert "has no hosts in @old" in refusal("--hosts", "@old")
            install("--hosts", "@new")
            assert "gpuclaim" not in configuration("node1")
            assert len(bare.submit("-l", "gpu=1").finish().bus_ids) == 1
            assert (WORK / "ran").exists()
            install()
            bare.uninstall("--hosts", "@new")
            assert "gpuclaim" not in configuration("node2")
            assert bare.submit("-l", "gpu=1").finish().host == "node1"
        finally:
            bare.set_queue(prolog="NONE")


@pytest.mark.parametrize("lack", ["library", "module", "gpuclaim"])
@pytest.mark.variants
def test_a_node_without_gpus_is_left_out(node2, lack):
    node2.driver.unload() if lack == "module" else node2.driver.uninstall()
    bare_node = 'case $* in *"gpuclaim install"*) exit 127;; esac; exec "$@"'
    env = machine.wrapped("ssh", bare_node) if lack == "gpuclaim" else {}
    planned = install("--dry-run", env=env).stdout
    assert "node2: left out, since it has no GPU\n" in planned
    assert not re.search("node2: .* -> ", planned)


def test_a_gpu_node_with_no_driver_is_not_taken_for_a_cpu_node(bare, driver):
    driver.uninstall()
    (card := WORK / "bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (card / "modalias").write_text("pci:v000010DEd000020B0sv000010DEsd0000134Fbc03sc02i00\n")
    with machine.mounted("--bind", WORK / "bus", "/sys/bus"):
        assert "on node1, libnvidia-ml.so.1 is missing" in refusal()
        assert "install the NVIDIA driver" in run("gpuclaim", "status", check=False).stderr


@pytest.mark.parametrize(
    "row",
    ["cards gpu INT <= YES YES 0 0", "ngpus ng INT <= YES JOB 0 0", "acc acc INT <= YES JOB 0 0"],
)
@pytest.mark.variants
def test_the_sites_own_consumable_is_noticed(bare, row):
    add_complex(row, capacity=4)
    assert f"--complex {row.split()[0]}" in refusal()


def test_a_consumable_for_something_else_is_no_obstacle(bare):
    add_complex("matlab ml INT <= YES JOB 0 0", capacity=2)
    add_complex("gpu_ram gpu_mem MEMORY <= YES YES 0 0", capacity="64G")
    planned = install("--dry-run").stdout
    assert "complex gpu_mem:" not in planned
    assert "the complex gpu_mem is the site's own" in planned
    assert "cannot ask for a number of GPUs" in refusal("--complex", "gpu_ram")


def test_the_sites_own_consumable_is_adopted_and_given_back(bare, driver):
    add_complex("cards gpu INT <= YES YES 1 0", capacity=4)
    configure(complex="ngpus")
    assert "correct that line" in refusal("--complex", "cards")
    CONFIG.write_text(own := '# Ours\n[model_names]\nv100 = "volta"\n')
    install("--complex", "cards")
    assert "Nothing to change" in install().stdout
    assert amiss() == []
    assert driver.indices(bare.submit("-l", "gpu=2").finish().bus_ids) == [0, 1]
    assert driver.indices(bare.submit().finish().bus_ids) == [0]
    bare.uninstall()
    assert text_of(CONFIG) == own
    assert "cards=4" in qconf("-se", "node1")


def test_a_second_complex_beside_the_one_in_use_is_a_hazard(cell):
    assert "the hosts offer gpu too" in refusal("--complex", "cards")
    assert "a meaning of its own" in refusal("--complex", "none")
    assert "is not a resource's name" in refusal("--complex", "a b")
    configure(complex="cards")
    assert any("jobs can ask for gpu here" in each for each in amiss())


def test_a_built_in_resource_cannot_count_gpus(bare):
    before = machine.installed_files(), qconf("-se", "node1").partition("load_values")[0]
    assert "--complex: slots is built into Grid Engine" in refusal("--complex", "slots", "--force")
    assert "mf stands for mem_free, which is built into" in refusal("--complex", "mf")
    assert "gpuclaim gives gpu_mem a meaning of its own" in refusal("--complex", "gpu_mem")
    assert (machine.installed_files(), qconf("-se", "node1").partition("load_values")[0]) == before
    configure(complex="slots")
    assert f"complex in {CONFIG}: slots is built into" in refusal()
    assert any(each.startswith("fault: slots is built into") for each in amiss())


def test_every_resource_of_a_stock_cell_is_known_as_built_in(bare):
    cell = Cell()
    names = {name for entry in cell.complexes.values() for name in (entry.name, entry.shortcut)}
    assert {"slots", "h_rt", "vf"} <= names
    assert {name for name in names if not why_reserved(name, cell)} <= {"gpu"}


def with_rsmap(ids):
    """Grid Engine 8.1.9 has no RSMAP, so its qconf is made to show one."""
    answers = f"""case $2 in
        -sc) "$@" | sed 's/^gpu .*/gpu gpu RSMAP <= YES HOST NONE 0/';;
        -se) "$@" | sed 's/gpu=4/gpu=4({ids})/';;
        *) exec "$@";; esac"""
    return machine.wrapped("qconf", answers)


@pytest.mark.parametrize(("ids", "kind"), [("0-3", "rsmap"), ("0 0 1 1", "shared-rsmap")])
@pytest.mark.variants
def test_an_rsmap_is_recognised_and_not_overwritten(cell, ids, kind):
    planned = install("--dry-run", env=with_rsmap(ids)).stdout
    assert f'complex_type in {CONFIG}: (unset) -> "{kind}"' in planned
    assert not re.search("capacity of gpu:|complex gpu:|load_sensor", planned)


def test_the_doctor_checks_an_rsmaps_ids(cell):
    configure(complex_type="rsmap")
    assert "fault: the RSMAP's id 4 names no GPU here" in amiss(env=with_rsmap("1 2 4"))


def test_a_dry_run_fails_for_want_of_rights(bare):
    said = refusal(user=ALICE)
    assert "alice is no manager" in said
    assert "on node1, you cannot write to /etc" in said
    assert run("gpuclaim", "install", "node", "--dry-run", user=ALICE, check=False).returncode == 1


@pytest.mark.slow
def test_the_uninstall_names_all_that_still_uses_the_complex(bare):
    install()
    (COMMON / "sge_request").write_text("# -l gpu=1\n-l h_rt=60 -N gpu\n")
    assert "Dry run" in run(*UNINSTALL, "--dry-run").stdout
    (COMMON / "sge_request").write_text("-cwd -l h_rt=60,gpu=0\n")
    assert "the default request" in run(*UNINSTALL, "--dry-run", check=False).stderr
    (COMMON / "sge_request").unlink()
    waiting = bare.submit("-h", "-l", "gpu=1")
    bare.set_queue(complex_values="NONE,[node1=gpu=2]")
    with added("rqs", "fair", "{\nname fair\nenabled TRUE\nlimit users {*} to gpu=2\n}\n"):
        for options in (["--dry-run"], []):
            done = run(*UNINSTALL, *options, check=False)
            assert done.returncode == 1
            users = "the queue all.q (`qconf -mq all.q`), the quota fair (`qconf -mrqs fair`)."
            assert f"the complex gpu is still used by {users}" in done.stderr
    bare.set_queue(complex_values="NONE")
    assert f"`qdel` or `qalter` them: {waiting.id}\n" in bare.uninstall()


@pytest.mark.slow
def test_the_doctor_finds_a_host_that_lacks_the_hooks(node2):
    install("--hosts", "node1")
    assert amiss() == ["warning: jobs on node2 get no hooks, so any GPUs there are open to all"]
    node2.driver.uninstall()
    install()
    assert amiss() == []
    qconf("-mattr", "exechost", "complex_values", "gpu=4", "node2")
    assert amiss() == ["fault: jobs on node2 get no hooks, and so see every GPU"]
    qconf("-dattr", "exechost", "complex_values", "gpu=4", "node2")


@pytest.mark.slow
def test_a_shepherd_and_a_sensor_that_the_site_adds_later_are_found_hidden_and_then_chained(bare):
    install()
    stock = "/usr/lib/gridengine/sge_shepherd"
    shepherd = machine.script(f"touch {WORK}/ran; exec {stock} -bg", "/bin/bash")
    sensor = machine.script('while read -r _; do printf "begin\\nend\\n"; done')
    added_later = {"shepherd_cmd": shepherd, "load_sensor": sensor}
    set_configuration("global", edited(configuration(), **added_later))
    assert [each.partition("site's own ")[2] for each in amiss()] == [
        f"shepherd_cmd {shepherd}",
        f"load sensor {sensor}",
    ]
    install()
    assert amiss() == []
    assert len(bare.submit("-l", "gpu=1").finish().bus_ids) == 1
    assert (WORK / "ran").exists()
