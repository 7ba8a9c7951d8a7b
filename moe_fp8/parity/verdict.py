"""Judge each candidate against the baseline. A figure that is not a number fails every bound."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..training.checkpoints import changes_since
from ..training.job import JobError
from .results import Gap, Results, Run, Verdict

LOSS_BOUND = 0.25  # In percent.
# FP8 costs a tensor 5 to 10%. A factor of 2, or a lost term, costs 50% or more.
ERROR_BOUND, WORST_BOUND = 0.2, 0.4
TILE_BOUND = 1.25  # Times the error with 128×1 scales.

Pair = tuple[Run, Run]  # The baseline and a candidate, from one seed.


def window(run: Run) -> int:
    """How many losses the smoothed loss is the mean of."""
    return math.ceil(len(run.losses) / 10)


def check_setting(baseline: Run, setting: dict[str, Any]) -> None:
    if changes := changes_since(baseline.setting, setting):
        raise JobError(f"The baseline of seed {baseline.seed} is of another job: {'; '.join(changes.values())}.")


def pairs_by_candidate(runs: Sequence[Run]) -> dict[str, list[Pair]]:
    if len(names := {run.name for run in runs if run.is_baseline}) > 1:
        raise JobError(f"The runs have several baselines: {' and '.join(sorted(names))}.")
    baselines = {run.seed: run for run in runs if run.is_baseline}
    pairs: dict[str, list[Pair]] = {run.name: [] for run in runs if not run.is_baseline}
    for run in runs:
        if not run.is_baseline and run.steps and run.seed in baselines:
            pairs[run.name].append((baselines[run.seed], run))
    return pairs


def _gap(losses: list[tuple[Any, Any]]) -> Gap | None:
    if not losses or any(None in pair for pair in losses):
        return None
    with np.errstate(all="ignore"):
        baseline, candidate = np.array(losses).T
        gaps, several = 100 * (candidate / baseline - 1), len(losses) > 1
        return Gap(
            baseline=baseline.mean(),
            candidate=candidate.mean(),
            by_seed=gaps.tolist(),
            mean=gaps.mean(),
            standard_error=gaps.std(ddof=1) / math.sqrt(len(gaps)) if several else None,
            baseline_spread=100 * baseline.std(ddof=1) / baseline.mean() if several else None,
        )


def gradient_failures(run: Run) -> Iterator[str]:
    for own in run.gradients:
        where = f"layer {own.layer}, {own.tensor}"
        if not own.error <= ERROR_BOUND:
            yield f"{where}: the error is {own.error:.0%}, past {ERROR_BOUND:.0%}"
        elif not own.worst <= WORST_BOUND:
            yield f"{where}: the worst token or expert is off by {own.worst:.0%}, past {WORST_BOUND:.0%}"
    for errors in run.tile_errors:
        if not errors.tiles <= TILE_BOUND * errors.vectors:
            yield (
                f"layer {errors.layer}, {errors.tensor}: the error is {errors.tiles:.1%} with tile scales, "
                f"and {errors.vectors:.1%} with 128×1 scales"
            )


def _judge(name: str, own: list[Run], pairs: list[Pair], bound: float) -> Verdict:
    for baseline, run in pairs:
        check_setting(baseline, run.setting)
        if baseline.initial_weights != run.initial_weights:
            raise JobError(
                f"With seed {run.seed}, {name} on {run.device} started from other weights than the baseline on "
                f"{baseline.device}. Train the baseline again, on this device and with these libraries."
            )
    training = _gap([(np.mean(a.losses[-window(a) :]), np.mean(b.losses[-window(b) :])) for a, b in pairs])
    held_out = _gap([(a.held_out_loss, b.held_out_loss) for a, b in pairs])
    failures = [
        f"the {kind} loss is {gap.mean:+.3f}% from the baseline's, past {bound}%"
        if math.isfinite(gap.mean)
        else f"the {kind} loss is {gap.candidate:.4f}, and the baseline's is {gap.baseline:.4f}"
        for kind, gap in (("training", training), ("held-out", held_out))
        if gap and not abs(gap.mean) <= bound
    ]
    if not pairs and any(run.steps for run in own):
        failures.append("there is no baseline for any of its seeds")
    failures += [failure for run in own for failure in gradient_failures(run)]
    seeds = [run.seed for _, run in pairs]
    return Verdict(name=name, seeds=seeds, training=training, held_out=held_out, failures=failures)


def judge(runs: Sequence[Run], bound: float = LOSS_BOUND) -> Results:
    verdicts = [
        _judge(name, [run for run in runs if run.name == name and not run.is_baseline], pairs, bound)
        for name, pairs in pairs_by_candidate(runs).items()
    ]
    if not verdicts:
        raise JobError("There is no run of a candidate to judge.")
    return Results(bound=bound, verdicts=verdicts, runs=list(runs))
