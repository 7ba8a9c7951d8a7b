"""A Megatron model as `torch.distributed.checkpoint` wants it."""

import collections
import dataclasses
from collections.abc import Iterable

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor, LocalShardsContainer
from megatron.core.transformer.module import MegatronModule
from torch import Tensor


def placed_shards(chunks: Iterable[MegatronModule]) -> dict[str, Tensor]:
    state = {index: chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    apply_factories(state)  # Gate and up become two views of their parameter.
    shards = collections.defaultdict(list)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor):
            view = shard.data.detach()[(None,) * shard.prepend_axis_num]  # The axes of layers and experts.
            placed = dataclasses.replace(shard, data=view, local_shape=tuple(view.shape), prepend_axis_num=0)
            shards[shard.key].append(CheckpointableShardedTensor.from_sh_ten(placed))
    return {key: LocalShardsContainer(own) for key, own in shards.items()}
