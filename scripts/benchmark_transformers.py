"""Time forward + backward of transformers' Qwen3-30B-A3B MoE block, router included, against its `grouped_mm`."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from timing import check_card, wall_ms, write_results
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import moe_fp8.integrations.transformers

SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# The implementation, and whether weights are reused. The first is the baseline.
CANDIDATES = {
    "grouped_mm": ("grouped_mm", False),
    "moe_fp8": ("moe_fp8", False),
    "moe_fp8, reuse_weights": ("moe_fp8", True),
}


def step(block: torch.nn.Module, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    y = block(x)
    y.backward(grad)
    x.grad = None
    block.zero_grad()
    return y.detach()


def main(
    out: Path = Path("runs/transformers.json"),
    tokens: Annotated[list[int] | None, typer.Option(help="Default: 8192 and 16384.")] = None,
) -> None:
    health, results, config = [check_card()], [], transformers.Qwen3MoeConfig(**SHAPE)
    with torch.device("cuda"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    for count in tokens or (8192, 16384):
        x, grad = (torch.randn(1, count, config.hidden_size, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        run, baseline = functools.partial(step, block, x.requires_grad_(), grad), None
        for name, (config._experts_implementation, reuse) in CANDIDATES.items():
            with moe_fp8.reuse_weights(block) if reuse else contextlib.nullcontext():
                y, wall = run().float(), wall_ms(run, 0.2)
            baseline = baseline or (y, wall)
            error = ((y - baseline[0]).norm() / baseline[0].norm()).item()
            figures = {"wall_ms": wall, "speedup": baseline[1] / wall, "relative_error": error}
            results.append({"tokens": count, "name": name} | {key: round(value, 3) for key, value in figures.items()})
            print(results[-1], flush=True)
    write_results(out, [*health, check_card()], transformers=transformers.__version__, results=results)


if __name__ == "__main__":
    typer.run(main)
