"""The Megatron plugin. Importing it loads no Megatron, so that a launcher can choose which one is loaded."""


def enable() -> None:
    """From here on, `config.moe_fp8 = "blockwise"` gives the MoE layers built from that config FP8 experts."""
    from .plugin import install

    install()
