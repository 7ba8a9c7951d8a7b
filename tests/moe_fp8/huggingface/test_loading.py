import pytest
import torch
from safetensors.torch import save_file

from moe_fp8 import QuantizedTensor, SafetensorsWeights, load_frozen_experts, quantize
from moe_fp8.huggingface.errors import WeightsError

from ...reference import assert_close, build, make_inputs, run

PROJ, MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def tensors_of(experts, names):
    """With scales that are no powers of two, as other tools write them."""
    tensors = {}
    for expert in range(experts.num_experts):
        for kind in ("weight", "bias"):
            fc1, fc2 = (getattr(experts, f"{fc}_{kind}")[expert].detach().cpu() for fc in ("fc1", "fc2"))
            for name, value in zip(names, (*fc1.chunk(len(names) - 1), fc2), strict=True):
                key = f"moe.{expert}.{name}.{kind}"
                tensors[key] = value.clone()
                if kind == "weight":
                    q = quantize(value.float() / 3, "blockwise_2d")
                    tensors |= {key: q.codes, f"{key}_scale_inv": q.scales * 3}
    return tensors


def stored(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    return SafetensorsWeights(folder)


@pytest.mark.parametrize(
    ("names", "activation", "ffn"), [(PROJ, "swiglu", 128), (MIXTRAL, "swiglu", 144), (PROJ[1:], "squared_relu", 48)]
)
def test_the_codes_are_those_of_the_file(native_device, names, activation, ffn, tmp_path, monkeypatch):
    experts, _ = build(native_device, [0] * 3, 160, ffn, activation=activation)
    weights = stored(tensors_of(experts, names), tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(QuantizedTensor, "_read")  # Nothing may be dequantized.
        frozen = load_frozen_experts(weights, "moe.", experts=[1, 2], activation=activation, device=native_device)
    assert torch.equal(frozen.fc2_weight[1].dequantize().cpu(), weights[f"moe.2.{names[-1]}.weight"].dequantize())
    up = frozen.fc1_weight.dequantize()[0].flatten(0, -2)[-ffn:]
    assert torch.equal(up.cpu(), weights[f"moe.1.{names[-2]}.weight"].dequantize())
    inputs = make_inputs(experts, [0, 9, 20])
    results, expected = run(frozen, [9, 20], *inputs), run(experts, [0, 9, 20], *inputs)
    assert_close(*({name: own[name] for name in ("y", "x", "probs")} for own in (results, expected)), 0.09)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"prefix": "mlp"}, "no name starts with mlp.0"),
        ({}, {"experts": [2]}, "no moe.2.gate_proj.weight"),
        ({}, {"activation": "gelu"}, "has a gate"),
        ({"moe.1.up_proj.bias": torch.zeros(3)}, {}, r"moe.1.up_proj.bias is \[3\]"),
        ({"moe.1.up_proj.weight": torch.zeros(16, 32), "moe.1.up_proj.weight_scale_inv": None}, {}, "not block-FP8"),
    ],
)
def test_what_does_not_fit_is_named(change, options, message, tmp_path):
    tensors = tensors_of(build("cpu", [0, 0], 32, 16)[0], PROJ) | change
    weights = stored({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path)
    with pytest.raises(WeightsError, match=message):
        load_frozen_experts(weights, **{"prefix": "moe"} | options)
