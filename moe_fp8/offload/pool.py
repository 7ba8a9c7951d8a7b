"""Pinned host memory, which is slow to get and so is kept."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# A power of two, to which PyTorch would round it. It also bounds how long another copy queues behind one of ours.
SLAB_BYTES = 32 << 20
PAGE_BYTES = 4096

Piece = tuple[int, int, int]  # A slab, and a range of its bytes.


@functools.cache
def default_cap() -> int:
    """Half of the memory of the host, or of the container, shared among its GPUs."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_bytes()))
    return total // 2 // max(1, torch.cuda.device_count())


class Pool:
    """A tensor may lie in several pieces, so no mix of sizes leaves a gap that cannot be used."""

    def __init__(self, pin: Callable[[int], Tensor]) -> None:
        self.size = 0
        self._pin = pin
        self._used = 0
        self._slabs: list[Tensor] = []
        self._free: list[Piece] = []  # In descending order.
        self._returned: collections.deque[list[Piece]] = collections.deque()

    def take(self, size: int, cap: int) -> list[Piece] | None:
        """Return None if that would pass the cap."""
        self._collect()
        size = -(-size // PAGE_BYTES) * PAGE_BYTES
        if self._used + size > cap:
            return None
        while self._used + size > self.size:
            slab = min(SLAB_BYTES, 1 << (cap - self.size).bit_length() - 1)
            self._slabs.append(self._pin(slab))
            self._free.insert(0, (len(self._slabs) - 1, 0, slab))
            self.size += slab
        self._used += size
        pieces = []
        while size:
            slab, start, end = self._free.pop()
            if end - start > size:
                self._free.append((slab, start + size, end))
                end = start + size
            pieces.append((slab, start, end))
            size -= end - start
        return pieces

    def give_back(self, pieces: list[Piece]) -> None:
        """The garbage collector may call this on any thread, and in the middle of `take`."""
        self._returned.append(pieces)

    def pair(self, pieces: list[Piece], data: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each piece, with its part of the bytes in `data`."""
        pairs, done, total = [], 0, data.numel()
        for slab, start, end in pieces:
            size = min(end - start, total - done)
            pairs.append((self._slabs[slab][start : start + size], data[done : done + size]))
            done += size
        return pairs

    def _collect(self) -> None:
        if not self._returned:
            return
        while self._returned:
            pieces = self._returned.popleft()
            self._used -= sum(end - start for _, start, end in pieces)
            self._free += pieces
        merged: list[Piece] = []
        for slab, start, end in sorted(self._free, reverse=True):
            if merged and merged[-1][:2] == (slab, end):
                end = merged.pop()[2]
            merged.append((slab, start, end))
        self._free = merged
