"""Make Triton's interpreter round as a GPU does, and reduce at NumPy's speed."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from moe_fp8.kernels import tile

DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


def convert_float(values, source, target, rounding_mode):
    """The interpreter's own conversion truncates to BF16, and drops the carry when it rounds to FP8."""
    tensor = torch.from_numpy(np.frombuffer(bytearray(values.tobytes()), np.uint8)).view(DTYPES[source]).float()
    if target == tl.float8e4nv:
        tensor = tensor.clamp(-448, 448)
    raw = tensor.to(DTYPES[target]).view(torch.uint8).numpy()
    return raw.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


def pack_codes(*values):
    """The interpreter runs no assembly."""
    low, high = (value.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.uint32) for value in values)
    return low | high << 8


def correct():
    generic_reduce, patch_tensor = interpreter.ReduceOps.generic_reduce, interpreter._patch_lang_tensor

    def patch_tensor_for_loops(tensor, scope):
        # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: self.handle.data.item()

    def reduce(self, inputs):
        return self.min_max(inputs[0], np.max) if self.combine_fn is tile.max_or_nan else generic_reduce(self, inputs)

    tile.pack_codes, tile.prefetch = pack_codes, lambda lines: None
    interpreter._convert_float = convert_float
    interpreter.ReduceOps.generic_reduce = reduce
    interpreter._patch_lang_tensor = patch_tensor_for_loops
