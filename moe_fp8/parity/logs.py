"""Read the losses of two runs from what Megatron's training loop printed."""

import math
import re
from pathlib import Path

from ..training.job import JobError
from .results import Run

_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"iteration\s+(\d+)/\s*\d+ \|(.*number of nan iterations)")  # A line that was cut has no end.
_LOSS, _GRAD_NORM = (re.compile(rf" {name}: {_NUMBER} \|", re.IGNORECASE) for name in ("lm loss", "grad norm"))
_VALIDATION = re.compile(
    rf"validation loss at iteration (\d+)(?: on validation set)? \|.*?lm loss value: {_NUMBER} \|", re.IGNORECASE
)


def _read(path: Path) -> tuple[dict[int, str], dict[int, float]]:
    """By iteration: its line, and its validation loss. Where a job was resumed, the later ones count."""
    try:
        text = path.expanduser().read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    lines = {int(number): line for number, line in _ITERATION.findall(text)}
    if not any(map(_LOSS.search, lines.values())):
        raise JobError(
            f"{path} has no UTF-8 line like `iteration 10/ 100 | ... lm loss: ...`. The last rank prints them."
        )
    return lines, {int(number): float(loss) for number, loss in _VALIDATION.findall(text)}


def _field(pattern: re.Pattern[str], line: str) -> float:
    """Megatron leaves out a loss that is not a number."""
    return float(match[1]) if (match := pattern.search(line)) else math.nan


def read_logs(baseline: Path, candidate: Path) -> list[Run]:
    """Both runs, over the iterations that both logs have."""
    logs = _read(baseline), _read(candidate)
    steps, validated = (sorted(logs[0][part].keys() & logs[1][part].keys()) for part in (0, 1))
    if not steps:
        raise JobError(f"{baseline} and {candidate} have no iteration in common.")
    return [
        Run(
            name=str(path),
            is_baseline=is_baseline,
            steps=steps,
            losses=[_field(_LOSS, lines[step]) for step in steps],
            grad_norms=[_field(_GRAD_NORM, lines[step]) for step in steps],
            held_out_loss=validation[validated[-1]] if validated else None,
        )
        for path, is_baseline, (lines, validation) in zip((baseline, candidate), (True, False), logs, strict=True)
    ]
