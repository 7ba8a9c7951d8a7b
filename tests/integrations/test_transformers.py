import copy
import itertools
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from . import hub_kernels  # noqa: F401

# isort: split
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import moe_fp8.integrations.transformers
from moe_fp8 import Activation, reuse_weights
from moe_fp8.activations import ACTIVATIONS
from moe_fp8.backends import select_backend
from moe_fp8.integrations.transformers import experts as adapter
from moe_fp8.integrations.transformers.activation import activation_of
from moe_fp8.recipes import RECIPES

from ..programs import ROOT
from ..reference import TOLERANCE, assert_close, assert_identical, relative_error

SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 4},
}
FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def small_model(kind, implementation, **fields):
    config = AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | fields)
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def layout(gate=None, act_fn=F.silu, **flags):
    """Experts as a model would declare them. transformers' `batched_mm` says what they mean."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.limit = 4, act_fn, 1.5
            first = ("gate_up_proj", 96) if flags.get("has_gate", True) else ("up_proj", 48)
            for name, outputs, inputs in ((*first, 64), ("down_proj", 64, 48)):
                shape = (inputs, outputs) if flags.get("is_transposed") else (outputs, inputs)
                self.register_parameter(name, nn.Parameter(torch.randn(4, *shape) / inputs**0.5))
                if flags.get("has_bias"):
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(4, outputs)))

    if gate is None and not flags.get("is_concatenated", True):
        Experts._apply_gate = lambda self, h: self.act_fn(h[..., ::2]) * h[..., 1::2]
    elif gate is not None:
        Experts._apply_gate = lambda self, h: gate(self, *h.chunk(2, -1))
    return use_experts_implementation(Experts, **flags)(SimpleNamespace())


def run(experts, implementation, device, call=None, skip=False):
    """The output and every gradient. The last expert gets no token."""
    experts.to(device).zero_grad()
    experts.config._experts_implementation, experts._is_expert_parallel = implementation, skip
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 50, 64, generator=generator).to(device)
    weights, ids = torch.rand(50, 3, generator=generator).to(device).topk(2)
    skipped = (ids == 1) & skip
    inputs = {"x": x.clone().requires_grad_(), "weights": weights.requires_grad_()}
    y = (call or experts)(inputs["x"], ids.masked_fill(skipped, 4), weights * ~skipped)
    y.backward(grad)
    return {"y": y} | {name: tensor.grad for name, tensor in (*inputs.items(), *experts.named_parameters())}


def assert_matches(experts, device, reference="batched_mm", **options):
    expected = run(experts, reference, device, **options)
    assert_close(run(experts, "moe_fp8", device, **options), expected, TOLERANCE["blockwise"])
    assert relative_error(run(experts, "moe_fp8", device, **options)["y"], expected["y"]) > 0.01  # It is FP8.
    return expected


def assert_matches_exactly(experts, **options):
    """Without quantization, in FP32, so that a slightly wrong activation would show."""
    found, expected = (run(experts, name, "cpu", **options) for name in ("moe_fp8_bf16", "batched_mm"))
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_matches_its_eager_experts(kind, native_device):
    # Every token goes to every expert, so that rounding cannot change the routing.
    model = small_model(kind, "moe_fp8", num_experts_per_tok=4).to(native_device)
    tokens, results = torch.randint(64, (2, 24)).to(native_device), {}
    for implementation in ("moe_fp8", "eager"):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        output = model(tokens, labels=tokens)
        output.loss.backward()
        results[implementation] = {name: value.grad for name, value in model.named_parameters()}
        results[implementation]["logits"] = output.logits
    assert_close(results["moe_fp8"], results["eager"], TOLERANCE["blockwise"])
    assert not torch.equal(results["moe_fp8"]["logits"], results["eager"]["logits"])


@pytest.mark.parametrize("kind", MODELS)
def test_a_models_experts_match_with_sparse_routing(kind, native_device):
    experts = small_model(kind, "moe_fp8").model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)  # Biases start at zero.
    assert_matches(experts, native_device, "eager")
    assert experts.moe_fp8.fused_activation(experts, native_device) == ACTIVATIONS.get(kind, ACTIVATIONS["swiglu"])


@pytest.mark.parametrize("values", list(itertools.product([True, False], repeat=4)), ids=str)
@pytest.mark.parametrize("act_fn", [F.silu, F.mish], ids=["fused", "unfused"])
def test_every_layout_with_tokens_for_other_ranks(values, act_fn):
    experts = layout(act_fn=act_fn, **dict(zip(FLAGS, values, strict=True)))
    assert_matches_exactly(experts, skip=True)
    assert (activation_of(experts, torch.device("cpu")) is None) == (act_fn is F.mish)


KERNELS = {"gelu": "gelu", "gelu_python": "gelu", "quick_gelu": "quick_gelu", "relu": "relu", "relu2": "squared_relu"}
KERNELS |= dict.fromkeys(["silu", "swish"], "silu")
KERNELS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")


@pytest.mark.parametrize("name", [*KERNELS, "gelu_10", "relu6", "leaky_relu", "prelu", "linear"])
@pytest.mark.parametrize("gated", [True, False])
def test_a_named_activation_is_recognized_and_a_similar_one_is_not(name, gated, native_device):
    found = activation_of(layout(act_fn=ACT2FN[name], has_gate=gated).to(native_device), native_device)
    assert found == (Activation(KERNELS[name], gated) if name in KERNELS else None)


def soft(x, bound):
    return bound * torch.tanh(x / bound)


def clamped(self, gate, up):
    return F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


GATES = {
    "clamped": (clamped, Activation("silu", True, clamp=1.5)),
    "soft": (
        lambda self, gate, up: soft(gate, self.limit) * gate.sigmoid() * soft(up, self.limit),
        Activation("silu", True, soft_clamp=1.5, up_soft_clamp=1.5),
    ),
    "clamped after": (lambda self, gate, up: F.silu(gate).clamp(max=1.5) * up.clamp(-1.5, 1.5), None),
    "clamped far out": (lambda self, gate, up: F.silu(gate) * up.clamp(-1000, 1000), None),
    "straight through": (lambda self, gate, up: (gate + (F.silu(gate) - gate).detach()) * up, None),
    "up first": (lambda self, up, gate: F.silu(gate) * up, None),
    "another slope": (lambda self, gate, up: gate * torch.sigmoid(1.7 * gate) * up, None),
}


@pytest.mark.parametrize("name", GATES)
def test_a_custom_gate_gives_its_own_result(name):
    gate, activation = GATES[name]
    experts = layout(gate)
    assert_matches_exactly(experts)
    assert activation_of(experts, torch.device("cpu")) == activation


def test_a_gate_that_learns_runs_between_fp8_products(native_device):
    experts = layout(act_fn=nn.PReLU(init=1.0), has_bias=True, is_transposed=True)
    assert "act_fn.weight" in assert_matches(experts, native_device, skip=True)


@pytest.mark.skipif(not hasattr(transformers, "ErgoConfig"), reason="this transformers has no such flag")
def test_a_norm_after_each_expert():
    experts = layout(has_post_expert_norm=True)
    experts.scales = nn.Parameter(torch.rand(4, 64))
    experts._apply_post_expert_norm = lambda y, ids: F.rms_norm(y, (64,)) * experts.scales[ids]
    assert_matches_exactly(experts, skip=True)


def test_a_changed_limit_takes_effect():
    experts = layout(clamped)
    assert_matches_exactly(experts)
    experts.limit = 0.5
    assert_matches_exactly(experts)


def test_parametrized_weights_stay_fused():
    experts = layout()
    parametrize.register_parametrization(experts, "down_proj", nn.Linear(48, 48))
    assert_matches_exactly(experts)
    assert activation_of(experts, torch.device("cpu")) == ACTIVATIONS["swiglu"]


def test_an_unknown_flag_is_refused(monkeypatch):
    monkeypatch.setitem(adapter._NEWER_FLAGS, "has_twist", False)
    experts = layout()
    experts.has_twist = True
    with pytest.raises(ValueError, match="does not know what has_twist means for Experts"):
        run(experts, "moe_fp8", "cpu")


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_first_call_may_be_checkpointed(reentrant, native_device):
    experts = layout()
    found = run(experts, "moe_fp8", native_device, lambda *args: checkpoint(experts, *args, use_reentrant=reentrant))
    assert_close(found, run(experts, "moe_fp8", native_device), 0)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "mxfp8"])
def test_a_name_chooses_the_recipe(recipe):
    experts = layout()
    found = run(experts, f"moe_fp8_{recipe}", "cpu")
    weights, ids = torch.rand(50, 2), torch.randint(4, (50, 2))
    ours = moe_fp8.GroupedExperts(4, 64, 48, recipe=recipe)
    ours.fc1_weight, ours.fc2_weight = experts.gate_up_proj, experts.down_proj
    assert_identical(experts(found["y"], ids, weights), ours.forward_tokens(found["y"], ids, weights))


@pytest.mark.parametrize("act_fn", ["silu", "mish"])
def test_reuse_weights_quantizes_once_from_the_first_call(act_fn, native_device, monkeypatch):
    model = small_model("mixtral", "moe_fp8", hidden_act=act_fn).to(native_device)
    passes, calls = select_backend(RECIPES["blockwise"], native_device).passes, []
    quantize, tokens = passes.quantize_weights, torch.randint(64, (1, 8), device=native_device)
    monkeypatch.setattr(passes, "quantize_weights", lambda *args: calls.append(quantize(*args)))
    with reuse_weights(model):
        for _ in range(2):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
    assert len(calls) == 4
    assert_identical(loss, model(tokens, labels=tokens).loss)


def test_a_model_saves_loads_copies_and_generates(tmp_path, native_device):
    model, tokens = small_model("gpt_oss", "moe_fp8").to(native_device), torch.ones(1, 4, device=native_device).long()
    assert model.state_dict().keys() == small_model("gpt_oss", "eager").state_dict().keys()
    with torch.inference_mode(), torch.autocast(native_device.type, torch.bfloat16):
        assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (1, 6)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_fp8").to(native_device)
    block, x = model.model.layers[0].mlp, torch.randn(1, 8, 64, device=native_device)
    for other in (loaded.model.layers[0].mlp, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_identical(other(x)[0], block(x)[0])


def test_a_model_that_would_ignore_the_name_is_an_error():
    tokens, message = torch.ones(1, 4).long(), r"no layer of this Qwen3\w+ goes through"
    for model in (small_model("qwen3", "moe_fp8"), small_model("qwen3_moe", "moe_fp8", mlp_only_layers=[0, 1])):
        with pytest.raises(ValueError, match=message):
            model(tokens)
    with pytest.raises(ValueError, match=message):
        small_model("qwen3", None).set_experts_implementation("moe_fp8")


def test_the_documented_example_trains(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(encoding="utf-8"), re.S)
    exec(example, {})
    first, second, third = map(float, capsys.readouterr().out.split())
    assert first > second > third
