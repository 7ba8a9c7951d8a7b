"""The options that trade memory and time: the saved pre-activation, frozen experts and merged weight gradients."""

import gc
import weakref

import pytest
import torch
from megatron.core import dist_checkpointing

from moe_fp8 import QuantizedTensor
from moe_fp8.integrations.megatron import trainer as training

from ...reference import assert_close, count_calls
from .models import experts_of, gradients, load_with_megatron, moe_layer, trainer


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
def test_merged_gradients_are_complete_when_ddp_reduces_them(recipe, overlap, monkeypatch):
    fields = {"bias": True, "overlap_grad_reduce": overlap, "lr": 1e-9}
    merged, plain = trainer(recipe, moe_fp8_merge_gib=1, **fields), trainer(recipe, **fields)
    norms = [plain.step(number).grad_norm for number in (1, 2)]
    calls, reduced = count_calls(monkeypatch, experts_of(merged.chunks[0])[0], "gemm", "weight_gradient"), []
    for group in (*merged.chunks[0].bucket_groups, *merged.chunks[0].expert_parallel_bucket_groups):
        start = group.start_grad_sync
        group.start_grad_sync = lambda *a, start=start, **k: (start(*a, **k), reduced.append(len(calls)))[0]
    assert [merged.step(number).grad_norm for number in (1, 2)] == pytest.approx(norms, rel=1e-4)
    assert [len(factors) for factors, *_ in calls] == [3] * 8
    assert reduced[-1] == 8
    assert_close(gradients(merged), gradients(plain), 1e-3)


@pytest.mark.parametrize(("recipe", "gib"), [("bf16", 1), (None, 1), ("blockwise", -1)])
def test_merging_that_cannot_happen_is_refused(recipe, gib):
    with pytest.raises(ValueError, match="moe_fp8_merge_gib"):
        trainer(recipe or "off", {"moe_fp8_merge_gib": gib})


def test_megatrons_own_flag_keeps_the_preactivation_in_fp8():
    assert moe_layer("rowwise", activation_func_fp8_input_store=True).experts.recipe.preactivation == "fp8"


def test_only_one_parameter_of_a_projection_passes_through_autograd():
    run, seen = trainer("blockwise"), []
    for name, parameter in experts_of(run.chunks[0])[0].named_parameters():
        parameter.register_hook(lambda _, name=name: seen.append(name))
    run.step(1)
    assert set(seen) == {"linear_fc1.weight0", "linear_fc2.weight0"}


def test_a_model_that_is_dropped_is_freed():
    run = trainer("blockwise")
    run.step(1)
    weight = weakref.ref(experts_of(run.chunks[0])[0].linear_fc1.weight0)
    del run
    gc.collect()
    assert weight() is None


def test_a_model_with_frozen_experts_trains_the_rest(monkeypatch):
    build = training.build_gpt

    def first_step(freeze):
        def build_frozen(*args):
            for experts in experts_of(model := build(*args)):
                freeze(experts)
            return model

        monkeypatch.setattr(training, "build_gpt", build_frozen)
        run = trainer("blockwise", moe_ffn_hidden_size=128)
        return run.step(1), experts_of(run.chunks[0])[0].linear_fc1.weight1

    step, weight = first_step(lambda experts: experts.freeze_to_fp8())
    assert step == first_step(lambda experts: experts.requires_grad_(False))[0]
    assert isinstance(weight, QuantizedTensor)


def test_frozen_experts_save_and_load_their_codes(tmp_path):
    saved, loaded = (moe_layer("blockwise", moe_ffn_hidden_size=128).experts for _ in range(2))
    torch.nn.init.normal_(saved.linear_fc1.weight2)
    saved.freeze_to_fp8()
    loaded.freeze_to_fp8()
    dist_checkpointing.save(saved.sharded_state_dict(), str(tmp_path))
    load_with_megatron(loaded, tmp_path)
    assert torch.equal(loaded.linear_fc1.weight2.dequantize(), saved.linear_fc1.weight2.dequantize())


def test_freezing_that_would_save_nothing_or_break_checkpoints_is_refused():
    with pytest.raises(RuntimeError, match="before DDP"):
        experts_of(trainer("blockwise").chunks[0])[0].freeze_to_fp8()
    with pytest.raises(ValueError, match="multiple of 128"):
        moe_layer("blockwise").experts.freeze_to_fp8()
