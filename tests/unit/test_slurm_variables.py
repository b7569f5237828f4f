"""Which of the user's SBATCH_ variables would overrule a script."""

import pytest

from gpuclaim.schedulers.slurm import programs
from gpuclaim.schedulers.slurm.directives import variables_against


@pytest.mark.parametrize(
    ("directive", "variable"),
    [
        ("--partition=gpu", "SBATCH_PARTITION"),
        ("--hold -p gpu", "SBATCH_PARTITION"),
        ("--time=2:00:00", "SBATCH_TIMELIMIT"),
        ("--mem=8G", "SBATCH_MEM_PER_CPU"),
        ("-Alab", "SBATCH_ACCOUNT"),
        ("--gres-flags enforce-binding", "SBATCH_GRES_FLAGS"),
        ("--no-requeue", "SBATCH_REQUEUE"),
    ],
)
def test_a_variable_is_a_default_until_the_script_sets_its_option(directive, variable):
    assert variable in variables_against(f"#!/bin/sh\n#SBATCH {directive}\ntrain\n")
    assert variable not in variables_against(f"#!/bin/sh\ntrain {directive}\n")


def test_no_variable_adds_gpus_or_tasks_or_takes_output_or_variables_away():
    names = "GRES GPUS_PER_NODE ARRAY_INX ERROR EXPORT".split()
    assert {f"SBATCH_{name}" for name in names} <= variables_against("#!/bin/sh\n")


def test_queries_go_to_the_cluster_that_sbatch_submits_to(monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    assert programs.output("printenv", "SLURM_CLUSTERS") == "far\n"
