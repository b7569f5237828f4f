"""What release 0.2.0 was the first to store opens after an upgrade. That release writes it."""

import json

import pytest

from tests.lab.rig import cgroups, machine
from tests.lab.rig.cell import COMMON, qconf
from tests.lab.rig.kinds import SHARES, varied_node, wait_for_load_value
from tests.lab.rig.machine import WORK, text_of, wait_for
from tests.lab.rig.programs import says
from tests.lab.rig.releases import NEW, assert_kept, install
from tests.lab.rig.sensor import Sensor

pytestmark = pytest.mark.parametrize("old", ["0.2.0"], indirect=True)
NEW_SETTINGS = {
    "ignore_processes": ["sunshine"],
    "confine": True,
    "bind_cpus": True,
    "container_variables": False,
    "shared_gpus": [1],
    "shares_per_gpu": 3,
    "kill_over_share": True,
}
NEW_TABLES = '[model_names]\nv100 = "volta"\n[model_resources]\nvolta = "gpu_v"\n'


def test_its_settings_mean_the_same(old):
    machine.configure(**NEW_SETTINGS)
    machine.CONFIG.write_text(machine.CONFIG.read_text() + NEW_TABLES)
    # A file may still have `container_variables`, which has lost its purpose.
    keys = [*NEW_SETTINGS.keys() - {"container_variables"}, "model_names", "model_resources"]
    (WORK / "slurm.sh.j2").write_text("\n".join(["#!", *(f"{{{{ site.{key} }}}}" for key in keys)]))
    command = ["render", "--scheduler=slurm", "--templates=.", "true"]
    before = old.run(*command).stdout
    assert "gpu_v" in before
    assert NEW.run(*command).stdout == before


def test_an_extended_sweep_with_samples_resumes(old):
    def sweep(release, *options):
        trial = ["sh", "-c", "echo {n} >>started"]
        return release.json("sweep", "--out=runs", "--json", *options, "--", *trial)

    sweep(old, "-p", "n=1,2,3", "--samples=2")
    before = sweep(old, "-p", "n=1,2,3,4", "--extend")
    assert json.loads(text_of(WORK / "runs/sweep.json"))["version"] == 2
    assert_kept(before["trials"], sweep(NEW, "-p", "n=1,2,3,4", "--extend")["trials"])
    assert sorted(text_of(WORK / "started").split()) == ["1", "2", "3", "4"]
    assert_kept(old.json("results", "runs", "--json"), NEW.json("results", "runs", "--json"))


@pytest.mark.root
def test_its_journal_and_hosts_notes_serve_the_sensor_and_the_uninstall(old, bare):
    varied_node()
    machine.configure(**SHARES)
    before = qconf("-sc"), qconf("-sql")
    old.run("install", "sge", "--queue", "all.q", "--queue-per-model")
    assert json.loads(text_of(COMMON / "gpuclaim-install.json"))["version"] == 2
    wait_for_load_value("gpu_free_a100")
    sensors = [Sensor(release.bin) for release in (old, NEW)]
    for sensor in sensors:
        sensor.comes_to_report(3, "gpu_share")
    assert sensors[0].values() == sensors[1].values()
    for sensor in sensors:
        sensor.quit()
    bare.uninstall()
    assert (qconf("-sc"), qconf("-sql")) == before
    assert machine.installed_files() == []


@pytest.mark.root
@pytest.mark.cgroups
def test_its_record_of_a_cgroup_leads_to_that_cgroups_removal(site):
    site.configure(confine=True)
    parent = cgroups.ForExecd(2 if cgroups.ForExecd.is_possible(2) else 1)
    try:
        job = site.submit(0, hold=True)
        pid = job.started().pid
        machine.kill(job.shepherd(), pid)
        job.wait_until_gone()
        assert len(parent.children()) == 1
        install(NEW)
        site.submit(0).finish()
        wait_for(lambda: not parent.children(), explain=parent.children)
    finally:
        parent.remove()


@pytest.mark.slow
def test_a_sites_copies_of_the_old_templates_give_the_same_scripts(old):
    (templates,) = old.environment.glob("lib/*/site-packages/gpuclaim/templates")
    program = f"""
        options = dict(
            gpus=2, cpus=4, consumable="slot", name="fit", time="90m", memory="2G",
            array="1-9:2", max_parallel=3, log="my logs/{{job}}.{{task}}", setup=["module load x"],
            templates="{templates}",
        )
        command = ["train", "it's", "$HOME", "two\\\\nlines"]
        batch = dict(options, queue="long", directives=["-A lab"])
        systems = dict(sge=batch, slurm=batch, local=options)
        say({{n: gpuclaim.render(command, scheduler=n, **own) for n, own in systems.items()}})
    """
    before = says(program, python=old.python)
    before["local"] = before["local"].replace(str(old.bin), str(NEW.bin))
    assert says(program) == before


@pytest.mark.root
def test_the_doctor_asks_for_the_install_that_adds_the_capability(old, bare):
    def said_of_models():
        found = json.loads(NEW.run("doctor", "--scheduler=sge", "--json", check=False).stdout)
        models = (each for each in found["findings"] if each["check"] == "models")
        return [each["message"] for each in models if each["level"] != "ok"]

    before = qconf("-sc")
    old.run("install", "sge", "--queue", "all.q", "--queue-per-model")
    assert said_of_models() == ["this host does not offer gpu_capability yet"]
    NEW.run("install", "sge")
    assert said_of_models() == []
    assert machine.run("qselect", "-l", "gpu_capability=8").stdout.split() == ["all.q.a100@node1"]
    NEW.run("uninstall", "sge")
    assert qconf("-sc") == before
