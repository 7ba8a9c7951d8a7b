"""Print the results."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from rich.console import Console
from rich.table import Table

from .results import Results, Run
from .verdict import window


def _cell(value: float | None, format: str, unit: str = "") -> str:
    return "" if value is None else f"{value:{format}}{unit}"


def _table(console: Console, title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        console.print(f"\n{title}", soft_wrap=True)
        # Neither wrapped nor cut at the 80 columns of a CI log.
        Console(file=console.file, width=200, markup=False, highlight=False).print(table)


def _run_row(run: Run) -> list[str]:
    last = slice(-window(run), None)
    return [
        *(run.name, _cell(run.seed, "d"), str(run.steps[-1])),
        *(_cell(float(np.mean(run.losses[last])), ".4f"), _cell(run.held_out_loss, ".4f")),
        *(_cell(float(np.mean(run.grad_norms[last])), ".3f"), _cell(run.expert_load, ".2f")),
        *(_cell(run.tokens_per_second, ",.0f"), _cell(run.peak_memory_mib, ",.0f")),
    ]


def _gradient_rows(run: Run) -> Iterable[list[str]]:
    for tensor in dict.fromkeys(own.tensor for own in run.gradients):
        layers = [own for own in run.gradients if own.tensor == tensor]
        top = max(layers, key=lambda own: math.inf if math.isnan(own.error) else own.error)
        worst = np.max([own.worst for own in layers])
        yield [run.name, tensor, str(top.layer), f"{top.error:.1%}", f"{top.cosine:.4f}", f"{worst:.1%}"]


def _tile_rows(run: Run) -> Iterable[list[str]]:
    for tensor in dict.fromkeys(own.tensor for own in run.tile_errors):
        top = max((own for own in run.tile_errors if own.tensor == tensor), key=lambda own: own.tiles - own.vectors)
        yield [run.name, tensor, str(top.layer), f"{top.tiles:.3%}", f"{top.vectors:.3%}"]


def show(results: Results, console: Console) -> None:
    runs, first = results.runs, results.runs[0]
    size = f" on {first.tokens:,} tokens, with {first.parameters:,} parameters on rank 0" if first.tokens else ""
    header = ["run", "seed", "step", "loss", "held out", "grad norm", "expert load", "tokens/s", "peak MiB"]
    _table(console, f"Runs{size}", header, (_run_row(run) for run in runs if run.steps))

    header = ["candidate", "tensor", "layer", "error", "cosine", "worst token or expert"]
    rows = (row for run in runs for row in _gradient_rows(run))
    _table(console, "Against Megatron's BF16 experts, in the layer with the largest error", header, rows)

    header = ["candidate", "tensor", "layer", "tile scales", "128×1 scales"]
    rows = (row for run in runs for row in _tile_rows(run))
    _table(console, "Error of the mean column, in the layer where tile scales cost most", header, rows)

    gaps = [
        (verdict.name, kind, gap)
        for verdict in results.verdicts
        for kind, gap in (("training", verdict.training), ("held out", verdict.held_out))
        if gap
    ]
    rows = (
        [
            *(name, kind, f"{gap.mean:+.3f}%", _cell(gap.standard_error, ".3f", "%")),
            *(_cell(gap.baseline_spread, ".3f", "%"), " ".join(f"{own:+.3f}%" for own in gap.by_seed)),
        ]
        for name, kind, gap in gaps
    )
    header = ["candidate", "loss", "gap", "standard error", "baseline's spread", "by seed"]
    _table(console, f"Gap to the baseline, with a bound of {results.bound}%", header, rows)

    console.print()
    for name, kind, gap in gaps:
        if (gap.standard_error or 0) > (results.bound or 0):
            console.print(f"{name}: the noise in the gap ({kind}) is larger than the bound. Add seeds.", soft_wrap=True)
    for verdict in results.verdicts:
        lines = [f"{verdict.name} {'FAILS:' if verdict.failures else 'passes.'}", *verdict.failures]
        console.print("\n  ".join(lines), soft_wrap=True)
