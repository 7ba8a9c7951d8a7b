"""A link whose copies happen as late, or as early, as the events allow, and which keeps a simulated time."""

import weakref

import torch

from moe_fp8.offload.forecast import Forecaster
from moe_fp8.offload.link import Link
from moe_fp8.offload.pool import Pool


class Mark:
    def __init__(self, stream):
        self.stream, self.position, self.time = stream, stream.issued, stream.time

    def query(self):
        return True

    def synchronize(self):
        self.stream.run_until(self.position)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """Work lies in the queue until something waits for it. Compute is never behind."""

    def __init__(self, lazy):
        self.lazy, self.queue, self.issued, self.time = lazy, [], 0, 0.0

    def issue(self, work):
        self.queue.append(work)
        self.issued += 1
        if not self.lazy:
            self.run_until(self.issued)

    def run_until(self, position):
        while self.issued - len(self.queue) < position:
            self.queue.pop(0)()

    def wait_event(self, mark):
        self.time = max(self.time, mark.time)
        self.issue(mark.synchronize)


def address_of(tensor):
    """Like a copy on a GPU, this does not keep the memory. Freed memory is fresh garbage."""
    storage, start, size = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), len(tensor)

    def read():
        if storage() is None or storage().nbytes() < start + size:
            return torch.full((size,), 255, dtype=torch.uint8)
        return torch.empty(0, dtype=torch.uint8).set_(storage(), start, (size,))

    return read


class SimulatedLink(Link):
    rate = 1e6

    def __init__(self, lazy=True):
        self.compute, self.pinned = Stream(lazy=False), []
        self.device, self.outward, self.inward = torch.device("cpu"), Stream(lazy), Stream(lazy)
        self.pool, self.forecaster = Pool(self.pin), Forecaster()

    def pin(self, size):
        self.pinned.append(size)
        return torch.full((size,), 255, dtype=torch.uint8)

    def current_stream(self):
        return self.compute

    def mark(self, stream):
        return Mark(stream)

    def copy(self, stream, after, pairs):
        stream.wait_event(after)
        start = Mark(stream)
        for destination, source in pairs:
            if stream is self.inward:
                destination.fill_(255)
            write, read = address_of(destination), address_of(source)
            stream.issue(lambda write=write, read=read: write().copy_(read()))
            stream.time += len(source) / self.rate
        return start, Mark(stream)
