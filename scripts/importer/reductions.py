"""Ops along dims of a sample: means, extremes, norms and softmax."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod

import torch

from importer.arithmetic import add, affine, clamp, divide, multiply, power, subtract, unary
from importer.errors import UnmappedError
from importer.layout import arranged, expand, flow_of, isolated, squeeze, within_samples
from importer.registry import Call, given, maps
from importer.values import BATCH, Draft, Flow, Operand, Unusable

Dims = int | Sequence[int] | None


def _listed(x: Operand, dims: Dims) -> list[int]:
    return [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))


def reduce(flow: Flow, kind: str, dims: Sequence[int], keepdim: bool, sized: bool = False) -> Flow:
    flow, axes = isolated(flow, dims)
    source = flow.layer
    keys: dict[str, object] = {"dims": sorted(axes)}
    holds = axes if sized else ()
    if keepdim:
        return flow.on(
            Draft(kind, [source], source.resized(dict.fromkeys(axes, 1)), keys | {"keepdim": True}, holds=holds)
        )
    left = [axis for axis in range(1, len(source.shape) + 1) if axis not in axes]
    layer = Draft(kind, [source], tuple(map(source.size, left)) or (1,), keys, holds=holds)
    renumbered = (
        tuple(replace(run, axis=left.index(run.axis) + 1) if run.axis > BATCH else run for run in runs)
        for runs in squeeze(flow, dims).axes
    )
    return Flow(layer, tuple(renumbered))


def largest(flow: Flow, dims: Sequence[int], keepdim: bool) -> Flow:
    dims = sorted(within_samples(flow, dims))
    others = [dim for dim in range(flow.rank) if dim not in dims and flow.stores(dim)]
    if len(others) > 1 and len(others) + len(dims) <= 4:  # Merging the other dims would fix the grid.
        flow = arranged(flow, [[dim] for dim in others + dims])
        source, axes = flow.layer, range(len(others) + 1, len(others) + len(dims) + 1)
        kernel = [1] * (len(others) - 1) + list(map(source.size, axes))
        layer = Draft("max_pool", [source], source.resized(dict.fromkeys(axes, 1)), {"kernel": kernel}, holds=axes)
    else:
        flow = arranged(flow, [others, *([[dim] for dim in dims] if len(dims) <= 3 else [dims])])
        shape = (flow.layer.shape[0], *[1] * (len(flow.layer.shape) - 1))
        layer = Draft("adaptive_max_pool", [flow.layer], shape, {"size": 1})
    flow = flow.on(layer)
    for dim in dims:
        flow = flow.with_axis(dim, ())
    return flow if keepdim else squeeze(flow, dims)


def softmax(flow: Flow, dim: int) -> Flow:
    flow, (axis,) = isolated(flow, [dim])
    return unary(flow, "softmax", **given({"dim": len(flow.layer.shape)}, dim=axis))


@maps("mean.dim sum.dim_IntList")
def _reduce(call: Call, x: Operand, dims: Dims, keepdim: bool, dtype: object) -> Flow:
    # A module may go on to divide a sum by the number of its terms.
    return reduce(flow_of(x), call.name, _listed(x, dims), keepdim, sized=call.name == "sum")


@maps("mean.default sum.default")
def _reduce_all(call: Call, x: Operand, dtype: object) -> Flow:
    return _reduce(call, x, None, False, dtype)


@maps("amax amin max.default min.default")
def _extreme(call: Call, x: Operand, dims: Dims = None, keepdim: bool = False) -> Flow:
    sign = 1 if call.name.endswith("max") else -1
    return affine(largest(affine(flow_of(x), sign), _listed(x, dims), keepdim), sign)


@maps("max.dim min.dim")
def _extreme_and_place(call: Call, x: Operand, dim: int, keepdim: bool) -> list[object]:
    return [_extreme(call, x, dim, keepdim), Unusable(f"no layer gives the indices of {call.name}")]


@maps("var.correction std.correction var_mean.correction std_mean.correction")
def _spread(call: Call, x: Operand, dims: Dims, correction: float | None, keepdim: bool) -> Flow | list[Flow]:
    flow, dims = flow_of(x), _listed(x, dims)
    mean = reduce(flow, "mean", dims, True)
    squares = power(subtract(flow, mean), 2)
    if correction == 0:
        spread = reduce(squares, "mean", dims, keepdim)
    else:
        count = prod(flow.shape[dim] for dim in dims) - (1 if correction is None else correction)
        spread = divide(reduce(squares, "sum", dims, keepdim, sized=True), count)
    if call.name.startswith("std"):
        spread = _root(spread, 2)
    return [spread, mean if keepdim else squeeze(mean, dims)] if call.name.endswith("mean") else spread


@maps("var.dim std.dim var_mean.dim std_mean.dim")
def _spread_unbiased(call: Call, x: Operand, dims: Dims, unbiased: bool, keepdim: bool) -> Flow | list[Flow]:
    return _spread(call, x, dims, int(unbiased), keepdim)


def _root(flow: Flow, order: float) -> Flow:
    """The floor gives a norm of 0 the gradient 0, as PyTorch does."""
    return flow if order == 1 else power(clamp(flow, 1e-30), 1 / order)


@maps("linalg_vector_norm norm.ScalarOpt_dim")
def vector_norm(call: Call, x: Operand, order: float | None, dims: Dims, keepdim: bool, dtype: object = None) -> Flow:
    order = 2 if order is None else order
    if order < 1:
        raise UnmappedError(f"a norm of order {order} is not supported")
    sizes = flow_of(x) if order == 2 else unary(flow_of(x), "abs")
    if order == inf:
        return largest(sizes, _listed(x, dims), keepdim)
    return _root(reduce(power(sizes, order), "sum", _listed(x, dims), keepdim), order)


@maps("linalg_norm.default")
def _norm(call: Call, x: Operand, order: float | None, dims: Dims, keepdim: bool, dtype: object) -> Flow:
    if order is not None and len(_listed(x, dims)) > 1:
        raise UnmappedError("no layer gives a matrix norm")
    return vector_norm(call, x, order, dims, keepdim)


@maps("cosine_similarity")
def _cosine(call: Call, x: Operand, y: Operand, dim: int, epsilon: float) -> Flow:
    both = [expand(flow_of(side), torch.broadcast_shapes(x.shape, y.shape)) for side in (x, y)]
    units = [divide(side, clamp(vector_norm(call, side, 2, dim, True), epsilon)) for side in both]
    return reduce(multiply(*units), "sum", [dim], False)


@maps("_weight_norm")
def _weight_norm(call: Call, direction: Operand, length: Operand, dim: int) -> Flow:
    others = [other for other in range(len(direction.shape)) if other != dim]
    return multiply(direction, divide(length, vector_norm(call, direction, 2, others, True)))


@maps("softmax.int _softmax _safe_softmax")
def _softmax(call: Call, x: Operand, dim: int, dtype: object) -> Flow:
    return softmax(flow_of(x), dim)


@maps("logsumexp")
def _log_sum_exp(call: Call, x: Operand, dims: Dims, keepdim: bool) -> Flow:
    flow, dims = flow_of(x), _listed(x, dims)
    peak = largest(flow, dims, True)
    result = add(unary(reduce(unary(subtract(flow, peak), "exp"), "sum", dims, True), "log"), peak)
    return result if keepdim else squeeze(result, dims)


@maps("log_softmax.int _log_softmax")
def _log_softmax(call: Call, x: Operand, dim: int, dtype: object) -> Flow:
    return subtract(x, _log_sum_exp(call, x, dim, True))
