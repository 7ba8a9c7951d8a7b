"""Run any operation on the dequantized values, and quantize again whatever it writes to."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..kernels.twin_formats import Encoded
from . import library
from .buffers import overlap
from .classes import DequantizedView, QuantizedTensor, Wrapper
from .layout import may_repeat


def source_of(tensor: Any) -> QuantizedTensor:
    return tensor._source if isinstance(tensor, DequantizedView) else tensor


def owns_its_scales(target: Any) -> bool:
    """Whether no element outside `target` depends on its scales."""
    owner = source_of(target)
    covers = target is owner or (
        target.numel() * target.itemsize == owner.numel() * owner.itemsize and not may_repeat(target)
    )
    return covers and not owner._shares_scale


def _owner(target: Any) -> QuantizedTensor:
    """The tensor whose buffers a write to `target` replaces."""
    owner = source_of(target)
    if not owns_its_scales(target):
        raise RuntimeError(
            f"Cannot write to this {list(target.shape)} view of a {owner.format.name} tensor: new scales could change "
            "elements outside it. Write to the whole tensor, or clone() the view to change a copy."
        )
    return owner


def _store(owner: QuantizedTensor, buffers: Encoded, non_blocking: bool = False) -> None:
    for old, new in zip(owner._buffers(), buffers, strict=True):
        if old is not None and new is not None:
            old.copy_(new, non_blocking)


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """Between tensors of one format and shape, copy the bits: quantizing again would not keep every scale."""
    if not (isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        return None
    if (target.format, target.shape) != (source.format, source.shape) or target.numel() == 0:
        return None
    _store(_owner(target), source._buffers(), non_blocking)
    return target


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    # Unlike the schema itself, this knows that batch normalization writes to its statistics.
    info = torch._C._SchemaInfo(func._schema)  # type: ignore[attr-defined]
    return [(i, argument.name) for i, argument in enumerate(func._schema.arguments) if info.is_mutable(argument.name)]


def _wrappers_in(tree: Any) -> dict[int, Wrapper]:
    return {id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, Wrapper)}


def _targets_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, Wrapper]:
    """The arguments that `func` writes to, provided that a write to their values can be carried back."""
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(func)]
    # Collectives write after they have returned, to their first argument, and most do not declare it.
    if "c10d" in func.namespace and func.overloadpacket.__name__.endswith("_"):
        written.append(args[0])
    targets = _wrappers_in(written) if written else {}
    if targets and "c10d" in func.namespace:
        raise RuntimeError(f"{func} cannot write to a quantized tensor. Use its codes and scales, or a plain tensor.")
    if (targets and torch.Tag.inplace_view in func.tags) or func.overloadpacket is torch.ops.aten.set_:
        raise RuntimeError(f"{func} cannot reshape or share a quantized tensor's memory. Use an out-of-place form.")
    if len(targets) > 1 and overlap([_owner(t)._buffers()[0] for t in targets.values() if t.numel() > 0]):
        raise RuntimeError(f"{func} cannot write to quantized tensors that overlap. Write to one at a time.")
    return targets


def run_dequantized(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets = _targets_of(func, args, kwargs)
    plain, pending = {}, []
    for key, tensor in _wrappers_in((args, kwargs)).items():
        if key in targets and tensor.numel() > 0:
            owner = _owner(tensor)
            values, plain[key] = tensor._open() if isinstance(tensor, DequantizedView) else (tensor._read(),) * 2
            pending.append((owner, values))
        else:
            plain[key] = tensor._read()
    args, kwargs = tree_map_only(Wrapper, lambda tensor: plain[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)

    for key, target in targets.items():
        if plain[key].shape != target.shape:
            shapes = f"{list(target.shape)} to {list(plain[key].shape)}"
            raise RuntimeError(f"{func} cannot resize a quantized tensor from {shapes}.")
    for owner, values in pending:
        _store(owner, library.encode(values, owner.format))
    if func.overloadpacket.__name__.startswith("_foreach_"):
        # Autograd leaves it to these operations to report their writes, and they saw only the plain copies.
        torch.autograd.graph.increment_version(targets.values())
    originals = {id(plain[key]): target for key, target in targets.items()}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if targets else result
