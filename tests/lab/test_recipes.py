"""The page of recipes, as it stands. The wide tier has those for Jupyter and Hydra."""

import os

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, WORK, run, text_of, wait_for
from tests.lab.rig.recipes import recipe

# Gives the program the variables that -e names, in namespaces of its own.
DOCKER = """
while [ "$1" != image ]; do
    [ "$1" != -e ] || variables="$variables $2=$(printenv "$2")"
    shift
done
shift
exec unshare -cmpfn --keep-caps --mount-proc \
    sh -ec 'mount -t tmpfs x /tmp; exec "$@"' - env -i "PATH=$PATH" $variables "$@"
"""


def shell(system, text, **options):
    """Runs the text where only this scheduler is to be found."""
    hidden = {"sge": ["SLURM_CONF"], "slurm": ["SGE_ROOT"], "local": ["SGE_ROOT", "SLURM_CONF"]}
    unset = [f"-u{name}" for name in hidden[system]]
    return run("env", *unset, "bash", "-c", text, user=ALICE, check=False, **options)


def test_tmux(driver):
    (WORK / "train.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    run("tmux", "new-session", "-d", user=ALICE)  # The server outlasts the command.
    try:
        assert shell("local", recipe("tmux")[0]).returncode == 0
        assert wait_for(lambda: text_of(WORK / "train.log")) == "0\n"
        wait_for(lambda: machine.states() == ["free"] * 4)
    finally:
        run("tmux", "kill-server", user=ALICE)


def test_spawned_workers(driver):
    (WORK / "train.py").write_text(recipe("Workers that are spawned")[0])
    printed = run("python", "train.py", user=ALICE).stdout
    assert printed == "['worker 0 has GPU 0', 'worker 1 has GPU 1']\n"


def test_containers(driver):
    (WORK / "train.py").write_text("import gpuclaim; print(gpuclaim.claim(2).indices)")
    machine.script(DOCKER).rename(WORK / "docker")
    done = shell("local", recipe("Containers")[0], env={"PATH": f"{WORK}:{os.environ['PATH']}"})
    assert done.stdout == "(0, 1)\n", done.stderr
