"""The saved-tensor hooks: which tensors may move at all, and what autograd holds in their place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..eager import eager
from ..tensor import QuantizedTensor
from .forward import Forward
from .link import link_of
from .parcel import Span
from .pool import default_cap
from .report import OffloadReport

MIN_BYTES = 1 << 20

Unpack = Callable[[], Tensor]


def _is_weight(tensor: Tensor) -> bool:
    """A parameter, autocast's cached copy of one, or a view of either."""
    root = tensor if tensor._base is None else tensor._base
    node: Any = root.grad_fn
    if node is not None and node.name() == "ToCopyBackward0":
        root = getattr(node.next_functions[0][0], "variable", root)
    return isinstance(root, nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, dtype and strides are all there is to it."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.layout == torch.strided and not special and torch._C._has_storage(tensor)


def _checked(witness: Tensor, saved: Tensor, unpack: Unpack) -> Unpack:
    """Autograd leaves its check for in-place changes to the hooks. `witness` shares the saved tensor's version."""
    version, dtype, shape = witness._version, saved.dtype, None if saved.is_nested else saved.shape

    def check_and_unpack() -> Tensor:
        if witness._version != version:
            raise RuntimeError(
                f"A tensor needed for gradient computation ({dtype}, {shape}) has been modified by an inplace "
                f"operation: it is at version {witness._version}, and was saved at version {version}."
            )
        return unpack()

    return check_and_unpack


def keep_in_place(tensor: Tensor) -> Unpack:
    kept = tensor if tensor.grad_fn is None else tensor.detach()  # An output would keep its own node alive.
    return _checked(kept, kept, lambda: kept)


@eager
def _unpack(unpack: Unpack) -> Tensor:
    return unpack()


class Offloader:
    """`move` may change between layers. With None, a tensor moves if its copy can be hidden."""

    def __init__(self, move: bool | None, min_bytes: int, cap: int) -> None:
        self.move, self.report = move, OffloadReport()
        self.forwards: dict[torch.device, Forward] = {}
        self._min_bytes, self._cap = max(1, min_bytes), cap

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            self._end_forward()

    def after_save(self, forward: Forward) -> None:
        """Wait for all but the copies that keep the link busy until the next save, or memory would pile up."""
        if self.move:
            forward.release_until(forward.link_free_at - forward.clock.longest_gap)

    def _end_forward(self) -> None:
        while self.forwards:
            self.forwards.popitem()[1].end()

    @eager
    def _pack(self, tensor: Tensor) -> Unpack:
        if type(tensor) is QuantizedTensor and not _is_weight(tensor):
            return self._pack_quantized(tensor)
        if not _is_plain(tensor) or (size := (storage := tensor.untyped_storage()).nbytes()) < self._min_bytes:
            return keep_in_place(tensor)
        span, device = Span.of(tensor, size), tensor.device
        recomputing = torch._C._current_graph_task_id() != -1  # Its backward follows at once.
        if span.end - span.start < self._min_bytes or recomputing or _is_weight(tensor):
            return keep_in_place(tensor)
        if (forward := self.forwards.get(device)) is None:
            if (link := link_of(device)) is None:
                return keep_in_place(tensor)
            forward = self.forwards[device] = Forward(tensor, link, self.report, self._cap)
        elif forward.link.current_stream() != forward.stream:  # A side stream may rely on the tensor's staying alive.
            return keep_in_place(tensor)

        operation, since = torch._C._autograd._get_sequence_nr(), forward.last_save_at
        parcel = forward.save(tensor, storage, span, operation, self.move)
        self.after_save(forward)
        layout = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()

        def unpack() -> Tensor:
            if self.forwards.get(device) is forward:  # Backward is inside the block.
                self._end_forward()
            forward.prefetch(operation, since)
            return parcel.view(*layout)

        witness = tensor.detach()
        witness.data = torch.empty(0, dtype=tensor.dtype, device=device)  # This keeps the version, but not the memory.
        return _checked(witness, tensor, unpack)

    def _pack_quantized(self, tensor: QuantizedTensor) -> Unpack:
        (names, context), shape, strides = tensor.__tensor_flatten__(), tensor.shape, tensor.stride()
        buffers, witness = {name: self._pack(getattr(tensor, name)) for name in names}, tensor.detach()
        for name in names:
            setattr(witness, name, None)

        def unpack() -> Tensor:
            inner = {name: buffer() for name, buffer in buffers.items()}
            return QuantizedTensor.__tensor_unflatten__(inner, context, shape, strides)

        return _checked(witness, tensor, unpack)


@contextlib.contextmanager
def offload_activations(
    *, everything: bool = False, max_pinned_bytes: int | None = None, min_bytes: int = MIN_BYTES
) -> Iterator[OffloadReport]:
    """Move what the block saves for backward to pinned host memory, and bring it back ahead of its backward.

    Only as much moves as the link can copy while the block computes, unless `everything` is set. Parameters and
    tensors under `min_bytes` stay, as do those that would take the GPU's pinned pool past `max_pinned_bytes`.
    """
    if not isinstance(everything, bool):
        raise TypeError(f"everything must be True or False, not {everything!r}.")
    cap = default_cap() if max_pinned_bytes is None else max_pinned_bytes
    for name, size in (("max_pinned_bytes", cap), ("min_bytes", min_bytes)):
        if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < float("inf"):
            raise ValueError(f"{name} must be a number of bytes, zero or more, not {size!r}.")
    offloader = Offloader(everything or None, int(min_bytes), int(cap))
    with offloader.hooked():
        yield offloader.report
