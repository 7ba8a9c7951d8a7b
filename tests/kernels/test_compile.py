"""Every kernel compiles for every GPU that the support table names."""

import json

import pytest

from moe_fp8.backends import SUPPORT, Backend

from ..programs import succeeds

PASSES = {"_schedule", "_zero_tail", "_activate", "_activate_backward", "_sum_dots"}
PASSES |= {"_count_pairs", "_place_pairs", "_combine"}
FP8_PASSES = {"_quantize", "_convert", "_gather", "_quantize_weights", "_sum_tiles"}
PORTABLE = {"_product", "_weight_gradient"}
HOPPER = PASSES | FP8_PASSES | PORTABLE | {"gemm", "_merge_scales"}
SHARED_KIB = {"sm80": 163, "sm90": 227, "sm100": 227, "sm103": 227}  # The others have 99.


def compile_all(*arguments):
    done = succeeds("-m", "tests.kernels.compile_all", *arguments)
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert max(kernel["shared"] for kernel in kernels) <= 1024 * SHARED_KIB.get(arguments[0], 99)
    return kernels


@pytest.mark.parametrize("architecture", sorted(SUPPORT["bf16"].keys() - {"cpu", "sm90"}))
def test_other_gpus(architecture):
    fp8 = FP8_PASSES | PORTABLE if isinstance(SUPPORT["blockwise"][architecture], Backend) else set()
    assert {kernel["name"] for kernel in compile_all(architecture)} == PASSES | fp8


@pytest.mark.parametrize(
    ("arguments", "names"),
    [([], HOPPER), (["portable"], PORTABLE), (["variants"], HOPPER)],
    ids=["gluon", "portable", "variants"],
)
def test_hopper_main_loops_neither_spill_nor_stall(arguments, names):
    kernels = compile_all("sm90", *arguments)
    assert {kernel["name"] for kernel in kernels} == names
    gemms = [kernel for kernel in kernels if kernel["name"] in {"gemm", *PORTABLE}]
    assert sum(bool(kernel["main_loops"]) for kernel in gemms) > len(gemms) / 2  # A short reduction is unrolled.
    for kernel in gemms:
        assert kernel["main_loop_spills"] == 0, kernel
        assert 4 * kernel["waits"] <= kernel["products"], kernel
