import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.node.models import matches, parse_pattern, short_name

NAMES = {
    "NVIDIA A100-SXM4-40GB": "a100",
    "NVIDIA A100 80GB PCIe": "a100",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA GH200 480GB": "gh200",
    "Tesla V100S-PCIE-32GB": "v100s",
    "Tesla T4": "t4",
    "NVIDIA L40S": "l40s",
    "NVIDIA GeForce RTX 4090": "rtx4090",
    "GeForce GTX 1080 Ti": "gtx1080ti",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "rtx4070tisuper",
    "NVIDIA RTX A6000": "a6000",
    "Quadro RTX 6000": "rtx6000",
    "NVIDIA RTX 6000 Ada Generation": "rtx6000ada",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtxpro6000",
    "NVIDIA TITAN RTX": "titanrtx",
    "Orin (nvgpu)": "orin",
    "nvidia_a100-sxm4-40gb": "a100",
    "é, $(x)": "x",
    "NVIDIA": "gpu",
}


def test_short_names():
    assert {model: short_name(model, {}) for model in NAMES} == NAMES
    assert short_name(None, {}) is None


def test_a_sites_name_for_the_full_model_outranks_that_for_the_short_one():
    site = {"a100": "ampere", "nvidia a100-sxm4-80gb": "a100-80"}
    assert short_name("NVIDIA A100-SXM4-80GB", site) == "a100-80"
    assert short_name("NVIDIA A100-SXM4-40GB", site) == "ampere"
    assert short_name("NVIDIA A10", site) == "a10"


@pytest.mark.parametrize(
    "pattern", ["", "a100|", "(a100", "a100)", "a b", "a,b", "!", "(" * 999, 7]
)
def test_a_faulty_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match=r"pattern|lacks|stray"):
        parse_pattern(pattern)


@given(st.text("a1*?[]|&!()-", max_size=250))
def test_a_pattern_that_passes_can_be_matched_and_negated(text):
    pattern = None
    with contextlib.suppress(ValueError):
        pattern = parse_pattern(text)
    assert not pattern or matches(f"!({pattern})", "a1") != matches(pattern, "a1")
