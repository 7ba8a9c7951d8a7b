"""The autograd functions as two operators. Each runs one half of a function, on a stand-in for its `ctx`."""

import functools
import hashlib
import itertools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.utils._python_dispatch import _disable_current_modes

from . import merging
from .activations import Activation
from .autograd import runner
from .backends import Backend
from .batch import Sorted
from .dry import DRY
from .frozen import FORMAT
from .handles import resolve
from .history import AmaxHistory
from .ops import Bound, Call, Select, bind, plan_rows
from .recipes import RECIPES
from .routed_batch import Routing
from .sinks import GradientSink
from .tensor import QuantizedTensor
from .tensor.layout import Layout

Handles = list[Tensor | None]  # Of the cache, the history, and each parameter's sink or the module that holds it.
_REPLACED = "A compiled module's sinks must not be replaced between the start of its graph and its backward."


class Parameter(NamedTuple):
    name: str
    length: int  # How many of the operator's tensors are its own. If it is frozen, they are codes and then scales.
    stacked: bool
    frozen: bool
    trained: bool
    sunk: bool


@torch.compiler.assume_constant_result
def describe(*constants: Any) -> str:
    """A graph that is cached on disk holds the shapes of what is saved, so it must not outlive this code."""
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("*.py"), *folder.glob("kernels/*.py")])
    return json.dumps([*constants, hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]])


@functools.cache
def _parse(spec: str) -> SimpleNamespace:
    parameters, activation, (recipe, kept), wanted, (routed, *_), _ = json.loads(spec)
    return SimpleNamespace(
        parameters=[Parameter(*fields) for fields in parameters],
        activation=activation and Activation(*activation),
        recipe=replace(RECIPES[recipe], preactivation=kept),
        wanted=wanted,  # Whether `x` and `probs` need gradients.
        routed=routed,
        notes={},  # What forward leaves on `ctx` that is the same for every call of a kind.
    )


def _split(spec: str, tensors: list[Tensor]) -> list[tuple[Parameter, list[Tensor]]]:
    rest = iter(tensors)
    return [(parameter, list(itertools.islice(rest, parameter.length))) for parameter in _parse(spec).parameters]


def _bind(
    spec: str, states: list[Any], x: Tensor, tensors: list[Tensor], select: Select | None = None
) -> tuple[Bound, list[int]]:
    """Also returns the identities of the sinks."""
    parsed, (cache, history, *holders), values, sinks = _parse(spec), states, {}, {}
    for (parameter, own), holder in zip(_split(spec, tensors), holders, strict=True):
        if parameter.frozen:
            pairs = zip(own[: len(own) // 2], own[len(own) // 2 :], strict=True)
            own = [QuantizedTensor._wrap((*pair, None), FORMAT, x.dtype, Layout(pair[0].shape)) for pair in pairs]
        elif any(member.requires_grad for member in own) != parameter.trained:
            own = [member.detach().requires_grad_(parameter.trained) for member in own]
        values[parameter.name] = own[0] if parameter.stacked else own
        if holder is not None:
            sinks[parameter.name] = holder if isinstance(holder, GradientSink) else holder.sinks.get(parameter.name)
            if sinks[parameter.name] is None:
                raise RuntimeError(_REPLACED)
    call = Call(values, parsed.activation, parsed.recipe, sinks, cache, history)
    with torch.enable_grad():
        bound = bind(call, x.detach().requires_grad_(parsed.wanted[0]), parsed.wanted[1], select)
    return bound, [*map(id, sinks.values())]


def _run_forward(bound: Bound, plan: Sorted | Routing, x: Tensor, probs: Tensor | None) -> tuple[Any, list[Tensor]]:
    saved: list[Tensor | None] = []
    ctx = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
    with torch.no_grad(), torch.cuda.device_of(x):
        y = bound[0].forward(ctx, bound[1], plan, x, probs)
    # An operator may not return its inputs.
    kept = [one.clone() if one is x or one is probs else one for one in saved if one is not None]
    return (_swap(ctx.batch, DRY), ctx.formats, [one is not None for one in saved]), [y, *kept]


def _swap(fields: tuple[Any, ...], backend: Backend) -> tuple[Any, ...]:
    return tuple(backend if isinstance(field, Backend) else field for field in fields)


def _kind(x: Tensor, tensors: list[Tensor]) -> tuple[Any, ...]:
    return x.dtype, x.device, tensors[0].shape, tensors[-1].shape


# Inductor's CUDA graphs would skip what the host does here. Custom operators may be dropped, merged or recomputed,
# which is harmless for this one.
@torch.library.custom_op("moe_fp8::experts", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def forward(
    spec: str, handles: Handles, x: Tensor, probs: Tensor | None, tensors: list[Tensor], counts: Tensor
) -> list[Tensor]:
    """Returns the output, what backward needs, and the identities of the sinks."""
    x, parsed = x.contiguous(), _parse(spec)
    bound, sinks = _bind(spec, [*map(resolve, handles)], x, tensors)
    plan, probs = plan_rows(x, Routing(counts) if parsed.routed else counts, probs, bound[3].shape[0])
    parsed.notes[_kind(x, tensors)], outputs = _run_forward(bound, plan, x, probs)
    return [*outputs, torch.tensor([0, *sinks], device="cpu")]


@forward.register_fake
def _(spec: str, handles: Handles, x: Tensor, probs: Any, tensors: list[Tensor], counts: Tensor) -> list[Tensor]:
    def meta(tensor: Tensor, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    with _disable_current_modes():
        rows, members = meta(x, x.shape[0], int(x.shape[1])), [meta(one, *map(int, one.shape)) for one in tensors]
        first, own = _split(spec, members)[0]
        experts = len(own[0]) if first.stacked else len(own) // (1 + first.frozen)
        states = [None, None if handles[1] is None else AmaxHistory(experts), *(None for _ in handles[2:])]
        bound = _bind(spec, states, rows, members, lambda *_: DRY)[0]
        plan: Sorted | Routing = Sorted(meta(counts, experts), False)
        if _parse(spec).routed:
            plan = Routing(meta(counts, x.shape[0], int(counts.shape[-1])))
        outputs = _run_forward(bound, plan, rows, None if probs is None else meta(probs, *probs.shape))[1]
    sinks = torch.empty(1 + sum(handle is not None for handle in handles[2:]), dtype=torch.int64, device="cpu")
    return [*(x.new_empty(output.shape, dtype=output.dtype) for output in outputs), sinks]


@torch.library.custom_op("moe_fp8::experts_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def backward(
    spec: str,
    handles: Handles,
    grad_y: Tensor,
    saved: list[Tensor],
    tensors: list[Tensor],
    probs_shape: list[int],
    probs_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Returns the gradients that are needed and have no sink, each parameter's as one tensor."""
    x, parsed = grad_y.new_empty((0, tensors[0].shape[-1])), _parse(spec)
    (function, layer, _, first), sinks = _bind(spec, [*map(resolve, handles)], x, tensors)
    if sinks != saved[-1].tolist()[1:]:
        raise RuntimeError(_REPLACED)
    batch, formats, present = parsed.notes[_kind(x, tensors)]
    # Merged weight gradients hold on to the schedule and to per-tensor scales, whose memory the graph may reuse.
    rest = (one.clone() if merging.active and (one.dtype == torch.int32 or one.ndim == 1) else one for one in saved)
    ctx = SimpleNamespace(layer=layer, history=layer[-1], run=runner(first), formats=formats)
    ctx.batch, ctx.needs_input_grad = _swap(batch, first.backend), (False, False, *parsed.wanted)
    ctx.saved_tensors = [next(rest) if there else None for there in present]
    # The activation's twin asks autograd for its derivative, and the dispatcher has switched that off.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.no_grad(), torch.cuda.device_of(x):
        _, _, grad_x, grad_probs, *others = function.backward(ctx, grad_y)
    gradients = [one for one in (grad_x, grad_probs) if one is not None]
    for parameter in (parameter for parameter in parsed.parameters if parameter.trained):
        one, others = others[0], others[parameter.length :]
        if not parameter.sunk:  # The gradients of a list are the parts of one tensor.
            whole = (parameter.length, *one.shape), (one.numel(), *one.stride())
            gradients.append(one if parameter.stacked else one.as_strided(*whole))
    return gradients


@backward.register_fake
def _(
    spec: str, handles: Handles, grad_y: Tensor, saved: Any, tensors: list[Tensor], probs_shape: Any, probs_dtype: Any
) -> list[Tensor]:
    wanted = _parse(spec).wanted
    gradients = [grad_y.new_empty((grad_y.shape[0], tensors[0].shape[-1]))] if wanted[0] else []
    gradients += [grad_y.new_empty(probs_shape, dtype=probs_dtype)] if wanted[1] else []
    return gradients + [
        own[0].new_empty(own[0].shape if parameter.stacked else (len(own), *own[0].shape))
        for parameter, own in _split(spec, tensors)
        if parameter.trained and not parameter.sunk
    ]


# It writes to sinks and histories, so it must run once, in its turn, even if nothing reads what it returns.
backward.register_effect(EffectType.ORDERED)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.spec, ctx.handles, _, probs, tensors, _ = inputs
    ctx.probs, ctx.kept = ([], None) if probs is None else (probs.shape, probs.dtype), len(output) - 1
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Or autograd would make zeros for all that is saved.
    ctx.result = {"size": output[0].shape, "dtype": output[0].dtype, "device": output[0].device}
    ctx.save_for_backward(*output[1:], *tensors)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    parsed, saved = _parse(ctx.spec), list(ctx.saved_tensors)
    grad_y = torch.zeros(**ctx.result) if grads[0] is None else grads[0]
    found = iter(backward(ctx.spec, ctx.handles, grad_y, saved[: ctx.kept], saved[ctx.kept :], *ctx.probs))
    grad_x, grad_probs = (next(found) if wanted else None for wanted in parsed.wanted)
    gradients: list[Tensor | None] = []
    for parameter in parsed.parameters:
        if parameter.trained and not parameter.sunk:
            gradients += [next(found)] if parameter.stacked else next(found).unbind()
        else:
            gradients += [None] * parameter.length
    handles = [None] * len(ctx.handles) if isinstance(ctx.needs_input_grad[1], list) else None
    return None, handles, grad_x, grad_probs, gradients, None


forward.register_autograd(_differentiate, setup_context=_keep)
