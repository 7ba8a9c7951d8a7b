"""Send tokens to the ranks that hold their experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.layout import Operand


class Exchange(NamedTuple):
    """An all-to-all over `group`: how many consecutive rows go to each rank, and how many come from each."""

    group: torch.distributed.ProcessGroup
    sent: list[int]
    received: list[int]

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty((sum(received), rows.shape[1]))
        # As bytes, since not every back end sends FP8.
        torch.distributed.all_to_all_single(out.view(torch.uint8), rows.view(torch.uint8), received, sent, self.group)
        return out

    def send(self, rows: Operand) -> Operand:
        """The rows that this rank's experts get. Any scales must belong to single rows."""
        codes, scales = (part if part is None else self._swap(part, self.sent, self.received) for part in rows[:2])
        assert codes is not None
        return Operand(codes, scales, rows.format)

    def send_back(self, rows: Tensor) -> Tensor:
        return self._swap(rows, self.received, self.sent)
