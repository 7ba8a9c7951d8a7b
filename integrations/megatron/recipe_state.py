"""The `delayed` recipe's amax history in distributed checkpoints, which load with or without it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import MCoreLoadPlanner
from torch.distributed.checkpoint import LoadPlan, Metadata, default_planner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import _create_chunk_list
from torch.distributed.checkpoint.utils import find_tensor_shard

from ...history import STATE_KEY, AmaxHistory
from .patching import wrap


def sharded_history(history: AmaxHistory, prefix: str, offsets: tuple[Any, ...], groups: Any) -> dict[str, Any]:
    """Split by expert. The ranks that share an expert agree on its history, so they are replicas."""
    _make_history_optional()
    key, experts = prefix + STATE_KEY, (len(offsets), groups.ep.rank(), groups.ep.size())
    place = {"replica_id": (0, groups.expt_tp.rank(), groups.expt_dp.rank()), "prepend_axis_num": len(offsets)}
    return {key: ShardedTensor.from_rank_offsets(key, history.window, *offsets, experts, **place)}


def replicated_history(history: AmaxHistory, prefix: str, offsets: tuple[Any, ...], tp: Any, dp: Any) -> dict[str, Any]:
    """A dense layer's. All its ranks agree on it, so it loads in any layout."""
    _make_history_optional()
    key, place = prefix + STATE_KEY, {"replica_id": (0, tp.rank(), dp.rank()), "prepend_axis_num": len(offsets)}
    return {key: ShardedTensor.from_rank_offsets(key, history.window, *offsets, **place)}


@functools.cache
def _make_history_optional() -> None:
    """Neither library has optional keys, and their lenient modes would excuse missing weights too."""
    wrap(MCoreLoadPlanner, "_validate_global_shapes", _validate_present)
    wrap(default_planner, "create_default_local_load_plan", _plan_present)


def _is_absent_history(key: str, metadata: Metadata) -> bool:
    return key.endswith(STATE_KEY) and key not in metadata.state_dict_metadata


def _validate_present(
    original: Callable[..., None], planner: MCoreLoadPlanner, metadata: Metadata, shards: Iterable[ShardedTensor]
) -> None:
    original(planner, metadata, [shard for shard in shards if not _is_absent_history(shard.key, metadata)])


def _plan_present(
    original: Callable[..., LoadPlan], state_dict: dict[str, Any], metadata: Metadata, *args: Any, **kwargs: Any
) -> LoadPlan:
    absent = {key for key in state_dict if _is_absent_history(key, metadata)}
    plan = original({key: value for key, value in state_dict.items() if key not in absent}, metadata, *args, **kwargs)
    for key in absent:  # What is there was measured with other weights.
        for chunk in _create_chunk_list(state_dict[key]):
            find_tensor_shard(state_dict[key], MetadataIndex(key, chunk.offsets)).zero_()
    return plan
