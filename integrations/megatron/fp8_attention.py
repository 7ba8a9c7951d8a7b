"""`config.moe_fp8_attention`: the core of each attention block in FP8.

The spec's `core_attention` module stays, with its hooks and whatever it adds to a checkpoint. Only its forward changes.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...backends import EMULATED
from ...fused_attention import attention, twin
from ...fused_attention.support import select_kernels
from ...history import STATE_KEY, AmaxHistory, HistoryKeepingModule
from .patching import announce, refuse_late_switch, wrap
from .recipe_state import replicated_history
from .settings import LAYER_CLASS, chosen_recipe, conflicts_with, recipe_of_layer, refuse

_CHILD = "fp8_attention"
_STOCK_CORES = ("DotProductAttention", "TEDotProductAttention", "CausalAttention")
_FIXED: dict[str, tuple[object, str]] = {
    "attention_dropout": (0, "FP8 attention has no dropout: pass --attention-dropout 0"),
    "attn_logit_softcapping": (None, "cuDNN's FP8 backward cannot change the scores"),
    "context_parallel_size": (1, "each rank would attend to its own part of the sequence only"),
    "cuda_graph_impl": ("none", "it would capture the passes that measure the first scales"),
    "experimental_attention_variant": (None, "only plain softmax attention is converted"),
    "fp8_dot_product_attention": (False, "both would quantize attention"),
    "fp8_multi_head_attention": (False, "both would quantize attention"),
    "log_max_attention_logit": (False, "FP8 attention does not report its largest score"),
    "qk_clip": (False, "FP8 attention does not report its largest score"),
    "softmax_type": ("vanilla", "cuDNN's FP8 softmax has no offset"),
    "window_size": (None, "cuDNN's FP8 backward has no sliding window"),
}

# All layers get the same mask, and reading it waits for the GPU.
_read_masks = WeakIdKeyDictionary()


class FP8Attention(HistoryKeepingModule):
    """The child `fp8_attention` of an attention block."""

    history: AmaxHistory
    backend: str | None = None  # None in a layer that stays in BF16.

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.mask_type = block.attn_mask_type
        self.scale = getattr(block, "softmax_scale", block.config.softmax_scale)  # MLA has its own.
        self.history = AmaxHistory(1)
        self.history.move(torch.device(torch.cuda.current_device()))
        self.history.group = self.groups = (block.pg_collection.tp, _data_parallel_group(block.pg_collection))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        **extras: Any,
    ) -> Tensor:
        if given := [name for name, extra in extras.items() if extra is not None]:
            raise ValueError(
                f"moe_fp8_attention cannot take {' or '.join(given)}: cuDNN's FP8 backward has no packed sequences "
                "(THD) and no bias."
            )
        causal = "causal" in (attn_mask_type or self.mask_type).name
        options: dict[str, Any] = {"causal": causal, "scale": self.scale, "history": self.history}
        if attention_mask is not None:
            options |= _lengths(attention_mask, causal, query.shape[1])
        return attention(query, key, value, layout="sbhd", **options).flatten(2)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None) -> Any:
        return replicated_history(self.history, prefix, sharded_offsets, *self.groups)


def _data_parallel_group(groups: Any) -> Any:
    """A block that is built on its own gets only the groups that stock attention needs."""
    return vars(groups).get("dp_cp") or parallel_state.get_data_parallel_group(with_context_parallel=True)


def _lengths(mask: Tensor, causal: bool, batch: int) -> dict[str, Tensor]:
    known, state = _read_masks.get(mask), (causal, batch, None if mask.is_inference() else mask._version)
    if known is None or known[0] != state or mask.is_inference():
        known = _read_masks[mask] = state, _read_mask(mask, causal, batch)
    return known[1]


def _read_mask(mask: Tensor, causal: bool, batch: int) -> dict[str, Tensor]:
    """The lengths that a mask stands for. It is [batch or 1, 1, queries or 1, keys], and true where it hides."""
    if mask.dtype != torch.bool or mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(
            f"moe_fp8_attention needs a boolean mask of [batch, 1, queries, keys], not {mask.dtype} {list(mask.shape)}."
        )
    seen = ~mask[:, 0]
    triangular = causal and seen.shape[1] > 1
    seen = seen.tril() if triangular else seen
    queries, keys = seen.any(2).sum(1), seen.any(1).sum(1)
    rows, cols = (torch.arange(size, device=mask.device) for size in seen.shape[1:])
    padded = (rows[:, None] < queries.view(-1, 1, 1)) & (cols < keys.view(-1, 1, 1))
    if not torch.equal(seen, padded.tril() if triangular else padded):
        raise ValueError(
            "moe_fp8_attention has causal masks and padding at a sequence's end only, but this attention mask hides "
            "something else, as --reset-attention-mask or padding on the left would."
        )
    found = {"query_lengths": (queries.cpu(), len(rows)), "key_lengths": (keys.cpu(), len(cols))}
    return {name: lengths.expand(batch) for name, (lengths, size) in found.items() if (lengths < size).any()}


def install() -> None:
    wrap(LAYER_CLASS, "__init__", _build_layer)
    wrap(Attention, "__init__", _build_block)
    wrap(GPTModel, "__init__", _build_model)


def _build_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    config = kwargs["config"] if "config" in kwargs else args[0]
    if not isinstance(config.moe_fp8_attention, bool):
        raise ValueError(f"moe_fp8_attention must be True or False, not {config.moe_fp8_attention!r}.")
    if config.moe_fp8_attention:
        if chosen_recipe(config) is None:
            raise ValueError("moe_fp8_attention needs moe_fp8.")
        refuse("moe_fp8_attention", conflicts_with(config, _FIXED))
    original(layer, *args, **kwargs)
    if config.moe_fp8_attention:
        for block in [module for module in layer.modules() if isinstance(module, Attention)]:
            _convert(block, in_use=recipe_of_layer(layer).rows is not None)


def _convert(block: Any, in_use: bool) -> None:
    """A layer that stays in BF16 gets an empty history too, since a checkpoint stacks those of all layers."""
    core, config = block.core_attention, block.config
    if (name := type(core).__name__) not in _STOCK_CORES:
        raise ValueError(f"moe_fp8_attention replaces Megatron's own core attention, but the layer spec has {name}.")
    block.add_module(_CHILD, ours := FP8Attention(block))
    if in_use:
        sizes = (block.q_head_dim, config.v_head_dim) if hasattr(block, "q_head_dim") else (config.kv_channels,)
        kernels = select_kernels(ours.history.window.device, *sizes)  # Fail now on the wrong GPU.
        ours.backend = EMULATED.name if kernels is twin else "cuDNN"
        core.forward = ours.forward


def _build_block(original: Callable[..., None], block: Any, *args: Any, **kwargs: Any) -> None:
    original(block, *args, **kwargs)
    refuse_late_switch(block, _refuse_unconverted)
    block.register_load_state_dict_pre_hook(_fit_history)


def _refuse_unconverted(block: Any, _: object) -> None:
    if getattr(block.config, "moe_fp8_attention", False) and _CHILD not in block._modules:
        raise RuntimeError(
            f"moe_fp8_attention is set, but this {type(block).__name__} was built before that, or outside a "
            "TransformerLayer. Set it before building the model."
        )


def _fit_history(block: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    key = f"{prefix}{_CHILD}.{STATE_KEY}"
    if _CHILD not in block._modules:
        state.pop(key, None)
    elif any(name.startswith(prefix) for name in state):  # What is there was measured with other weights.
        state.setdefault(key, torch.zeros_like(block.fp8_attention.history.window))


def _build_model(original: Callable[..., None], model: GPTModel, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if ours := [module for module in model.modules() if isinstance(module, FP8Attention) and module.backend]:
        announce(f"{len(ours)} attention block{' uses' if len(ours) == 1 else 's use'} FP8 on {ours[0].backend}")
