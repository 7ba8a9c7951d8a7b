"""A converted MoE layer against the stock one."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.activations import fast_gelu, squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from moe_fp8.integrations.megatron.experts import MegatronExperts

from ...reference import TOLERANCE, assert_close
from .models import SPECS, by_grouped_name, moe_layer, needs_te

FIELDS = {
    "swiglu": {},
    "bias": {"add_bias_linear": True},
    "geglu": {"activation_func": F.gelu},
    "gpt-oss": {"activation_func": quick_gelu, "glu_linear_offset": 1.0, "activation_func_clamp_value": 2.0},
    "gelu": {"activation_func": F.gelu, "gated_linear_unit": False},
    "fast gelu": {"activation_func": fast_gelu, "gated_linear_unit": False},
    "squared relu": {"activation_func": squared_relu, "gated_linear_unit": False},
    "tanh clamp": {"activation_func_tanh_clamp_scale": 1.0, "activation_func_tanh_clamp_scale_linear": 2.0},
    "probs on input": {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "dropped tokens": {"moe_expert_capacity_factor": 0.7},
    "padded to capacity": {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True},
    "fp64 router": {"moe_router_dtype": "fp64"},
    "cpu initialization": {"use_cpu_initialization": True},
    "recompute": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
}


def results(layer, seed=0):
    named, generator = by_grouped_name(layer), torch.Generator().manual_seed(1 + seed)
    for name in sorted(name for name in named if "linear_fc" in name and "bias" in name):
        named[name].data.copy_(0.3 * torch.randn(named[name].shape, generator=generator))
    x, grad = torch.randn(2, 100, 2, 64, generator=generator).to(next(layer.experts.parameters()))
    y, _ = layer(x.requires_grad_())
    y.backward(grad)
    return {"y": y, "x": x.grad, **{name: parameter.grad for name, parameter in named.items()}}


@pytest.mark.parametrize("case", FIELDS)
def test_config_fields_mean_what_they_mean_to_megatron(case):
    # In FP32 and unquantized, so that no misreading can hide in rounding.
    fields = FIELDS[case] | {"params_dtype": torch.float32, "bf16": False}
    layer = moe_layer("bf16", **fields)
    assert isinstance(layer.experts, MegatronExperts)
    assert_close(results(layer), results(moe_layer(None, **fields)), 1e-4)


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize("case", ["swiglu", "bias"])
def test_fp8_layer_is_close_to_stock(impl, case):
    ours, stock = (results(moe_layer(recipe, impl, **FIELDS[case])) for recipe in ("blockwise", None))
    assert not torch.equal(ours["y"], stock["y"])
    # Too few values for their error to settle.
    assert_close(
        *({"router.bias": found.pop("router.bias", found["y"])} for found in (ours, stock)), 3 * TOLERANCE["blockwise"]
    )
    assert_close(ours, stock, TOLERANCE["blockwise"])


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "delayed", "mxfp8"])
def test_other_recipes_are_close_to_stock(recipe):
    layer = moe_layer(recipe)
    assert layer.experts.recipe.name == recipe
    assert_close(results(layer), results(moe_layer(None)), TOLERANCE[recipe])


def test_a_gpu_without_fp8_is_refused_when_the_layer_is_built(monkeypatch):
    monkeypatch.setattr("moe_fp8.backends.architecture", lambda device: "sm80")
    with pytest.raises(RuntimeError, match=r"no FP8 tensor cores.*--moe-fp8-emulate"):
        moe_layer("blockwise")


def test_parameters_have_the_grouped_names_shapes_and_order():
    experts = moe_layer("blockwise", add_bias_linear=True).experts
    shapes = {"linear_fc1": (192, 64), "linear_fc2": (64, 96)}
    expected = [
        (f"{linear}.{kind}{index}", shape if kind == "weight" else shape[:1])
        for linear, shape in shapes.items()
        for index in range(4)
        for kind in ("weight", "bias")
    ]
    assert [(name, parameter.shape) for name, parameter in experts.named_parameters()] == expected
    fc1, fc2 = experts.linear_fc1.weight0, experts.linear_fc2.weight0
    assert (fc1.allreduce, fc1.tensor_model_parallel, fc1.partition_dim, fc1.partition_stride) == (True, True, 0, 2)
    assert (fc2.allreduce, fc2.tensor_model_parallel, fc2.partition_dim, fc2.partition_stride) == (True, True, 1, 1)


@needs_te
@pytest.mark.gpu
def test_state_dicts_are_those_of_te_grouped_mlp():
    ours, stock = (moe_layer(recipe, "transformer_engine", add_bias_linear=True) for recipe in ("blockwise", None))
    assert type(stock.experts).__name__ == "TEGroupedMLP"
    assert list(ours.state_dict()) == list(stock.state_dict())
    for (name, mine), (stock_name, theirs) in zip(ours.named_parameters(), stock.named_parameters(), strict=True):
        assert name == stock_name
        assert torch.equal(mine, theirs)
    stock.load_state_dict(ours.state_dict())
    ours.load_state_dict(stock.state_dict())


@pytest.mark.parametrize("extra_state", ["absent", None, torch.ones(9, dtype=torch.uint8)])
def test_any_extra_state_loads_strictly(extra_state):
    experts = moe_layer("blockwise").experts
    state = {name: torch.ones_like(parameter) for name, parameter in experts.named_parameters()}
    if not isinstance(extra_state, str):
        state |= {f"linear_fc{n}._extra_state{suffix}": extra_state for n in "12" for suffix in ("", 1, 2, 3)}
    experts.load_state_dict(state)
    assert all(parameter.eq(1).all() for parameter in experts.parameters())


def test_a_parameter_that_is_registered_again_keeps_its_expert():
    layer = moe_layer("blockwise")
    weight = layer.experts.linear_fc1.weight0
    del layer.experts.linear_fc1.weight0
    layer.experts.linear_fc1.weight0 = weight
    assert torch.equal(results(layer)["y"], results(moe_layer("blockwise"))["y"])


def test_hooks_of_the_modules_that_own_parameters_run_before_they_are_read():
    layer = moe_layer("blockwise")
    layer.experts.linear_fc2.register_forward_pre_hook(
        lambda linear, _: [p.data.zero_() for p in linear.parameters()] and None
    )
    assert not results(layer)["y"].any()


@pytest.mark.parametrize(
    "fields",
    [
        {"fp8_wgrad": False},
        {"activation_func": torch.tanh},
        {"moe_ffn_hidden_size": 100},
        {
            "cuda_graph_impl": "transformer_engine",
            "moe_pad_expert_input_to_capacity": True,
            "moe_expert_capacity_factor": 1,
        },
        {"moe_apply_probs_on_input": True},
        {"moe_mlp_glu_interleave_size": 32},
        {"moe_paged_stash": True},
        {"moe_single_grouped_weight": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        moe_layer("blockwise", **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"moe_token_dispatcher_type": "flex"},
        {"expert_tensor_parallel_size": 2},
        {"overlap_moe_expert_parallel_comm": True},
        {"cuda_graph_impl": "local"},
        {"moe_fp8_dispatch": "no"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_fp8_dispatch_cannot_be_combined_with(fields):
    with pytest.raises(ValueError, match=f"(?=moe_fp8_dispatch).*{next(iter(fields))}"):
        moe_layer("blockwise", **{"moe_fp8_dispatch": True} | fields)


@pytest.mark.parametrize("recipe", [None, "bf16", "tensorwise", "delayed"])
def test_fp8_dispatch_needs_scales_for_each_token(recipe):
    with pytest.raises(ValueError, match=r"moe_fp8_dispatch needs .*blockwise, rowwise, mxfp8"):
        moe_layer(recipe, moe_fp8_dispatch=True)


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_without_expert_parallelism_the_experts_get_each_token_once(dispatcher):
    layer, shapes = moe_layer("blockwise", moe_token_dispatcher_type=dispatcher), []
    layer.experts.register_forward_hook(lambda module, args, out: shapes.extend([args[0].shape, out[0].shape]))
    results(layer)
    assert shapes == [(200, 64)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("impl", SPECS)
def test_the_whole_layer_makes_no_host_sync(impl):
    layer = moe_layer("blockwise", impl, moe_aux_loss_coeff=0.01, moe_router_dtype="fp32")
    x = torch.randn(100, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    layer(x)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(torch.cuda.Event, "synchronize", side_effect=AssertionError):
            layer(x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


def test_a_mistyped_recipe_is_refused():
    with pytest.raises(ValueError, match="Unknown recipe 'blockwize'"):
        moe_layer("blockwize")
