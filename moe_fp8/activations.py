"""The activations that have a name."""

from .kernels.activation import FUNCTIONS, Activation
from .presets import look_up

__all__ = ["ACTIVATIONS", "Activation", "get_activation"]

ACTIVATIONS = {
    "swiglu": Activation("silu", gated=True),
    "geglu": Activation("gelu", gated=True),
    "geglu_tanh": Activation("gelu_tanh", gated=True),
    "quick_geglu": Activation("quick_gelu", gated=True),
    "reglu": Activation("relu", gated=True),
    "squared_reglu": Activation("squared_relu", gated=True),
    "gpt_oss": Activation("quick_gelu", gated=True, offset=1.0, clamp=7.0),
    **{function: Activation(function) for function in FUNCTIONS},
}


def get_activation(activation: str | Activation) -> Activation:
    return look_up(activation, ACTIVATIONS, Activation)
