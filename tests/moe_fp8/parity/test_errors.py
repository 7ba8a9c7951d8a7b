import math

import pytest
import torch

from moe_fp8.parity.errors import column_errors, difference
from moe_fp8.parity.verdict import TILE_BOUND


def test_one_lost_token_shows_as_the_worst():
    reference, found = torch.ones(2, 100, 4)
    found[3] = 0
    own = difference(1, "output", found, reference)
    assert (own.error, own.cosine, own.worst) == pytest.approx((0.1, math.sqrt(0.99), 1))


def test_gradients_of_idle_experts_are_equal_only_if_both_are_zero():
    zeros = torch.zeros(2, 4)
    assert (difference(1, "", zeros, zeros).error, difference(1, "", zeros + 1, zeros).error) == (0, math.inf)
    assert math.isnan(difference(1, "", zeros + math.nan, zeros + 1).worst)


@pytest.mark.parametrize(("size", "as_good"), [(1e3, True), (1e4, True), (1e5, False)])
def test_tile_scales_are_as_good_as_vectors_up_to_outliers_of_ten_thousand(size, as_good):
    grad, x = torch.randn(2, 256, 128)
    x[:, 0] = size
    tiles, vectors = column_errors(grad, x).mean(1)
    assert 0.03 < vectors < 0.04
    assert (tiles <= TILE_BOUND * vectors) == as_good
