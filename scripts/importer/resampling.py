"""Pooling and interpolation."""

import re
from math import prod

import torch

from importer.arithmetic import affine
from importer.errors import UnmappedError
from importer.layout import arranged, flow_of, within_samples
from importer.products import along, check_table
from importer.registry import Call, given, maps, per_axis
from importer.values import Draft, Flow, Operand, Unusable

DEFAULTS: dict[str, object] = {"padding": 0, "dilation": 1, "ceil_mode": False, "count_include_pad": True}
DEFAULTS |= {"mode": "nearest", "align_corners": False}
NO_INDICES = Unusable("no layer gives the indices of a pool's maxima")
Sizes = list[int]


def _in_all_dims(*names: str) -> str:
    return " ".join(name.format(count) for name in names for count in (1, 2, 3))


def _count(call: Call) -> int:
    return int(re.findall(r"(\d)d", call.name)[0])


def _resample(call: Call, x: Operand, kind: str, keys: dict[str, object], sized: bool) -> Flow:
    """All dims before the resampled ones count as channels."""
    flow, count = flow_of(x), _count(call)
    dims = within_samples(flow, range(-count, 0))
    leading = [dim for dim in range(dims[0]) if flow.stores(dim)]
    flow = arranged(flow, [leading, *([dim] for dim in dims)])
    shape = (flow.layer.shape[0], *call.shape[-count:])
    return flow.on(Draft(kind, [flow.layer], shape, keys, holds=range(2, count + 2) if sized else ()))


def _pool(call: Call, x: Operand, kind: str, kernel: Sizes, stride: Sizes, **keys: object) -> Flow:
    kernel = per_axis(kernel, _count(call))
    strides = {"stride": stride} if stride and per_axis(stride, len(kernel)) != kernel else {}
    spans_an_axis = any(size == width > 1 for size, width in zip(x.shape[-len(kernel) :], kernel, strict=True))
    sized = spans_an_axis and not call.module_class.startswith("torch.nn.")
    return _resample(call, x, kind, given(DEFAULTS, kernel=kernel, **strides, **keys), sized)


@maps(_in_all_dims("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    call: Call, x: Operand, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> object:
    flow = _pool(call, x, "max_pool", kernel, stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
    return [flow, NO_INDICES] if call.name.endswith("indices") else flow


@maps(_in_all_dims("avg_pool{}d"))
def _average_pool(
    call: Call,
    x: Operand,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Flow:
    if divisor and ceil_mode:
        raise UnmappedError("divisor_override is not supported together with ceil_mode")
    counted = count_padding or divisor is not None
    flow = _pool(call, x, "avg_pool", kernel, stride, padding=padding, ceil_mode=ceil_mode, count_include_pad=counted)
    return affine(flow, prod(per_axis(kernel, _count(call))) / divisor) if divisor else flow


@maps(_in_all_dims("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def _adaptive_pool(call: Call, x: Operand, size: Sizes) -> object:
    count, kind = _count(call), "adaptive_max_pool" if "max" in call.name else "adaptive_avg_pool"
    keeps_an_axis = any(old == new > 1 for old, new in zip(x.shape[-count:], call.shape[-count:], strict=True))
    sized = keeps_an_axis or (prod(call.shape[-count:]) > 1 and not call.module_class.startswith("torch.nn."))
    flow = _resample(call, x, kind, given({}, size=list(call.shape[-count:])), sized)
    return [flow, NO_INDICES] if "max" in call.name else flow


def _upsample(call: Call, x: Operand, size: Sizes | None, scales: list[float] | None, **keys: object) -> Flow:
    extent = {"size": size} if scales is None else {"scale": scales}
    return _resample(call, x, "upsample", given(DEFAULTS, **extent, **keys), sized=scales is None)


@maps(_in_all_dims("upsample_nearest{}d.vec", "_upsample_nearest_exact{}d.vec"))
def _nearest(call: Call, x: Operand, size: Sizes | None, scales: list[float] | None) -> Flow:
    return _upsample(call, x, size, scales, mode="nearest_exact" if "exact" in call.name else "nearest")


@maps("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def _linear(call: Call, x: Operand, size: Sizes | None, align_corners: bool, scales: list[float] | None) -> Flow:
    return _upsample(call, x, size, scales, mode="linear", align_corners=align_corners)


@maps("upsample_bicubic2d.vec _upsample_bicubic2d_aa.vec _upsample_bilinear2d_aa.vec")
def _by_tables(call: Call, x: Operand, size: Sizes | None, align_corners: bool, scales: list[float] | None) -> Flow:
    """These filters are linear and work on one axis at a time, so the op itself can give each axis's table."""
    flow = flow_of(x)
    for dim in (-2, -1):
        old, new = flow.shape[dim], call.shape[dim]
        check_table(old, max(old, new))
        units = torch.eye(old, dtype=torch.float64).reshape(old, 1, 1, old)
        table = call.target(units, size and [1, new], align_corners, scales and [1.0, scales[dim]])
        flow = along(flow, dim, table.reshape(old, new))
    return flow
