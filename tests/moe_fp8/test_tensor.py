"""Every format, under every operation, along every dimension, against the same operation on plain values."""

import copy
import pickle
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_fp8 import QuantizedTensor, codec, quantize
from moe_fp8.checks import FLOATS

from .tensors import assert_same, block_along, every_format, examples, no_arithmetic, random_values, saved_and_loaded


@st.composite
def shapes(draw, format, dim):
    """One to four dimensions, with whole blocks, tail blocks, and less than a block."""
    sizes = []
    for axis in range(-draw(st.integers(-dim, 3 if format.per_tile else 4)), 0):
        block = block_along(format, axis) or 1
        if block == 1 and axis == -1:
            sizes.append(draw(st.integers(1, 140)))
        elif block == 1:
            sizes.append(draw(st.sampled_from([3, 1, 2, 4] if axis == dim else [2, 1, 3])))
        else:
            blocks = draw(st.sampled_from([2, 1, 3] if axis == dim else [1, 2]))
            sizes.append(blocks * block - draw(st.sampled_from([0, 1, block // 2, block - 1])))
    return tuple(sizes)


class Case(NamedTuple):
    draw: object
    format: object
    shape: tuple
    dim: int

    @property
    def size(self):
        return self.shape[self.dim]

    @property
    def block(self):
        return block_along(self.format, self.dim)

    def position(self, low, high):
        """On a block's boundary about half of the time."""
        boundaries = [at for at in range(low, high + 1) if self.is_boundary(at)]
        return self.draw(st.sampled_from(boundaries or [low]) | st.integers(low, high))

    def span(self):
        start = self.position(0, self.size - 1)
        return start, self.position(start + 1, self.size)

    def is_boundary(self, at):
        return self.block is None or at % self.block == 0 or at == self.size

    def pieces_stay(self, length):
        starts = range(0, self.size, length)
        return [self.is_boundary(at) and self.is_boundary(min(at + length, self.size)) for at in starts]

    def at(self, index):
        return ..., index, *[slice(None)] * (-self.dim - 1)

    @property
    def can_pick(self):
        """Whether one index of this dimension leaves whole blocks."""
        return True if block_along(self.format, self.dim) == 1 else None


OPERATIONS = {}


def operation(build):
    """`build` returns a function of a tensor, and whether each result stays quantized (`None` for either)."""
    OPERATIONS[build.__name__] = build
    return build


@operation
def chunk(case):
    count = case.draw(st.sampled_from([2, 3, 1]))
    return lambda t: t.chunk(count, case.dim), case.pieces_stay(-(-case.size // count))


@operation
def split(case):
    length, at = case.position(-(-case.size // 4), case.size), case.position(0, case.size)
    stay = case.pieces_stay(length) + [case.is_boundary(at)] * 2
    return lambda t: t.split(length, case.dim) + t.split([at, case.size - at], case.dim), stay


@operation
def narrow_and_slice(case):
    start, stop = case.span()
    cuts = slice(start, stop), slice(start - case.size, case.size + 9), slice(stop, start), slice(start, None, 2)
    stay = case.is_boundary(start) and case.is_boundary(stop)
    return (
        lambda t: [t.narrow(case.dim, start, stop - start), *(t[case.at(cut)] for cut in cuts)],
        [stay, stay, case.is_boundary(start), True, case.can_pick],
    )


@operation
def select(case):
    index = case.draw(st.integers(-case.size, case.size - 1))
    return lambda t: [t[case.at(index)], t.narrow(case.dim, 0, 1).unbind(case.dim)[0]], [case.can_pick] * 2


@operation
def gather(case):
    indices = torch.tensor(case.draw(st.lists(st.integers(0, case.size - 1), min_size=1, max_size=4)))
    mask = torch.arange(case.size) % 3 == 0
    return (
        lambda t: [t[case.at(indices)], t[case.at(mask)], t.index_select(case.dim, indices.to(t.device))],
        [True if case.format.per_tensor else case.can_pick] * 3,
    )


@operation
def cat(case):
    at = case.position(0, case.size)
    return (
        lambda t: [torch.cat(t.tensor_split([at], case.dim), case.dim), torch.cat([t, t.clone()], case.dim)],
        [case.is_boundary(at), case.block is None or case.size % case.block == 0],
    )


@operation
def transpose(case):
    other = case.draw(st.integers(-len(case.shape), -1))
    stay = case.block == block_along(case.format, other) or None
    return (
        lambda t: [t.transpose(case.dim, other), t.transpose(case.dim, other).contiguous(), t.movedim(case.dim, 0)],
        [stay, stay, None],
    )


@operation
def reshape(case):
    unit = case.draw(st.sampled_from([n for n in (case.block or 1, case.size, 2, 1) if case.size % n == 0]))
    outside_blocks = case.can_pick
    return (
        lambda t: [
            t.unflatten(case.dim, (-1, unit)),
            t.flatten(0, case.dim),
            t.view(-1),
            t.transpose(case.dim, 0).reshape(-1),
        ],
        [
            True if unit == case.block and not case.format.per_tile else outside_blocks,
            outside_blocks,
            case.format.per_tensor or None,
            None,
        ],
    )


@operation
def as_strided(case):
    start, stop = case.span()
    stay = case.is_boundary(start) and case.is_boundary(stop)

    def function(t):
        cut = t[case.at(slice(start, stop))]
        views = cut, t[case.at(start)], t[case.at(slice(start, None, 2))], cut.transpose(case.dim, 0), t.flatten()[1:]
        return [t.as_strided(view.shape, view.stride(), view.storage_offset()) for view in views]

    return function, [stay or None, case.can_pick, case.can_pick, None, None]


@operation
def copy_of_a_cut(case):
    start, stop = case.span()
    copies = (
        torch.clone,
        torch.detach,
        torch.Tensor.contiguous,
        torch.Tensor.cpu,
        lambda t: t.to(t.device, copy=True),
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
        saved_and_loaded,
        lambda t: torch.nn.Parameter(t, requires_grad=False),
    )
    stay = case.is_boundary(start) and case.is_boundary(stop)
    return lambda t: [make(t[case.at(slice(start, stop))]) for make in copies], [stay] * len(copies)


@operation
def compute(case):
    return lambda t: [t.sum(case.dim), t.flip(case.dim), t * t, t.double(), torch.cat([t, t + 1], case.dim)], [
        False
    ] * 5


@pytest.mark.parametrize("dim", [-1, -2, -3])
@pytest.mark.parametrize("name", OPERATIONS)
@every_format
@examples(5)
@given(st.data())
def test_operation(native_device, format, name, dim, data):
    shape = data.draw(shapes(format, dim))
    function, stay = OPERATIONS[name](Case(data.draw, format, shape, dim))
    q = quantize(random_values(*shape, device=native_device, dtype=data.draw(st.sampled_from(FLOATS))), format)

    with mock.patch.object(codec, "encode", side_effect=AssertionError("Nothing is quantized twice.")):
        results = function(q)

    for result, expected, stays in zip(results, function(q.dequantize()), stay, strict=True):
        assert stays in (None, isinstance(result, QuantizedTensor))
        assert_same(result, expected)
        if isinstance(result, QuantizedTensor):
            assert result.scales.shape == format.scale_shape(result.shape)
    if all(stay):
        with no_arithmetic():
            function(q)


def draw_view(draw, shape):
    """Any view of a tensor of this shape, as a method's name and arguments. Some are errors."""
    dims = st.integers(0, len(shape) - 1)
    dim = draw(dims)
    size = shape[dim]
    edges = st.sampled_from([0, 1, 16, 32, 128, 129, size // 2, size])
    cut = slice(draw(edges), draw(st.none() | edges), draw(st.sampled_from([1, 1, 2])))
    return draw(
        st.sampled_from([
            ("__getitem__", (*[slice(None)] * dim, cut)),
            ("transpose", dim, draw(dims)),
            ("select", dim, size // 2),
            ("unsqueeze", dim),
            ("squeeze",),
            ("flatten", dim),
            ("flatten", 0, dim),
            ("unflatten", dim, (2, size // 2)),
            ("expand", 2, *shape),
            ("diagonal",),
            ("detach",),
        ])
    )  # fmt: skip


@every_format
@examples(25)
@given(st.data())
def test_a_chain_of_views_reads_and_writes_like_a_plain_one(native_device, format, data):
    q = quantize(random_values(*data.draw(shapes(format, -2)), device=native_device), format)
    values = q.dequantize()
    view, plain = q, values
    for _ in range(4):
        if plain.ndim == 0:
            break
        method, *arguments = draw_view(data.draw, plain.shape)
        try:
            plain = getattr(plain, method)(*arguments)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                getattr(view, method)(*arguments)
        else:
            view = getattr(view, method)(*arguments)
            assert_same(view, plain)

    try:
        view.zero_()
    except RuntimeError as error:
        assert "Cannot write" in str(error)
    else:
        plain.zero_()
    assert_same(view, plain)
    assert_same(q, values)
