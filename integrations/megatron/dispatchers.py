"""Token dispatchers that leave the gathering of rows, and their transfer, to the experts."""

from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher, MoETokenDispatcher
from torch import Tensor

from ...exchange import Exchange
from ...kernels.members import upload
from ...routed_batch import Routing
from .settings import graphed_parts


class _AroundExperts:
    """Nothing lies between the experts and the last step. Overlapped shared experts run beside all of them."""

    overlapped: Any = None

    def set_shared_experts(self, shared_experts: Any) -> None:
        self.overlapped = shared_experts

    def start_shared_experts(self, tokens: Tensor) -> None:
        if (shared := self.overlapped) is not None:
            shared.pre_forward_comm(tokens)
            shared.linear_fc1_forward_and_act()
            shared.linear_fc2_forward()
            shared.post_forward_comm()

    def add_shared_experts(self, output: Tensor) -> Tensor:
        return output if self.overlapped is None else output + self.overlapped.get_output()

    def combine_preprocess(self, output: Tensor) -> Tensor:
        return output

    def token_combine(self, output: Tensor) -> Tensor:
        return output


class LocalDispatcher(_AroundExperts, MoETokenDispatcher):
    """For a rank that holds all experts whole. It moves no token, and never waits for the GPU."""

    def dispatch_preprocess(self, tokens: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self.start_shared_experts(tokens)
        # Dropped and padding tokens have fewer than k experts.
        chosen, ids = routing_map.view(torch.uint8).topk(self.config.moe_router_topk, sorted=False)
        self.hidden_shape, self.expert_ids = tokens.shape, ids.where(chosen.view(torch.bool), routing_map.shape[1])
        return tokens.reshape(-1, tokens.shape[-1]), probs.gather(1, ids)

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, weights

    def dispatch_postprocess(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Routing, Tensor]:
        return tokens, Routing(self.__dict__.pop("expert_ids")), weights

    def combine_postprocess(self, output: Tensor) -> Tensor:
        return self.add_shared_experts(output.view(self.hidden_shape))


class Fp8Dispatcher(_AroundExperts, MoEAlltoAllTokenDispatcher):
    """Megatron's own order of tokens and its counts. Codes carry no gradient, so the experts send them."""

    tokens_per_expert: Tensor | None

    def dispatch_preprocess(self, tokens: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self.start_shared_experts(tokens)
        return super().dispatch_preprocess(tokens, routing_map, probs)

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self._maybe_dtoh_and_synchronize("before_ep_alltoall", self.tokens_per_expert)
        self.tokens_per_expert = None
        return tokens, all_to_all(self.ep_group, probs, self.output_splits, self.input_splits)

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Routing, Tensor]:
        sent, received = (
            [len(tokens) // self.ep_size] * self.ep_size if splits is None else splits.tolist()
            for splits in (self.input_splits, self.output_splits)
        )
        ids = torch.zeros_like(probs, dtype=torch.int32)
        if self.num_local_experts > 1:  # Each rank's tokens arrive sorted by expert.
            counts = upload(self.num_global_tokens_per_local_expert.flatten(), probs.device)
            ids = torch.repeat_interleave(counts, output_size=len(probs)) % self.num_local_experts
        return tokens, Routing(ids[:, None], Exchange(self.ep_group, sent, received)), probs[:, None]

    def combine_postprocess(self, output: Tensor) -> Tensor:
        return self.add_shared_experts(super().combine_postprocess(output))


def replace_dispatcher(layer: MoELayer) -> None:
    """Where Megatron's is left in place, the experts get sorted rows."""
    config, stock, groups = layer.config, layer.token_dispatcher, layer.experts.linear_fc1.groups
    # Padding to capacity gives a token more than k experts, and a router's graph returns Megatron's attributes.
    plain = not config.moe_pad_expert_input_to_capacity and "moe_router" not in graphed_parts(config)
    if config.moe_token_dispatcher_type != "flex" and stock.ep_size == stock.tp_size == 1 and plain:
        layer.token_dispatcher = LocalDispatcher(config, groups)
    elif config.moe_fp8_dispatch and stock.ep_size > 1:
        layer.token_dispatcher = Fp8Dispatcher(layer.num_local_experts, layer.local_expert_indices, config, groups)
    if layer.token_dispatcher is not stock and stock.shared_experts is not None:
        layer.token_dispatcher.set_shared_experts(stock.shared_experts)
