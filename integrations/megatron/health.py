"""Health figures of a Megatron model, over all its ranks."""

import contextlib
import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from ...health import Health, measure_health
from ...training.world import from_every_rank
from .patching import announce, wrap


def moe_layers(chunks: Sequence[nn.Module]) -> list[Any]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, MoELayer)]


def measure_layers(chunks: Sequence[nn.Module]) -> contextlib.AbstractContextManager[Health]:
    """A layer goes by its number, since modules have the same names on every pipeline stage."""
    experts = {}
    for layer in moe_layers(chunks):
        experts[f"{'mtp' if getattr(layer, 'is_mtp_layer', False) else 'layer'}{layer.layer_number}"] = layer.experts
    return measure_health(experts)


def health_of_all_ranks(health: Health) -> dict[str, float]:
    """`Health.shares`, of the counts of all ranks. They must all call this."""
    total = Health()
    for counts in from_every_rank({name: own.tolist() for name, own in health.counts.items()}):
        total.add((name, torch.tensor(own)) for name, own in counts.items())
    return total.shares()


def log_health(interval: int) -> None:
    """Make Megatron's training loop measure every `interval`-th step, for its log and its TensorBoard."""
    if interval < 1:
        raise ValueError(f"The interval of the health figures must be at least 1, not {interval}.")
    loop: Any = importlib.import_module("megatron.training.training")

    def train_step(original: Callable[..., Any], forward: Any, data: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        number = 1 + (kwargs["iteration"] if "iteration" in kwargs else loop.get_args().curr_iteration)
        if number % interval:
            return original(forward, data, model, *args, **kwargs)
        with measure_layers(model) as health:
            result = original(forward, data, model, *args, **kwargs)
        shares = health_of_all_ranks(health)
        announce(f"health at iteration {number}: {json.dumps(shares)}")
        if writer := loop.get_tensorboard_writer():  # The last rank has it.
            for name, share in shares.items():
                writer.add_scalar(f"health/{name}", share, number)
        return result

    wrap(loop, "train_step", train_step)
