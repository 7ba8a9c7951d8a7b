import io
import json
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_fp8.integrations.megatron.health import log_health
from moe_fp8.integrations.megatron.trainer import run
from moe_fp8.training.report import follow, open_log, open_tensorboard

from .models import CORPUS, small_job, trainer

FIELDS = {"micro_batches": 1, "num_experts": 2}
TAG = "health/layer2/activation/underflow"


def test_a_job_logs_health_at_its_interval_and_trains_as_without(tmp_path):
    job = small_job("blockwise", steps=2, health_interval=2, log=tmp_path / "log", tensorboard=tmp_path, **FIELDS)
    with open_tensorboard(job) as tensorboard, open_log(job, "") as log:
        follow(run(job, CORPUS), job.steps, log, Console(file=io.StringIO()), tensorboard)
    _, first, second = map(json.loads, job.log.read_text().splitlines())
    assert not any("health" in key for key in first)
    assert sum("health" in key for key in second) == 2 * 9 * 2  # Layers, copies and figures.
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars(TAG)] == [(2, pytest.approx(second[TAG]))]
    assert [event.step for event in events.Scalars("loss")] == [1, 2]
    *_, plain = run(small_job("blockwise", steps=2, **FIELDS), CORPUS)
    assert (plain.loss, plain.grad_norm, plain.health) == (second["loss"], pytest.approx(second["grad_norm"]), None)


def test_megatrons_loop_logs_health(monkeypatch, capsys):
    """Only one of the wheels has that loop, so a stand-in has its names."""
    model, written = trainer("blockwise", **FIELDS), []
    loop = SimpleNamespace(
        train_step=lambda forward, data, chunks, iteration: model.step(iteration + 1),
        get_tensorboard_writer=lambda: SimpleNamespace(add_scalar=lambda *scalar: written.append(scalar)),
    )
    monkeypatch.setitem(sys.modules, "megatron.training.training", loop)
    log_health(5)
    assert [loop.train_step(None, None, model.chunks, iteration=done).step for done in (3, 4)] == [4, 5]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "health at iteration" in line]
    shares = json.loads(line.removeprefix("moe-fp8: health at iteration 5: "))
    assert written == [(f"health/{name}", share, 5) for name, share in shares.items()]
    assert TAG.removeprefix("health/") in shares
