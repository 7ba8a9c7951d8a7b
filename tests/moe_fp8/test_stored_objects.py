from pathlib import Path

import torch

from moe_fp8 import grouped_quantize

from ..reference import assert_identical


def test_objects_that_the_first_release_pickled():
    stored = torch.load(Path(__file__).with_name("samples") / "objects_0.1.0.pt", weights_only=False)
    group = stored["group"]
    fresh = grouped_quantize(group, stored["quantized"].rowwise.format, columnwise="blockwise_2d")
    for copies in (stored["quantized"], fresh):
        for copy, values in zip(copies[:2], stored["values"], strict=True):
            assert_identical(copy.dequantize().values, values)
    torch.testing.assert_close(stored["experts"](group.values, group.first_dims), stored["y"])
