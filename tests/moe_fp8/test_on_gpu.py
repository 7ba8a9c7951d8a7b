"""Promises that only a GPU can show: no syncs, launches, recompiles, large tensors, graphs and memory."""

import gc
import random

import pytest
import torch
import triton

from moe_fp8 import GradientSink, expert_mlp, grouped_linear, reuse_weights

from ..programs import python
from ..reference import TOLERANCE, UNALIGNED, assert_close, build, make_inputs, relative_error, run, run_exactly

pytestmark = pytest.mark.gpu


def per_expert(experts):
    """Call the experts as an adapter does: separate tensors, unevenly spaced, with FP32 sinks."""

    def scattered(value, dtype):
        return [
            torch.cat([member.flatten(), member.flatten()[: 512 * (index % 3)]])
            .to(dtype)[: member.numel()]
            .view_as(member)
            for index, member in enumerate(value.detach())
        ]

    given = {
        name: [member.requires_grad_() for member in scattered(value, value.dtype)]
        for name, value in experts.named_parameters()
    }
    sinks = {name: scattered(value, torch.float32) for name, value in experts.named_parameters()}
    return lambda x, counts, probs: expert_mlp(x, tokens_per_expert=counts, probs=probs, sinks=sinks, **given)


@pytest.mark.parametrize("counts_on", ["cpu", "cuda"])
@pytest.mark.parametrize("form", [*TOLERANCE, "per expert"])
def test_no_host_sync(counts_on, form):
    experts, inputs = build("cuda", UNALIGNED, recipe="blockwise" if form == "per expert" else form)
    counts, forward = torch.tensor(UNALIGNED, device=counts_on), per_expert(experts) if form == "per expert" else None
    expected = run(experts, counts, *inputs, forward)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(experts, counts, *inputs, forward)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, expected, 0)


def launched_kernels(num_experts, separate):
    counts = [1024 // num_experts] * num_experts
    experts, inputs = build("cuda", counts, bias=not separate)
    forward = per_expert(experts) if separate else None
    run(experts, counts, *inputs, forward)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(experts, counts, *inputs, forward)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA" and "Memcpy" not in event.name]


@pytest.mark.parametrize("separate", [False, True])
def test_launches_do_not_depend_on_the_number_of_experts(separate):
    assert len(launched_kernels(4, separate)) == len(launched_kernels(128, separate)) > 10


@pytest.mark.parametrize("recipe", TOLERANCE)
def test_new_counts_compile_nothing(kernel_device, recipe, monkeypatch):
    experts, inputs = build("cuda", UNALIGNED, recipe=recipe)
    run(experts, torch.tensor(UNALIGNED, device="cuda"), *inputs)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kwargs: compiled.append(kwargs["repr"]))
    generator = random.Random(0)
    for total in [1, 16, 17, 128, *(generator.randrange(4000) for _ in range(196))]:
        counts = torch.randint(8, (total,)).bincount(minlength=8)
        run(experts, counts.cuda() if total % 2 else counts, *make_inputs(experts, counts.tolist()))
    assert not compiled


@pytest.mark.parametrize(("counts", "message"), [([-1, 5], "negative count"), ([5, 10**10], "more than the row count")])
def test_bad_device_counts_are_an_assertion(counts, message):
    program = f"""
import torch, moe_fp8
experts = moe_fp8.GroupedExperts(2, 64, 64, device="cuda")
x = torch.zeros(10, 64, device="cuda")
experts(x, torch.tensor([5, 5], device="cuda"))
experts(x, torch.tensor({counts}, device="cuda")).sum().item()
"""
    done = python("-c", program)
    assert done.returncode
    assert message in done.stdout + done.stderr
    assert "illegal memory access" not in done.stderr


def test_a_bad_expert_id_is_an_assertion():
    program = """
import torch, moe_fp8
experts, x = moe_fp8.GroupedExperts(2, 64, 64, device="cuda"), torch.zeros(2, 64, device="cuda")
experts.forward_tokens(x, torch.tensor([[0], [1]], device="cuda"))
experts.forward_tokens(x, torch.tensor([[0], [2**32]], device="cuda")).sum().item()
"""
    done = python("-c", program)
    assert done.returncode
    assert "expert_ids must lie between" in done.stdout + done.stderr


def needs_memory(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB on the GPU")


def test_a_weight_past_two_billion_elements(kernel_device):
    needs_memory(20)
    weight = torch.randn(257, 2048, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    x = torch.randn(257 * 8, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = grouped_linear(x, weight, [8] * 257)
    grad = torch.randn_like(y)
    y.backward(grad)
    pairs = (
        (y[-8:], x[-8:] @ weight[-1].T),
        (x.grad[-8:], grad[-8:] @ weight[-1]),
        (weight.grad[-1], grad[-8:].T @ x[-8:]),
    )
    assert max(relative_error(*pair) for pair in pairs) < TOLERANCE["blockwise"] / 2


@pytest.mark.parametrize(("hidden", "ffn"), [(4096, 128), (128, 2048)])
def test_an_activation_past_two_billion_elements(kernel_device, hidden, ffn):
    needs_memory(30)
    experts, _ = build("cuda", [0, 0], hidden, ffn)
    x, grad = (torch.randn(524416, hidden, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    inputs = x, torch.rand(524416, device="cuda"), grad
    results = run(experts, [524416 - 100, 100], *inputs)
    expected = run_exactly(experts, [0, 100], *(tensor[-100:] for tensor in inputs))
    for name, value in expected.items():
        last = -100 if name in ("x", "y", "probs") else -1
        assert relative_error(results[name][last:], value[last:]) < TOLERANCE["blockwise"], name


def test_a_graph_replays_with_new_weights_and_counts():
    experts, inputs = build("cuda", UNALIGNED)
    counts, sink = torch.tensor(UNALIGNED, device="cuda"), GradientSink(torch.zeros_like(experts.fc1_weight).float())
    experts.sinks["fc1_weight"] = sink
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), reuse_weights(experts):
        run(experts, counts, *inputs)
        sink.zero_()
        with torch.cuda.graph(graph, stream=stream):
            replayed = run(experts, counts, *inputs)
    torch.cuda.synchronize()
    experts.reset_parameters()
    counts.copy_(counts.flip(0))
    graph.replay()
    graph.replay()
    twice = sink.buffer.clone()
    sink.zero_()
    assert_close(replayed, run(experts, counts, *inputs), 0)
    assert torch.equal(twice, 2 * sink.buffer)


def test_memory_neither_grows_nor_stays_behind():
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    before = allocated()
    experts, inputs = build("cuda", UNALIGNED)
    sizes = set()
    for _ in range(100):
        with reuse_weights(experts):
            run(experts, UNALIGNED, *inputs)
        sizes.add(torch.cuda.memory_allocated())
    experts.cpu()
    del inputs
    assert len(sizes) == 1
    assert allocated() == before
