"""Programs written for an earlier release keep working: that release runs beside today's code."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.rig import machine
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import ALICE, BOB, WORK, run
from tests.lab.rig.programs import claimant, holding, says, wait_until_queued
from tests.lab.rig.releases import NEW, install, on
from tests.lab.rig.runs import Workload
from tests.promises.compare import (
    DESCRIBE,
    assert_kept,
    parse_surface,
    record_of,
    surface_breaks,
)

pytestmark = pytest.mark.slow


def test_the_record_is_what_the_release_gives(old):
    assert run(old.python, DESCRIBE).stdout == record_of(old.version).read_text()


def test_the_installed_wheel_keeps_the_recorded_surface(old):
    recorded, today = record_of(old.version).read_text(), run(NEW.python, DESCRIBE).stdout
    breaks = surface_breaks(parse_surface(recorded), parse_surface(today))
    assert not breaks, "\n".join(breaks)


def test_a_program_gets_the_same_answers(old):
    program = """
        from gpuclaim import placement, sweep
        from gpuclaim.compat import gpu_allocator, safe_gpu

        answers = {"order": placement.plan(2).order, "used": gpu_allocator.get_memory_usage()}
        filters = dict(min_memory="20G", model="a100", include=[2, 3], exclude=[2], policy="pci")
        outcome = sweep.run(["true"], {"n": [1]}, out=sys.argv[0] + ".runs", **filters)
        answers["sweep"] = [outcome.record(name)["gpus"] for name in outcome.statuses]
        job = gpuclaim.submit(["sh", "-c", "exit 3"], scheduler="local", gpus=0, log="x", wait=True)
        answers["job"] = [job.scheduler, job.log, job.status]
        with gpuclaim.claim(1, wait="1m", placeholder=str, **filters) as claim:
            answers["claim"] = [claim.indices, claim.uuids, claim.placeholders]
        safe_gpu.claim_gpus(2, str)
        owner = safe_gpu.gpu_owner
        answers["owner"] = [owner.devices_taken, owner.placeholders, owner.logger.name]
        answers["free"] = [safe_gpu.get_free_gpus(), gpu_allocator.get_free_gpus()]
        say(answers)
    """
    assert_kept(says(program, python=old.python), says(program))


def test_status_of_other_hosts(old):
    start_ssh()
    holding()
    command = ["status", "--hosts", "node1,down", "--json"]
    before = old.json(*command)
    assert [len(host["gpus"]) for host in before["hosts"]] == [4, 0]
    assert_kept(before, NEW.json(*command), varying=["age_seconds", "reason", "error"])


def test_check(old):
    start_ssh()
    command = ["check", "node1:0,2", "--min-memory", "20G", "--json"]
    before = old.json(*command)
    assert [rank["index"] for rank in before["ranks"]] == [2]
    assert_kept(before, NEW.json(*command), varying=["shortfalls"])


@on("sge", "slurm")
def test_doctor(old, site, driver):
    def examine(release):
        result = release.json("doctor", "--scheduler", site.scheduler, "--json", user=None)
        return {"ok": result["ok"], **{finding["check"]: finding for finding in result["findings"]}}

    driver.change(1, ecc_errors=1)
    machine.remove(machine.LAUNCHERS)  # Neither release is to find its own copies there.
    before = examine(old)
    assert before["gpus"]["level"] == "fault"
    install(NEW)
    assert_kept(before, examine(NEW), varying=["message", "remedy"])


def test_inspecting_a_node(old):
    before, today = (release.json("install", "node", "--inspect") for release in (old, NEW))
    assert set(before.pop("missing")) <= set(today["missing"])
    assert before["gpus"] == 4
    assert_kept(before, today, varying=["bin", "writable"])


def test_sweep(old):
    def outcome(release):
        machine.remove(WORK / "runs")
        options = ["--out", "runs", "--json", "--include", "1", "-p", "code:c=0,3"]
        return release.json("sweep", *options, "--", "sh", "-c", "exit {code}")

    before = outcome(old)
    assert before["counts"] == {"succeeded": 1, "failed": 1}
    assert_kept(before, outcome(NEW), varying=["started", "duration_seconds"])


def test_a_sweeps_dry_run(old):
    grid = ["-p", "dim_z:z=5,10", "-p", "h=[1,2],[3]", "-p", "data=a b", "--repeats", "2"]
    command = ["sweep", "--dry-run", "--json", *grid, "--", "train", "{name}", "--r={repeat}"]
    before = old.json(*command)
    assert len(before["trials"]) == 8
    assert_kept(before, NEW.json(*command))


def test_metrics(old):
    def samples(release):
        text = release.run("status", "--prometheus").stdout
        return {
            f"{family.type} {name} {sorted(labels.items())}": None if "seconds" in name else value
            for family in text_string_to_metric_families(text)
            for name, labels, value, *_ in family.samples
        }

    holding(prefix=[NEW.command, "run", "--"])
    wait_until_queued(claimant("4, wait=True", user=BOB).pid)
    machine.wait_for(lambda: len(machine.status()[0]["processes"]) == 2)
    machine.wait_for(lambda: machine.status()[0]["idle_seconds"] is not None)
    before = samples(old)
    assert before["gauge gpuclaim_queue_length []"] == 1
    assert_kept(before, samples(NEW))


def assert_same_variables(before, today):
    ours = {name: before[name] for name in before if name.startswith(("CUDA_", "GPUCLAIM_"))}
    assert "GPUCLAIM_UUIDS" in ours
    assert_kept(ours, today, varying=["GPUCLAIM_CLAIM"])


@on("sge", "slurm", "count-only")
def test_a_jobs_variables(site):
    before = site.submit(2).finish().environment
    install(NEW)
    assert_same_variables(before, site.submit(2).finish().environment)


@pytest.mark.parametrize("command", ["run -n 2", "sweep --out runs --gpus-per-trial 2 -p n=1"])
def test_a_commands_variables(old, command):
    def variables(release):
        machine.remove(WORK / "runs")
        workload = Workload()
        release.run(*command.split(), "--include", "3,1", "--", *workload.command, user=ALICE)
        return workload.started().environment

    assert_same_variables(variables(old), variables(NEW))


def test_a_claims_variables(old):
    program = "with gpuclaim.claim(2, include=[3, 1]): say(dict(os.environ))"
    assert_same_variables(says(program, python=old.python), says(program))


def test_a_sites_copies_of_the_old_templates_give_the_same_scripts(old):
    (templates,) = old.environment.glob("lib/*/site-packages/gpuclaim/templates")
    program = f"""
        options = dict(
            gpus=2, cpus=4, consumable="slot", name="fit", queue="long", time="90m", memory="2G",
            array="1-9:2", max_parallel=3, log="my logs/{{job}}.{{task}}", setup=["module load x"],
            directives=["-A lab"], templates="{templates}",
        )
        command = ["train", "it's", "$HOME", "two\\\\nlines"]
        systems = ["sge", "slurm", "local"]
        say({{name: gpuclaim.render(command, scheduler=name, **options) for name in systems}})
    """
    before = says(program, python=old.python)
    before["local"] = before["local"].replace(str(old.bin), str(NEW.bin))
    assert says(program) == before
