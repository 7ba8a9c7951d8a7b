"""A range of one storage's bytes, on its way to the host and back. Every saved view of it shares the one parcel.

GPU memory is allocated and freed on the compute stream, which first waits for any copy that touches it. With
`record_stream` instead, a block could not be reused until the GPU had caught up with the host, so reserved memory
would not fall.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..tensor.layout import extent
from .link import Link
from .pool import Piece
from .report import Event, Interval, OffloadReport

_ALIGNMENT = 512  # The allocator's. Kernels are chosen by alignment, and another kernel may round differently.

# Storages that were still in use when their backward came, such as buffers and cached weights. Moving frees nothing.
HELD_ELSEWHERE: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class Span(NamedTuple):
    start: int
    end: int
    dense: bool  # Whether the tensor reads all of these bytes.

    @classmethod
    def of(cls, tensor: Tensor, storage_size: int) -> "Span":
        width = tensor.element_size()
        start, count = int(tensor.storage_offset()) * width, tensor.numel()
        reach = count if tensor.is_contiguous() else extent(tensor)
        dense = reach == count and 0 not in tensor.stride()
        if not dense and 2 * reach * width > storage_size:  # Columns, whose neighbours are usually saved too.
            return cls(0, storage_size, False)
        return cls(start, start + reach * width, dense)


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class Parcel:
    def __init__(self, tensor: Tensor, storage: UntypedStorage, span: Span, link: Link, report: OffloadReport) -> None:
        self._pieces: list[Piece] | None = None
        self._busy: tuple[Any, Event] | None = None  # The stream that owns `_storage`, and the copy that uses it.
        self._storage: UntypedStorage | None = storage
        self._shift = 0  # Where in the original `_storage` starts.
        self._span, self._link, self._report = span, link, report
        self._start = span.start - span.start % _ALIGNMENT
        self._original, self._address = weakref.ref(storage), storage.data_ptr()
        self._root, self._version = weakref.ref(_root(tensor)), tensor._version
        self.size = span.end - self._start
        self.travels = False

    def is_of(self, storage: UntypedStorage) -> bool:
        return self._original() is storage

    def holds(self, tensor: Tensor, span: Span) -> bool:
        """Bytes that the first view skips may have been written since, which only a shared version would tell."""
        own = self._span
        inside = own.start <= span.start and span.end <= own.end
        return inside and tensor._version == self._version and (own.dense or self._root() is _root(tensor))

    def send(self, stream: Any, ready: Event, cap: int) -> Interval | None:
        """Start the copy to the host, unless the pool is full."""
        link, report = self._link, self._report
        self._pieces = link.pool.take(self.size, cap)
        if self._pieces is None:
            return None
        data = torch.empty(0, dtype=torch.uint8, device=link.device)
        data.set_(self._storage, self._start, (self.size,), (1,))  # type: ignore[arg-type]
        copy = link.copy(link.outward, ready, link.pool.pair(self._pieces, data))
        self._busy, self.travels = (stream, copy[1]), True
        report.sent_bytes += self.size
        report.sending.running.append(copy)
        return copy

    def release(self) -> None:
        """Free the GPU's bytes for whatever compute does next."""
        assert self._storage is not None
        if self._storage.data_ptr() != self._address:  # Its owner freed it under the copy, and will fill it again.
            return self.stay()
        self._wait()
        self._storage = None
        self._report.moved_bytes += self.size

    def stay(self) -> None:
        """Do without a copy that was started. The next one into its pieces is behind it on the same stream."""
        self._free_pieces()
        self._report.kept_bytes += self.size

    def fetch(self) -> None:
        if self._storage is not None:
            return
        if (original := self._original()) is not None:
            HELD_ELSEWHERE.add(original)
            self._storage = original
            return self._free_pieces()
        assert self._pieces is not None
        link, stream = self._link, self._link.current_stream()
        data = torch.empty(self.size, dtype=torch.uint8, device=link.device)
        # Until compute gets here, the new block may still hold another tensor.
        copy = link.copy(link.inward, link.mark(stream), [pair[::-1] for pair in link.pool.pair(self._pieces, data)])
        self._storage, self._shift, self._busy = data.untyped_storage(), self._start, (stream, copy[1])
        self._report.fetched_bytes += self.size
        self._report.fetching.running.append(copy)

    def view(self, dtype: torch.dtype, offset: int, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        self.fetch()
        if self._pieces is not None:
            assert self._busy is not None
            stream = self._busy[0]
            before = self._link.mark(stream)
            self._settle()
            self._report.waiting.running.append((before, self._link.mark(stream)))
        tensor = torch.empty(0, dtype=dtype, device=self._link.device)
        return tensor.set_(self._storage, offset - self._shift // dtype.itemsize, shape, strides)  # type: ignore[arg-type]

    def _wait(self) -> None:
        if self._busy is not None:
            (stream, done), self._busy = self._busy, None
            stream.wait_event(done)

    def _free_pieces(self) -> None:
        if self._pieces is not None:
            self._link.pool.give_back(self._pieces)
            self._pieces = None

    def _settle(self) -> None:
        """End the journey. The next to write the pieces may come from another compute stream."""
        if self._busy is not None and self._pieces is not None:
            self._link.outward.wait_event(self._busy[1])
        self._wait()
        self._free_pieces()

    __del__ = _settle
