"""A Megatron model as `torch.distributed.checkpoint` wants it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor, LocalShardsContainer
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata

from ...history import STATE_KEY, AmaxHistory
from .experts import MegatronExperts
from .quantized_shards import accept_quantized_shards


class _HistoryShards(LocalShardsContainer):
    """Loading in place calls no `load_state_dict`, so the histories must hear of it from here."""

    histories: list[AmaxHistory]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """Only a load asks for this."""
        for history in self.histories:
            history.expect_overwrite()
        return super().__create_chunk_list__()


def placed_shards(chunks: Sequence[MegatronModule]) -> dict[str, Tensor]:
    accept_quantized_shards()
    state = {index: chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    apply_factories(state)  # Gate and up become two views of their parameter.
    shards = collections.defaultdict(list)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor):
            view = shard.data.detach()[(None,) * shard.prepend_axis_num]  # The axes of layers and experts.
            placed = dataclasses.replace(shard, data=view, local_shape=tuple(view.shape), prepend_axis_num=0)
            shards[shard.key].append(CheckpointableShardedTensor.from_sh_ten(placed))
    experts = (module for chunk in chunks for module in chunk.modules() if isinstance(module, MegatronExperts))
    histories = [module.history for module in experts if module.history is not None]
    containers: dict[str, Any] = {}
    for key, own in shards.items():
        if key.endswith(STATE_KEY):
            containers[key] = _HistoryShards(own)
            containers[key].histories = histories
        else:
            containers[key] = LocalShardsContainer(own)
    return containers
