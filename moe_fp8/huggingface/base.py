"""The Hugging Face checkpoint that supplies everything but the experts."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import WeightsError
from .reading import FORMAT, SafetensorsWeights, read_json

CONFIG = "config.json"
_QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": list(FORMAT.block),
}
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\..+")
# Copies of the old weights, and files that speak of them.
_WEIGHT_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|h5|msgpack)(\.index\.json)?")


class BaseModel:
    def __init__(self, path: Path) -> None:
        self.path, self.config, self.weights = path, read_json(path / CONFIG), SafetensorsWeights(path)
        self.quantization = found = self.config.get("quantization_config")
        if found and not (
            isinstance(found, dict)
            and all(found.get(field) == _QUANTIZATION[field] for field in ("quant_method", "weight_block_size"))
            and found.get("activation_scheme", "dynamic") == "dynamic"
        ):
            raise WeightsError(f"{path} is quantized in another way: {found}. Use an unquantized or block-FP8 base.")

    def check_fit(self, shapes: Mapping[str, tuple[int, ...]], decoder_layers: int) -> None:
        """Either side may have layers for multi-token prediction that the other lacks."""

        def in_decoder(name: str) -> bool:
            return (match := _EXPERT.fullmatch(name)) is not None and int(match[1]) < decoder_layers

        misfit = f"{self.path} is not the checkpoint's model"
        if (layers := self.config.get("num_hidden_layers", decoder_layers)) != decoder_layers:
            raise WeightsError(f"{misfit}: it has {layers} layers, and the checkpoint {decoder_layers}.")
        for name in filter(in_decoder, self.weights):
            if name not in shapes:
                raise WeightsError(f"{misfit}, or does not store one weight for each expert: it has {name}.")
        for name, shape in shapes.items():
            if name in self.weights and self.weights.shape(name) != shape:
                raise WeightsError(f"{misfit}: its {name} is {list(self.weights.shape(name))}, not {list(shape)}.")
            if name not in self.weights and in_decoder(name):
                raise WeightsError(f"{misfit}: it lacks {name}.")

    def quantized_config(self, unquantized: list[str]) -> dict[str, Any]:
        """Loaders expect FP8 in every linear layer that is not listed. They differ in the list's name."""
        # A tied output layer is a linear layer with no weight in the files.
        modules = sorted({"lm_head", *unquantized})
        kept = {"modules_to_not_convert": modules, "ignored_layers": modules}
        return self.config | {"quantization_config": (self.quantization or _QUANTIZATION) | kept}

    def copy_other_files(self, folder: Path) -> None:
        """The tokenizer, the model's code, its licence and so on."""
        for file in self.path.iterdir():
            if file.is_file() and file.name != CONFIG and not _WEIGHT_FILE.fullmatch(file.name):
                shutil.copyfile(file, folder / file.name)
