import json

import pytest
import torch
from safetensors.torch import save_file

from moe_fp8 import SafetensorsWeights

CODES = torch.randn(200, 300, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
SCALES = torch.tensor([[0.3, 1.7, 0.011], [5.0, 0.9, 0.07]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_value_is_its_code_times_its_scale_from_whichever_file(dtype, tmp_path):
    save_file({"a.weight": CODES, "norm.weight": torch.ones(3)}, tmp_path / "one.safetensors")
    save_file({"a.weight_scale_inv": SCALES.to(dtype)}, tmp_path / "two.safetensors")
    save_file({"a.weight": torch.ones(1)}, tmp_path / "stale.safetensors")
    places = {"a.weight": "one.safetensors", "a.weight_scale_inv": "two.safetensors"}
    index = json.dumps({"weight_map": places}, indent=1)
    (tmp_path / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig", newline="\r\n")

    weights = SafetensorsWeights(tmp_path, torch.float32)
    assert sorted(weights) == ["a.weight", "norm.weight"]
    scales = SCALES.to(dtype).float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :300]
    assert torch.equal(weights["a.weight"].dequantize(), CODES.float() * scales)
    assert torch.equal(weights["a.weight"].codes.view(torch.uint8), CODES.view(torch.uint8))
    assert weights["norm.weight"].tolist() == [1, 1, 1]
    assert weights.get("a.weight_scale_inv") is None


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": CODES}, "there is no w_scale_inv"),
        ({"w": CODES, "w_scale_inv": torch.ones(4, 5)}, r"w is not E4M3 in blocks of 128×128.*\[4, 5\]"),
        ({"w": CODES.bfloat16(), "w_scale_inv": SCALES}, "not torch.bfloat16"),
    ],
)
def test_other_layouts_are_refused(tensors, message, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        SafetensorsWeights(tmp_path / "model.safetensors")["w"]


def test_missing_damaged_and_ambiguous_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no \.safetensors files"):
        SafetensorsWeights(tmp_path)
    for name in "ab":
        save_file({"w": SCALES}, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="w is in both"):
        SafetensorsWeights(tmp_path)
    (tmp_path / "b.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"Cannot read .*b\.safetensors"):
        SafetensorsWeights(tmp_path)
