"""Make the table and the chart of docs/benchmarks.md from docs/results/experts.json."""

import json
import re
import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ratios import Results, busy, fastest_peer

DOCS = Path(__file__).parents[1] / "docs"
MEAN = "Geometric mean"
OURS = {"Default": "blockwise", "Merged": "blockwise-merged"}
PEERS = {"TE blockwise, busy": lambda row: busy(row, "te-blockwise"), "Fastest peer": fastest_peer}
COLORS = {"Default": "#9ecae1", "Merged": "#2171b5"}


def speedups(results: Results, ours: str, peer: str) -> list[float]:
    """For each workload, and then their mean."""
    found = [PEERS[peer](row) / row[OURS[ours]]["wall_ms"] for row in results.values()]
    return [*found, statistics.geometric_mean(found)]


def table(results: Results) -> str:
    columns = {"Workload": [*results, f"**{MEAN}**"]}
    for ours, name in OURS.items():
        columns[ours] = [*(f"{row[name]['wall_ms']:.2f}" for row in results.values()), ""]
    columns["TE blockwise, wall"] = [*(f"{row['te-blockwise']['wall_ms']:.2f}" for row in results.values()), ""]
    for peer, time in PEERS.items():
        columns[peer] = [*(f"{time(row):.2f}" for row in results.values()), ""]
        pairs = zip(*(speedups(results, ours, peer) for ours in OURS), strict=True)
        *cells, mean = (f"{default:.2f}× / {merged:.2f}×" for default, merged in pairs)
        columns[f"Over {'its busy time' if 'busy' in peer else 'that peer'}"] = [*cells, f"**{mean}**"]
    rows = [columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def chart(results: Results, gpu: str) -> Figure:
    figure, places = Figure(figsize=(10, 4.6), layout="constrained"), np.arange(len(results) + 1)
    panels = figure.subplots(1, len(PEERS), sharex=True, sharey=True)
    for axes, peer in zip(panels, PEERS, strict=True):
        for shift, ours in zip((-0.2, 0.2), OURS, strict=True):
            bars = axes.barh(places + shift, speedups(results, ours, peer), 0.38, label=ours, color=COLORS[ours])
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"Against: {peer}", xlabel="Speed-up of our wall time", xmargin=0.1)
    panels[0].set_yticks(places, [*results, MEAN])
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right")
    figure.suptitle(f"Expert MLP in blockwise FP8, forward + backward, on one {gpu}")
    return figure


def main() -> None:
    stored, page = json.loads((DOCS / "results/experts.json").read_bytes()), DOCS / "benchmarks.md"
    text = re.sub(r"(?m)(^\|.*\n)+", table(stored["results"]), page.read_text(encoding="utf-8"), count=1)
    page.write_text(text, encoding="utf-8")
    chart(stored["results"], stored["machine"]["gpu"]).savefig(DOCS / "results/experts.png", dpi=100)


if __name__ == "__main__":
    main()
