"""Time the block-scaled grouped GEMM alone beside PyTorch's in BF16, also while other work holds multiprocessors."""

import functools
import statistics
from pathlib import Path

import torch
import triton
import triton.language as tl
import typer
from timing import Step, check_card, write_results
from triton.language.extra.cuda import globaltimer

from moe_fp8.backends import select_backend
from moe_fp8.kernels.layout import Copies, allocate_weights
from moe_fp8.recipes import RECIPES

EXPERTS, ROWS = 16, 4096
SHAPES = (1536, 2048), (2048, 768), (4096, 7168), (7168, 2048)
TURN_SECONDS = 0.04
TAKEN = 20


@triton.jit(do_not_specialize=["nanoseconds"])
def _occupy(nanoseconds: tl.tensor) -> None:
    """Stands in for a communication kernel. A GEMM needs all registers of a multiprocessor, so it cannot share one."""
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        tl.inline_asm_elementwise("nanosleep.u32 10000; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


def products(n: int, k: int) -> dict[str, Step]:
    x = torch.randn(EXPERTS * ROWS, k, device="cuda", dtype=torch.bfloat16)
    weight, counts = x.new_empty(EXPERTS, n, k).normal_(std=0.02), torch.full((EXPERTS,), ROWS, device="cuda")
    recipe = RECIPES["blockwise"]
    assert recipe.weights is not None
    backend = select_backend(recipe, x.device)
    schedule = backend.passes.make_schedule(counts, len(x))
    rows, weights = (
        Copies.allocate(x, x.shape, schedule, recipe.rows),
        allocate_weights(x, recipe.weights, EXPERTS, n, k, 1, 1),
    )
    backend.passes.quantize(x, schedule, rows)
    backend.passes.quantize_weights(weight, 1, weights, None)
    return {
        "blockwise": functools.partial(backend.gemm.product, rows.rowwise, weights, schedule, x.dtype, None, None),
        "bf16": functools.partial(torch._grouped_mm, x, weight.mT, counts.cumsum(0).int()),
    }


def race(steps: dict[str, Step], flop: int, taken: int = 0) -> dict[str, int]:
    """Sustained TFLOP/s. The candidates take turns, since the card's clocks follow its recent load."""
    repeats, side = max(2, round(TURN_SECONDS * 600e12 / flop)), torch.cuda.Stream()
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    torch.cuda.synchronize()
    if taken:
        with torch.cuda.stream(side):
            _occupy[(taken,)](int(1e9 * 32 * TURN_SECONDS), num_warps=32)
    for _ in range(8):
        for name, step in steps.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(repeats):
                step()
            end.record()
            spans[name].append((start, end))
    end.synchronize()
    if taken and side.query():
        raise SystemExit("The multiprocessors were given back before the race ended.")
    torch.cuda.synchronize()
    ms = {name: statistics.median(start.elapsed_time(end) for start, end in own[2:]) for name, own in spans.items()}
    return {name: round(flop * repeats / time / 1e9) for name, time in ms.items()}


def main(out: Path = Path("runs/gemm.json")) -> None:
    health, results = [check_card()], {}
    for n, k in SHAPES:
        steps, flop = products(n, k), 2 * EXPERTS * ROWS * n * k
        crowded = {f"{name}, {TAKEN} taken": value for name, value in race(steps, flop, TAKEN).items()}
        results[f"{n} x {k}"] = race(steps, flop) | crowded
        print(n, k, results[f"{n} x {k}"], flush=True)
    speedup = statistics.geometric_mean(found["blockwise"] / found["bf16"] for found in results.values())
    print(f"Geometric mean: {speedup:.2f}x")
    write_results(out, [*health, check_card()], results=results, speedup=round(speedup, 3))


if __name__ == "__main__":
    typer.run(main)
