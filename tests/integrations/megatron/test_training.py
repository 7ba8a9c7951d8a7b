"""The plugin in a whole GPT, under Megatron's DDP, optimizer and schedule."""

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules

from moe_fp8.backends import select_backend
from moe_fp8.integrations.megatron.trainer import build_gpt

from ...reference import assert_close, count_calls
from .models import SPECS, by_grouped_name, experts_of, gradients, layer_config, moe_layer, trainer


@pytest.mark.parametrize("impl", SPECS)
def test_three_steps_with_bias_and_weight_decay_match_stock(impl):
    # Every token goes to every expert, so that rounding cannot change the routing.
    fields = {"bias": True, "weight_decay": 30, "lr": 1e-3, "moe_router_topk": 4, "transformer_impl": impl}
    ours, stock = (trainer(recipe, **fields) for recipe in ("bf16", "off"))

    def groups(run):
        return [(group["wd_mult"], sorted(p.numel() for p in group["params"])) for group in run.optimizer.param_groups]

    assert groups(ours) == groups(stock)
    start = {name: parameter.detach().float() for name, parameter in by_grouped_name(stock.chunks[0]).items()}
    for number in (1, 2, 3):
        mine, theirs = ours.step(number), stock.step(number)
        assert mine.loss == pytest.approx(theirs.loss, rel=1e-3)
        assert mine.grad_norm == pytest.approx(theirs.grad_norm, rel=1e-2)
    moved = [
        {
            name: parameter.float() - start[name]
            for name, parameter in by_grouped_name(run.chunks[0]).items()
            if "experts" in name
        }
        for run in (ours, stock)
    ]
    # Adam turns a rounding error in a gradient near zero into a whole step.
    assert_close(*moved, 0.15)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("delayed", [False, True])
def test_each_micro_batch_is_counted_once(overlap, delayed, monkeypatch):
    fields = {"bias": True, "moe_router_topk": 4, "lr": 1e-9, "overlap_grad_reduce": overlap}
    ours, stock = trainer("bf16", {"delay_wgrad_compute": delayed}, **fields), trainer("off", **fields)
    calls = count_calls(monkeypatch, experts_of(ours.chunks[0])[0], "gemm", "weight_gradient")
    if delayed:  # Stand in for the overlapped schedule, which needs several GPUs.
        backward = torch.autograd.backward

        def backward_then_weights(*args, **kwargs):
            before = len(calls)
            backward(*args, **kwargs)
            assert len(calls) == before
            for experts in experts_of(ours.chunks[0]):
                experts.backward_dw()

        monkeypatch.setattr(torch.autograd, "backward", backward_then_weights)
    for number in (1, 2):
        ours.step(number)
    assert [add for *_, add in calls] == 2 * ([False] * 4 + [True] * 8)
    monkeypatch.undo()
    stock.step(2)
    expected = {name: gradient for name, gradient in gradients(stock).items() if "experts" in name}
    assert_close({name: gradients(ours)[name] for name in expected}, expected, 0.02)


@pytest.mark.parametrize(("fields", "launches"), [({}, 4), ({"disable_parameter_transpose_cache": True}, 24)])
def test_weights_are_quantized_once_a_step(fields, launches, monkeypatch):
    """Two layers of two projections, and three micro-batches."""
    run = trainer("blockwise", fields)
    calls = count_calls(monkeypatch, experts_of(run.chunks[0])[0], "passes", "quantize_weights")
    for number in (1, 2):
        run.step(number)
        assert len(calls) == launches * number
    assert not any(experts.weight_cache.entries for experts in experts_of(run.chunks[0]))


def test_loading_weights_between_two_forwards_takes_effect():
    run, other = trainer("blockwise"), trainer("blockwise", seed=7)
    gpt, tokens = run.chunks[0].module.module, torch.arange(32)[None].cuda()
    run.step(1)
    before = gpt(tokens, None, None)
    gpt.load_state_dict(other.chunks[0].module.module.state_dict())
    assert torch.equal(gpt(tokens, None, None), other.chunks[0].module.module(tokens, None, None))
    assert not torch.equal(gpt(tokens, None, None), before)
    other.job = run.job
    assert run.step(2).loss == other.step(2).loss


def test_full_recompute_is_bit_equal():
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    runs = trainer("blockwise", recompute), trainer("blockwise")
    assert len({run.step(1).loss for run in runs}) == 1
    expert_gradients = [{name: value for name, value in gradients(run).items() if "experts" in name} for run in runs]
    assert_close(*expert_gradients, 0)


def test_frozen_experts_need_no_main_grad():
    layer = moe_layer("blockwise")
    layer.experts.linear_fc1.requires_grad_(False)
    for parameter in layer.experts.linear_fc2.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        parameter.grad_added_to_main_grad = False
    x = torch.randn(50, 1, 64).cuda().bfloat16().requires_grad_()
    layer(x)[0].sum().backward()
    assert x.grad.any()
    assert layer.experts.linear_fc2.weight0.main_grad.any()
    assert layer.experts.linear_fc1.weight0.grad is None


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize("saved_by", ["blockwise", "off"])
def test_model_checkpoints_go_both_ways_between_stock_and_ours(impl, saved_by, tmp_path):
    fields = {"bias": True, "transformer_impl": impl}
    source = trainer(saved_by, **fields)
    source.step(1)
    source = source.chunks[0].module.module
    target = trainer("off" if saved_by == "blockwise" else "blockwise", seed=7, **fields).chunks[0].module.module
    dist_checkpointing.save(source.sharded_state_dict(), str(tmp_path))
    target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(), str(tmp_path)))
    assert_close(by_grouped_name(target), by_grouped_name(source), 0)


@pytest.mark.parametrize("format", ["dp_reshardable", "dp_zero_gather_scatter"])
@pytest.mark.parametrize("saved_by", ["blockwise", "off"])
def test_optimizer_state_is_never_loaded_in_another_parameter_order(format, saved_by, tmp_path):
    def optimizer_state(recipe, is_loading):
        run = trainer(recipe)
        run.step(1)
        model_state, metadata = run.chunks[0].sharded_state_dict(), {"distrib_optim_sharding_type": format}
        return run.optimizer.sharded_state_dict(model_state, is_loading=is_loading, metadata=metadata)

    dist_checkpointing.save(optimizer_state(saved_by, False), str(tmp_path))
    assert dist_checkpointing.load(optimizer_state(saved_by, True), str(tmp_path))["param_state"]
    other = optimizer_state("off" if saved_by == "blockwise" else "blockwise", True)
    with pytest.raises(BaseException, match=r"optimizer\.(moe_fp8_parameter_order_v1|distributed)\."):
        dist_checkpointing.load(other, str(tmp_path))


def test_one_line_says_what_was_converted(capsys):
    config = layer_config(
        "blockwise", first_last_layers_bf16=True, num_layers_at_start_in_bf16=0, transformer_impl="local"
    )
    model = build_gpt(config, 32)
    assert [experts.recipe.name for experts in experts_of(model)] == ["blockwise"] * 3 + ["bf16"]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("moe-fp8")]
    assert line.startswith("moe-fp8: 3 MoE layers use blockwise on ")
    backend = select_backend(experts_of(model)[-1].recipe, next(model.parameters()).device)
    assert line.endswith(f"; 1 MoE layer uses bf16 on {backend.name}")


def test_a_model_with_nothing_to_convert_is_an_error():
    with pytest.raises(RuntimeError, match="no MoE layer to convert"):
        GPTModel(layer_config("blockwise", num_moe_experts=None), get_gpt_layer_local_spec(), 256, 32)


def test_setting_the_switch_too_late_is_an_error():
    run, layer = trainer("off"), moe_layer(None)
    run.chunks[0].module.config.moe_fp8 = layer.config.moe_fp8 = "blockwise"
    with pytest.raises(RuntimeError, match="built before"):
        run.step(1)
    with pytest.raises(RuntimeError, match="set after this MoE layer was built"):
        layer(torch.randn(4, 1, 64).cuda().bfloat16())


def test_custom_experts_are_not_replaced():
    with pytest.raises(ValueError, match=r"custom experts: .*Identity"):
        MoELayer(layer_config("blockwise"), MoESubmodules(experts=torch.nn.Identity))


def test_a_shared_spec_still_builds_stock_layers():
    spec = get_gpt_layer_local_spec(num_experts=4, moe_grouped_gemm=False)
    names = [
        type(experts_of(GPTModel(layer_config(recipe), spec, 256, 32))[0]).__name__ for recipe in ("blockwise", None)
    ]
    assert names == ["SequentiallyInitializedExperts", "SequentialMLP"]
