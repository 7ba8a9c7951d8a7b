"""The support table, emulation, and `moe-fp8 doctor`."""

import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import moe_fp8
from moe_fp8 import backends, cli
from moe_fp8.doctor import support_rows
from moe_fp8.kernels import twin_gemm
from moe_fp8.recipes import RECIPES

from ..reference import SMALL, assert_close, build, run

FP8_RECIPES = [name for name, recipe in RECIPES.items() if recipe.rows]


@pytest.fixture(autouse=True)
def emulation_off():
    yield
    moe_fp8.allow_emulation(False)


def pretend(monkeypatch, architecture):
    monkeypatch.setattr(backends, "architecture", lambda device: architecture)
    monkeypatch.setattr("moe_fp8.doctor.architecture", lambda device: architecture)


def doctor(*arguments):
    done = CliRunner().invoke(cli.app, ["doctor", *arguments], catch_exceptions=False)
    return done.exit_code, " ".join(done.output.split())


def test_every_recipe_has_an_entry_for_every_architecture():
    assert backends.SUPPORT.keys() == RECIPES.keys()
    for served in backends.SUPPORT.values():
        assert served.keys() == backends.SUPPORT["bf16"].keys() >= {"cpu", "sm80", "sm89", "sm90", "sm100", "sm120"}


@pytest.mark.parametrize(("architecture", "reason"), [("sm80", "no FP8 tensor cores"), ("sm130", "no kernels")])
@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_a_gpu_without_kernels_is_an_error_unless_emulation_is_allowed(
    native_device, monkeypatch, recipe, architecture, reason
):
    experts, inputs = build("cpu", SMALL, recipe=recipe)
    expected = run(experts, SMALL, *inputs)
    experts, inputs = experts.to(native_device), [tensor.to(native_device) for tensor in inputs]
    pretend(monkeypatch, architecture)
    with pytest.raises(
        RuntimeError, match=f"'{recipe}' recipe cannot run .* {architecture}: .*{reason}.*allow_emulation"
    ):
        run(experts, SMALL, *inputs)
    with pytest.raises(RuntimeError, match="Quantization cannot run"):
        moe_fp8.grouped_quantize(moe_fp8.GroupedTensor(inputs[0], SMALL))
    moe_fp8.allow_emulation()
    assert_close(run(experts, SMALL, *inputs), expected, 0.01)


@pytest.mark.gpu
def test_the_error_comes_when_the_experts_are_built(monkeypatch):
    pretend(monkeypatch, "sm80")
    with pytest.raises(RuntimeError, match="no FP8 tensor cores"):
        moe_fp8.GroupedExperts(2, 64, 64, device="cuda")


def test_emulation_replaces_no_kernel():
    moe_fp8.allow_emulation()
    assert backends.support("blockwise", "sm90") is backends.GLUON


def test_doctor():
    status, report = doctor()
    assert status == 0
    assert f"torch {torch.__version__.split('+')[0]}" in report
    assert "Triton (compiled only)" in report
    assert re.findall(r"(\w+) ok on", report) == list(RECIPES)


def test_doctor_finds_a_wrong_result(monkeypatch):
    product = twin_gemm.product
    monkeypatch.setattr(twin_gemm, "product", lambda *args: 1.2 * product(*args))
    status, report = doctor()
    assert status == 1
    assert re.findall(r"(\w+) FAILED", report) == FP8_RECIPES


def test_doctor_on_a_gpu_without_fp8(monkeypatch):
    pretend(monkeypatch, "sm80")
    monkeypatch.setitem(backends.SUPPORT["bf16"], "sm80", backends.UNQUANTIZED_TWIN)
    assert re.findall(r"(\w+) cannot run: it has no FP8", doctor()[1]) == FP8_RECIPES
    assert re.findall(r"(\w+) ok on PyTorch \(FP8 emulated\)", doctor("--emulate")[1]) == FP8_RECIPES


def test_the_docs_have_the_same_table():
    lines = (Path(__file__).parents[2] / "docs" / "support.md").read_text().split("\n\n")[1].splitlines()
    rows = [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]
    assert [tuple(row) for row in rows[2:]] == support_rows()
