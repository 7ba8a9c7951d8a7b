"""The expert MLPs that the benchmark compares. Each adds its weight gradients into FP32 buffers."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_fp8
from moe_fp8.recipes import RECIPES


@dataclass(frozen=True)
class Workload:
    """One GPU's share of a MoE layer, for one micro-batch."""

    hidden: int
    ffn: int
    experts: int
    rows: int
    bias: bool = False
    top_k: int = 1
    hot_share: float = 0  # Of the rows, that the first expert gets on top of its part of the others.


class Candidate(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]  # x, counts on the host, probs
    parameters: list[Tensor]
    context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    after_first_step: Callable[[], None] = lambda: None
    tokens: int | None = None  # If it routes them itself, and takes no sorted rows.
    micro_batches: int = 1
    around_step: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def grouped_experts(work: Workload, recipe: str, cached: bool = True) -> Candidate:
    experts = moe_fp8.GroupedExperts(
        work.experts, work.hidden, work.ffn, bias=work.bias, recipe=recipe, device="cuda", dtype=torch.bfloat16
    )
    experts.sinks = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in experts.named_parameters()}
    candidate = Candidate(experts, list(experts.parameters()), moe_fp8.reuse_weights(*[experts] * cached))
    return candidate._replace(after_first_step=experts.history.update) if experts.history else candidate


def merging(work: Workload, recipe: str) -> Candidate:
    merge = functools.partial(moe_fp8.merge_weight_gradients, math.inf)
    return grouped_experts(work, recipe)._replace(micro_batches=4, around_step=merge)


def frozen(work: Workload) -> Candidate:
    experts = moe_fp8.GroupedExperts(work.experts, work.hidden, work.ffn, device="cuda", dtype=torch.bfloat16)
    return Candidate(experts.freeze_to_fp8(), [])


@functools.cache
def _start_megatron() -> None:
    from megatron.core import parallel_state, tensor_parallel

    from moe_fp8.integrations import megatron

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    megatron.enable()


def megatron_experts(
    work: Workload,
    te_recipe: str | None = None,
    ours: str | None = None,
    whole_layer: bool = False,
    padded: bool = False,
    fp8_param: bool = False,
) -> Candidate:
    """TEGroupedMLP with fused SwiGLU and, after the first call, cached FP8 weights. Or the plugin in its place.

    The whole layer has Megatron's router, and with Transformer Engine its fused permutation.
    """
    _start_megatron()
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.fp8_utils import get_fp8_context
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module

    config = TransformerConfig(
        num_layers=1,
        hidden_size=work.hidden,
        num_attention_heads=16,
        num_moe_experts=work.experts,
        moe_ffn_hidden_size=work.ffn,
        moe_grouped_gemm=True,
        moe_router_topk=work.top_k,
        moe_router_pre_softmax=work.top_k == 1,
        moe_router_dtype="fp32",
        moe_router_padding_for_quantization=padded,
        moe_token_dispatcher_type="alltoall",
        moe_permute_fusion=ours is None,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=work.bias,
        gradient_accumulation_fusion=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8={None: None, "blockwise": "e4m3"}.get(te_recipe, "hybrid"),
        fp8_recipe=te_recipe or "delayed",
        fp8_param=fp8_param,
    )
    config.moe_fp8 = ours
    spec = get_moe_module_spec(use_te=ours is None, num_experts=work.experts, moe_grouped_gemm=ours is None)
    with get_fp8_context(config, is_init=True):
        layer = (spec(config=config) if callable(spec) else build_module(spec, config=config)).cuda()
    layer.set_layer_number(1)
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), layer)

    def forward(x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        layer = ddp.module
        with get_fp8_context(config):
            return layer(x.unsqueeze(1))[0].squeeze(1) if whole_layer else layer.experts(x, counts, probs)[0]

    tokens = work.rows // work.top_k if whole_layer else None
    return Candidate(forward, [], moe_fp8.reuse_weights(layer), tokens=tokens)


@torch.compile(dynamic=True)
def _swiglu(h: Tensor, probs: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=1)
    return (F.silu(gate) * up * probs[:, None]).to(h.dtype)


def torch_bf16(work: Workload) -> Candidate:
    """`torch._grouped_mm` around a compiled SwiGLU. It leaves the bias out, which favours it."""
    shapes = (2 * work.ffn, work.hidden), (work.hidden, work.ffn)
    weights = [
        (0.02 * torch.randn(work.experts, *shape, device="cuda")).bfloat16().requires_grad_() for shape in shapes
    ]
    for weight in weights:
        total = torch.zeros_like(weight, dtype=torch.float32)

        def accumulate(weight: Any, total: Tensor = total) -> None:
            total.add_(weight.grad)

        weight.register_post_accumulate_grad_hook(accumulate)

    def forward(x: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        ends = counts.cumsum(0).int().pin_memory().cuda(non_blocking=True)
        return torch._grouped_mm(_swiglu(torch._grouped_mm(x, weights[0].mT, ends), probs), weights[1].mT, ends)

    return Candidate(forward, weights)


CANDIDATES: dict[str, Callable[[Workload], Candidate]] = {
    "blockwise": functools.partial(grouped_experts, recipe="blockwise"),
    "blockwise-merged": functools.partial(merging, recipe="blockwise"),
    "delayed-merged": functools.partial(merging, recipe="delayed"),
    "blockwise-fp8-h": functools.partial(grouped_experts, recipe="blockwise+fp8_preactivation"),
    "blockwise-recomputed-h": functools.partial(grouped_experts, recipe="blockwise+recomputed_preactivation"),
    "blockwise-frozen": frozen,
    "blockwise-uncached": functools.partial(grouped_experts, recipe="blockwise", cached=False),
    "blockwise-megatron": functools.partial(megatron_experts, ours="blockwise"),
    **{name: functools.partial(grouped_experts, recipe=name) for name in RECIPES if name != "blockwise"},
    "te-blockwise": functools.partial(megatron_experts, te_recipe="blockwise"),
    "te-blockwise-fp8-param": functools.partial(megatron_experts, te_recipe="blockwise", fp8_param=True),
    "te-tensorwise": functools.partial(megatron_experts, te_recipe="tensorwise"),
    "te-delayed": functools.partial(megatron_experts, te_recipe="delayed"),
    "te-bf16": megatron_experts,
    "torch-bf16": torch_bf16,
    "layer-blockwise": functools.partial(megatron_experts, ours="blockwise", whole_layer=True),
    "layer-fp8-h": functools.partial(megatron_experts, ours="blockwise+fp8_preactivation", whole_layer=True),
    "layer-te": functools.partial(megatron_experts, te_recipe="blockwise", whole_layer=True),
    "layer-te-padded": functools.partial(megatron_experts, te_recipe="blockwise", whole_layer=True, padded=True),
}
