"""Time forward + backward of one dense linear layer, every cast included, beside BF16 and Transformer Engine."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from timing import check_card, profile_ms, wall_ms, write_results
from torch import Tensor

import moe_fp8

Forward = Callable[[Tensor], Tensor]
TE_RECIPES = {"blockwise": "Float8BlockScaling", "tensorwise": "Float8CurrentScaling"}


def transformer_engine(recipe: str, weight: Tensor) -> tuple[Forward, Tensor]:
    """Not told which micro-batch it is, it quantizes the weight on every call, as ours does here."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    linear = te.Linear(weight.shape[1], weight.shape[0], bias=False, params_dtype=weight.dtype)
    scaling = getattr(recipes, TE_RECIPES[recipe])()

    def forward(x: Tensor) -> Tensor:
        with te.fp8_autocast(enabled=True, fp8_recipe=scaling):
            return linear(x)

    return forward, linear.weight


def main(
    out: Path = Path("runs/dense.json"),
    rows: int = 16384,
    width: int = 4096,
    recipe: Annotated[list[str] | None, typer.Option(help="Default: blockwise.")] = None,
) -> None:
    health, results, recipes = [check_card()], dict[str, dict[str, Any]](), recipe or ["blockwise"]
    x, grad = (torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    weight = (0.02 * torch.randn(width, width, device="cuda", dtype=torch.bfloat16)).requires_grad_()
    x.requires_grad_()

    def measure(name: str, forward: Forward, parameter: Tensor) -> None:
        def step() -> None:
            forward(x).backward(grad)
            x.grad = parameter.grad = None

        wall = wall_ms(step, 0.25)
        busy, kernels = profile_ms(step, wall, 0.05)
        speedup = results["bf16"]["wall_ms"] / wall if results else 1.0
        slowest = ", ".join(
            f"{key[:24]} {ms:.3f}" for key, ms in sorted(kernels.items(), key=lambda item: -item[1])[:7]
        )
        results[name] = {"wall_ms": round(wall, 3), "busy_ms": round(busy, 3), "speedup": round(speedup, 3)}
        print(f"{name:14}", results[name], slowest, flush=True)
        write_results(out, health, rows=rows, width=width, results=results)  # In case the run is cut short.

    bf16 = functools.partial(F.linear, weight=weight)
    measure("bf16", bf16, weight)
    for name in recipes:
        ours = functools.partial(moe_fp8.grouped_linear, weight=[weight], tokens_per_expert=[rows], recipe=name)
        measure(name, ours, weight)
    measure("bf16 again", bf16, weight)  # Shows how far the card's clocks have drifted.
    if importlib.util.find_spec("transformer_engine"):
        for name in TE_RECIPES:
            measure(f"te-{name}", *transformer_engine(name, weight))
    else:
        print("Transformer Engine is not installed, so it is not timed.")
    write_results(out, [*health, check_card()], rows=rows, width=width, results=results)


if __name__ == "__main__":
    typer.run(main)
