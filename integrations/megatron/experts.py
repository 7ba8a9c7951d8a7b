"""The module that takes the place of Megatron's experts."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from torch import Tensor

from ...backends import select_backend
from ...checks import check_width
from ...frozen import check_recipe, frozen_shape
from ...history import AmaxHistory, HistoryKeepingModule
from ...ops import expert_mlp
from ...recipes import get_recipe
from ...routed_batch import Routing
from ...weight_cache import WeightCachingModule
from .linear import ExpertLinear
from .recipe_state import sharded_history
from .settings import activation_of, refuse_unsupported


class MegatronExperts(MegatronModule, WeightCachingModule, HistoryKeepingModule):
    """`TEGroupedMLP`'s interface and parameters over `expert_mlp`."""

    config: TransformerConfig

    def __init__(
        self, num_local_experts: int, config: TransformerConfig, pg_collection: Any, name: str | None = None
    ) -> None:
        MegatronModule.__init__(self, config)
        refuse_unsupported(config)
        self.num_local_experts = num_local_experts
        self.activation = activation_of(config)
        self.recipe = get_recipe(config.moe_fp8)
        device = torch.device(torch.cuda.current_device())
        select_backend(self.recipe, device)  # Fail now on the wrong GPU.
        # A layer that is later set to `bf16` keeps its empty history, since a checkpoint stacks those of all layers.
        if self.recipe.delayed:
            self.history = AmaxHistory(num_local_experts, (pg_collection.expt_dp, pg_collection.expt_tp))
            self.history.move(device)

        width, ffn, parts = (
            config.moe_latent_size or config.hidden_size,
            config.moe_ffn_hidden_size,
            self.activation.parts,
        )
        check_width("moe_latent_size" if config.moe_latent_size else "hidden_size", width)
        self.linear_fc1 = ExpertLinear(num_local_experts, (parts * ffn, width), 0, parts, config, pg_collection)
        self.linear_fc2 = ExpertLinear(num_local_experts, (width, ffn), 1, 1, config, pg_collection)
        if config.perform_initialization:
            for linear, index in self._initialization_order():
                linear.initialize(
                    index, config.init_method if linear is self.linear_fc1 else config.output_layer_init_method
                )

    def _initialization_order(self) -> Iterable[tuple[ExpertLinear, int]]:
        """That of the class that this replaces, so that a seed gives the weights it would have given."""
        return itertools.product((self.linear_fc1, self.linear_fc2), range(self.num_local_experts))

    def forward(self, x: Tensor, tokens_per_expert: Tensor | Routing, probs: Tensor | None) -> tuple[Tensor, None]:
        if self.config.moe_apply_probs_on_input and probs is not None:
            x, probs = (x * probs.reshape(len(x), 1)).to(x.dtype), None
        parameters: dict[str, Any] = {}
        sinks = {}
        for name, linear in (("fc1", self.linear_fc1), ("fc2", self.linear_fc2)):
            for kind, tensors in linear().items():
                parameters[f"{name}_{kind}"] = tensors
                if sink := linear.sink_for(kind, tensors):
                    sinks[f"{name}_{kind}"] = sink
        parameters.update(activation=self.activation, recipe=self.recipe, cache=self.weight_cache, history=self.history)
        return expert_mlp(x, tokens_per_expert=tokens_per_expert, probs=probs, sinks=sinks, **parameters), None

    def freeze_to_fp8(self) -> None:
        """Keep the weights only as FP8 codes, and train them no further. Call it before DDP wraps the model."""
        check_recipe(self.recipe)
        weight = self.linear_fc1.get_parameter("weight0")
        if any("main_grad" in vars(parameter) for parameter in self.parameters()):
            raise RuntimeError("Freeze the experts before DDP wraps the model, since DDP's buffers keep the weights.")
        if weight.shape != frozen_shape(weight.shape, self.activation.parts):
            raise ValueError(
                "Frozen gated experts need a local moe_ffn_hidden_size that is a multiple of 128, since checkpoints "
                f"cut between gate and up. It is {len(weight) // 2}."
            )
        self.weight_cache.entries.clear()
        self.linear_fc1.freeze_to_fp8()
        self.linear_fc2.freeze_to_fp8()

    def backward_dw(self) -> None:
        self.linear_fc2.backward_dw()
        self.linear_fc1.backward_dw()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        metadata = ensure_metadata_has_dp_cp_group(metadata)
        entries = {
            key: shard
            for name in ("linear_fc1", "linear_fc2")
            for key, shard in getattr(self, name).sharded_entries(prefix, name, sharded_offsets, metadata).items()
        }
        if self.history is not None:
            entries |= sharded_history(self.history, prefix, sharded_offsets, self.linear_fc1.groups)
        return entries


class SequentiallyInitializedExperts(MegatronExperts):
    """Takes the place of `SequentialMLP`, which initializes one whole expert after another, or of `GroupedMLP`."""

    def _initialization_order(self) -> Iterable[tuple[ExpertLinear, int]]:
        return sorted(super()._initialization_order(), key=lambda pair: pair[1])
