"""One projection's parameters, with the names, order and checkpoint keys of Megatron's `TEGroupedLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from ...checks import check_width
from ...frozen import freeze
from .gradients import LedSink, MainGradSink, unread_gradients


class ExpertLinear(nn.Module):
    """Holds `weight0`, `bias0`, `weight1` and so on. Expert tensor parallelism splits them on `partition_dim`."""

    def __init__(
        self,
        experts: int,
        shape: tuple[int, int],
        partition_dim: int,
        parts: int,
        config: TransformerConfig,
        groups: Any,
    ) -> None:
        super().__init__()
        self.num_gemms, self.full_shape, self.partition_dim, self.parts = experts, shape, partition_dim, parts
        self.config, self.groups = config, groups
        kinds = ("weight", "bias") if config.add_bias_linear else ("weight",)
        self._names = {kind: [f"{kind}{index}" for index in range(experts)] for kind in kinds}
        self._backlog: list[Callable[[], None]] = []
        self._delayed_hooks: list[Callable[[], None]] = []
        self._led: dict[str, LedSink] = {}

        local_shape, ranks = list(shape), groups.expt_tp.size()
        check_width("moe_ffn_hidden_size / expert_tensor_parallel_size", shape[partition_dim] / parts / ranks)
        local_shape[partition_dim] //= ranks
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        for index in range(experts):
            weight = nn.Parameter(torch.empty(local_shape, dtype=config.params_dtype, device=device))
            self._register(f"weight{index}", weight, partitioned=True)
            if config.add_bias_linear:
                self._register(f"bias{index}", nn.Parameter(weight.new_zeros(local_shape[0])), partition_dim == 0)

    def _register(self, name: str, parameter: nn.Parameter, partitioned: bool) -> None:
        config = self.config
        own_groups = (
            config.expert_model_parallel_size > 1 or self.groups.expt_tp.size() != config.tensor_model_parallel_size
        )
        delayed = config.delay_wgrad_compute or getattr(config, "overlap_dispatch_backward_with_experts_wgrad", False)
        vars(parameter).update(allreduce=not own_groups, skip_backward_post_hook=delayed)
        if partitioned:
            layers.set_tensor_model_parallel_attributes(parameter, True, self.partition_dim, self.parts)
        self.register_parameter(name, parameter)

    def initialize(self, index: int, init_method: Callable[[Tensor], None]) -> None:
        weight, dim, group = self.get_parameter(f"weight{index}"), self.partition_dim, self.groups.expt_tp
        if self.config.use_cpu_initialization:
            layers._initialize_affine_weight_cpu(
                weight, *self.full_shape, weight.shape[dim], dim, init_method, self.parts,
                params_dtype=weight.dtype, rank=group.rank(), world_size=group.size(),
                skip_set_tensor_parallel_attributes=True,
            )  # fmt: skip
        else:
            with layers.get_cuda_rng_tracker().fork(layers.get_expert_parallel_rng_tracker_name()):
                init_method(weight)

    def freeze_to_fp8(self) -> None:
        for name in self._names["weight"]:
            frozen = freeze(weight := self.get_parameter(name), self.parts)
            vars(frozen).update({key: value for key, value in vars(weight).items() if key not in vars(frozen)})
            self.register_parameter(name, frozen)

    def forward(self) -> dict[str, list[Tensor]]:
        """Return the weights, and the biases if any. Being called runs the hooks in which DDP waits for them."""
        parameters: dict[str, Any] = self._parameters  # `getattr` is slow on a module, and this runs on every call.
        return {kind: [*map(parameters.__getitem__, names)] for kind, names in self._names.items()}

    def join(self, ddp: Any) -> None:
        given = {} if self._delayed_hooks else self.forward()
        self._led = {kind: LedSink(tensors, ddp) for kind, tensors in given.items() if MainGradSink.fits(tensors)}

    def sink_for(self, kind: str, parameters: list[Tensor]) -> MainGradSink | None:
        if (led := self._led.get(kind)) and led.serves(parameters):
            return led
        # Only if DDP has handed over its hooks will it wait for `backward_dw` before it reduces.
        backlog = self._backlog if self._delayed_hooks else None
        return MainGradSink(parameters, backlog) if MainGradSink.fits(parameters) else None

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        self._delayed_hooks.append(hook)

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Compute the gradients that backward left, and tell DDP that they are there."""
        if not self._delayed_hooks:
            return
        while self._backlog:
            self._backlog.pop(0)()
        for parameters in self.forward().values():
            for parameter, gradient in zip(parameters, unread_gradients(parameters), strict=True):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = gradient
        for hook in self._delayed_hooks:
            hook()

    def get_extra_state(self) -> Tensor:
        """Stock models expect this entry. Empty is how Transformer Engine writes that there is no FP8 state."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        """Scales come from the data on every call, so another recipe's state has no use here."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for index in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{index}", None)
        state_dict.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def sharded_entries(
        self, prefix: str, name: str, offsets: tuple[Any, ...], metadata: dict[str, Any]
    ) -> dict[str, Any]:
        """This module's part of the sharded state dict, as the child `name` of the experts at `prefix`."""
        groups, singletons = self.groups, metadata.get("singleton_local_shards", False)
        parameters = self.forward()
        split_on = {"weight": self.partition_dim, **({"bias": 0} if self.partition_dim == 0 else {})}
        entries = {}
        for index in range(self.num_gemms):
            expert = groups.ep.rank() * self.num_gemms + index
            position = (len(offsets), expert, groups.ep.size() * self.num_gemms)
            own_offsets = offsets if singletons else (*offsets, position)
            state = {kind: tensors[index] for kind, tensors in parameters.items()} | {
                "_extra_state": self.get_extra_state()
            }
            shards = make_sharded_tensors_for_checkpoint(
                state, "", split_on, own_offsets, tp_group=groups.expt_tp, dp_cp_group=metadata["dp_cp_group"]
            )
            replace_prefix_for_sharding(shards, "", f"{prefix}experts.{f'{expert}.' if singletons else ''}{name}.")
            for kind, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], groups.expt_dp.rank())
                if self.parts == 2 and kind in parameters:
                    shard = apply_swiglu_sharded_factory(shard, own_offsets, singletons)
                suffix = index if index or kind in parameters else ""
                entries[f"{prefix}{name}.{kind}{suffix}"] = shard
        return entries
