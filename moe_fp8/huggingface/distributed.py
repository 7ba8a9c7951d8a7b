"""Read pieces of a distributed checkpoint in one process, without Megatron and without running its pickles' code."""

import collections
import io
import itertools
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..training.checkpoints import newest_first
from .errors import WeightsError, explained

_INDEX = ".metadata"
_TRACKER = "latest_checkpointed_iteration.txt"
_CLASSES = {
    "torch": ("Size",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorStorageMetadata",
    ),
}


class _Ignored:
    """Takes the place of whatever else an index names, such as Megatron's own classes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _CLASSES.get(module, ()) else _Ignored


def find_checkpoint(path: Path) -> Path:
    """`path` itself, or the newest one that `moe-fp8 train` or Megatron-LM saved in it."""
    with explained("read", path):
        if (path / _TRACKER).exists():
            latest = (path / _TRACKER).read_text(encoding="utf-8-sig").strip()
            path /= f"iter_{int(latest):07}" if latest.isdecimal() else latest
        elif not (path / _INDEX).exists():
            path = next(iter(newest_first(path)), path)
    if not (path / _INDEX).exists():
        raise WeightsError(f"{path} is not a torch_dist checkpoint: it has no {_INDEX} file.")
    return path


class DistributedCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        with explained("read", path / _INDEX), (path / _INDEX).open("rb") as file:
            index = _IndexUnpickler(file).load()
            self._tensors = {key: entry for key, entry in index.state_dict_metadata.items() if hasattr(entry, "chunks")}
            self._places = {(piece.fqn, piece.offset): place for piece, place in index.storage_data.items()}
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
        self._chunks: dict[tuple[str, int], dict[tuple[int, ...], list[Any]]] = {}

    def read(self, key: str, position: tuple[int, ...]) -> Tensor:
        """The matrix or vector `tensor[position]`. It stays quantized if it was stored so and its shards allow."""
        axes, bands = len(position), collections.defaultdict(list)
        for chunk in sorted(self._chunks_by_position(key, axes)[position], key=lambda chunk: chunk.offsets[axes:]):
            within = tuple(index - first for index, first in zip(position, chunk.offsets, strict=False))
            bands[chunk.offsets[axes]].append(self._load(key, chunk.offsets)[within])
        with explained(f"assemble {key} from", self.path):
            whole = torch.cat([torch.cat(band, -1) for band in bands.values()])
        if whole.shape != self.shapes[key][axes:]:
            raise WeightsError(f"{self.path} holds only a part of {key} at {list(position)}.")
        return whole

    def _chunks_by_position(self, key: str, axes: int) -> dict[tuple[int, ...], list[Any]]:
        """A large model has tens of thousands of chunks under one key, too many to search for each expert."""
        if (key, axes) not in self._chunks:
            found = self._chunks[key, axes] = collections.defaultdict(list)
            for chunk in self._tensors[key].chunks:
                spans = (range(chunk.offsets[axis], chunk.offsets[axis] + chunk.sizes[axis]) for axis in range(axes))
                for position in itertools.product(*spans):
                    found[position].append(chunk)
        return self._chunks[key, axes]

    def _load(self, key: str, offsets: torch.Size) -> Tensor:
        place = self._places[key, offsets]
        path = self.path / place.relative_path
        with explained("read", path), path.open("rb") as file:
            file.seek(place.offset)
            if len(stored := file.read(place.length)) < place.length:
                raise WeightsError(f"{path} is damaged: it ends in the middle of {key}.")
            return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True).detach()
