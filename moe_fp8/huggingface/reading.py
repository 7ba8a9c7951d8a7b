"""Read a Hugging Face checkpoint, with its block-FP8 weights as quantized tensors."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..frozen import FORMAT
from ..tensor import QuantizedTensor
from .errors import WeightsError, explained

SCALES = "_scale_inv"  # After a weight's name. Despite the name, a value is its code times this.
MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}  # Other models call them gate_proj and so on.
INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    with explained("read", path):
        fields = json.loads(path.read_bytes())  # From bytes, this also takes a byte order mark.
    if not isinstance(fields, dict):
        raise WeightsError(f"{path} must hold a JSON object.")
    return fields


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / INDEX).exists():
        with explained("read", path / INDEX):
            return sorted({path / name for name in read_json(path / INDEX)["weight_map"].values()})
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise WeightsError(f"{path} has no .safetensors files.")


class SafetensorsWeights(Mapping[str, Tensor]):
    """The tensors of a safetensors file, or of a folder of them. Each is read to the CPU when it is asked for.

    A `weight` and its `weight_scale_inv` are one entry: a `blockwise_2d` QuantizedTensor that acts as `dtype`.
    """

    def __init__(self, path: str | os.PathLike[str], dtype: torch.dtype = torch.bfloat16) -> None:
        self.dtype = dtype
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in _files_of(Path(path).expanduser()):
            with explained("read", file), safe_open(file, "pt") as opened:
                for name in opened.offset_keys():
                    if self._files.setdefault(name, file) != file:
                        raise WeightsError(f"{name} is in both {self._files[name]} and {file}.")
                    self._shapes[name] = tuple(opened.get_slice(name).get_shape())
        for name in self._files:
            self._shapes.pop(name + SCALES, None)

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def shape(self, name: str) -> tuple[int, ...]:
        """Without reading the tensor."""
        return self._shapes[name]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        tensor = self._read(name)
        if name + SCALES not in self._files:
            if tensor.is_floating_point() and tensor.itemsize == 1:  # Its codes would pass for values.
                raise WeightsError(f"{name} is {tensor.dtype}, but there is no {name}{SCALES}.")
            return tensor
        scales = self._read(name + SCALES)
        try:
            # Some checkpoints keep their scales in fewer bits.
            scales = scales.float() if scales.is_floating_point() else scales
            return QuantizedTensor(tensor, scales, FORMAT, dtype=self.dtype)
        except (TypeError, ValueError) as error:
            raise WeightsError(f"{name} is not E4M3 in blocks of 128×128: {error}") from None

    def _read(self, name: str) -> Tensor:
        with explained("read", self._files[name]), safe_open(self._files[name], "pt") as opened:
            return opened.get_tensor(name).clone()  # A mapped tensor would keep the whole file open.
