"""Megatron's two switches, on one rank."""

import sys
import types

import pytest
import torch
from megatron.core.pipeline_parallel import fine_grained_activation_offload as fine_grained
from megatron.core.pipeline_parallel import get_forward_backward_func

from moe_fp8.integrations.megatron import offloading
from moe_fp8.integrations.megatron.trainer import _forward_step
from moe_fp8.offload.link import LINKS
from moe_fp8.saved import kind_of

from ...moe_fp8.offload.links import SimulatedLink
from ...reference import assert_close
from .models import SPECS, gradients, moe_layer, trainer

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def layers(count):
    return {"cpu_offloading": True, "cpu_offloading_num_layers": count}


def modules(*names):
    return {"fine_grained_activation_offloading": True, "offload_modules": list(names), "min_offloaded_tensor_size": 1}


@pytest.fixture(autouse=True)
def moved(monkeypatch):
    """The kinds of the tensors that Megatron's own machinery copies."""
    monkeypatch.setattr(offloading, "MIN_BYTES", 1024)
    if not torch.cuda.is_available():
        monkeypatch.setitem(LINKS, torch.device("cpu"), SimulatedLink())
    fine_grained.PipelineOffloadManager.reset_instance()
    kinds, offload = [], fine_grained.ChunkOffloadHandler.offload

    def spy(handler, tensor, *args, **kwargs):
        kinds.append(kind_of(tensor))
        return offload(handler, tensor, *args, **kwargs)

    monkeypatch.setattr(fine_grained.ChunkOffloadHandler, "offload", spy)
    return kinds


def train_both(fields, recipe="blockwise", **job):
    job = {"micro_batches": 2, "num_layers": 3} | job
    runs = trainer(recipe, fields, **job), trainer(recipe, **job)
    for number in (1, 2):
        assert runs[0].step(number) == runs[1].step(number)
        assert_close(*map(gradients, runs), 0)
    return runs


def report_of(run):
    return run.chunks[0].module.module.decoder.offload_report


@pytest.mark.parametrize("recipe", ["blockwise", "off"])
def test_the_first_layers_move_and_train_alike(recipe):
    run, _ = train_both(layers(3), recipe, num_layers=4)
    one_layer = trainer(recipe, layers(1), micro_batches=1)
    one_layer.step(1)
    report = report_of(run)
    assert report.moved_bytes == pytest.approx(3 * report_of(one_layer).moved_bytes, rel=0.05)
    assert report.fetched_bytes > 0.95 * report.moved_bytes


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        (["expert_fc1"], {"input"}),
        (["moe_act"], {"preactivation"}),
        (["expert_fc1", "moe_act"], {"input", "preactivation"}),
    ],
)
def test_each_module_moves_its_own_tensors_and_trains_alike(moved, impl, names, kinds):
    train_both(modules(*names), transformer_impl=impl)
    assert set(moved) == kinds


def test_an_evaluation_between_steps_leaves_offloading_on(moved):
    run, baseline = train_both(modules("moe_act"))
    counts = []
    for number in (3, 4):
        moved.clear()
        assert run.step(number) == baseline.step(number)
        counts.append(len(moved))
        evaluate(run)
    assert counts[0] == counts[1] > 0


@torch.no_grad()
def evaluate(run):
    batches = iter(run.corpus.sample((2, 2, 33), (0, 0), 0).cuda())
    sizes = {"num_microbatches": 2, "seq_length": 32, "micro_batch_size": 2}
    get_forward_backward_func()(
        forward_step_func=_forward_step, data_iterator=[batches], model=run.chunks, forward_only=True, **sizes
    )


def test_the_experts_move_beside_other_modules_and_recompute_elsewhere(moved):
    recompute = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "moe_act"]}
    train_both(modules("qkv_linear", "expert_fc1", "moe_act") | recompute)
    assert set(moved) == {None, "input", "preactivation"}


@pytest.mark.parametrize(
    ("fields", "both"),
    [
        (layers(1) | FULL, "cpu_offloading cannot .* recompute_granularity"),
        (layers(1) | {"overlap_moe_expert_parallel_comm": True}, "cpu_offloading .* overlap_moe_expert_parallel_comm"),
        (layers(1) | {"cpu_offloading_activations": False}, "cpu_offloading .* cpu_offloading_activations"),
        (layers(1) | {"cpu_offloading_weights": True}, "cpu_offloading_weights"),
        (modules("moe_act") | FULL, "offload_modules.* recompute_granularity"),
        (
            modules("expert_fc1") | {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
            "offload_modules.* recompute_modules",
        ),
    ],
)
def test_a_pair_that_would_move_nothing_is_refused_naming_both(fields, both):
    with pytest.raises(ValueError, match=both):
        trainer("blockwise", fields)


def test_the_command_line_takes_fine_grained_offloading_with_the_local_spec(monkeypatch):
    def validate_args(args, defaults=None):
        assert args.transformer_impl == "transformer_engine" or not args.fine_grained_activation_offloading
        return args

    for name in ("megatron.training.arguments", "megatron.training.initialize"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].validate_args = validate_args
    offloading.accept_fine_grained_flag()
    args = types.SimpleNamespace(transformer_impl="local", fine_grained_activation_offloading=True)
    assert sys.modules["megatron.training.initialize"].validate_args(args, {}).fine_grained_activation_offloading


def test_the_experts_mark_their_tensors_for_the_hooks_of_transformer_engine(monkeypatch):
    monkeypatch.setattr(offloading, "_uses_te_layers", lambda config: True)
    layer, marked = moe_layer("blockwise", **layers(1)), set()

    def pack(tensor):
        if getattr(tensor, "activation_offloading", False):
            marked.add(kind_of(tensor))
        return tensor.detach()

    x = torch.randn(16, 2, 64, dtype=torch.bfloat16).cuda().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = layer(x)[0]
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, layer(x)[0])))
    assert marked == {"input", "preactivation"}


@pytest.mark.gpu
@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize("fields", [layers(2), modules("expert_fc1", "moe_act")], ids=["layers", "modules"])
def test_memory_falls_by_at_least_what_two_layers_of_experts_save(impl, fields):
    sizes = {"hidden_size": 256, "moe_ffn_hidden_size": 2048, "seq_length": 32, "micro_batch_size": 32}
    runs, held = train_both(fields, transformer_impl=impl, num_layers=4, **sizes), []
    for run in runs:
        block = run.chunks[0].module.module.decoder
        block.register_forward_pre_hook(lambda *_: held.append(-torch.cuda.memory_allocated()))
        block.register_forward_hook(lambda *_: held.append(held.pop() + torch.cuda.memory_allocated()))
        run.step(3)
    preactivation = 2 * 32 * 32 * 2 * 2048 * 2
    assert held[2] - held[0] >= 2 * preactivation
