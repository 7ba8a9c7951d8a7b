"""What offloading did. Times come from events, which are not waited for until someone asks."""

import collections
from typing import Any

Event = Any
Interval = tuple[Event, Event]


def seconds_of(interval: Interval) -> float:
    return interval[0].elapsed_time(interval[1]) / 1000


class Stopwatch:
    def __init__(self) -> None:
        self.running: collections.deque[Interval] = collections.deque()
        self._seconds = 0.0

    def add_up_finished(self) -> None:
        while self.running and self.running[0][1].query():
            self._seconds += seconds_of(self.running.popleft())

    def read(self) -> float:
        for _, end in self.running:
            end.synchronize()
        self.add_up_finished()
        return self._seconds


class OffloadReport:
    """The totals of one `offload_activations` block and its backward. Reading a time or a rate waits for the GPU."""

    def __init__(self) -> None:
        self.moved_bytes = 0
        self.kept_bytes = 0  # Of the tensors that were large enough to move.
        self.capped_bytes = 0  # The part of `kept_bytes` for which the pool had no room.
        self.pinned_bytes = 0
        self.sent_bytes = self.fetched_bytes = 0
        self.waiting, self.sending, self.fetching = Stopwatch(), Stopwatch(), Stopwatch()

    @property
    def waited_seconds(self) -> float:
        """How long compute stood still for a copy, in forward and backward."""
        return self.waiting.read()

    @property
    def to_host_rate(self) -> float:
        """Bytes a second, while a copy ran."""
        return self.sent_bytes / (self.sending.read() or float("inf"))

    @property
    def to_device_rate(self) -> float:
        return self.fetched_bytes / (self.fetching.read() or float("inf"))

    def add_up_finished(self) -> None:
        """A block around a whole training run must not pile up events."""
        for stopwatch in (self.waiting, self.sending, self.fetching):
            stopwatch.add_up_finished()

    def __repr__(self) -> str:
        moved, kept, capped, pinned = (
            f"{size / 2**20:,.1f} MiB"
            for size in (self.moved_bytes, self.kept_bytes, self.capped_bytes, self.pinned_bytes)
        )
        return (
            f"moved {moved}, kept {kept} ({capped} at the cap), pinned {pinned}, "
            f"compute waited {1000 * self.waited_seconds:.2f} ms"
        )
