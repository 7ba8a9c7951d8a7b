"""Train the experts of a mixture-of-experts model in FP8."""

from .activations import Activation
from .backends import allow_emulation
from .experts import GroupedExperts
from .formats import Format
from .fused_attention import attention
from .grouped import GroupedTensor, QuantizedGroupedTensor
from .grouped_quantization import grouped_quantize
from .health import measure_health
from .history import AmaxHistory
from .huggingface.loading import load_frozen_experts
from .huggingface.reading import SafetensorsWeights
from .merging import merge_weight_gradients
from .offload import OffloadReport, offload_activations
from .ops import expert_mlp, grouped_linear
from .recipes import Recipe
from .sinks import GradientSink
from .tensor import QuantizedTensor, quantize
from .weight_cache import WeightCache, reuse_weights

__all__ = [
    "Activation",
    "AmaxHistory",
    "Format",
    "GradientSink",
    "GroupedExperts",
    "GroupedTensor",
    "OffloadReport",
    "QuantizedGroupedTensor",
    "QuantizedTensor",
    "Recipe",
    "SafetensorsWeights",
    "WeightCache",
    "allow_emulation",
    "attention",
    "expert_mlp",
    "grouped_linear",
    "grouped_quantize",
    "load_frozen_experts",
    "measure_health",
    "merge_weight_gradients",
    "offload_activations",
    "quantize",
    "reuse_weights",
]
