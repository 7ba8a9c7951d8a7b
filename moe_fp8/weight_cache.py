"""Keep quantized weights across micro-batches, for as long as the caller promises that they do not change."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

from .handles import Addressable
from .kernels.layout import Weights


class WeightCache(Addressable):
    """One module's quantized weights. It holds them only inside a `with` block.

    Freshness is never inferred: an optimizer that updates a flat buffer changes neither `_version` nor `data_ptr`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[Hashable, Weights] = {}
        self._depth = 0

    @property
    def active(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> "WeightCache":
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self.active:
            self.entries.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Nothing would ever close a copy that was made inside the block.
        return WeightCache, ()


class WeightCachingModule(nn.Module):
    """A module that `reuse_weights` finds. Loading or moving it drops its cache."""

    def __init__(self) -> None:
        super().__init__()
        self.weight_cache = WeightCache()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.weight_cache.entries.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.weight_cache.entries.clear()
        return super()._apply(*args, **kwargs)


@contextlib.contextmanager
def reuse_weights(*models: nn.Module) -> Iterator[None]:
    """Quantize the experts' weights once for the whole block, in which no weight may change."""
    with contextlib.ExitStack() as stack:
        for model in models:
            for module in model.modules():
                if isinstance(module, WeightCachingModule):
                    stack.enter_context(module.weight_cache)
        yield
