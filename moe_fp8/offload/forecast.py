"""Tell the host, which runs far ahead, what time it will be on the GPU.

Each forward times the compute between its saves with events. A later one reads those that have finished by then, and
expects the same times in proportion to its bytes.
"""

import collections
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

from .report import Interval, seconds_of

FIRST_RATE = 25e9  # Bytes a second, until a copy has been timed.
FIRST_SHARE = 1 / 3  # Of the saved bytes, which the link is taken to hide until a forward has been timed.
_MODELS = 16


@dataclass
class Recording:
    """One forward. `compute` has the intervals after each save, without any wait for a copy."""

    model: Hashable
    sizes: list[int] = field(default_factory=list)
    compute: list[Interval] = field(default_factory=list)
    copies: list[Interval] = field(default_factory=list)
    copied: int = 0

    def has_finished(self) -> bool:
        return all(intervals[-1][1].query() for intervals in (self.compute, self.copies) if intervals)


class Timeline:
    def __init__(self, recording: Recording) -> None:
        self.saved = list(itertools.accumulate(recording.sizes))
        self.times = [0.0, *itertools.accumulate(map(seconds_of, recording.compute))]  # Of each save, and the end.
        self.pace = self.times[-1] / self.saved[-1]
        self.longest_gap = max(b - a for a, b in itertools.pairwise(self.times))


class Clock:
    """The expected time on the GPU in one forward, from its first save."""

    def __init__(self, timeline: Timeline | None, rate: float) -> None:
        self.now = self.longest_gap = 0.0
        self.left: float | None = None  # Until the end of forward, if that is known.
        self.rate = rate
        self._timeline = timeline
        self._saves = self._saved = 0
        self._next_gap: float | None = None

    def reach_save(self, size: int) -> None:
        timeline, index = self._timeline, self._saves
        self._saves, self._saved = index + 1, self._saved + size
        gap, self._next_gap, self.left = self._next_gap, None, None
        if gap is None:
            gap = size * (timeline.pace if timeline else FIRST_SHARE / self.rate) if index else 0.0
        self.now += gap
        self.longest_gap = max(self.longest_gap, gap)
        if timeline and index < len(timeline.saved):
            scale, times = self._saved / timeline.saved[index], timeline.times
            self._next_gap, self.left = scale * (times[index + 1] - times[index]), scale * (times[-1] - times[index])
            self.longest_gap = scale * timeline.longest_gap

    def reach_end(self) -> None:
        self.now += self._next_gap or 0.0


class Forecaster:
    def __init__(self) -> None:
        self.recordings: collections.deque[Recording] = collections.deque()
        self._rates: collections.deque[float] = collections.deque(maxlen=3)
        self._timelines: dict[Hashable, collections.deque[Timeline]] = {}  # By model, and under None those of any.

    def start_clock(self, model: Hashable) -> Clock:
        while self.recordings and self.recordings[0].has_finished():
            self._learn(self.recordings.popleft())
        rate = max(self._rates, default=FIRST_RATE)  # One slow reading must not stop the copies that would correct it.
        for key in (model, None):
            # The quickest of several, since a forward that compiled kernels or stalled promises too much time.
            if len(recent := self._timelines.get(key, ())) > 1:
                return Clock(min(recent, key=lambda timeline: timeline.pace), rate)
        return Clock(None, rate)

    def _learn(self, recording: Recording) -> None:
        if seconds := sum(map(seconds_of, recording.copies)):
            self._rates.append(recording.copied / seconds)
        timeline = Timeline(recording)
        for key in (recording.model, None):
            recent = self._timelines[key] = self._timelines.pop(key, collections.deque(maxlen=3))
            recent.append(timeline)
        if len(self._timelines) > _MODELS:
            del self._timelines[next(iter(self._timelines))]
