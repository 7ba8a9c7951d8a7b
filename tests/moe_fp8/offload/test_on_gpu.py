"""Real streams and the real allocator."""

import contextlib
import functools
import gc
import random

import pytest
import torch
import torch.nn.functional as F

import moe_fp8
from moe_fp8.offload.link import LINKS, link_of

pytestmark = pytest.mark.gpu
WIDTH, MIB = 1024, 1 << 20
everything = functools.partial(moe_fp8.offload_activations, everything=True)


@pytest.fixture(autouse=True)
def link(native_device):
    LINKS.pop(native_device, None)
    yield link_of(native_device)
    torch.cuda.synchronize()
    del LINKS[native_device]


@pytest.fixture
def experts(native_device):
    return moe_fp8.GroupedExperts(4, WIDTH, WIDTH, device=native_device, dtype=torch.bfloat16)


def delay(stream, milliseconds):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(milliseconds * 1.5e6))


def churn(*_):
    """Overwrite whatever has just been freed."""
    junk = [torch.full((size * MIB,), 255, dtype=torch.uint8, device="cuda") for size in (32, 16, 8, 8, 4, 4, 2, 2, 1)]
    del junk


def batch(rows):
    counts = torch.tensor([rows // 3, 0, rows // 5, rows - rows // 3 - rows // 5])
    return torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True), counts


def model(experts, x, counts, layers=4):
    for _ in range(layers):
        x = x + experts(F.layer_norm(x, (WIDTH,)), counts)
        churn()
        x.register_hook(churn)
    return x


def results(experts, x, y):
    return y, *torch.autograd.grad(y, [x, *experts.parameters()], y.detach())


@pytest.mark.parametrize("late", ["copies", "compute"])
@pytest.mark.parametrize("move_all", [False, True])
def test_bit_equal_with_delays_churn_and_changing_counts(link, experts, monkeypatch, late, move_all):
    copy, chance, flying, reports = link.copy, random.Random(0), [], []

    def late_copy(stream, after, pairs):
        stream.wait_event(after)
        delay(stream, 2)
        return copy(stream, after, pairs)

    if late == "copies":
        monkeypatch.setattr(link, "copy", late_copy)
    for _ in range(10):
        x, counts = batch(chance.randint(2000, 3000))
        delay(torch.cuda.current_stream(), 10 * (late == "compute"))
        with moe_fp8.offload_activations(everything=move_all) as report:
            flying.append((x, counts, model(experts, x, counts)))
        reports.append(report)
        churn()
        if len(flying) == 3:
            x, counts, y = flying.pop(chance.randrange(3))
            delay(torch.cuda.current_stream(), 10 * (late == "compute"))
            actual, expected = results(experts, x, y), results(experts, x, model(experts, x, counts))
            assert all(map(torch.equal, actual, expected))
    assert sum(report.fetched_bytes for report in reports) > 0
    most = max(report.sent_bytes for report in reports)
    assert link.pool.size <= 3 * most + 33 * MIB


def held_by(forward):
    before = torch.cuda.memory_allocated()
    y = forward()
    return torch.cuda.memory_allocated() - before, y


def test_offloading_three_of_four_layers_frees_their_bytes(experts):
    x, counts = batch(8192)

    def forward(context):
        with context:
            y = experts(experts(experts(x, counts), counts), counts)
        return experts(y, counts)

    results(experts, x, forward(contextlib.nullcontext()))
    plain, expected = held_by(lambda: forward(contextlib.nullcontext()))
    offloaded, actual = held_by(lambda: forward(everything()))
    assert plain - offloaded == pytest.approx(0.75 * (plain - x.nbytes), rel=0.05)
    assert all(map(torch.equal, results(experts, x, actual), results(experts, x, expected)))


def test_allocated_and_reserved_peaks_fall_though_the_host_is_far_ahead(experts):
    (x, counts), peaks = batch(8192), []
    for context in (everything, contextlib.nullcontext, everything):  # The first pins memory, which holds the host up.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.tensor([torch.cuda.memory_allocated(), torch.cuda.memory_reserved()])
        delay(torch.cuda.current_stream(), 100)
        with context():
            y = functools.reduce(lambda y, _: experts(y, counts), range(24), x)
        results(experts, x, y)
        peaks.append(torch.tensor([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]) - before)
    assert (peaks[2] < 0.5 * peaks[1]).all(), peaks


def test_no_sync_no_growth_and_nothing_left_on_the_gpu(link, experts):
    gc.collect()  # Of earlier tests.
    before = torch.cuda.memory_allocated() - sum(parameter.nbytes for parameter in experts.parameters())
    (x, counts), sizes = batch(2048), []
    for step in range(100):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            with moe_fp8.offload_activations(everything=step % 2 == 0) as report:
                y = experts(experts(x, counts), counts)
            results(experts, x, y)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        sizes.append((torch.cuda.memory_stats()["requested_bytes.all.current"], link.pool.size))
    assert sizes[-1] == sizes[9]
    assert report.waited_seconds >= 0
    experts.cpu()
    del x, y
    assert torch.cuda.memory_allocated() - before < MIB


def test_capture_in_a_cuda_graph_is_refused():
    x = torch.randn(MIB, device="cuda", requires_grad=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"), everything():
        (x + 1).sin()
