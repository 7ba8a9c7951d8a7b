"""Export a checkpoint's experts, alone or in place of a base model's."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch import Tensor

from ..tensor import QuantizedTensor, quantize
from .base import CONFIG, BaseModel
from .distributed import DistributedCheckpoint
from .errors import WeightsError
from .experts import Expert, StoredExperts
from .reading import FORMAT, MIXTRAL
from .writing import new_folder, write_json, write_weights


def _name(expert: Expert, projection: str, kind: str, as_mixtral: bool) -> str:
    block, module = ("block_sparse_moe", MIXTRAL[projection]) if as_mixtral else ("mlp", f"{projection}_proj")
    return f"model.layers.{expert.layer}.{block}.experts.{expert.number}.{module}.{kind}"


def _in_blocks(name: str, weight: Tensor) -> QuantizedTensor:
    """Codes that already have the format are kept, whatever their scales."""
    if not isinstance(weight, QuantizedTensor) or weight.format != FORMAT:
        weight = quantize(weight, FORMAT)
    if not weight.scales.isfinite().all():
        raise WeightsError(f"{name} has values that are not finite.")
    return weight


def _plain(bias: Tensor) -> Tensor:
    return bias.dequantize() if isinstance(bias, QuantizedTensor) else bias


def export_experts(
    checkpoint: Path,
    output: Path,
    base_path: Path | None = None,
    track: Callable[[list[Expert]], Iterable[Expert]] = iter,
) -> int:
    """Returns the number of experts. `track` may show the progress through them."""
    stored = StoredExperts(DistributedCheckpoint(checkpoint))
    base = BaseModel(base_path) if base_path else None
    as_mixtral = base is not None and any(".block_sparse_moe.experts." in name for name in base.weights)
    shapes = {
        _name(expert, *part, as_mixtral): shape
        for expert in stored.experts
        for part, shape in stored.shapes(expert).items()
    }
    unquantized = []

    def weights() -> Iterator[tuple[str, Tensor]]:
        for expert in track(stored.experts):
            for (projection, kind), tensor in stored.read(expert).items():
                name = _name(expert, projection, kind, as_mixtral)
                yield name, _in_blocks(name, tensor) if kind == "weight" else _plain(tensor)
        if base is not None:
            for name in (name for name in base.weights if name not in shapes):
                tensor = base.weights[name]
                if name.endswith(".weight") and tensor.ndim == 2 and not isinstance(tensor, QuantizedTensor):
                    unquantized.append(name.removesuffix(".weight"))
                yield name, tensor

    if base is not None:
        base.check_fit(shapes, stored.decoder_layers)
    with new_folder(output) as folder:
        write_weights(folder, weights())
        if base is not None:
            base.copy_other_files(folder)
            write_json(folder / CONFIG, base.quantized_config(unquantized))
    return len(stored.experts)
