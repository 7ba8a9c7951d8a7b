"""Optimizer state comes back as it was saved, for callers of Megatron's own functions."""

import multiprocessing
import tarfile
from pathlib import Path

import pytest
from megatron.core import __version__
from megatron.core.optimizer.distrib_optimizer import HAVE_APEX_OR_TE

from moe_fp8.integrations.megatron.fallbacks import mend_fallbacks

from ...reference import assert_close
from .optimizers import OptimizedLayer

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("format", ["fully_reshardable", "dp_reshardable", "dp_zero_gather_scatter", None])
def test_a_new_optimizer_continues_where_the_saved_one_was(format, tmp_path):
    # Many buckets, of sizes that need padding.
    first, second = (OptimizedLayer("blockwise", format, bucket_size=500, add_bias_linear=True) for _ in range(2))
    first.steps(1, 2, 3).save(tmp_path).steps(4, 5, 6)
    assert_close(second.load(tmp_path).steps(4, 5, 6).weights(), first.weights(), 0)


@pytest.mark.parametrize("format", ["fully_reshardable", None])
@pytest.mark.parametrize("recipes", [("blockwise", None), (None, "blockwise")])
def test_formats_that_store_by_name_cross_the_switch(format, recipes, tmp_path):
    first, second = (OptimizedLayer(recipe, format, add_bias_linear=True) for recipe in recipes)
    first.steps(1, 2).save(tmp_path).steps(3)
    assert_close(second.load(tmp_path).steps(3).weights(), first.weights(), 0)


def test_saving_leaves_no_process_behind(tmp_path):
    OptimizedLayer("blockwise", None).steps(1).save(tmp_path)
    assert not multiprocessing.active_children()


def test_saving_needs_no_psutil(monkeypatch):
    writer = pytest.importorskip("megatron.core.dist_checkpointing.strategies.filesystem_async")
    monkeypatch.setattr(writer, "HAVE_PSUTIL", False)
    monkeypatch.setattr(writer, "_process_memory", writer._process_memory)  # To be put back.
    mend_fallbacks()
    assert writer._process_memory() == 0


@pytest.mark.skipif(HAVE_APEX_OR_TE, reason="the samples hold the settings of PyTorch's Adam")
@pytest.mark.parametrize("format", ["dp_reshardable", "dp_zero_gather_scatter"])
def test_stored_samples_of_the_parameter_order_keys_load(format, tmp_path):
    """Release 0.1.0 saved them after steps 1 and 2, once with each version of megatron-core."""
    with tarfile.open(SAMPLES / "parameter_order_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    sample = tmp_path / ("0.16" if __version__.startswith("0.16.") else "0.21") / format
    assert b"optimizer.moe_fp8_parameter_order_v1." in (sample / ".metadata").read_bytes()
    fields = {"num_moe_experts": 2, "moe_ffn_hidden_size": 16, "init_method": zeros, "output_layer_init_method": zeros}
    loaded, fresh = (OptimizedLayer("blockwise", format, **fields) for _ in range(2))
    # The sample comes from another processor, which may round otherwise. A misplaced moment costs over 0.1.
    assert_close(loaded.load(sample).steps(3).weights(), fresh.steps(1, 2, 3).weights(), 2e-3)


def zeros(tensor):
    tensor.data.zero_()


@pytest.mark.parametrize("format", ["dp_zero_gather_scatter", None])
@pytest.mark.parametrize("recipes", [("blockwise", None), (None, "blockwise")])
def test_plain_weights_cross_the_switch_and_their_optimizer_state_is_refused(format, recipes):
    saved, other, same = (OptimizedLayer(recipe, format, add_bias_linear=True) for recipe in (*recipes, recipes[0]))
    weights, state = saved.steps(1).layer.state_dict(), saved.optimizer.state_dict()
    for run in (other, same):
        run.layer.load_state_dict(weights)
        assert_close(run.weights(), saved.weights(), 0)
    same.optimizer.load_state_dict(state)
    with pytest.raises(ValueError, match="another parameter order"):
        other.optimizer.load_state_dict(state)
