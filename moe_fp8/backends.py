"""Which code serves which recipe on which device."""

import functools
import importlib
from dataclasses import dataclass
from types import ModuleType

import torch

from .recipes import Recipe


class UnsupportedDevice(RuntimeError):
    """A recipe was asked to run where it has no kernels."""


@dataclass(frozen=True)
class Backend:
    """Two modules of `kernels`, imported on first use: Gluon is needed on Hopper only."""

    name: str
    passes_module: str
    gemm_module: str

    @functools.cached_property
    def passes(self) -> ModuleType:
        return importlib.import_module(f".kernels.{self.passes_module}", __package__)

    @functools.cached_property
    def gemm(self) -> ModuleType:
        return importlib.import_module(f".kernels.{self.gemm_module}", __package__)


GLUON = Backend("Gluon (Hopper)", "passes", "gemm_hopper")
PORTABLE = Backend("Triton (portable)", "passes", "gemm_portable")
EMULATED = Backend("PyTorch (FP8 emulated on the CPU)", "twin_passes", "twin_gemm")
UNQUANTIZED = Backend("torch._grouped_mm", "passes", "gemm_unquantized")
UNQUANTIZED_CPU = Backend("torch._grouped_mm (CPU)", "twin_passes", "gemm_unquantized")

_OTHER_FP8_GPUS = ("sm89", "sm100", "sm103", "sm120", "sm121")

# By exact architecture, since a newer GPU is not a superset of an older one.
SUPPORT: dict[str, dict[str, Backend]] = {
    "blockwise": {"cpu": EMULATED, "sm90": GLUON, **dict.fromkeys(_OTHER_FP8_GPUS, PORTABLE)},
    "bf16": {"cpu": UNQUANTIZED_CPU, **dict.fromkeys(("sm80", "sm86", "sm90", *_OTHER_FP8_GPUS), UNQUANTIZED)},
}


@functools.cache
def architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    if torch.version.hip:
        return "ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm{major}{minor}"


def select_backend(recipe: Recipe, device: torch.device) -> Backend:
    served = SUPPORT[recipe.name]
    if (found := architecture(device)) not in served:
        raise UnsupportedDevice(
            f"The {recipe.name!r} recipe has no kernels for {device}, which is {found}. "
            f"It runs on: {', '.join(served)}. FP8 needs sm89 or a later GPU."
        )
    return served[found]
