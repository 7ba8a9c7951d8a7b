"""The experts in one graph of torch.compile, against their eager bits."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_fp8
from moe_fp8 import GradientSink, GroupedExperts, expert_mlp, grouped_linear, operators, reuse_weights
from moe_fp8.dry import DRY
from moe_fp8.kernels.groups import Schedule

from ..reference import count_calls

COUNTS = [5, 0, 131]


@pytest.fixture(autouse=True)
def compiler():
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        yield


@pytest.fixture
def layouts(monkeypatch):
    """Those of forward's results, by whether the run was dry. Only Inductor would notice that they differ."""
    found, original = {False: set(), True: set()}, operators._run_forward

    def spy(*arguments):
        notes, outputs = original(*arguments)
        found[outputs[0].is_meta].add(tuple((one.shape, one.stride(), one.dtype) for one in outputs))
        return notes, outputs

    monkeypatch.setattr(operators, "_run_forward", spy)
    return found


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def build(device, sinks=False, **options):
    experts = GroupedExperts(3, 32, 48, device=device, dtype=torch.bfloat16, **{"bias": True} | options)
    if sinks:
        experts.sinks = {name: torch.ones_like(one, dtype=torch.float32) for name, one in experts.named_parameters()}
    return experts


def rows(device, counts=COUNTS):
    x = torch.randn(sum(counts), 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    return x, torch.tensor(counts), torch.rand(sum(counts), device=device, requires_grad=True)


def tokens(device, count=50):
    x = torch.randn(count, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    return x, torch.randint(4, (count, 2), device=device), torch.rand(count, 2, device=device, requires_grad=True)


def step(function, *inputs):
    inputs = copy.deepcopy(inputs)
    y = function(*inputs)
    y.backward(y.detach().cos())
    return [y, *(one.grad for one in inputs if isinstance(one, torch.Tensor))]


def state(experts):
    sinks = [getattr(sink, "buffer", sink) for sink in experts.sinks.values()]
    return [one.grad for one in experts.parameters()], sinks, experts.history and experts.history.window


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def assert_same_steps(experts, call, batches, **options):
    twin, graph = copy.deepcopy(experts), compiled(call, **options)
    for inputs in batches:
        assert_equal(step(lambda *a: graph(experts, *a), *inputs), step(lambda *a: call(twin, *a), *inputs))
        if experts.history:
            experts.history.update(), twin.history.update()
        assert_equal(state(experts), state(twin))


def both_ways(experts, x, counts, probs, *routed):
    return torch.cat([experts(x, counts, probs), experts.forward_tokens(*routed)])


@pytest.mark.parametrize(
    ("recipe", "sinks"),
    [
        ("blockwise+fp8_preactivation", False),
        ("rowwise", True),
        ("tensorwise", False),
        ("delayed", True),
        ("mxfp8+recomputed_preactivation", True),
        ("bf16", False),
    ],
)
def test_every_recipe_gives_the_bits_of_eager(native_device, layouts, recipe, sinks):
    batches = [(*rows(native_device), *tokens(native_device)) for _ in range(2)]
    assert_same_steps(build(native_device, sinks, recipe=recipe, activation="gpt_oss"), both_ways, batches)
    assert len(layouts[True]) == 2 and layouts[True] == layouts[False]


def test_inductor(native_device):
    def call(experts, x, counts, probs):
        return experts(checkpoint(experts, x, counts, probs, use_reentrant=False), counts)

    batches = [rows(native_device, counts) for counts in (COUNTS, [2, 0, 1], [200, 129, 7])]
    assert_same_steps(build(native_device, True, recipe="delayed"), call, batches, backend="inductor", dynamic=True)


@pytest.mark.parametrize("routed", [False, True])
def test_new_counts_rows_and_layers_compile_nothing(native_device, routed):
    layers = [build(native_device, True, recipe="delayed" if routed else "blockwise") for _ in range(3)]
    layers.append(pickle.loads(pickle.dumps(layers[0])))
    for layer, counts in zip(layers, [COUNTS, [1, 1, 0], [0, 16, 0], [17, 300, 129]], strict=True):
        inputs = tokens(native_device, sum(counts)) if routed else rows(native_device, counts)
        if not routed:
            inputs = inputs[0], inputs[1].to(native_device), inputs[2]
        call = GroupedExperts.forward_tokens if routed else GroupedExperts.forward
        with torch.compiler.set_stance("default" if layer is layers[0] else "fail_on_recompile"):
            assert_same_steps(layer, call, [inputs], dynamic=True)


def test_the_dry_schedule_has_the_real_size():
    for experts, count in [(1, 0), (3, 1), (3, 136), (200, 17), (200, 5743)]:
        counts = torch.empty(experts, device="meta")
        shapes = [
            [part.shape for part in plan(counts, count)] for plan in (DRY.passes.make_schedule, Schedule.allocate)
        ]
        assert shapes[0] == shapes[1]


def test_sinks_get_each_gradient_once_when_nothing_else_needs_one(native_device, monkeypatch):
    experts = build(native_device, True)
    experts.sinks = {name: GradientSink(buffer) for name, buffer in experts.sinks.items()}
    twin, (x, counts, _) = copy.deepcopy(experts), rows(native_device)
    x = x.detach()

    def twice(layer):
        return layer(x, counts) + layer(x, counts)

    for layer, call in ((twin, twice), (experts, compiled(twice))):
        quantized = count_calls(monkeypatch, layer, "passes", "quantize_weights")
        with reuse_weights(layer), moe_fp8.merge_weight_gradients(1), torch.autograd.graph.save_on_cpu():
            outputs = [call(layer) for _ in range(3)]
            for sink in layer.sinks.values():
                sink.zero_()
            for y in outputs:
                y.sum().backward()
        assert len(quantized) == 2
    assert_equal(state(experts), state(twin))
    assert all(sink.buffer.any() for sink in experts.sinks.values())


@pytest.mark.parametrize("ffn", [48, 128])
def test_frozen_weights(native_device, ffn):
    experts = GroupedExperts(3, 32, ffn, bias=True, device=native_device, dtype=torch.bfloat16).freeze_to_fp8()
    assert_same_steps(experts, GroupedExperts.forward, [rows(native_device)])


def test_functions_with_lists_of_parameters_under_autocast(native_device):
    def parameters(*shape):
        return [torch.randn(shape, device=native_device, requires_grad=True) for _ in COUNTS]

    def call(x, counts, probs, weight, bias, fc1, fc2, sink, history):
        with torch.autocast(native_device.type, torch.bfloat16):
            x = grouped_linear(x, weight, counts, bias=bias, recipe="delayed", history=history)
            return expert_mlp(x, fc1, fc2, counts, probs=probs, activation="gelu", sinks={"fc2_weight": sink})

    sink = GradientSink([torch.zeros(32, 48, device=native_device) for _ in COUNTS])
    ours = parameters(64, 32), parameters(64), parameters(48, 64), parameters(32, 48), sink, moe_fp8.AmaxHistory(3)
    theirs, inputs = copy.deepcopy(ours), rows(native_device)
    assert_equal(step(lambda *a: compiled(call)(*a, *ours), *inputs), step(lambda *a: call(*a, *theirs), *inputs))
    assert_equal(*([[one.grad for group in own[:4] for one in group], own[4].buffer] for own in (ours, theirs)))


def test_a_quantized_input(native_device):
    x, counts, probs = rows(native_device)
    experts, x = build(native_device), moe_fp8.quantize(x.detach())
    assert_equal(compiled(experts)(x, counts, probs), experts(x, counts, probs))


def test_inference(native_device):
    experts, inputs = build(native_device, True), rows(native_device)
    with torch.inference_mode():
        assert_equal(compiled(experts)(*inputs), experts(*inputs))


class OwnSink(GradientSink):
    pass


@pytest.mark.parametrize(
    ("counts", "wrap", "obstacle"),
    [(list, GradientSink, "not a tensor"), (torch.tensor, OwnSink, "subclass"), (torch.tensor, torch.detach, "bare")],
)
def test_what_needs_a_graph_break_says_so(native_device, counts, wrap, obstacle):
    weight, x = build(native_device).fc1_weight, rows(native_device)[0]
    buffers = [torch.zeros_like(weight) for _ in range(2)]
    ours, theirs = ((x, weight, counts(COUNTS), {"weight": wrap(buffer)}) for buffer in buffers)

    def call(x, weight, counts, sinks):
        return grouped_linear(x, weight, counts, sinks=sinks)

    with pytest.raises(Exception, match=f"moe_fp8 cannot put the experts in one graph with .*{obstacle}"):
        compiled(call)(*ours)
    compiled(call, fullgraph=False)(*ours).sum().backward()
    call(*theirs).sum().backward()
    assert_equal(*buffers)


def test_health_is_measured_in_a_compiled_model(native_device):
    experts, inputs, found = build(native_device), rows(native_device), []
    for call in (experts, compiled(lambda *arguments: experts(*arguments), fullgraph=False)):
        with moe_fp8.measure_health(experts) as health:
            step(call, *inputs)
        found.append(health.counts)
    assert found[0]
    assert_equal(*found)


def test_mistakes_are_named(native_device):
    experts, (x, counts, probs) = build(native_device, True), rows(native_device)
    graph = compiled(experts)
    with pytest.raises(ValueError, match="adds up to 139"):
        graph(x, counts + 1, probs)
    y, old = graph(x, counts, probs), experts.sinks
    experts.sinks = copy.deepcopy(old)
    with pytest.raises(RuntimeError, match="must not be replaced"):
        y.sum().backward()
    with pytest.raises(Exception, match="fc1_weight must be"):
        graph(x[:, :16], counts, probs)


def test_importing_the_package_leaves_the_compiler_alone():
    program = "import sys, moe_fp8; moe_fp8.GroupedExperts(1, 16, 16); assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
