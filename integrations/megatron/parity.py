"""One run of a parity comparison. Megatron's process groups must exist."""

import collections
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from ...parity.plan import Task
from ...parity.results import Run
from ...parity.text import SplitText
from ...training.checkpoints import Checkpoint
from ...training.corpus import Corpus
from ...training.report import peak_mib
from ...training.world import from_every_rank
from .gradient_check import check_gradients
from .health import moe_layers
from .trainer import Model, Trainer


def _describe(task: Task, model: Model) -> Run:
    parameters = [parameter for chunk in model.chunks for parameter in chunk.parameters()]
    # A sum of bits is exact, and the same in any order of the parameters.
    checksum = sum(parameter.detach().view(torch.int16).sum() for parameter in parameters)
    return Run(
        name=task.name,
        is_baseline=task.is_baseline,
        seed=task.job.seed,
        job=task.job.model_dump(mode="json"),
        device=torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        parameters=sum(map(torch.numel, parameters)),
        initial_weights=sum(from_every_rank(int(checksum))),
    )


def _evaluate(model: Model, text: SplitText) -> tuple[float, float]:
    """The held-out loss, and the expert load on that text."""
    replica, routed = parallel_state.get_data_parallel_rank(), collections.defaultdict(list)
    with contextlib.ExitStack() as hooks:
        for layer in moe_layers(model.chunks):

            def count(router: Any, inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
                routed[router.layer_number].append(outputs[1].sum(0))

            hooks.enter_context(layer.router.register_forward_hook(count))
        batches = (text.held_out(index, replica).cuda() for index in range(text.held_out_steps))
        losses = [model.run(batch, forward_only=True) for batch in batches]
    totals: dict[int, Any] = collections.defaultdict(int)
    for own in from_every_rank({number: torch.stack(counts).sum(0).cpu().numpy() for number, counts in routed.items()}):
        for number, counts in own.items():
            totals[number] += counts
    return torch.stack(losses).double().mean().item(), max(float(own.max() / own.mean()) for own in totals.values())


def _train(trainer: Trainer, text: SplitText, run: Run, tell: Callable[[str], None]) -> None:
    total, rates, run.tokens = trainer.job.steps, [], 0
    for number in range(1, total + 1):
        start = time.perf_counter()
        step = trainer.learn(number, text.training(number, parallel_state.get_data_parallel_rank()))
        rates.append(step.tokens / (time.perf_counter() - start))
        diverged = not math.isfinite(step.loss + step.grad_norm)
        run.steps.append(number)
        run.losses.append(math.nan if diverged else step.loss)
        run.grad_norms.append(step.grad_norm)
        run.tokens, run.health = run.tokens + step.tokens, step.health or run.health
        if diverged or number == 1 or number % math.ceil(total / 5) == 0:
            tell(f"step {number}/{total}  loss {step.loss:.4f}  grad norm {step.grad_norm:.3f}")
        if diverged:
            run.held_out_loss = math.nan
            return
    run.tokens_per_second, run.peak_memory_mib = statistics.median(rates), peak_mib()
    run.held_out_loss, run.expert_load = _evaluate(trainer, text)
    tell(f"held-out loss {run.held_out_loss:.5f}")


def train_and_check(task: Task, corpus: Corpus, tell: Callable[[str], None]) -> Iterator[Run]:
    """The run once it is trained, and again once the gradients have been checked on its final weights."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(task.job, corpus)
    run = _describe(task, trainer)
    _train(trainer, SplitText(corpus, task.job, parallel_state.get_data_parallel_world_size()), run, tell)
    yield run
    if task.checks_gradients and math.isfinite(run.losses[-1]):
        run.gradients, run.tile_errors = check_gradients(task.job, trainer, corpus)
        yield run


def check_only(task: Task, corpus: Corpus, checkpoint: Checkpoint | None) -> Iterator[Run]:
    """Without a checkpoint, on the initial weights."""
    trainer = Trainer(task.job, corpus)
    if checkpoint:
        trainer.resume(checkpoint)
    run = _describe(task, trainer)
    run.gradients, run.tile_errors = check_gradients(task.job, trainer, corpus)
    yield run
