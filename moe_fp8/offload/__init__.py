"""Keep what forward saves for backward in pinned host memory."""

from .hooks import offload_activations
from .report import OffloadReport

__all__ = ["OffloadReport", "offload_activations"]
