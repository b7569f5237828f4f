"""The options by which `submit` asks Slurm for a kind of GPU, from what sinfo lists."""

import pytest

from gpuclaim.base.errors import RequestError
from gpuclaim.config import Config
from gpuclaim.jobs import spec
from gpuclaim.schedulers.slurm import kinds

TYPED = """\
a gpu:nvidia_a100-sxm4-40gb:4(S:0-1),shard:16(S:0-1) (null)
a gpu:nvidia_a100-sxm4-40gb:4(S:0-1),shard:16(S:0-1) (null)
h gpu:h100_80gb:8(S:0,1) ib100
v gpu:tesla_v100:2,shard:4 (null)
m gpu:a100_1g.10gb:7,gpu:a100_3g.40gb:2 (null)
c (null) (null)
"""
FEATURES = "a gpu:4 intel,a100,vram40\nh gpu:4 h100,gpu_mem:80GB\nv gpu:4 intel,v100,vram16\n"
OTHER_WORDS = "v gpu:v100:4 avx512,a100\na gpu:a100:4 (null)\nu gpu:4 haswell,k8s,v4,ampere\n"
CAPABILITIES = "o gpu:4 sm_70\na gpu:4 cc8.6\nb gpu:4 GPU_CC:10.0\nu gpu:4 ampere\n"
SOME_SPLIT = "s gpu:a100.3g.40gb:2,gpu:a100:2 big main*\n"
TWO_PARTITIONS = f"{SOME_SPLIT}v gpu:v100:4 (null) old\nt gpu:t4:4 (null) old\n"
ONE_PARTITION = TWO_PARTITIONS.replace("old", "main*")
MIXED_NODE = "x gpu:a100:1,gpu:h100:1,gpu:v100:1 a100,h100,v100\n"


def options(listed, **wishes):
    return " ".join(kinds.options(spec.parse(["true"], wishes), Config(), kinds.parse(listed)))


@pytest.mark.parametrize(
    ("listed", "wishes", "expected"),
    [
        (TYPED, {"model": "a100", "gpus": 2}, "--gres=gpu:nvidia_a100-sxm4-40gb:2"),
        (TYPED, {"model": "h100|a100"}, "--gres=gpu:1 --exclude=m,v"),
        (TYPED, {"model": "h100|a100", "gpus": 8}, "--gres=gpu:h100_80gb:8"),
        (TYPED, {"min_memory": "41G"}, "--gres=gpu:h100_80gb:1"),
        (TYPED, {"slice": "1g.10gb"}, "--gres=gpu:a100_1g.10gb:1"),
        ("a gpu:4,shard:1K (null)\n", {"share": True}, "--gres=shard:1"),
        (TYPED, {"share": True}, "--gres=shard:1"),
        (TYPED, {"share": True, "model": "v100"}, "--gres=shard:1 --exclude=a"),
        (FEATURES, {"model": "h100|a100"}, "--gres=gpu:1 --constraint=a100|h100"),
        (FEATURES, {"model": "!v100"}, "--gres=gpu:1 --constraint=a100|h100"),
        (FEATURES, {"min_memory": "30G"}, "--gres=gpu:1 --constraint=gpu_mem:80GB|vram40"),
        (MIXED_NODE, {"model": "h100|a100"}, "--gres=gpu:a100:1"),
        (OTHER_WORDS, {"model": "a*"}, "--gres=gpu:a100:1"),
        (OTHER_WORDS, {"model": "!v100"}, "--gres=gpu:a100:1"),
        (OTHER_WORDS, {"model": "ampere"}, "--gres=gpu:1 --constraint=ampere"),
        (MIXED_NODE, {"model": "v100"}, "--gres=gpu:v100:1"),
        (MIXED_NODE, {"model": "*100", "gpus": 3}, "--gres=gpu:3"),
        ("a gpu:2080ti:1,gpu:rtxa6000:1 (null)", {"model": "!2080ti"}, "--gres=gpu:rtxa6000:1"),
        (TYPED, {"min_capability": 9}, "--gres=gpu:h100_80gb:1"),
        (TYPED, {"min_capability": 8}, "--gres=gpu:1 --exclude=m,v"),
        (TYPED, {"min_capability": 8, "share": True}, "--gres=shard:1 --exclude=v"),
        (TYPED, {"min_capability": 8, "slice": "1g.10gb"}, "--gres=gpu:a100_1g.10gb:1"),
        (FEATURES, {"min_capability": 8}, "--gres=gpu:1 --constraint=a100|h100"),
        (CAPABILITIES, {"min_capability": 8.6}, "--gres=gpu:1 --constraint=GPU_CC:10.0|cc8.6"),
        (CAPABILITIES, {"min_capability": 8.9}, "--gres=gpu:1 --constraint=GPU_CC:10.0"),
        ("", {"gpus": 2}, "--gres=gpu:2"),
        (MIXED_NODE, {"gpus": 9}, "--gres=gpu:9"),
        (TYPED, {"gpus": 2}, "--gres=gpu:2 --exclude=m"),
        (SOME_SPLIT, {"gpus": 2}, "--gres=gpu:a100:2"),
        (SOME_SPLIT, {"slice": "3g.40gb"}, "--gres=gpu:a100.3g.40gb:1"),
        (TWO_PARTITIONS, {}, "--gres=gpu:a100:1"),
        (ONE_PARTITION, {}, "--gres=gpu:1 --exclude=s"),
        (ONE_PARTITION, {"directives": ["--nodelist=s"]}, "--gres=gpu:a100:1"),
        (ONE_PARTITION, {"directives": ["-C big"]}, "--gres=gpu:a100:1"),
        (
            "a gpu:a100:8,gpu:mig:7 x\nu gpu:2 x\nv gpu:v100:2 x",
            {"nodes": 2},
            "--gres=gpu:1 --exclude=a",
        ),
    ],
)
def test_the_request_reaches_only_what_fits(listed, wishes, expected):
    assert options(listed, **wishes) == expected


@pytest.mark.parametrize(
    ("listed", "wishes", "reason"),
    [
        (TYPED, {"model": "l40"}, "has 1 GPU of model l40; its types and features are a100_1g"),
        (OTHER_WORDS, {"model": "h*"}, "no node of this cluster has"),
        (FEATURES, {"share": True}, "share: this cluster has no GRES shard"),
        (FEATURES, {"slice": "1g.10gb"}, "has 1 1g.10gb slice"),
        (MIXED_NODE, {"min_memory": "8G"}, "Slurm does not know the GPUs' memory"),
        (TYPED, {"min_capability": 10}, "has 1 GPU of compute capability 10.0 or more; its types"),
        ("a gpu:4 ampere,cc7", {"min_capability": 6}, "no type or feature tells the GPUs' compute"),
        ("a gpu:4 sm_70,sm_80", {"min_capability": 8}, "no node of this cluster has"),
        (SOME_SPLIT, {"gpus": 3}, "no node of this cluster has 3 GPUs"),
        ("m gpu:a100_1g.10gb:7 (null)", {}, "only MIG slices; ask for one with --slice: 1g.10gb"),
        ("m gpu:2,gpu:1g.10gb:7 (null)", {}, "the gpu that fits has no type"),
        (TYPED, {"share": True, "min_memory": "8G"}, "shards have no size"),
        (FEATURES, {"model": "a100", "directives": ["-C intel"]}, "would replace --constraint"),
    ],
)
def test_the_reason_is_given_if_nothing_fits(listed, wishes, reason):
    with pytest.raises(RequestError, match=reason):
        options(listed, **wishes)


def test_without_sinfo_a_plain_request_stays_plain_and_a_capability_is_refused(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "/nowhere")
    assert kinds.request(spec.parse(["true"], {"gpus": 2}), Config()) == ["--gres=gpu:2"]
    assert caplog.text == ""
    with pytest.raises(RequestError, match="sinfo cannot list them"):
        kinds.request(spec.parse(["true"], {"min_capability": 8}), Config())
