"""Quantized weights in Megatron's sharded state dicts."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, extract_matching_values, merge
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.checkpointable import LocalShardsContainer
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from torch.distributed import checkpoint

from ...tensor.classes import Wrapper
from ...tensor.resharding import check_whole_blocks, guard_loads
from .patching import wrap
from .placement import shards_by_key


@functools.cache
def accept_quantized_shards() -> None:
    guard_loads()
    wrap(ShardedTensor, "validate_metadata_integrity", _check_shard)
    wrap(FullyParallelLoadStrategyWrapper, "load", _read_on_every_replica)


def _check_shard(original: Callable[..., None], shard: ShardedTensor) -> None:
    """Gate and up become shards of their own. Do not save halves that this same model could not load again."""
    original(shard)
    if isinstance(shard.data, Wrapper):
        check_whole_blocks(shard.key, shard.data)


def _read_on_every_replica(
    original: Callable[..., Any], strategy: object, sharded_state_dict: dict[str, Any], checkpoint_dir: Path
) -> Any:
    """Megatron would read on one replica and broadcast, but a collective cannot write to a quantized tensor."""
    quantized, others = extract_matching_values(sharded_state_dict, lambda shard: isinstance(shard.data, Wrapper))
    if not quantized:
        return original(strategy, sharded_state_dict, checkpoint_dir)
    loaded = original(strategy, others, checkpoint_dir)
    wanted = {key: LocalShardsContainer(shards) for key, shards in shards_by_key(quantized).items()}
    checkpoint.load(wanted, checkpoint_id=checkpoint_dir, no_dist=True)
    return merge(loaded, dict_list_map_outplace(lambda shard: shard.data, quantized))
