"""Measure what offloading saves and costs on a stack of expert layers, with Transformer Engine's beside it."""

import contextlib
import gc
import json
import statistics
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from candidates import CANDIDATES, Candidate, Workload
from timing import check_card, routed_counts, wall_ms, write_results
from torch import Tensor

import moe_fp8

WORKLOADS = Path(__file__).with_name("workloads.json")
MIB = 2**20

Layer = Callable[[Tensor], Tensor]
Stack = Callable[[Layer, Tensor], tuple[Tensor, moe_fp8.OffloadReport | None]]


def our_stack(layers: int, everything: bool | None) -> Stack:
    """With None, nothing is offloaded."""

    def forward(layer: Layer, x: Tensor) -> tuple[Tensor, moe_fp8.OffloadReport | None]:
        context = contextlib.nullcontext() if everything is None else moe_fp8.offload_activations(everything=everything)
        with context as report:
            for _ in range(layers):
                x = layer(x)
        return x, report

    return forward


def te_stack(layers: int, offloaded: int) -> Stack:
    from transformer_engine.pytorch import get_cpu_offload_context

    context, commit = get_cpu_offload_context(offloaded > 0, offloaded, layers)

    def forward(layer: Layer, x: Tensor) -> tuple[Tensor, None]:
        for _ in range(layers):
            with context:
                x = layer(x)
            x = commit(x)
        return x, None

    return forward


class SameRows(torch.autograd.Function):
    """Stands in for the rest of a model, at no cost: each layer reads the same random rows and the same gradient.

    Fed its own output, the stack would fade to zeros, on which a GPU draws less power and runs faster.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, grad: Tensor) -> Tensor:
        ctx.grad = grad
        return x.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.grad, None, None


def measure(candidate: Candidate, work: Workload, stacks: dict[str, Stack], rounds: int) -> dict[str, dict[str, float]]:
    """The stacks take turns, so that a drifting clock touches all alike. The first is the baseline."""
    x, grad = (torch.randn(work.rows, work.hidden, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    counts, probs = routed_counts(work.rows, work.experts), torch.rand(work.rows).cuda().requires_grad_()
    start = x.detach().requires_grad_()

    def layer(rows: Tensor) -> Tensor:
        return SameRows.apply(candidate.forward(rows, counts, probs), x, grad)

    def step(stack: Stack) -> tuple[int, moe_fp8.OffloadReport | None]:
        before = torch.cuda.memory_allocated()
        y, report = stack(layer, start)
        held = torch.cuda.memory_allocated() - before
        y.backward(grad)
        for leaf in (start, probs, *candidate.parameters):
            leaf.grad = None
        return held, report

    results: dict[str, dict[str, float]] = {}
    times: dict[str, list[float]] = {name: [] for name in stacks}
    for name, stack in stacks.items():
        for _ in range(3):
            step(stack)
            torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        held, report = [step(stack) for _ in range(2)][-1]
        found = results[name] = {
            "held_mib": held / MIB,
            "peak_allocated_mib": (torch.cuda.max_memory_allocated() - allocated) / MIB,
            "peak_reserved_mib": (torch.cuda.max_memory_reserved() - reserved) / MIB,
        }
        if report is not None:
            found.update(waited_ms=1000 * report.waited_seconds, pinned_mib=report.pinned_bytes / MIB)
            found.update(to_host_gb_s=report.to_host_rate / 1e9, to_device_gb_s=report.to_device_rate / 1e9)
    for _ in range(rounds):
        for name, stack in stacks.items():
            step(stack)  # The card's clocks follow the load.
            torch.cuda.synchronize()
            began = time.perf_counter()
            step(stack)
            step(stack)
            torch.cuda.synchronize()
            times[name].append(500 * (time.perf_counter() - began))
    baseline = next(iter(results.values()))
    for name, found in results.items():
        found["step_ms"] = statistics.median(times[name])
        found["held_cut"] = 1 - found["held_mib"] / baseline["held_mib"]
        found["time_ratio"] = found["step_ms"] / baseline["step_ms"]
    return {name: {key: round(value, 4) for key, value in found.items()} for name, found in results.items()}


def plain_copy_rates() -> dict[str, float]:
    host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    return {
        "to_host_gb_s": round(host.nbytes / wall_ms(lambda: host.copy_(device, non_blocking=True), 0.1) / 1e6, 2),
        "to_device_gb_s": round(host.nbytes / wall_ms(lambda: device.copy_(host, non_blocking=True), 0.1) / 1e6, 2),
    }


def main(
    out: Path = Path("runs/offload.json"),
    workload: str = "deepseek-v3-ep32",
    layers: Annotated[int, typer.Option(min=4)] = 12,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    te: Annotated[bool, typer.Option(help="Measure Transformer Engine's offloading too.")] = True,
) -> None:
    if workload not in (workloads := json.loads(WORKLOADS.read_bytes())):
        raise typer.BadParameter(f"{workload} is not among {list(workloads)}.", param_hint="--workload")
    work, health = Workload(**workloads[workload]), [check_card()]
    results: dict[str, Any] = {"workload": workload, "layers": layers, "plain_copy": plain_copy_rates()}
    print(results, flush=True)

    def run(name: str, stacks: dict[str, Stack], rounds: int) -> None:
        candidate = CANDIDATES[name](work)
        with candidate.context:
            results[name] = measure(candidate, work, stacks, rounds)
        for stack, found in results[name].items():
            print(name, stack, found, flush=True)
        write_results(out, health, **results)

    modes = {"none": None, "default": False, "everything": True}
    run("blockwise", {name: our_stack(layers, everything) for name, everything in modes.items()}, rounds)
    if te:
        gc.collect()
        try:
            # Our default's share of the layers, and the most at which its copies still overlap compute.
            counts = 0, max(1, round(results["blockwise"]["default"]["held_cut"] * layers)), layers - 2
            run("te-blockwise", {f"{count} layers": te_stack(layers, count) for count in counts}, min(rounds, 2))
        except Exception:
            traceback.print_exc()
            raise SystemExit(f"Transformer Engine's part failed. The other results are in {out}.") from None


if __name__ == "__main__":
    typer.run(main)
