"""Load distributed checkpoints into quantized tensors.

`torch.distributed.checkpoint` pickles each shard, so a quantized one is stored as its codes and scales. It loads by
copying between the overlapping parts of a stored and a wanted shard, which keeps the bits if both are whole blocks.
"""

import functools
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, ReadItem

from .classes import DequantizedView, Wrapper
from .writes import owns_its_scales, source_of


def _cut_block(key: str, piece: Tensor) -> ValueError:
    return ValueError(
        f"{key} has a shard boundary inside a block: a {list(piece.shape)} piece shares its "
        f"{source_of(piece).format.name} scales with other elements. Choose a layout that cuts between blocks, or "
        "use unquantized weights, into which any checkpoint loads."
    )


def check_whole_blocks(key: str, piece: Tensor) -> None:
    if piece.numel() and not owns_its_scales(piece):
        raise _cut_block(key, piece)


class _Destination(Tensor):
    """Stands for part of a quantized tensor, for the reader to copy a stored piece into."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    key: str
    piece: Tensor

    @classmethod
    def of(cls, key: str, piece: Tensor) -> Self:
        check_whole_blocks(key, piece)
        self = torch.empty_like(piece, device="meta").as_subclass(cls)
        self.key, self.piece = key, piece.detach()
        return self

    def detach(self) -> Self:
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Self:
        # A plain copy would form other blocks and round a second time, without a word.
        if isinstance(other, DequantizedView) and source_of(other).format == source_of(self.piece).format:
            raise _cut_block(self.key, other)
        self.piece.copy_(other, non_blocking)
        return self


@functools.cache
def guard_loads() -> None:
    original = DefaultLoadPlanner.transform_tensor

    def transform_tensor(self: DefaultLoadPlanner, read_item: ReadItem, tensor: Tensor) -> Any:
        piece = original(self, read_item, tensor)
        return _Destination.of(read_item.dest_index.fqn, piece) if isinstance(piece, Wrapper) else piece

    DefaultLoadPlanner.transform_tensor = transform_tensor  # type: ignore[method-assign]
