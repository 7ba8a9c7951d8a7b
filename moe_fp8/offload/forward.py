"""One forward on one GPU: which of its tensors move, when their memory is freed, and when they come back."""

import collections
import weakref
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ..eager import capturing
from .forecast import Recording
from .link import Link
from .parcel import HELD_ELSEWHERE, Parcel, Span
from .report import Event, OffloadReport

# Whole tensors never fill the time exactly. The last may overrun by this share of forward: under 3% of a step.
OVERRUN = 0.08
# Backward takes about twice as long as forward. Counting on less leaves a margin.
BACKWARD_TO_FORWARD = 1.5


class _Leaving(NamedTuple):
    parcel: Parcel
    saved_at: float
    done_at: float
    must: bool


class _Return(NamedTuple):
    due: float  # Its copy must start when backward has undone forward down to this time.
    operation: int
    parcel: weakref.ref[Parcel]


class Forward:
    def __init__(self, first: Tensor, link: Link, report: OffloadReport, cap: int) -> None:
        if capturing(first):
            raise RuntimeError("offload_activations cannot be captured in a CUDA graph: it plans each forward anew.")
        self.stream, self.link = link.current_stream(), link
        self._report, self._cap = report, cap
        self._recording = Recording((first.dtype, first.shape[-1:]))
        self.clock = link.forecaster.start_clock(self._recording.model)
        self._resumed: Event | None = None  # Where compute went on after the last save.
        self.link_free_at = self.last_save_at = 0.0
        self._parcels: dict[int, list[weakref.ref[Parcel]]] = collections.defaultdict(list)
        self._leaving: collections.deque[_Leaving] = collections.deque()
        self._returns: list[_Return] = []
        report.add_up_finished()

    def save(self, tensor: Tensor, storage: UntypedStorage, span: Span, operation: int, move: bool | None) -> Parcel:
        """With `move` None, the tensor moves if its copy can be hidden."""
        clock, report, known = self.clock, self._report, self._parcels[id(storage)]
        if storage in HELD_ELSEWHERE:
            move = False
        for reference in known:
            if (parcel := reference()) is not None and parcel.is_of(storage):
                if parcel.holds(tensor, span):
                    if parcel.travels:
                        self._plan_return(parcel, operation, clock.now + parcel.size / clock.rate)
                    return parcel
                if not parcel.travels:
                    move = False
        parcel = Parcel(tensor, storage, span, self.link, report)
        known.append(weakref.ref(parcel))
        ready = self._pause()
        self._recording.sizes.append(parcel.size)
        clock.reach_save(parcel.size)
        self.last_save_at = clock.now

        seconds = parcel.size / clock.rate
        done_at = max(self.link_free_at, clock.now) + seconds
        if move is None:
            wanted = done_at - clock.now <= (2 * seconds if clock.left is None else (1 + OVERRUN) * clock.left)
        else:
            wanted = move
        if wanted and (copy := parcel.send(self.stream, ready, self._cap)):
            self._recording.copies.append(copy)
            self._recording.copied += parcel.size
            self.link_free_at = done_at
            self._leaving.append(_Leaving(parcel, clock.now, done_at, bool(move)))
            due = done_at if move else clock.now + (done_at - clock.now) / BACKWARD_TO_FORWARD
            self._plan_return(parcel, operation, due)
            self._resumed = self.link.mark(self.stream)  # Pinning may have left the GPU idle.
        else:
            report.kept_bytes += parcel.size
            report.capped_bytes += parcel.size * wanted
        self.release_until(clock.now)
        return parcel

    def release_until(self, time: float) -> None:
        """Free the tensors whose copies should be done by then. If that is ahead of the clock, compute waits."""
        if not self._leaving or self._leaving[0].done_at > time:
            return
        before = self.link.mark(self.stream)
        while self._leaving and self._leaving[0].done_at <= time:
            leaving = self._leaving.popleft()
            leaving.parcel.release()
            self.clock.now = max(self.clock.now, leaving.done_at)
        self._resumed = self.link.mark(self.stream)
        self._report.waiting.running.append((before, self._resumed))

    def end(self) -> None:
        self._pause()
        self.link.forecaster.recordings.append(self._recording)
        self.clock.reach_end()
        now, leaving = self.clock.now, self._leaving
        # Forward may have ended sooner than was expected.
        while (
            leaving and not leaving[-1].must and leaving[-1].done_at > now + 2 * OVERRUN * (now - leaving[-1].saved_at)
        ):
            leaving.pop().parcel.stay()
        self.release_until(self.link_free_at)
        self._report.pinned_bytes = self.link.pool.size
        self._parcels.clear()
        del self._recording

    def prefetch(self, operation: int, since: float) -> None:
        """Backward has reached an operation that forward began at `since`. Later ones may be another micro-batch's."""
        returns = self._returns
        index = len(returns) - 1
        while index >= 0 and returns[index].due > since:
            if returns[index].operation <= operation and (parcel := returns.pop(index).parcel()) is not None:
                parcel.fetch()
            index -= 1

    def _plan_return(self, parcel: Parcel, operation: int, due: float) -> None:
        due = max(due, self._returns[-1].due) if self._returns else due
        self._returns.append(_Return(due, operation, weakref.ref(parcel)))

    def _pause(self) -> Event:
        mark = self.link.mark(self.stream)
        if self._resumed is not None:
            self._recording.compute.append((self._resumed, mark))
        self._resumed = mark
        return mark
