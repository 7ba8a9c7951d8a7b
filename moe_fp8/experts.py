"""The experts of one MoE layer, as a module."""

from typing import Self

import torch
from torch import Tensor, nn

from .activations import Activation, get_activation
from .backends import select_backend
from .checks import Counts, check_width
from .frozen import check_recipe, freeze
from .handles import Addressable
from .history import AmaxHistory, HistoryKeepingModule
from .kernels.members import PerExpert
from .ops import expert_mlp
from .recipes import Recipe, get_recipe
from .routed_batch import Routing
from .sinks import GradientSink, HeldSinks
from .weight_cache import WeightCachingModule


class GroupedExperts(Addressable, WeightCachingModule, HistoryKeepingModule):
    """Expert MLPs with stacked parameters. With a gated activation, `fc1_weight` holds gate rows, then up rows.

    `sinks` maps a parameter's name to a buffer that its gradient is added into, in place of `.grad`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        recipe: str | Recipe = "blockwise",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_experts < 1:
            raise ValueError(f"num_experts must be at least 1, not {num_experts}.")
        check_width("hidden_size", hidden_size)
        check_width("ffn_hidden_size", ffn_hidden_size)
        self.num_experts, self.hidden_size, self.ffn_hidden_size = num_experts, hidden_size, ffn_hidden_size
        self.activation = get_activation(activation)
        self.recipe = get_recipe(recipe)
        self.history = AmaxHistory(num_experts) if self.recipe.delayed else None
        self.sinks: dict[str, GradientSink | PerExpert] = {}

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        fc1_width = self.activation.parts * ffn_hidden_size
        self.fc1_weight = parameter(fc1_width, hidden_size)
        self.fc1_bias = parameter(fc1_width) if bias else None
        self.fc2_weight = parameter(hidden_size, ffn_hidden_size)
        self.fc2_bias = parameter(hidden_size) if bias else None
        if self.fc1_weight.is_cuda:
            select_backend(self.recipe, self.fc1_weight.device)  # Fail now on the wrong GPU.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize each expert as `nn.Linear` would."""
        for weight, bias in ((self.fc1_weight, self.fc1_bias), (self.fc2_weight, self.fc2_bias)):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def freeze_to_fp8(self) -> Self:
        """Keep the weights only as FP8 codes, and train them no further. Biases stay as they are."""
        check_recipe(self.recipe)
        self.weight_cache.entries.clear()
        self.fc1_weight = freeze(self.fc1_weight, self.activation.parts)
        self.fc2_weight = freeze(self.fc2_weight, 1)
        return self

    def forward(self, x: Tensor, tokens_per_expert: Counts | Routing, probs: Tensor | None = None) -> Tensor:
        """`x` is [rows, hidden_size], sorted by expert. `probs` is [rows], and scales each output row."""
        sinks = self.sinks
        if torch.compiler.is_dynamo_compiling() and sinks:
            sinks = HeldSinks(sinks)
            sinks.holder = self
        return expert_mlp(
            x,
            self.fc1_weight,
            self.fc2_weight,
            tokens_per_expert,
            probs=probs,
            fc1_bias=self.fc1_bias,
            fc2_bias=self.fc2_bias,
            activation=self.activation,
            recipe=self.recipe,
            sinks=sinks,
            cache=self.weight_cache,
            history=self.history,
        )

    def forward_tokens(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return each token's weighted sum over its experts.

        `tokens` is [T, hidden_size]. `expert_ids` and `weights` are [T, k], and the id `num_experts` means "skip".
        """
        return self(tokens, Routing(expert_ids), weights)  # Through `__call__`, so that the module's hooks run.

    def extra_repr(self) -> str:
        return (
            f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation}, "
            f"bias={self.fc1_bias is not None}, recipe={self.recipe.name!r}"
        )
