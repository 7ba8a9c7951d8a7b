"""What a comparison measures, and the JSON file that holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from ..training.job import JobError

VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # A run that diverged is a result too.


class Difference(Record):
    """One tensor of one layer, against that of Megatron's BF16 experts."""

    layer: int
    tensor: str
    error: float  # The norm of the difference over that of the reference.
    cosine: float
    worst: float  # The error of the worst token or expert.


class TileErrors(Record):
    """The error of one weight gradient's mean column, with each kind of scales for its activations."""

    layer: int
    tensor: str
    tiles: float
    vectors: float


class Run(Record):
    name: str
    is_baseline: bool
    seed: int | None = None
    job: dict[str, Any] = {}
    setting: dict[str, Any] = {}
    device: str | None = None
    parameters: int | None = None  # On rank 0, as is the peak memory.
    initial_weights: int | None = None  # A checksum.
    tokens: int | None = None

    steps: list[int] = []
    losses: list[float] = []
    grad_norms: list[float] = []
    held_out_loss: float | None = None
    expert_load: float | None = None  # The busiest expert's tokens over the mean, in the worst layer.
    tokens_per_second: float | None = None
    peak_memory_mib: float | None = None
    health: dict[str, float] = {}

    gradients: list[Difference] = []
    tile_errors: list[TileErrors] = []

    @model_validator(mode="after")
    def _a_loss_a_step(self) -> "Run":
        if len(self.steps) != len(self.losses):
            raise ValueError("steps and losses differ in length")
        return self


class Gap(Record):
    """A candidate's loss against the baseline's, seed by seed. All but the losses are in percent."""

    baseline: float
    candidate: float
    by_seed: list[float]
    mean: float
    standard_error: float | None
    baseline_spread: float | None  # The standard deviation over its seeds.


class Verdict(Record):
    name: str
    seeds: list[int | None]
    training: Gap | None
    held_out: Gap | None
    failures: list[str]


class Results(Record):
    version: int = VERSION
    bound: float | None = None
    verdicts: list[Verdict] = []
    runs: list[Run]

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(), encoding="utf-8")
        partial.replace(path)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A run may be in several of the files, but two different runs may not have one name and seed."""
    runs: dict[tuple[str, int | None], Run] = {}
    for path in paths:
        try:
            fields = json.loads(path.expanduser().read_bytes())
            version = fields["version"]
            found = Results.model_validate(fields).runs if version == VERSION else None
        except OSError as error:
            raise JobError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise JobError(f"{path} holds no results of `moe-fp8 parity`: {error}") from None
        if found is None:
            raise JobError(f"{path} has version {version}, and this moe-fp8 reads version {VERSION}.")
        for run in found:
            if runs.setdefault((run.name, run.seed), run).model_dump_json() != run.model_dump_json():
                raise JobError(f"{path} holds another run of {run.name} with seed {run.seed} than an earlier file.")
    return list(runs.values())
