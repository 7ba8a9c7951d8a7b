"""Which runs a comparison takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..training.job import MODEL_KEYS, Job, JobError, load_job

_EXPERT_KEYS = [key for key in Job.model_fields if key.startswith("moe_fp8")]
_WITHOUT_EFFECT = ("emulate_fp8", "log", "tensorboard", "health_interval", "save", "save_interval", "keep_checkpoints")
# These decide the initial weights or the text.
_SHARED = (
    *MODEL_KEYS,
    *("data", "seq_length", "micro_batch_size", "micro_batches", "steps", "seed", "emulate_fp8"),
    *(key for key in Job.model_fields if key.endswith("_parallel_size")),
)


class Task(NamedTuple):
    name: str
    job: Job
    is_baseline: bool
    checks_gradients: bool


def with_stock_experts(job: Job) -> Job:
    return job.model_copy(update={key: Job.model_fields[key].default for key in _EXPERT_KEYS} | {"moe_fp8": "off"})


def setting_of(job: Job, ranks: int, text: str) -> dict[str, Any]:
    """What a stored baseline must share with a candidate. The text stands in for the paths of its files."""
    apart = {*_EXPERT_KEYS, *_WITHOUT_EFFECT, "data", "seed"}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return job.model_dump(mode="json", exclude=apart) | {"ranks": ranks, "device": device, "text": text}


def _variant(name: str, config: Path, overrides: Sequence[str]) -> Job:
    """`name` is a recipe, and any `key=value` after commas."""
    recipe, *own = (part.strip() for part in name.split(","))
    if shared := [key for override in own if (key := override.partition("=")[0]) in _SHARED]:
        raise JobError(f"{name}: all runs must have the same {', '.join(shared)}. Set that for the whole job.")
    return load_job(config, [*overrides, f"moe_fp8={recipe}", *own])


def plan(
    config: Path, overrides: Sequence[str], baseline: str, candidates: list[str] | None, seeds: list[int] | None
) -> list[Task]:
    """Seed by seed, so that a comparison that is cut short has whole pairs."""
    job = load_job(config, overrides)
    baseline, *names = (name.lower() for name in (baseline, *(candidates or [job.moe_fp8])))
    if baseline in names:
        raise JobError(f"{baseline} is the baseline. Name another recipe with --candidate.")
    plain = [f"{key}={Job.model_fields[key].default}" for key in _EXPERT_KEYS]
    tasks = []
    for index, seed in enumerate(dict.fromkeys(seeds or [job.seed])):
        seeded = [*overrides, f"seed={seed}"]
        tasks.append(Task(baseline, _variant(baseline, config, [*seeded, *plain]), True, False))
        tasks += [Task(name, _variant(name, config, seeded), False, index == 0) for name in dict.fromkeys(names)]
    if tasks[0].job.uses_fp8:
        raise JobError(f"The baseline must be bf16, or off for Megatron's own experts, not {baseline}.")
    return tasks
