"""Quantize a group of matrices, alone or fused with an activation or its gradient."""

import torch

from .activations import Activation, get_activation
from .backends import select_quantizer
from .eager import eager
from .formats import Format, get_format
from .grouped import GroupedQuantization, GroupedTensor, QuantizedGroupedTensor
from .kernels.groups import Ragged, Schedule
from .kernels.layout import Copies, Operand
from .kernels.members import upload


def _widths(group: GroupedTensor) -> list[int]:
    return [group.values.shape[1]] if group.last_dims is None else group.last_dims.tolist()


def _check_gradient(gradient: GroupedTensor, preactivation: GroupedTensor, widths: list[int]) -> None:
    """`widths` are those of the activation's output."""
    if _widths(gradient) != widths:
        raise ValueError(f"The gradient must be as wide as the activation's output, {widths}, not {_widths(gradient)}.")
    if gradient.values.device != preactivation.values.device:
        raise ValueError(
            f"The gradient is on {gradient.values.device}, but preactivation on {preactivation.values.device}."
        )
    ours, theirs = gradient.first_dims, preactivation.first_dims
    same_rows = gradient.last_dims is not None or len(gradient.values) == len(preactivation.values)
    if not same_rows or (ours is not theirs and ours.tolist() != theirs.tolist()):
        raise ValueError(
            f"The gradient and preactivation must have the same rows and first_dims, not {ours} and {theirs}."
        )


def _preset_wide_scales(copy: Operand | None, columnwise: bool) -> None:
    """No program visits a member without elements, so its scales are those of zeros from the start."""
    if copy is not None and copy.scales is not None and copy.format is not None:
        if copy.tensor_scales is not None:
            copy.tensor_scales.fill_(1.0)
        elif copy.format.per_tensor or (copy.format.per_row and columnwise):
            copy.scales.fill_(1.0)


@eager
def grouped_quantize(
    group: GroupedTensor,
    format: str | Format = "blockwise",
    *,
    rowwise: bool = True,
    columnwise: bool | str | Format = False,
    dbias: bool = False,
    activation: str | Activation | None = None,
    preactivation: GroupedTensor | None = None,
) -> GroupedQuantization:
    """Write the copies asked for, and the column sums, in one pass. `columnwise` may name a format of its own.

    With `activation`, they are those of `activation(group)`. With `preactivation` too, `group` is the gradient of
    `activation(preactivation)`, and they are those of `preactivation`'s gradient.
    """
    format = get_format(format)
    by_column = (format if columnwise else None) if isinstance(columnwise, bool) else get_format(columnwise)
    if dbias and group.last_dims is not None:
        raise ValueError(f"dbias needs members of one width, but their last_dims are {group.last_dims.tolist()}.")
    if preactivation is not None and activation is None:
        raise ValueError("preactivation needs the activation that was applied to it.")
    activation = None if activation is None else get_activation(activation)
    source, source_parts = preactivation or group, activation.parts if activation else 1
    if any(width % source_parts for width in _widths(source)):
        raise ValueError(f"A gated activation needs an even number of columns, not {_widths(source)}.")
    widths = [width // source_parts for width in _widths(source)]
    if preactivation is not None:
        _check_gradient(group, preactivation, widths)

    values, parts = group.values.detach().contiguous(), source_parts if preactivation else 1
    *rows, length = source.values.shape
    shape, passes = torch.Size((*rows, length // source_parts * parts)), select_quantizer(values.device).passes
    groups: Schedule | Ragged
    with torch.cuda.device_of(values):
        if group.last_dims is None:
            groups, last_dims = passes.make_schedule(upload(group.first_dims, values.device), len(values)), None
        else:
            groups = Ragged(tuple(group.first_dims.tolist()), tuple(widths))
            last_dims = source.last_dims if parts == source_parts else group.last_dims // source_parts
        copies = Copies.allocate(values, shape, groups, format if rowwise else None, by_column, dbias, parts)
        if not group.first_dims.is_cpu or 0 in (*group.first_dims.tolist(), *widths):
            _preset_wide_scales(copies.rowwise, False)
            _preset_wide_scales(copies.columnwise, True)
        if preactivation is not None:
            h = preactivation.values.detach().contiguous()
            passes.activate_backward(values, h, None, activation, groups, copies, Copies(), None)
        elif activation is not None:
            passes.activate(values, None, activation, groups, copies)
        else:
            passes.quantize(values, groups, copies)
        sums = None
        if dbias:
            sums = values.new_empty((group.num_tensors, shape[1]), dtype=torch.float32)
            passes.sum_tiles(copies.column_sums, groups, sums, False)

    def wrap(copy: Operand | None, columnwise: bool) -> QuantizedGroupedTensor | None:
        if copy is None:
            return None
        codes, scales, format, tensor_scales = copy
        assert scales is not None and format is not None
        described = group.first_dims, shape, source.values.dtype, groups, columnwise, last_dims, tensor_scales, parts
        return QuantizedGroupedTensor(codes, scales, format, *described)

    return GroupedQuantization(wrap(copies.rowwise, False), wrap(copies.columnwise, True), sums)
