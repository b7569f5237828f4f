"""What Slurm's types and features say of a GPU, as sites spell them."""

import pytest

from gpuclaim import config
from gpuclaim.config import Config
from gpuclaim.node.models import short_name
from gpuclaim.schedulers.slurm import labels

# The driver's name, the capability, and other spellings of it.
MODELS = [
    ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "1080ti gtx1080ti gtx_1080_ti GTX1080Ti"),
    ("NVIDIA TITAN Xp", (6, 1), "titanxp titan_xp"),
    ("Tesla V100-SXM2-32GB", (7, 0), "v100 v100-32 teslav100 v100sxm2 v10032gb gpu_v100"),
    ("Tesla V100S-PCIE-32GB", (7, 0), "v100s GPU_SKU:V100S_PCIE"),
    ("Tesla T4", (7, 5), "t4 tesla_t4 nvidiat4 t4_16g"),
    ("NVIDIA GeForce RTX 2080 Ti", (7, 5), "2080ti 2080_ti rtx2080ti gtx2080ti geforcertx2080ti"),
    ("NVIDIA GeForce RTX 2080 SUPER", (7, 5), "2080s 2080super rtx2080_super"),
    ("Quadro RTX 8000", (7, 5), "rtx8000 quadrortx8000 8000"),
    ("NVIDIA TITAN RTX", (7, 5), "titanrtx rtx_titan"),
    ("NVIDIA A100-SXM4-80GB", (8, 0), "a100 a100-80g a10080gb 80g_a100 a100.3g.40gb a100_mig"),
    ("NVIDIA A10G", (8, 6), "a10g a10g_24gb"),
    ("NVIDIA RTX A6000", (8, 6), "a6000 rtxa6000 rtx_a6000 RTXA6000"),
    ("NVIDIA GeForce RTX 3090", (8, 6), "3090 rtx3090 rtx_3090"),
    ("NVIDIA L40S", (8, 9), "l40s"),
    ("NVIDIA RTX 6000 Ada Generation", (8, 9), "rtx6000ada 6000ada ada6000 rtx_6000_ada"),
    ("NVIDIA H100 80GB HBM3", (9, 0), "h100 h100sxm5 h100nvl h100pcie h100_1g.10gb+me"),
    ("NVIDIA GH200 480GB", (9, 0), "gh200"),
    ("NVIDIA B200", (10, 0), "b200"),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), "rtxpro6000 pro6000 rtx_pro_6000"),
]


@pytest.mark.parametrize(("model", "capability", "spellings"), MODELS)
def test_each_spelling_gives_the_name_that_status_shows(model, capability, spellings):
    for label in [model.lower().replace(" ", "_"), *spellings.split()]:
        assert labels.model_of(label, Config()) == short_name(model, {}), label
        assert labels.capability_of(label, [], Config()) == capability, label


def test_a_renamed_model_is_known_by_a_type_that_tells_it_from_the_others():
    names = {"NVIDIA A100-SXM4-80GB": "a100-80", "NVIDIA H100 PCIe": "slow", "rtx2080ti": "old"}
    site = config.parse({"model_names": {**names, "NVIDIA RTX A6000": "big"}})
    expected = {
        **dict.fromkeys(["nvidia_a100-sxm4-80gb", "a100_80gb", "a100_80", "A100-80"], "a100-80"),
        **dict.fromkeys(["a100", "a100_40gb", "nvidia_a100_80gb_pcie"], "a100"),
        "h100_pcie": "slow",
        "h100": "h100",
        "2080ti": "old",
        "rtxa6000": "big",
        "big": "big",
    }
    assert {label: labels.model_of(label, site) for label in expected} == expected
    assert labels.capability_of("big", [], site) == (8, 6)


@pytest.mark.parametrize(
    ("profile", "types"),
    [
        ("3g.40gb", "3g.40gb a100_3g.40gb a100.3g.40gb a100-3g-40gb A100_3g40gb mig3g.40g"),
        ("3g.40gb", "nvidia_a100_80gb_pcie_3g.40gb 3g.40gb_a100 a1003g.40gb"),
        ("1c.3g.20gb", "a100_1c.3g.20gb a100_1c_3g.20gb"),
        ("1g.10gb+me", "h100_1g.10gb+me h100_1g.10gb_me"),
        ("1g.24gb-me", "rtxpro6000_1g.24gb-me"),
        (None, "mig a100_mig a100-mig-20g a100_3g"),
    ],
)
def test_a_slice_is_known_however_it_is_spelled(profile, types):
    for kind in types.split():
        assert (labels.is_slice(kind), labels.profile_of(kind)) == (True, profile), kind


def test_a_whole_gpu_is_no_slice():
    types = "a100 a100_80gb a100-40g a10g_24gb t4g_16gb p4_8g a100_nomig a100_no_mig gh200_96gb"
    assert list(filter(labels.is_slice, types.split())) == []


@pytest.mark.parametrize(
    ("kind", "features", "expected"),
    [
        ("", "sm_80", (8, 0)),
        ("", "sm90a", (9, 0)),
        ("", "sm_120", (12, 0)),
        ("", "intel gpu_cc:8.6", (8, 6)),
        ("", "cc10.3", (10, 3)),
        ("", "a100 v100", (7, 0)),
        ("", "h100 sm_70 sm_80 sm_90", (9, 0)),
        ("v100", "sm_80", (7, 0)),
        ("ampere", "", (8, 0)),
        ("ampere", "sm_86", (8, 6)),
        ("tesla", "ampere cc7 gcc12 cuda12.4 e5-2680 k8s", None),
    ],
)
def test_the_capability_is_never_overstated(kind, features, expected):
    assert labels.capability_of(kind, features.split(), Config()) == expected
