"""Write a Hugging Face checkpoint with little memory, and give it its name only when it is whole."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ..disk import flush
from ..tensor import QuantizedTensor
from .errors import WeightsError, explained
from .reading import INDEX, SCALES

FILE_BYTES = 1 << 30  # A file is held in memory until it is written.


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` if the block ends without an error."""
    with explained("write", path):
        path = path.resolve()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise WeightsError(f"{path} already exists. Name a new or empty folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{path.name}.", path.parent) as private:
            folder = Path(private, "unfinished")  # Unlike its parent, this gets the usual permissions.
            folder.mkdir()
            yield folder
            for entry in (*folder.iterdir(), folder):
                flush(entry)
            folder.rename(path)  # This fails if files have appeared there since.
        flush(path.parent)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _in_files(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        stored = {name: weight}
        if isinstance(weight, QuantizedTensor):
            stored = {name: weight.codes, name + SCALES: weight.scales}
        added = sum(tensor.nbytes for tensor in stored.values())
        if held and size + added > FILE_BYTES:
            yield held
            held.clear()
            size = 0
        held |= {key: tensor.contiguous() for key, tensor in stored.items()}
        size += added
    yield held


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Quantized weights must be `blockwise_2d`."""
    contents: list[list[str]] = []
    total = 0
    for tensors in _in_files(weights):
        save_file(tensors, folder / str(len(contents)), {"format": "pt"})
        contents.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    files = [f"model-{number + 1:05}-of-{len(contents):05}.safetensors" for number in range(len(contents))]
    places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    for number, file in enumerate(files):
        # The library makes its files private to their owner.
        (folder / str(number)).rename(folder / file).chmod((folder / INDEX).stat().st_mode)
