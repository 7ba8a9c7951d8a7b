"""Let a compiled graph reach caches, histories and sinks.

It gets a tensor that names each. That is an input and no constant, so one graph serves every layer in every process.
"""

import secrets
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

_objects: weakref.WeakValueDictionary[int, "Addressable"] = weakref.WeakValueDictionary()


class Addressable:
    """A copy gets a handle of its own, and a pickle holds none."""

    _handle: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        if not torch.compiler.is_dynamo_compiling():
            self._register()

    def _register(self) -> None:
        _objects[number := secrets.randbits(63)] = self
        with torch.inference_mode(False):
            self._handle = torch.from_numpy(np.array([number], dtype=np.int64))

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() or {}
        return {name: value for name, value in state.items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        self._register()


def resolve(handle: Tensor | None) -> Any:
    if handle is None:
        return None
    if (found := _objects.get(int(handle))) is None:
        raise RuntimeError(
            "A compiled graph needs a module, GradientSink, WeightCache or AmaxHistory that no longer exists. "
            "Keep it until backward has run."
        )
    return found
