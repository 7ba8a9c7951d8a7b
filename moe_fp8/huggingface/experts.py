"""Find the routed experts under Megatron's checkpoint keys."""

import collections
import itertools
import re
from typing import NamedTuple

import torch
from torch import Tensor

from .distributed import DistributedCheckpoint
from .errors import WeightsError

# The number of the layer, or of the expert, is in the key unless it is a leading axis of the tensor.
_KEY = re.compile(
    r"(?P<model>(.+\.)?)(?P<block>decoder|mtp)\.layers\.((?P<layer>\d+)\.)?(\w+_layer\.)?mlp\.experts\.experts\."
    r"((?P<expert>\d+)\.)?linear_(?P<linear>fc1|fc2)\.(?P<kind>weight|bias)(?P<half>_w|_v)?"
)
_DECODER_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


class Expert(NamedTuple):
    layer: int
    number: int


class StoredExperts:
    """As in DeepSeek-V3's files, the layers for multi-token prediction are numbered after the decoder's."""

    def __init__(self, checkpoint: DistributedCheckpoint) -> None:
        self.checkpoint = checkpoint
        keys = [key for key in checkpoint.shapes if "optimizer." not in key]
        matches = [match for key in keys if (match := _KEY.fullmatch(key))]
        if not matches:
            raise WeightsError(f"{checkpoint.path} has no experts: no key ends in experts.linear_fc1.weight.")
        if len(models := sorted({match["model"] for match in matches})) > 1:
            raise WeightsError(f"{checkpoint.path} has the experts of several models, under {models}.")
        numbered = (int(match[1]) + 1 for key in keys if (match := _DECODER_LAYER.search(key)))
        stacked = (checkpoint.shapes[m.string][0] for m in matches if m["block"] == "decoder" and not m["layer"])
        self.decoder_layers = max(itertools.chain(numbered, stacked), default=0)

        # For each expert and parameter, the keys and positions of its rows.
        self._places: dict[Expert, dict[str, list[tuple[str, tuple[int, ...]]]]] = collections.defaultdict(dict)
        for match in sorted(matches, key=lambda match: match["half"] == "_v"):
            self._add(match)
        self.experts = sorted(self._places)
        for expert, places in self._places.items():
            if not places.keys() >= {"fc1.weight", "fc2.weight"}:
                raise WeightsError(f"{checkpoint.path} has only {list(places)} of {expert}.")

    def _add(self, match: re.Match[str]) -> None:
        key, shape = match.string, self.checkpoint.shapes[match.string]
        axes = [match["layer"], match["expert"]].count(None)
        if len(shape) != axes + (2 if match["kind"] == "weight" else 1):
            raise WeightsError(f"{key} has shape {list(shape)}, which is not Megatron's for that key.")
        for position in itertools.product(*map(range, shape[:axes])):
            layer = int(match["layer"] or position[0]) + (self.decoder_layers if match["block"] == "mtp" else 0)
            places = self._places[Expert(layer, int(match["expert"] or position[-1]))]
            places.setdefault(f"{match['linear']}.{match['kind']}", []).append((key, position))

    def shapes(self, expert: Expert) -> dict[tuple[str, str], tuple[int, ...]]:
        """Those of what `read` returns."""
        shapes = {}
        for name, places in self._places[expert].items():
            pieces = [self.checkpoint.shapes[key][len(position) :] for key, position in places]
            shapes[name] = (sum(piece[0] for piece in pieces), *pieces[0][1:])
        rows, width = shapes["fc1.weight"][0], shapes["fc2.weight"][1]
        if rows not in (width, 2 * width):
            raise WeightsError(f"{expert} has {rows} rows in linear_fc1 for {width} columns in linear_fc2.")
        projections = {"fc1": ("up",) if rows == width else ("gate", "up"), "fc2": ("down",)}
        return {
            (projection, name[4:]): (shape[0] // len(projections[name[:3]]), *shape[1:])
            for name, shape in shapes.items()
            for projection in projections[name[:3]]
        }

    def read(self, expert: Expert) -> dict[tuple[str, str], Tensor]:
        """By projection (gate, up or down) and kind (weight or bias)."""
        shapes, tensors = self.shapes(expert), []
        for name, places in self._places[expert].items():
            whole = torch.cat([self.checkpoint.read(*place) for place in places])
            gated = name.startswith("fc1") and ("gate", "weight") in shapes
            tensors += [half.clone() for half in whole.chunk(2)] if gated else [whole]
        return dict(zip(shapes, tensors, strict=True))
