"""The parity tool on whole models: it passes the product, and fails it once a fault is planted."""

import contextlib
import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from moe_fp8 import WeightCache, backends
from moe_fp8.cli import app
from moe_fp8.integrations.megatron.parity import check_only, train_and_check
from moe_fp8.kernels import twin_gemm, twin_passes
from moe_fp8.parity.plan import Task
from moe_fp8.parity.verdict import gradient_failures, judge
from moe_fp8.training.checkpoints import CheckpointFolder, checkpoint_to_read

from ...programs import ROOT, succeeds
from .models import CORPUS, SPECS, small_job, trainer

SIZES = {"num_layers": 1, "hidden_size": 32, "moe_ffn_hidden_size": 32, "micro_batches": 1, "bias": True}


def checked(recipe="blockwise", checkpoint=None, **fields):
    (run,) = check_only(Task(recipe, small_job(recipe, **SIZES | fields), False, True), CORPUS, checkpoint)
    return run


def trained(recipe, is_baseline=False):
    # Every token goes to every expert, so that rounding cannot change the routing.
    job = small_job(recipe, steps=10, num_layers=1, micro_batches=1, moe_router_topk=4)
    (run,) = train_and_check(Task(recipe, job, is_baseline, False), CORPUS, print)
    return run


@pytest.fixture
def twins(native_device, monkeypatch):
    monkeypatch.setitem(backends.SUPPORT["blockwise"], backends.architecture(native_device), backends.EMULATED)


def spoil_factors(monkeypatch, spoil):
    def wrong(factors, *rest, right=twin_gemm.weight_gradient):
        for call in factors:
            spoil(*call)
        right(factors, *rest)

    monkeypatch.setattr(twin_gemm, "weight_gradient", wrong)


def stale_weight_cache(monkeypatch):
    monkeypatch.setattr(WeightCache, "__exit__", lambda *_: None)


def dropped_dbias(monkeypatch):
    monkeypatch.setattr(twin_passes, "sum_tiles", lambda *_: None)


def scale_off_by_two(monkeypatch):
    spoil_factors(monkeypatch, lambda grad, x, schedule: grad.scales.mul_(2))


def tail_ignored_in_the_weight_gradient(monkeypatch):
    """The first expert's last tile."""
    spoil_factors(monkeypatch, lambda grad, x, schedule: grad.codes[schedule.starts[1, 0].item() - 1].zero_())


def last_row_ignored_in_the_products(monkeypatch):
    def wrong(a, weights, schedule, *rest, right=twin_gemm.product):
        return right(a, weights, schedule, *rest).index_fill_(0, schedule.starts[1, 1:].long() - 1, 0)

    monkeypatch.setattr(twin_gemm, "product", wrong)


@pytest.mark.parametrize(
    ("plant", "tensor"),
    [
        (stale_weight_cache, "output"),
        (dropped_dbias, "fc2 bias gradient"),
        (scale_off_by_two, "fc1 weight gradient"),
        (tail_ignored_in_the_weight_gradient, "fc2 weight gradient"),
        (last_row_ignored_in_the_products, "input gradient"),
    ],
)
def test_the_gradient_check_finds_a_planted_fault(plant, tensor, twins, monkeypatch):
    plant(monkeypatch)
    (verdict,) = judge([checked()]).verdicts
    assert any(failure.startswith(f"layer 1, {tensor}:") for failure in verdict.failures), verdict


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize(
    ("recipe", "least", "most"),
    [("blockwise", 0.02, 0.09), ("blockwise+fp8_preactivation", 0.02, 0.1), ("bf16", 0, 0.012)],
)
def test_the_gradient_check_passes_the_product(impl, recipe, least, most):
    run = checked(recipe, num_layers=2, transformer_impl=impl)
    assert not list(gradient_failures(run))
    assert (len(run.gradients), len(run.tile_errors)) == (2 * 7, 0 if recipe == "bf16" else 2 * 2)
    assert least < max(own.error for own in run.gradients) < most


def test_the_gradient_check_reads_a_checkpoint_of_a_running_job(tmp_path):
    source = trainer("off", **SIZES)
    source.step(1)
    with CheckpointFolder(tmp_path, source.job, CORPUS.size, print) as folder:
        with folder.writing(1) as partial:
            source.save(partial)
        run = checked(checkpoint=checkpoint_to_read(tmp_path, source.job))
    assert run.initial_weights == sum(own.data.view(torch.int16).sum() for own in source.chunks[0].parameters())
    assert not list(gradient_failures(run))


def test_the_bf16_recipe_can_stand_in_for_stock():
    assert not judge([trained("off", is_baseline=True), trained("bf16")], bound=0.025).verdicts[0].failures


def test_a_small_job_has_parity_and_its_baseline_can_be_used_again(tmp_path, monkeypatch):
    job = "num_layers=1 hidden_size=64 moe_ffn_hidden_size=64 seq_length=32 micro_batches=1 steps=30 lr=1e-3"
    done = succeeds(ROOT / "scripts" / "loss_parity.py", *job.split(), "--out", tmp_path)
    assert "blockwise passes." in done.stdout
    results = json.loads((tmp_path / "parity.json").read_text())
    baseline, candidate = results["runs"]
    assert baseline["held_out_loss"] < 0.85 * baseline["losses"][0]
    assert 0 < abs(results["verdicts"][0]["held_out"]["mean"]) <= results["bound"] == 0.25
    assert candidate["gradients"] and candidate["tile_errors"] and 1 <= candidate["expert_load"] <= 2
    files = {"bf16-seed1234.json", "blockwise-seed1234.json", "parity.json", "parity.png"}
    assert {file.name for file in tmp_path.iterdir()} == files

    monkeypatch.setattr(sys.modules["moe_fp8.cli.parity"], "megatron_ranks", contextlib.nullcontext)  # We have ours.
    options = ["--stored-baseline", tmp_path / "parity.json", "--candidate", "bf16,lr=1e-4", "--out", tmp_path / "next"]
    again = CliRunner().invoke(app, ["parity", *job.split(), *map(str, options)], catch_exceptions=False)
    assert (again.exit_code, "bf16,lr=1e-4 FAILS:" in again.output) == (1, True)
    assert json.loads((tmp_path / "next" / "parity.json").read_text())["runs"][0] == baseline
    assert not (tmp_path / "next" / "bf16-seed1234.json").exists()
