"""How many of the values that the experts quantize underflow or saturate. Nothing here runs unless it is asked for."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .activations import Activation
from .backends import Backend, substitute_backends
from .kernels.groups import Even, Groups, Schedule
from .kernels.layout import Copies, Operand, Weights
from .kernels.members import PerExpert
from .weight_cache import WeightCachingModule

# A block's largest value lands on the largest code, give or take the rounding of its scale.
_SATURATED = 1 + 2**-10


class Health:
    """`counts` holds, by "layer/operand": the values that are not zero, those that became zero, and those cut off."""

    def __init__(self) -> None:
        self.counts: dict[str, Tensor] = {}

    def add(self, counts: Iterable[tuple[str, Tensor]]) -> None:
        for name, more in counts:
            self.counts[name] = self.counts.get(name, 0) + more

    def shares(self) -> dict[str, float]:
        """By "layer/operand/underflow" and "layer/operand/saturation", among the values that are not zero."""
        shares: dict[str, float] = {}
        for name, counts in self.counts.items():
            values, lost, cut = counts.tolist()
            shares |= {f"{name}/underflow": lost / max(values, 1), f"{name}/saturation": cut / max(values, 1)}
        return shares


def _room_for(values: Tensor | Operand, parts: int = 1) -> Tensor:
    like = values if isinstance(values, Tensor) else values.codes
    return like.new_empty((len(like), like.shape[1] // parts), dtype=torch.float32)


class _WatchedPasses:
    """One layer's passes. Each that quantizes is compared with what it would have written unquantized."""

    def __init__(self, layer: str, health: Health) -> None:
        self.layer, self.health, self.in_forward = layer, health, False
        self.passes: Any = None
        self._watch = functools.cache(self._backend)
        self.roles = (
            WeakIdKeyDictionary()
        )  # Of row-wise codes. Only the input's are saved, and may come back as others.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.passes, name)

    def _backend(self, backend: Backend) -> Backend:
        self.passes = backend.passes
        return backend.with_passes(self)

    def enter(self, *_: object) -> None:
        self.in_forward = True
        substitute_backends(self._watch)

    def leave(self, *_: object) -> None:
        self.in_forward = False
        substitute_backends(None)

    def _decode(self, copy: Operand, groups: Groups, like: Tensor, columnwise: bool = False, parts: int = 1) -> Tensor:
        values = torch.zeros_like(like, dtype=torch.float32)
        self.passes.dequantize(copy, groups, values, columnwise, parts)
        return values

    def _add(self, operand: str, *counts: Tensor) -> None:
        self.health.add([("/".join(filter(None, (self.layer, operand))), torch.stack(counts))])

    def _compare(self, role: str, values: Tensor, groups: Groups, out: Copies) -> None:
        if out.rowwise is not None:
            self.roles[out.rowwise.codes] = role
        for copy, columnwise in ((out.rowwise, False), (out.columnwise, True)):
            if copy is None or copy.format is None:
                continue
            largest = copy._replace(codes=torch.full_like(copy.codes, copy.format.largest))
            ceiling = self._decode(largest, groups, values, columnwise, out.parts)
            counted = (ceiling > 0) & (values != 0)  # Rows that belong to no expert have no ceiling.
            lost = counted & (self._decode(copy, groups, values, columnwise, out.parts) == 0)
            cut = counted & (values.abs() > ceiling.mul_(_SATURATED))
            self._add(f"{role}_columns" if columnwise else role, counted.sum(), lost.sum(), cut.sum())

    def quantize(self, x: Tensor, groups: Groups, out: Copies, *side: Any, sources: Tensor | None = None) -> None:
        self.passes.quantize(x, groups, out, *side, sources=sources)
        self._compare(
            "input" if self.in_forward else "output_gradient", x if sources is None else x[sources], groups, out
        )

    def gather(self, tokens: Operand, sources: Tensor, schedule: Schedule, out: Copies) -> None:
        self.passes.gather(tokens, sources, schedule, out)
        assert out.rowwise is not None
        self.roles[out.rowwise.codes] = "input" if self.in_forward else "output_gradient"

    def requantize(self, x: Operand, schedule: Schedule, out: Copies, sources: Tensor | None = None) -> None:
        self.passes.requantize(x, schedule, out, sources)
        values = self._decode(x, schedule if sources is None else Even(1, len(x.codes)), x.codes)
        self._compare(self.roles.get(x.codes, "input"), values if sources is None else values[sources], schedule, out)

    def activate(
        self, h: Tensor | Operand, probs: Tensor | None, activation: Activation, groups: Groups, out: Copies, *kept: Any
    ) -> None:
        self.passes.activate(h, probs, activation, groups, out, *kept)
        values = _room_for(h, activation.parts)
        self.passes.activate(h, probs, activation, groups, Copies().unquantized(values))
        self._compare("activation", values, groups, out)

    def activate_backward(
        self,
        grad: Tensor,
        h: Tensor | Operand,
        probs: Tensor | None,
        activation: Activation,
        groups: Groups,
        grad_h: Copies,
        output: Copies,
        row_dots: Tensor | None,
    ) -> None:
        inputs = grad, h, probs, activation, groups
        self.passes.activate_backward(*inputs, grad_h, output, row_dots)
        gradients, values = _room_for(h), _room_for(grad)
        plain = Copies(parts=grad_h.parts).unquantized(gradients), Copies().unquantized(values)
        self.passes.activate_backward(*inputs, *plain, None)
        self._compare("preactivation_gradient", gradients, groups, grad_h)
        self._compare("activation", values, groups, output)

    def quantize_weights(
        self, weights: PerExpert, parts: int, forward: Weights | None, backward: Weights | None, scales: Any = None
    ) -> None:
        """Their padding is zeros, so it is enough to count. They are scaled by their own amax, and never cut off."""
        self.passes.quantize_weights(weights, parts, forward, backward, scales)
        if scales is not None:  # Frozen codes are only laid out anew.
            return
        values = torch.stack([weight.count_nonzero() for weight in weights]).sum()
        for copy in filter(None, (forward, backward)):
            kept = (copy.codes.view(torch.uint8) & 0x7F).count_nonzero()
            self._add("weights", values, values - kept, torch.zeros_like(values))


@contextlib.contextmanager
def measure_health(model: nn.Module | Mapping[str, nn.Module]) -> Iterator[Health]:
    """Count in every call of the model's experts that starts inside the block, and in its backward.

    A mapping gives the experts' modules under names of the caller's choice.
    """
    if isinstance(model, nn.Module):
        model = {name: module for name, module in model.named_modules() if isinstance(module, WeightCachingModule)}
        if not model:
            raise ValueError("The model has none of moe-fp8's experts to measure.")
    health = Health()
    with contextlib.ExitStack() as hooks:
        for name, experts in model.items():
            watched = _WatchedPasses(name, health)
            hooks.enter_context(experts.register_forward_pre_hook(watched.enter))
            hooks.enter_context(experts.register_forward_hook(watched.leave, always_call=True))
        yield health
