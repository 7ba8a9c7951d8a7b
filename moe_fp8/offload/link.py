"""The way between one GPU and the host. Everything that offloading asks of CUDA is here."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .forecast import Forecaster
from .pool import Pool
from .report import Event, Interval


class Link:
    """One stream for each direction, since the two run at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.outward, self.inward = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self.pool, self.forecaster = Pool(self.pin), Forecaster()

    def pin(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def mark(self, stream: Any) -> Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def copy(self, stream: Any, after: Event, pairs: Iterable[tuple[Tensor, Tensor]]) -> Interval:
        """Each pair is a destination and a source. The caller keeps both until it has waited for the copy."""
        stream.wait_event(after)
        with torch.cuda.stream(stream):
            start = self.mark(stream)
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        return start, self.mark(stream)


LINKS: dict[torch.device, Link] = {}


def link_of(device: torch.device) -> Link | None:
    if device not in LINKS and device.type == "cuda":
        LINKS[device] = Link(device)
    return LINKS.get(device)
