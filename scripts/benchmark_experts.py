"""Time forward + backward of the expert MLP, with the peers in the same run."""

import gc
import importlib.util
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from candidates import CANDIDATES, Candidate, Workload
from rich.console import Console
from rich.table import Table
from timing import Step, check_card, host_ms, profile_ms, routed_counts, wall_ms, write_results

WORKLOADS = Path(__file__).with_name("workloads.json")

Results = dict[str, dict[str, dict[str, Any]]]  # By workload, then candidate.


def measure(build: Callable[[Workload], Candidate], work: Workload, timed: bool = True) -> dict[str, Any]:
    """Times are for one micro-batch. Resident memory is that of parameters, FP32 gradients and cached weights."""
    empty, candidate = torch.cuda.memory_allocated(), build(work)
    x, grad = (
        torch.randn(candidate.tokens or work.rows, work.hidden, device="cuda", dtype=torch.bfloat16) for _ in range(2)
    )
    inputs = x.requires_grad_(), routed_counts(work.rows, work.experts), torch.rand(work.rows).cuda().requires_grad_()

    def step() -> None:
        with candidate.around_step():
            for _ in range(candidate.micro_batches):
                candidate.forward(*inputs).backward(grad)
                for leaf in (x, inputs[2], *candidate.parameters):
                    leaf.grad = None

    with candidate.context:
        step()
        candidate.after_first_step()
        times = _times(step, candidate.micro_batches) if timed else {}
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated() - before
        y = candidate.forward(*inputs)
        held = torch.cuda.memory_allocated() - before - y.nbytes
        y.backward(grad)
    sizes = {"resident_mib": before - empty - 2 * x.nbytes, "held_mib": held, "peak_mib": peak}
    return times | {key: round(size / 2**20, 1) for key, size in sizes.items()}


def _times(step: Step, micro_batches: int) -> dict[str, Any]:
    wall = wall_ms(step)
    busy, kernels = profile_ms(step, wall)
    slowest = sorted(kernels.items(), key=lambda item: -item[1])[:7]
    times = {"wall_ms": wall, "busy_ms": busy, "host_ms": host_ms(step)}
    return {key: round(ms / micro_batches, 3) for key, ms in times.items()} | {
        "kernels_ms": ", ".join(f"{name[:24]} {ms / micro_batches:.3f}" for name, ms in slowest)
    }


def _busy(found: dict[str, Any]) -> float:
    return min(found["busy_ms"], found["wall_ms"])


def _ratios(row: dict[str, dict[str, Any]]) -> dict[str, float]:
    table = {}
    if {"blockwise", "te-blockwise"} <= row.keys():
        ours, theirs = row["blockwise"], row["te-blockwise"]
        fastest = min(found["wall_ms"] for name, found in row.items() if name.startswith(("te-", "torch-")))
        table["speedup_over_te_busy"] = _busy(theirs) / ours["wall_ms"]
        table["speedup_over_te_wall"] = theirs["wall_ms"] / ours["wall_ms"]
        table["speedup_over_fastest_peer"] = fastest / ours["wall_ms"]
        table["held_against_te"] = ours["held_mib"] / theirs["held_mib"]
    for recipe in ("tensorwise", "delayed"):
        if {recipe, f"te-{recipe}"} <= row.keys():
            table[f"{recipe}_over_te_busy"] = _busy(row[f"te-{recipe}"]) / row[recipe]["wall_ms"]
    if (layers := [found for name, found in row.items() if name.startswith("layer-te")]) and "layer-blockwise" in row:
        ours = row["layer-blockwise"]
        table["layer_over_te_busy"] = min(map(_busy, layers)) / ours["wall_ms"]
        table["layer_held_against_te"] = ours["held_mib"] / min(found["held_mib"] for found in layers)
    return table


def ratios(results: Results) -> dict[str, dict[str, float]]:
    """Our candidates against their peers, by workload and as a geometric mean."""
    table = {workload: found for workload, row in results.items() if (found := _ratios(row))}
    if rows := list(table.values()):
        table["geometric mean"] = {key: statistics.geometric_mean(row[key] for row in rows) for key in rows[0]}
    return {name: {key: round(value, 3) for key, value in row.items()} for name, row in table.items()}


def main(
    out: Path = Path("runs/experts.json"),
    workloads: Path = WORKLOADS,
    candidate: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(CANDIDATES)}. Default: all.")] = None,
) -> None:
    names = candidate or list(CANDIDATES)
    if unknown := set(names) - CANDIDATES.keys():
        raise typer.BadParameter(f"{sorted(unknown)} are not among {list(CANDIDATES)}.", param_hint="--candidate")
    if any("te" in name.split("-") for name in names) and not importlib.util.find_spec("transformer_engine"):
        raise typer.BadParameter("The te candidates need Transformer Engine. Install it, or name the others.")
    console, health = Console(width=180), [check_card()]
    results: Results = {}
    for workload, fields in json.loads(workloads.read_bytes()).items():
        work, results[workload] = Workload(**fields), {}
        for name in names:
            found = results[workload][name] = measure(CANDIDATES[name], work)
            console.print(f"{workload:18} {name:19}", *(f"{key} {found[key]:<8}" for key in list(found)[:3]))
            gc.collect()
            torch.cuda.empty_cache()
        write_results(out, health, results=results)  # In case the run is cut short.
    summary = ratios(results)
    write_results(out, [*health, check_card()], results=results, ratios=summary)
    if summary:
        table = Table("ratio", *summary)
        for key in summary["geometric mean"]:
            table.add_row(key, *(f"{row[key]:.2f}" for row in summary.values()))
        console.print(table)


if __name__ == "__main__":
    typer.run(main)
