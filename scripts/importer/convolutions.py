"""Convolutions, plain and transposed."""

from collections.abc import Sequence
from math import prod

import torch

from importer.arithmetic import add
from importer.layout import (
    arranged,
    channels_first,
    flow_of,
    is_batch_first,
    move,
    reshape,
    squeeze,
    unsqueeze,
    within_samples,
)
from importer.products import contract, own
from importer.registry import Call, given, maps, per_axis
from importer.slices import pad, pick, windows
from importer.values import Draft, Flow, Operand, Stored

DEFAULTS: dict[str, object] = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
DEFAULTS |= {"padding_mode": "zeros", "bias": True}
Sizes = list[int]


def _with_bias(flow: Flow, bias: Operand | None) -> Flow:
    return flow if bias is None else add(flow, reshape(flow_of(bias), [flow.shape[1], *[1] * (flow.rank - 2)]))


def _layer(kind: str, flow: Flow, weight: Stored, bias: Operand | None, sample: Sequence[int], **keys: object) -> Flow:
    offsets = own(bias)
    keys = given(DEFAULTS, channels=sample[0], kernel=list(weight.shape[2:]), **keys, bias=offsets is not None)
    layer = Draft(kind, [flow.layer], tuple(sample), keys, [weight, offsets] if offsets else [weight])
    return _with_bias(flow.on(layer), None if offsets else bias)


def _dense(flow: Flow) -> Flow:
    return arranged(flow, [[dim] for dim in range(1, flow.rank)])


def _unpadded(flow: Flow) -> tuple[Flow, Sizes, object] | None:
    """Takes back the pad layer through which torch.nn gives a convolution its padding mode."""
    layer, count = flow.layer, flow.rank - 2
    sides = layer.keys.get("sides")
    if not isinstance(sides, list) or "padding_mode" not in layer.keys or len(sides) > 2 * count:
        return None
    if sides[::2] != sides[1::2] or min(sides) < 0:
        return None
    return flow.on(layer.inputs[0]), [0] * (count - len(sides) // 2) + sides[::-2], layer.keys["padding_mode"]


def _patches(flow: Flow, kernel: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes) -> Flow:
    """[batch, channels, *places, *kernel]"""
    flow = pad(flow, [side for width in reversed(padding) for side in (width, width)])
    for dim, window in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        flow = windows(flow, dim, *window)
    return flow


def _as_product(patches: Flow, weight: Flow, groups: int) -> Flow:
    """For what the layer cannot take: a computed weight, or a batch that is merged with another dim."""
    count = weight.rank - 2
    rows, channels, places = patches.shape[0], weight.shape[0], patches.shape[2 : 2 + count]
    taps = prod(weight.shape[1:])
    patches = reshape(patches, [rows, groups, weight.shape[1], *patches.shape[2:]])
    patches = reshape(move(patches, 2, 2 + count), [rows, groups, 1, prod(places), taps])
    product = contract(reshape(weight, [1, groups, channels // groups, 1, taps]), patches, [4])
    product.layer.note = "is a convolution done as a matrix product of patches, which is slower and takes more memory"
    return reshape(product, [rows, channels, *places])


def _spread(flow: Flow, dim: int, step: int, before: int, after: int) -> Flow:
    """Puts the places of a dim `step` apart, with zeros between them and around them."""
    flow = move(flow, dim, -1)
    flow = reshape(pad(unsqueeze(flow, -1), [0, step - 1]), [*flow.shape[:-1], flow.shape[-1] * step])
    return move(pad(flow, [before, after - step + 1]), -1, dim)


@maps("conv1d conv2d conv3d")
def _convolve(
    call: Call,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Flow:
    flow, kernel = flow_of(x), weight.shape[2:]
    count = len(kernel)
    if lone := flow.rank == count + 1:
        flow = unsqueeze(flow, 0)
    within_samples(flow, range(1, flow.rank))
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    if isinstance(padding, str):
        totals = [(padding == "same") * gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True)]
        flow = pad(flow, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    padding = per_axis(padding, count)
    matrix = own(weight)
    if matrix is None or not is_batch_first(flow):
        result = _with_bias(
            _as_product(_patches(flow, kernel, stride, padding, dilation), flow_of(weight), groups), bias
        )
    elif (*kernel, *stride, *padding) == (1, 1, 0):
        flow = channels_first(flow)
        result = _layer("conv1d", flow, matrix, bias, flow.layer.resized({1: matrix.shape[0]}), groups=groups)
    else:
        flow = _dense(flow)
        flow, padding, mode = (None if any(padding) else _unpadded(flow)) or (flow, padding, "zeros")
        keys = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "padding_mode": mode}
        result = _layer(f"conv{count}d", flow, matrix, bias, call.shape[-1 - count :], **keys)
    return squeeze(result, [0]) if lone else result


@maps("conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve_transposed(
    call: Call,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Flow:
    flow, count = flow_of(x), len(weight.shape) - 2
    if lone := flow.rank == count + 1:
        flow = unsqueeze(flow, 0)
    within_samples(flow, range(1, flow.rank))
    stride, padding, extras, dilation = (
        per_axis(sizes, count) for sizes in (stride, padding, output_padding, dilation)
    )
    matrix, sample = own(weight), call.shape[-1 - count :]
    if matrix and is_batch_first(flow) and all(extra < step for extra, step in zip(extras, stride, strict=True)):
        keys = {"stride": stride, "padding": padding, "output_padding": extras, "dilation": dilation}
        result = _layer(f"conv_transpose{count}d", _dense(flow), matrix, bias, sample, **keys, groups=groups)
    else:
        kernel, (inputs, outputs, *taps) = flow_of(weight), weight.shape
        for dim, size, step, width, extra, gap in zip(
            range(2, flow.rank), taps, stride, padding, extras, dilation, strict=True
        ):
            reach = gap * (size - 1) - width
            flow = _spread(flow, dim, step, reach, reach + extra)
            kernel = pick(kernel, dim, torch.arange(size).flip(0))
        kernel = move(reshape(kernel, [groups, inputs // groups, outputs, *taps]), 2, 1)
        kernel = reshape(kernel, [groups * outputs, inputs // groups, *taps])
        result = _with_bias(_as_product(_patches(flow, taps, [1] * count, [], dilation), kernel, groups), bias)
    return squeeze(result, [0]) if lone else result


@maps("convolution")
def _either(
    call: Call,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Flow:
    if transposed:
        return _convolve_transposed(call, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, x, weight, bias, stride, padding, dilation, groups)


@maps("im2col")
def _unfold(call: Call, x: Operand, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Flow:
    flow = flow_of(x) if len(x.shape) == 4 else unsqueeze(flow_of(x), 0)
    patches = _patches(flow, per_axis(kernel, 2), per_axis(stride, 2), per_axis(padding, 2), per_axis(dilation, 2))
    return reshape(move(move(patches, 4, 2), 5, 3), call.shape)
