"""Megatron's shards in the form that `torch.distributed.checkpoint` takes."""

import collections
import dataclasses
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor


def shards_by_key(state: dict[Any, Any]) -> dict[str, list[CheckpointableShardedTensor]]:
    """Views of the tensors in a sharded state dict, each of which knows its place in the whole."""
    shards = collections.defaultdict(list)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor):
            view = shard.data.detach()[(None,) * shard.prepend_axis_num]  # The axes of layers and experts.
            placed = dataclasses.replace(shard, data=view, local_shape=tuple(view.shape), prepend_axis_num=0)
            shards[shard.key].append(CheckpointableShardedTensor.from_sh_ten(placed))
    return shards
