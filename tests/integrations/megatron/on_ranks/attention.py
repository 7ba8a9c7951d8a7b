"""FP8 attention's history over tensor- and data-parallel ranks."""

import pytest
import torch

from moe_fp8.training.checkpoints import Checkpoint
from moe_fp8.training.world import from_every_rank

from ..models import trainer
from ..test_fp8_attention import windows
from .world import ETP, TP, arrange, on, shared


@on(2)
@pytest.mark.parametrize(("saved_in", "loaded_in"), [(2, 1), (1, 2)])
def test_ranks_share_a_history_that_loads_in_another_layout(saved_in, loaded_in):
    def build(size):
        arrange(**{TP: size, ETP: 1})
        return trainer("blockwise", moe_fp8_attention=True, seq_length=16, micro_batches=1, **{TP: size})

    folder, first = shared(f"attention/{saved_in}"), build(saved_in)
    first.step(1)
    first.save(folder)
    own, other = from_every_rank(windows(first)[..., 0].tolist())
    assert own == other
    assert windows(first)[..., 0].all()
    second = build(loaded_in)
    second.resume(Checkpoint(folder, 1, same_ranks=False))
    assert torch.equal(windows(second), windows(first))
