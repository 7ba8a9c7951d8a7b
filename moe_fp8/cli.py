"""The `moe-fp8` command."""

import collections
import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from .backends import UnsupportedDevice, allow_emulation
from .doctor import examine
from .huggingface.distributed import find_checkpoint
from .huggingface.errors import WeightsError
from .huggingface.export import export_experts
from .training.checkpoints import CheckpointFolder
from .training.corpus import Corpus
from .training.job import Job, JobError, built_in_config, load_job
from .training.report import Step, follow, open_log
from .training.world import process_group, rank_and_size

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
console = Console(markup=False, highlight=False)


@app.callback()
def main() -> None:
    """Train the experts of a mixture-of-experts model in FP8."""


@app.command()
def doctor(
    emulate: Annotated[bool, typer.Option("--emulate", help="Also check recipes that this GPU must emulate.")] = False,
) -> None:
    """Print the versions found and what runs where, and check each recipe that runs here."""
    allow_emulation(emulate)
    if not examine(console):
        raise typer.Exit(1)


@app.command()
def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB.yaml] [key=value ...]", help="Without a file, a small built-in job."),
    ] = None,
) -> None:
    """Train a Megatron GPT with MoE layers, alone or under torchrun."""
    overrides = arguments or []
    named = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    config = Path(overrides.pop(0)) if named else built_in_config()
    with _mistakes_reported():
        _train(load_job(config, overrides), config.stem)


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A torch_dist checkpoint, or the folder that a job saves in.")],
    output: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    base: Annotated[
        Path | None, typer.Option(help="A Hugging Face checkpoint that supplies all weights but the routed experts'.")
    ] = None,
) -> None:
    """Write a checkpoint's experts as block-FP8 safetensors, under Hugging Face names."""
    progress = functools.partial(track, description="Experts", console=console, disable=not console.is_terminal)
    with _mistakes_reported():
        checkpoint = find_checkpoint(checkpoint.expanduser())
        count = export_experts(checkpoint, output.expanduser(), base and base.expanduser(), progress)
    rest = f" All other weights, the routers' included, are those of {base}." if base else ""
    console.print(f"Wrote {count} experts from {checkpoint} to {output}.{rest}", soft_wrap=True)


@contextlib.contextmanager
def _mistakes_reported() -> Iterator[None]:
    try:
        yield
    except (JobError, UnsupportedDevice, WeightsError) as error:
        typer.echo(f"moe-fp8: {error}", err=True)
        raise typer.Exit(2) from None


def _train(job: Job, name: str) -> None:
    corpus, (rank, ranks) = Corpus(job.data, job.seq_length + 1), rank_and_size()
    job.data_parallel_size(ranks)
    allow_emulation(job.emulate_fp8)
    if importlib.util.find_spec("megatron") is None:
        raise JobError("Training needs megatron-core. Install moe-fp8 with its `megatron` extra.")
    if rank:
        collections.deque(_steps(job, corpus), maxlen=0)
        return
    with open_log(job, name) as log:
        if not torch.cuda.is_available():
            console.print("No GPU found: training on the CPU" + (", with FP8 emulated." if job.uses_fp8 else "."))
        follow(_steps(job, corpus), job.steps, log, console)


def _steps(job: Job, corpus: Corpus) -> Iterator[Step]:
    # Megatron warns many times of libraries and models that the job does not use, and calls deprecated collectives.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message=".*without `pg_collection`")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
    with process_group(), contextlib.ExitStack() as stack:
        tell = functools.partial(console.print, soft_wrap=True)
        checkpoints = stack.enter_context(CheckpointFolder(job.save, job, corpus.size, tell)) if job.save else None
        if not torch.cuda.is_available():
            from .integrations.megatron.cpu import emulate_cuda

            emulate_cuda()
        from .integrations.megatron.trainer import parallel_groups, run

        with parallel_groups(job):
            yield from run(job, corpus, checkpoints)
