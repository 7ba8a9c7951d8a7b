"""What the `delayed` recipe remembers: each expert's largest magnitudes in its last steps."""

import functools
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import register_optimizer_step_post_hook

from .eager import capturing, eager
from .handles import Addressable
from .kernels.layout import Delayed

LENGTH = 1024
ROLES = INPUT, ACTIVATION, OUTPUT_GRADIENT, PREACTIVATION_GRADIENT = range(4)
STATE_KEY = "amax_history_v1"

# In the order of their first backward, which replicas share. The value says whether a CUDA graph records into it.
_awaiting_update: weakref.WeakKeyDictionary["AmaxHistory", bool] = weakref.WeakKeyDictionary()


class AmaxHistory(Addressable):
    """One layer's amaxes. `window` is FP32 [experts, 4, 1024], newest first, and zero where nothing is known yet.

    Only backward records amaxes, and they change the scales at `update`, which follows every step of a `torch.optim`
    optimizer. If `group` is set, that takes the maximum over its ranks, which must hold the same experts or parts of
    them. A tuple of groups is reduced over one after another.
    """

    _overwritten = False

    def __init__(self, num_experts: int, group: ProcessGroup | tuple[ProcessGroup, ...] | None = None) -> None:
        super().__init__()
        self.group = group
        self.window = torch.zeros(num_experts, len(ROLES), LENGTH, dtype=torch.float32, device="cpu")
        self._known, self._recorded = (self.window.new_zeros(len(ROLES), num_experts) for _ in range(2))
        self._complete: dict[int, bool] = {}  # For each role in use, whether all experts are known to have an amax.

    def move(self, device: torch.device) -> None:
        if self.window.device != device:
            with torch.inference_mode(False):
                moved = (tensor.to(device) for tensor in (self.window, self._known, self._recorded))
                self.window, self._known, self._recorded = moved

    def begin(self, experts: int, device: torch.device) -> Tensor:
        """Return room for the amaxes of one call."""
        if len(self.window) != experts:
            raise ValueError(f"The history is that of {len(self.window)} experts, but there are {experts}.")
        self.move(device)
        if self._overwritten:
            self.load(self.window)
        return torch.zeros_like(self._known)

    def scaling(self, observed: Tensor, roles: Container[int | None]) -> tuple[Delayed | None, ...]:
        """For each of the `roles` that a call is about to quantize in."""
        # A graph outlives this knowledge: a checkpoint may be loaded between its replays.
        trusted = not capturing(observed)
        return tuple(
            Delayed(known, own, self._complete.setdefault(role, False) and trusted) if role in roles else None
            for role, known, own in zip(ROLES, self._known.unbind(), observed.unbind(), strict=True)
        )

    def record(self, observed: Tensor) -> None:
        torch.maximum(self._recorded, observed.nan_to_num_(nan=0.0, posinf=0.0), out=self._recorded)
        _awaiting_update[self] = _awaiting_update.get(self, False) or capturing(observed)
        _follow_optimizers()

    def update(self) -> None:
        """Add what backward has recorded since the last update. An expert that saw no rows keeps its history."""
        for group in self.group if isinstance(self.group, tuple) else (self.group,):
            if group is not None and group.size() > 1:
                torch.distributed.all_reduce(self._recorded, torch.distributed.ReduceOp.MAX, group)
        newest = self._recorded.T[..., None]
        self.load(torch.cat([newest, self.window[..., :-1]], -1).where(newest > 0, self.window), self._complete)

    def expect_overwrite(self) -> None:
        """A loader is about to write into `window` itself. The next call takes on what it finds there."""
        self._recorded.zero_()
        self._complete, self._overwritten = {}, True

    @eager  # In a graph, it would take effect only after the experts' calls.
    def load(self, window: Tensor, complete: dict[int, bool] | None = None) -> None:
        """Take on another history's `window`."""
        if window.shape != self.window.shape:
            raise ValueError(f"The amax history must be {list(self.window.shape)}, not {list(window.shape)}.")
        self._known.copy_(self.window.copy_(window.detach()).amax(-1).T)
        self._recorded.zero_()
        self._complete, self._overwritten = complete or {}, False
        if not all(self._complete.values()) and not capturing(self.window):
            found = self._known.all(1).tolist()  # This waits for the GPU, until every expert has seen rows.
            self._complete = {role: found[role] for role in self._complete}
        if not _awaiting_update.get(self):
            _awaiting_update.pop(self, None)


@functools.cache
def _follow_optimizers() -> None:
    @eager
    def update_all(*_: object) -> None:
        for history in list(_awaiting_update):
            history.update()

    register_optimizer_step_post_hook(update_all)


class HistoryKeepingModule(nn.Module):
    """A module whose state dict holds its `history`, if it has one. A state dict loads with or without it.

    It is no buffer, since casting a module would round it.
    """

    history: AmaxHistory | None = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.history is not None:
            destination[prefix + STATE_KEY] = self.history.window

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        window = state_dict.pop(prefix + STATE_KEY, None)
        if self.history is not None and window is not None:
            self.history.load(window)
        elif self.history is not None and any(key.startswith(prefix) for key in state_dict):
            self.history.load(torch.zeros_like(self.history.window))  # It was measured with other weights.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
