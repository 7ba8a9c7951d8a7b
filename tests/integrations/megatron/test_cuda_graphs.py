"""Each of Megatron's CUDA-graph modes trains like eager, or is refused."""

import pytest
import torch
from megatron.core import num_microbatches_calculator, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig, cuda_graphs, enums
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from moe_fp8.integrations.megatron import plugin

from ...reference import TOLERANCE, assert_close
from .models import gradients, moe_layer, needs_te, trainer

NEW = hasattr(TransformerConfig, "cuda_graph_modules")
FIELD, Part = ("cuda_graph_modules", enums.CudaGraphModule) if NEW else ("cuda_graph_scope", enums.CudaGraphScope)
TE, ROUTER = "transformer_engine", ["moe_router", "moe_preprocess"]
ALLOWED = [(TE, ["attn"], "delayed"), (TE, ["moe_router"], "bf16"), (TE, ["attn", *ROUTER], "blockwise")]
ALLOWED += [("local", ROUTER, "blockwise")]


def mode(impl, parts):
    return {"cuda_graph_impl": impl, FIELD: [Part[part] for part in parts]}


@pytest.mark.parametrize(
    ("impl", "parts"),
    [
        *((impl, parts) for impl in (TE, "local") for parts in ([], ["moe"], ["attn", "moe"])),
        ("local", ["attn"]),
        ("local", ["mlp", *ROUTER]),
        ("full_iteration", []) if NEW else ("local", ["full_iteration"]),
    ],
    ids=str,
)
def test_graphs_that_would_hold_the_experts_are_refused(impl, parts):
    with pytest.raises(ValueError, match=f"cuda_graph_impl='{impl}' with {FIELD}=.*capture the experts"):
        moe_layer("blockwise", **mode(impl, parts))


@pytest.mark.parametrize(
    "fields",
    [
        {"overlap_moe_expert_parallel_comm": True},
        {"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]},
        {"inference_cuda_graph_scope": enums.InferenceCudaGraphScope.block if NEW else None},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_graphs_cannot_be_combined_with(fields):
    with pytest.raises(ValueError, match=f"cuda_graph_impl='local' with {next(iter(fields))}"):
        moe_layer("blockwise", **mode("local", ROUTER), **fields)


def test_a_hybrid_model_may_graph_its_attention():
    layer = moe_layer("blockwise", **mode("local", ["attn", "mamba"]), is_hybrid_model=True)
    assert type(layer.token_dispatcher).__name__ == "LocalDispatcher"


def assert_trains_like_eager(monkeypatch, impl, parts, recipe, tolerance, after_first_step, loss_tolerance=0, **fields):
    """Each step starts from the weights that the steps before have left in the model with graphs."""
    fields |= {"overlap_grad_reduce": True, "moe_fp8_merge_gib": float(recipe == "blockwise"), "lr": 3e-3}
    with monkeypatch.context() as patch:
        if "moe_router" in parts:  # The two dispatchers round differently.
            patch.setattr(plugin, "replace_dispatcher", lambda layer: None)
        eager = trainer(recipe, **fields)
    if impl == "local":  # Only this class captures around the experts.
        monkeypatch.setattr(gpt_layer_specs, "TransformerLayer", MoETransformerLayer)
    run = trainer(recipe, mode(impl, parts) | {"cuda_graph_warmup_steps": 1}, **fields)
    assert impl == TE or run.chunks[0].module.module.decoder.layers[0].use_partial_cudagraphs
    assert impl == TE or not any(module._forward_pre_hooks for module in run.chunks[0].modules())
    for number in (1, 2, 3):
        for own, given in zip(eager.chunks[0].parameters(), run.chunks[0].parameters(), strict=True):
            own.data.copy_(given.data)
        assert run.step(number).loss == pytest.approx(eager.step(number).loss, rel=loss_tolerance, abs=0)
        assert_close(gradients(run), gradients(eager), tolerance)
        if number == 1:
            after_first_step(run)


@pytest.mark.parametrize(("impl", "parts", "recipe"), ALLOWED[::3], ids=str)
def test_the_steps_around_the_graphs_are_those_of_eager(monkeypatch, impl, parts, recipe):
    """Without any capture, these modes still cut the layer up, or stop DDP from marking gradients as unwritten."""
    monkeypatch.setattr(cuda_graphs, "CudaGraphManager", lambda *args, **kwargs: None)
    assert_trains_like_eager(monkeypatch, impl, parts, recipe, 0, lambda run: None)


@pytest.fixture
def ready_to_capture():
    """What Megatron's training script sets up for graphs."""
    tensor_parallel.random.initialize_rng_tracker(use_te_rng_tracker=True, force_reset=True)
    num_microbatches_calculator.init_num_microbatches_calculator(0, None, 6, 2, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.compiler.set_stance("force_eager"):
        yield
        torch.cuda.synchronize()
    cuda_graphs.delete_cuda_graphs()
    num_microbatches_calculator.destroy_num_microbatches_calculator()
    tensor_parallel.random.initialize_rng_tracker(force_reset=True)


@needs_te
@pytest.mark.gpu
@pytest.mark.parametrize(("impl", "parts", "recipe"), ALLOWED, ids=str)
def test_graphs_around_the_experts_train_like_eager(ready_to_capture, monkeypatch, impl, parts, recipe):
    def capture(run):
        if impl == "local":  # The schedule has done it.
            assert cuda_graphs._CudagraphGlobalRecord.cudagraph_created
            return
        job, config = run.job, run.chunks[0].config
        helper = cuda_graphs.TECudaGraphHelper(
            run.chunks, config, job.seq_length, job.micro_batch_size, [run.optimizer]
        )
        helper.create_cudagraphs()
        assert helper.graphs_created()

    # A graph may add up the BF16 gradients of a residual in another order. A lost micro-batch would be over 30%.
    options, tolerance = {"transformer_impl": TE}, 0.02
    if "attn" in parts:
        # Captured attention rounds differently in forward too. That changes FP8 codes, and could change the routing.
        options, tolerance = options | {"loss_tolerance": 1e-4, "moe_router_topk": 4}, TOLERANCE[recipe]
    assert_trains_like_eager(monkeypatch, impl, parts, recipe, tolerance, capture, **options)
