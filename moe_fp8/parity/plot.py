"""Draw the smoothed losses, and each candidate's gap with its bound."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .results import Results, Run
from .verdict import pairs_by_candidate, window


def _smoothed(run: Run, length: int, count: int) -> np.ndarray:
    """At each of the first `count` steps, the mean of up to `length` losses that end there."""
    kernel = np.ones(length)
    return np.convolve(run.losses[:count], kernel)[:count] / np.minimum(np.arange(1, count + 1), length)


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 7), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    bound, pairs = results.bound or 0.0, pairs_by_candidate(results.runs)
    gaps.axhspan(-bound, bound, color="0.9", label=f"Bound, ±{bound}%")
    gaps.axhline(0, color="black", linewidth=0.8)
    reach = 2 * bound
    for index, verdict in enumerate(verdict for verdict in results.verdicts if verdict.training):
        own, color = pairs[verdict.name], f"C{index}"
        # A run that diverged is shorter.
        first, count = own[0][0], min(len(run.losses) for pair in own for run in pair)
        losses = np.array([[_smoothed(run, window(first), count) for run in pair] for pair in own])
        steps, by_seed = first.steps[:count], 100 * (losses[:, 1] / losses[:, 0] - 1)
        if index == 0:
            curves.plot(steps, losses[:, 0].mean(0), color="black", linewidth=3, label=first.name)
        curves.plot(steps, losses[:, 1].mean(0), color=color, linewidth=1.2, label=verdict.name)
        gaps.plot(steps, by_seed.T, color=color, linewidth=0.6, alpha=0.5)
        gaps.plot(steps, by_seed.mean(0), color=color, linewidth=2)
        shown = by_seed[:, count // 2 :].ravel().tolist()
        if verdict.held_out:
            label = f"{verdict.name}, held out: {verdict.held_out.mean:+.3f}%"
            gaps.plot(steps[-1], verdict.held_out.mean, "D", color=color, markeredgecolor="black", label=label)
            shown.append(verdict.held_out.mean)
        reach = max([reach, *(1.2 * abs(gap) for gap in shown if np.isfinite(gap))])
    curves.set(ylabel="Training loss, smoothed, mean over seeds")
    gaps.set(xlabel="Step", ylabel="Gap to the baseline in % (thin: each seed)", ylim=(-reach, reach))
    for axes in (curves, gaps):
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
