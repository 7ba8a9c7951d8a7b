"""The `moe-fp8` command."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import track

from ..backends import allow_emulation
from ..doctor import examine
from ..huggingface.distributed import find_checkpoint
from ..huggingface.export import export_experts
from ..training.checkpoints import CheckpointFolder
from ..training.corpus import Corpus
from ..training.job import Job, load_job
from ..training.report import Step, follow, open_log, open_tensorboard
from ..training.world import rank_and_size
from .parity import parity
from .shared import JobArguments, check_machine, console, megatron_ranks, mistakes_reported, split_arguments, tell

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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
def train(arguments: JobArguments = None) -> None:
    """Train a Megatron GPT with MoE layers, alone or under torchrun."""
    config, overrides = split_arguments(arguments)
    with mistakes_reported():
        _train(load_job(config, overrides), config.stem)


app.command()(parity)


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
    with mistakes_reported():
        checkpoint = find_checkpoint(checkpoint.expanduser())
        count = export_experts(checkpoint, output.expanduser(), base and base.expanduser(), progress)
    rest = f" All other weights, the routers' included, are those of {base}." if base else ""
    console.print(f"Wrote {count} experts from {checkpoint} to {output}.{rest}", soft_wrap=True)


def _train(job: Job, name: str) -> None:
    corpus = Corpus(job.data, job.seq_length + 1)
    check_machine(job)
    if rank_and_size()[0]:
        collections.deque(_steps(job, corpus), maxlen=0)
        return
    with open_tensorboard(job) as tensorboard, open_log(job, name) as log:
        if not torch.cuda.is_available():
            console.print("No GPU found: training on the CPU" + (", with FP8 emulated." if job.uses_fp8 else "."))
        follow(_steps(job, corpus), job.steps, log, console, tensorboard)


def _steps(job: Job, corpus: Corpus) -> Iterator[Step]:
    with megatron_ranks(job), contextlib.ExitStack() as stack:
        from ..integrations.megatron.trainer import run

        checkpoints = stack.enter_context(CheckpointFolder(job.save, job, corpus.size, tell)) if job.save else None
        yield from run(job, corpus, checkpoints)
