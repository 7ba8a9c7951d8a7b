"""The Megatron plugin. Importing it loads no Megatron, so that a launcher can choose which one is loaded."""

from torch import Tensor, nn


def enable() -> None:
    """From here on, `config.moe_fp8 = "blockwise"` gives the MoE layers built from that config FP8 experts."""
    from .plugin import install

    install()


def distributed_state_dict(*chunks: nn.Module) -> dict[str, Tensor]:
    """A model's state under Megatron's checkpoint keys, for `torch.distributed.checkpoint` to save, or load in place.

    `state_dict()` will not do: it gives all ranks' experts the same names, so only one rank's would be saved.
    """
    from .torch_checkpoint import placed_shards

    return placed_shards(chunks)
