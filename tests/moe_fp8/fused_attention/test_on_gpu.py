"""cuDNN against its twin and FP32. Each case compiles two graphs."""

import pytest
import torch

from moe_fp8 import AmaxHistory

from ...reference import assert_close, relative_error
from .cases import BOUNDS, Case, needs_cudnn, run, run_exactly

pytestmark = [pytest.mark.gpu, needs_cudnn]

GROUPED = Case("bshd", heads=8, key_heads=1, queries=384, keys=384)
CASES = {
    "bshd, grouped": GROUPED,
    "sbhd, padded": Case("sbhd", queries=256, keys=256, query_lengths=[256, 77], key_lengths=[256, 77]),
    "bhsd, cross, odd sizes": Case("bhsd", False, key_heads=4, queries=200, keys=72, scale=0.05),
    "sbhd, causal, odd size": Case("sbhd", queries=77, keys=77),
}


def on_gpu(tensors):
    return [tensor.cuda() for tensor in tensors]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_cudnn_is_as_near_fp32_as_its_twin_and_finds_the_same_amaxes(case):
    tensors, ours, twins = case.inputs(), AmaxHistory(1), AmaxHistory(1)
    actual, twin = run(case.fp8, on_gpu(tensors), history=ours), run(case.fp8, tensors, history=twins)
    exact = run_exactly(case, tensors)
    errors = {name: [relative_error(each[name], exact[name]) for each in (actual, twin)] for name in exact}
    assert all(own < min(BOUNDS[name], 1.15 * twins) for name, (own, twins) in errors.items()), errors
    # The two round the same inputs alike, so they are nearer to each other than to FP32.
    assert all(relative_error(actual[name], twin[name]) < errors[name][1] for name in exact)
    for history in (ours, twins):
        history.update()
    torch.testing.assert_close(ours.window[..., 0].cpu(), twins.window[..., 0], rtol=0.15, atol=0)
    stats = [case.fp8(*given[:3], return_stats=True)[1] for given in (on_gpu(tensors), tensors)]
    assert relative_error(*stats) < 2e-3


def test_with_a_history_it_repeats_bit_for_bit_on_any_stream_and_never_waits():
    tensors, history = on_gpu(GROUPED.inputs()), AmaxHistory(1)
    run(GROUPED.fp8, tensors, history=history)
    history.update()
    expected = run(GROUPED.fp8, tensors, history=history)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            actual = run(GROUPED.fp8, tensors, history=history)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(actual, expected, 0)


@pytest.mark.parametrize("which", range(4))
def test_an_infinity_reaches_the_gradients(which):
    tensors = on_gpu(GROUPED.inputs())
    tensors[which][0, 0, 0, 0] = torch.inf
    assert not run(GROUPED.fp8, tensors)["q"].isfinite().all()


def test_gradients_that_outgrow_their_history_saturate():
    history = AmaxHistory(1)
    history.load(torch.full_like(history.window, 1e-4))
    assert all(each.isfinite().all() for each in run(GROUPED.fp8, on_gpu(GROUPED.inputs()), history=history).values())
