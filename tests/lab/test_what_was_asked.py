"""A job gets what its options say, whatever the site is like, or is refused."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, WORK, run, text_of
from tests.lab.rig.researcher import gpuclaim, listed, submitted

SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]


def output(system, *arguments, **options):
    return submitted(system, "--wait", *arguments, **options).splitlines()[1:]


def test_a_second_gres_keeps_the_gpus(cluster):
    scratch = "Name=gpu File=/dev/nvidia[2,3,0,1]\nName=scratch Count=100 Flags=CountOnly"
    cluster.start(GresTypes="gpu,scratch", gres="gpu:4,scratch:100", gres_conf=scratch)
    show = "echo $CUDA_VISIBLE_DEVICES; squeue -ho %b"
    gpus, asked = output("slurm", "--gpus=2", "--directive=--gres=scratch:10", "sh", "-c", show)
    assert (gpus, "scratch:10" in asked) == ("0,1", True)


@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
def test_directives_hold_where_no_option_is_given(system):
    directive = {"sge": "-l gpu=2 -o own-$JOB_ID", "slurm": "--gpus-per-node=2 -o own-%j"}[system]
    assert output(system, f"--directive={directive}", *SHOW) == ["0,1"]
    ((job, entry),) = listed().items()
    assert (entry["gpus"], entry["log"]) == (2, f"{WORK}/own-{job}")


def test_braces_in_a_logs_name_stay_text(cell):
    assert output("sge", "--log={name}-{user}.log", "echo", "hello") == ["hello"]
    assert text_of(WORK / "{name}-{user}.log") == "hello\n"


def test_the_sites_cores_and_tasks_are_kept(cluster):
    cluster.start(DefCpuPerGPU=4)
    show = ["sh", "-c", "echo $SLURM_CPUS_ON_NODE ${SLURM_NTASKS-unset}"]
    assert output("slurm", "--gpus=2", *show) == ["8 unset"]
    assert output("slurm", "--gpus=2", "--cpus=3", *show) == ["3 unset"]
    assert output("slurm", "--gpus=2", "--launcher=each", *show) == ["8 unset"]


@pytest.mark.root
@pytest.mark.parametrize("host", ["admin", "other"])
def test_cpus_on_a_cell_without_smp(cell, host):
    node2 = cell.add_node2()
    cell.offer_parallel_environment("threads", "$pe_slots")
    prefix = [*(node2.enter if host == "other" else ()), *machine.as_user(ALICE), "env", "-C", WORK]

    def render():
        done = run(
            *prefix, "gpuclaim", "render", "--scheduler=sge", "--cpus=4", "true", check=False
        )
        return done.stdout + done.stderr

    assert "#$ -pe smp 4\n" in render()
    cell.set_queue(pe_list="mpi threads")
    assert "#$ -pe threads 4\n" in render()
    cell.set_queue(pe_list="mpi")
    assert "no parallel environment gives you 4 slots on one node" in render()


def test_grid_engines_defaults_do_not_change_the_gpus(cell):
    (WORK / ".sge_request").write_text("# Mine\r\n-l gpu=3\r\n")
    assert output("sge", "--gpus=0", *SHOW) in ([], ["-1"])
    cell.define_consumables(gpu="YES")
    (WORK / ".sge_request").write_text("-pe smp 2\n")
    assert "would multiply gpu" in gpuclaim("submit", "--scheduler=sge", "--gpus=1", "true").stderr
    assert output("sge", "--gpus=1", "--cpus=2", *SHOW) == ["0"]


@pytest.mark.variants
def test_a_setup_that_fails_halfway_stops_the_job_and_is_named(system):
    (WORK / "lax.sh").write_text("set +e\n")
    setup = ["source ./lax.sh", "source env/bin/activate && cd data; export B=2"]
    options = [f"--setup={line}" for line in setup]
    done = gpuclaim("submit", "--scheduler", system, "--wait", *options, "touch", "ran")
    assert (done.returncode, (WORK / "ran").exists()) == (1, False)
    assert "setup failed with status 1 at: source env/bin/activate && cd data\n" in done.stdout


def test_a_setup_is_ordinary_shell_code(driver):
    (WORK / "site.sh").write_text("declare -x A='a;b'\ngreet() { echo hello; }\n")
    setup = ["source site.sh # x; y", "for n in 1 2; do", "B=$B$n", "done", "export B"]
    setup += ["cat >file <<END\n$(greet)\nEND", "set +e; false; set -e"]
    assert output("local", *(f"--setup={line}" for line in setup), "sh", "-c", "echo $A $B") == [
        "a;b 12"
    ]
    assert text_of(WORK / "file") == "hello\n"
