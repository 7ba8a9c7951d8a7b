"""Show a run's progress, and write its JSONL log and its TensorBoard events."""

import contextlib
import json
import math
import resource
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from .job import Job, JobError


class Step(NamedTuple):
    step: int
    loss: float
    grad_norm: float
    tokens: int  # Over all ranks.
    health: dict[str, float] | None = None


def open_log(job: Job, name: str) -> TextIO:
    """An existing log is added to. Each run starts with a line that holds its job."""
    path = job.log.expanduser() if job.log else Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.jsonl")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("a", encoding="utf-8", buffering=1)
    except OSError as error:
        raise JobError(f"log: cannot write {path}: {error.strerror}.") from None
    print(json.dumps({"job": job.model_dump(mode="json")}), file=log)
    return log


def open_tensorboard(job: Job) -> contextlib.AbstractContextManager[Any]:
    if job.tensorboard is None:
        return contextlib.nullcontext()
    try:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(job.tensorboard.expanduser()))
    except ImportError as error:
        raise JobError(f"tensorboard: {error}. Run `pip install tensorboard`.") from None
    except OSError as error:
        raise JobError(f"tensorboard: cannot write {job.tensorboard}: {error.strerror}.") from None


def peak_mib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def follow(steps: Iterable[Step], total: int, log: TextIO, console: Console, tensorboard: Any = None) -> None:
    """Run the steps, reporting each."""
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    losses, rates = [], []
    with Progress(*columns, console=console) as progress:
        bar, clock = progress.add_task("starting", total=total), time.perf_counter()
        for step in steps:
            last, clock = clock, time.perf_counter()
            rate, peak = step.tokens / (clock - last), peak_mib()
            losses.append(step.loss)
            rates.append(rate)
            record = step._asdict() | {"tokens_per_second": round(rate), "peak_memory_mib": round(peak)}
            del record["health"]
            record |= {f"health/{name}": share for name, share in (step.health or {}).items()}
            print(json.dumps(record), file=log)
            if tensorboard is not None:
                for name in record.keys() - {"step"}:
                    tensorboard.add_scalar(name, record[name], step.step)
            status = f"loss {step.loss:.4f}  {rate:,.0f} tokens/s  peak {peak:,.0f} MiB"
            progress.update(bar, completed=step.step, description=status)
            # A file or a pipe shows no bar.
            if not console.is_terminal and (len(losses) == 1 or step.step % math.ceil(total / 10) == 0):
                console.print(f"step {step.step}/{total}  {status}")

    if not losses:  # The job had been finished before.
        return
    last_tenth = losses[-math.ceil(total / 10) :]
    summary = Table(show_header=False, box=None)
    summary.add_row(
        "loss", f"{losses[0]:.4f} at first, {statistics.mean(last_tenth):.4f} over the last {len(last_tenth)}"
    )
    summary.add_row("tokens/s", f"{statistics.median(rates):,.0f} (median)")
    summary.add_row("peak memory", f"{peak_mib():,.0f} MiB ({'GPU' if torch.cuda.is_available() else 'process'})")
    console.print(summary)
    console.print(f"The log is {log.name}", soft_wrap=True)
