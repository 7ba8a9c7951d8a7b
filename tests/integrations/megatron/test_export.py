"""Export what Megatron saved, in each of its forms of keys."""

import re
import tarfile
from pathlib import Path

import pytest
from megatron.core import dist_checkpointing

from moe_fp8 import SafetensorsWeights, quantize
from moe_fp8.huggingface.distributed import find_checkpoint
from moe_fp8.huggingface.export import export_experts

from ...moe_fp8.tensors import assert_same, assert_same_bits
from .flags import flagged
from .models import by_grouped_name

CASES = {
    "stacked layers": ("blockwise", {}, {}, {"bias": True}),
    "stock, not gated": ("off", {}, {}, {"activation": "squared_relu"}),
    "a dense layer and MTP": ("blockwise", {"moe_layer_freq": [0, 1], "mtp_num_layers": 1}, {}, {}),
    "a key for each expert": ("off", {}, {"singleton_local_shards": True}, {"bias": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_expert_gets_its_name(case, tmp_path_factory):
    recipe, config, metadata, job = CASES[case]
    model = flagged(recipe, config, **job).chunks[0].module.module
    for parameter in model.parameters():
        parameter.data.normal_()
    saved, out = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("out")
    dist_checkpointing.save(model.sharded_state_dict(metadata=dict(metadata)), str(saved))
    export_experts(saved, out)

    read = dict(SafetensorsWeights(out))
    projections = {"1": ["gate", "up"] if model.config.gated_linear_unit else ["up"], "2": ["down"]}
    for key, parameter in by_grouped_name(model).items():
        if match := re.fullmatch(r"(decoder|mtp)\.layers\.(\d).*\.experts\.linear_fc(\d)\.(\D+)(\d)", key):
            block, layer, linear, kind, expert = match.groups()
            prefix = f"model.layers.{int(layer) + 2 * (block == 'mtp')}.mlp.experts.{expert}"
            for name, values in zip(projections[linear], parameter.cpu().chunk(len(projections[linear])), strict=True):
                found = read.pop(f"{prefix}.{name}_proj.{kind}")
                assert_same(found, values if kind == "bias" else quantize(values, "blockwise_2d"))
    assert not read


def test_the_folder_of_a_job(tmp_path):
    with tarfile.open(Path(__file__).with_name("samples") / "job_checkpoint_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert export_experts(find_checkpoint(tmp_path), tmp_path / "out") == 2
    down = dist_checkpointing.load_plain_tensors(str(tmp_path / "step_0000040"))
    down = down["decoder.layers.mlp.experts.experts.linear_fc2.weight"][0, 1].cpu()
    found = SafetensorsWeights(tmp_path / "out")["model.layers.0.mlp.experts.1.down_proj.weight"]
    assert_same_bits(found, quantize(down, "blockwise_2d"))
