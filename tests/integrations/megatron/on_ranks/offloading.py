"""Offloading together with the options that take two ranks."""

import pytest

from ....reference import assert_close
from ..flags import flagged, steps
from ..models import gradients, trainer
from ..test_offloading import layers, modules, moved, report_of  # noqa: F401
from .world import EP, PP, arrange, on

pytestmark = on(2)
EXPERTS = modules("expert_fc1", "moe_act")
OPTIONS = {
    "overlap, distributed optimizer and FP8 dispatch": dict.fromkeys(
        ["overlap_grad_reduce", "overlap_param_gather", "moe_fp8_dispatch"], True
    ),
    "whole optimizer": {part: {"use_distributed_optimizer": False} for part in ("ddp", "optimizer")},
}


def assert_alike(runs):
    assert steps(runs[0], 1, 2) == steps(runs[1], 1, 2)
    assert_close(*map(gradients, runs), 0)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("fields", [layers(1), EXPERTS], ids=["layers", "modules"])
def test_expert_parallelism_is_bit_equal(moved, fields, options):  # noqa: F811
    arrange(**{EP: 2})
    job = {EP: 2, "seq_length": 16, "micro_batches": 2} | OPTIONS[options]
    runs = flagged("blockwise", late=fields, **job), flagged("blockwise", **job)
    assert_alike(runs)
    assert moved if fields is EXPERTS else report_of(runs[0]).fetched_bytes


def test_overlapped_expert_communication_is_bit_equal(moved):  # noqa: F811
    arrange(**{EP: 2})
    overlap, job = {"overlap_moe_expert_parallel_comm": True}, {EP: 2, "seq_length": 16}
    assert_alike([flagged("blockwise", late=overlap | fields, **job) for fields in (EXPERTS, {})])
    assert moved


def test_a_pipeline_is_bit_equal(moved):  # noqa: F811
    arrange(**{PP: 2})
    assert_alike([trainer("blockwise", fields, **{PP: 2}, num_layers=4, seq_length=16) for fields in (EXPERTS, {})])
    assert moved
