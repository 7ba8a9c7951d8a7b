"""What `torch.compile` traces in place of a call of the experts: it turns the arguments into those of `operators`."""

from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import backends
from .checks import Counts, check_plain
from .frozen import FORMAT
from .operators import describe
from .ops import Call, prepare_input, run_eagerly
from .recipes import get_recipe
from .routed_batch import Routing
from .sinks import GradientSink, HeldSinks
from .tensor import QuantizedTensor


def _obstacle(call: Call, split: Any) -> str | None:
    if isinstance(split, Routing) and split.exchange is not None:
        return "FP8 dispatch"
    if backends._substitute is not None:  # Its hooks would be traced, and have no effect when the graph runs.
        return "measure_health"
    if not isinstance(split.expert_ids if isinstance(split, Routing) else split, Tensor):
        return "counts or expert ids that are not a tensor"
    for name, sink in (call.sinks or {}).items():
        if call.parameters.get(name) is None:
            return f"a sink for {name}, which is no parameter"
        # A subclass may put its work off, until the graph has reused the operands' memory.
        if isinstance(sink, GradientSink) and type(sink) is not GradientSink:
            return "a subclass of GradientSink"
        # The compiler is free to hand an operator a copy of a tensor, and the gradient would go there.
        if not isinstance(call.sinks, HeldSinks) and getattr(sink, "_handle", None) is None:
            return "a bare buffer as a sink. Wrap it in a GradientSink outside the compiled function"
    if any(state is not None and state._handle is None for state in (call.cache, call.history)):
        return "a WeightCache or AmaxHistory that was made inside a compiled function"
    return None


def trace(call: Call, x: Tensor, split: Counts | Routing, probs: Tensor | None) -> Tensor:
    if obstacle := _obstacle(call, split):
        torch._dynamo.graph_break(msg=f"moe_fp8 cannot put the experts in one graph with {obstacle}.")
        return run_eagerly(call, x, split, probs)
    x, recipe, sinks = prepare_input(x), get_recipe(call.recipe), call.sinks or {}
    # Without quantizing, a cache would keep the weight itself, whose memory a graph may reuse.
    states: list[Any] = [call.cache if recipe.weights is not None else None, call.history]
    tensors: list[Tensor] = []
    layouts = []
    for name, value in call.parameters.items():
        if value is None:
            continue
        members: list[Any] = [value] if isinstance(value, Tensor) else list(value)
        trained = torch.is_grad_enabled() and any(member.requires_grad for member in members)
        if frozen := any(isinstance(member, QuantizedTensor) for member in members):
            if trained or not all(isinstance(one, QuantizedTensor) and one.format == FORMAT for one in members):
                return run_eagerly(call, x, split, probs)  # For its error.
            members = [member.codes for member in members] + [member.scales for member in members]
        for member in members:
            check_plain(name, member)
        tensors += members
        layouts.append((name, len(members), isinstance(value, Tensor), frozen, trained, name in sinks))
        states.append(None if name not in sinks else sinks.holder if isinstance(sinks, HeldSinks) else sinks[name])

    activation = None
    if (given := call.activation) is not None:
        numbers = given.offset, given.clamp, given.soft_clamp, given.up_soft_clamp
        activation = given.function, given.gated, *(None if one is None else guard_scalar(one) for one in numbers)
    wanted = tuple(torch.is_grad_enabled() and one is not None and one.requires_grad for one in (x, probs))
    counts: Any = split.expert_ids if isinstance(split, Routing) else split
    rows = isinstance(split, Routing), counts.device.type, probs is not None
    spec = describe(tuple(layouts), activation, (recipe.name, recipe.preactivation), wanted, rows)
    handles = [None if state is None else state._handle for state in states]
    return torch.ops.moe_fp8.experts(spec, handles, x, probs, tensors, counts)[0]
