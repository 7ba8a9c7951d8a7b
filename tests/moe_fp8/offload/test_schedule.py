"""How much moves, and when, in simulated time."""

import weakref

import pytest
import torch

import moe_fp8

ROWS, LAYERS = 256, 16


class Layer(torch.autograd.Function):
    """Saves two tensors. Its forward takes as long as the link needs for `share` of them, and backward twice that."""

    @staticmethod
    def forward(ctx, x, run, share):
        saved = x + 1, x + 2
        ctx.save_for_backward(*saved)
        ctx.run, ctx.seconds = run, share * 2 * x.nbytes / run.link.rate
        run.work(ctx.seconds, saved)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        first, second = ctx.saved_tensors
        ctx.run.work(2 * ctx.seconds, ())
        return grad * (second - first), None, None


class Run:
    """One step. `peak` is the most saved bytes on the device at once."""

    def __init__(self, link, shares, rows=ROWS, width=4, **options):
        self.link, self.storages, self.peak, self.busy, self.undone = link, [], 0, 0.0, 0
        self.layer_bytes, self.layers = 2 * rows * width * 4, len(shares)
        x = y = torch.zeros(rows, width, requires_grad=True)
        with moe_fp8.offload_activations(min_bytes=1024, **options) as self.report:
            for share in shares:
                y = Layer.apply(y, self, share)
        self.moved = 1 - self.resident() / (self.layers * self.layer_bytes)
        y.sum().backward()
        assert x.grad.eq(1).all()
        self.slowdown = self.report.waited_seconds / self.busy

    def resident(self):
        return sum(storage().nbytes() for storage in self.storages if storage() is not None)

    def work(self, seconds, saved):
        self.link.compute.time += seconds
        self.busy += seconds
        self.storages += [weakref.ref(tensor.untyped_storage()) for tensor in saved]
        if saved:
            self.peak = max(self.peak, self.resident())
        else:
            self.peak = max(self.peak, (self.layers - self.undone) * self.layer_bytes - self.away())
            self.undone += 1

    def away(self):
        return self.report.moved_bytes - self.report.fetched_bytes


def settled(link, shares, **options):
    return [Run(link, shares, **options) for _ in range(3)][-1]


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6, 3.0])
def test_the_default_moves_what_the_link_can_hide(link, share):
    run = settled(link, [share] * LAYERS)
    assert run.moved == pytest.approx(min(share, 1) * (LAYERS - 1) / LAYERS, abs=0.05)
    assert run.slowdown < 0.03
    assert run.peak <= ((1 - run.moved) * LAYERS + 1.5) * run.layer_bytes


def test_the_first_forward_moves_about_a_third(link):
    assert 0.25 <= Run(link, [0.3] * LAYERS).moved <= 0.4


def test_a_slow_forward_is_not_believed(link):
    Run(link, [100] * LAYERS)
    for _ in range(4):
        run = Run(link, [0.3] * LAYERS)
        assert run.moved < 0.4
    Run(link, [100] * LAYERS)
    assert Run(link, [0.3] * LAYERS).slowdown < 0.03


def test_a_passing_slowness_of_the_link_does_not_end_offloading(link):
    expected = settled(link, [0.3] * LAYERS).moved
    link.rate /= 1000
    Run(link, [0.3 / 1000] * LAYERS)
    link.rate *= 1000
    assert Run(link, [0.3] * LAYERS).moved == expected


def test_layers_that_save_much_and_compute_little_do_not_stall(link):
    run = settled(link, [1.0] * 4 + [0.01] * 12)
    assert run.moved >= 3 / 16
    assert run.slowdown < 0.03


@pytest.mark.parametrize("rows", [ROWS // 2, 3 * ROWS])
def test_the_plan_follows_the_token_count(link, rows):
    expected, run = settled(link, [0.3] * LAYERS).moved, Run(link, [0.3] * LAYERS, rows)
    assert run.moved == expected
    assert run.slowdown < 0.03


def test_a_forward_that_ends_early_keeps_what_it_could_not_hide(link):
    settled(link, [0.3] * LAYERS)
    run = Run(link, [0.3] * 4)
    assert run.report.moved_bytes < run.report.sent_bytes
    assert run.report.moved_bytes + run.report.kept_bytes == 4 * run.layer_bytes
    assert run.slowdown < 0.06


def test_two_models_that_take_turns_each_get_their_own_plan(link):
    for _ in range(3):
        light, heavy = Run(link, [0.1] * LAYERS), Run(link, [0.8] * LAYERS, width=8)
    assert light.slowdown < 0.03
    assert heavy.moved > 0.7


def test_everything_keeps_the_link_busy_and_little_on_the_device(link):
    run = settled(link, [0.3] * LAYERS, everything=True)
    assert run.moved == 1
    assert run.peak <= 2.5 * run.layer_bytes
    copying = 2 * LAYERS * run.layer_bytes / link.rate
    assert run.busy + run.report.waited_seconds < 1.05 * copying
    assert run.report.to_host_rate == pytest.approx(link.rate) == run.report.to_device_rate
