"""Quantized weights in Megatron's sharded state dicts."""

import functools
from collections.abc import Callable

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from ...tensor.classes import Wrapper
from ...tensor.resharding import check_whole_blocks, guard_loads
from .patching import wrap


@functools.cache
def accept_quantized_shards() -> None:
    guard_loads()
    wrap(ShardedTensor, "validate_metadata_integrity", _check_shard)


def _check_shard(original: Callable[..., None], shard: ShardedTensor) -> None:
    """Gate and up become shards of their own. Do not save halves that this same model could not load again."""
    original(shard)
    if isinstance(shard.data, Wrapper):
        check_whole_blocks(shard.key, shard.data)
