"""Sums, products and powers of elements, with broadcasting."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from importer.errors import UnmappedError
from importer.layout import (
    HUGE,
    arranged,
    expand,
    flow_of,
    leader,
    per_sample,
    shared_dims,
    viewed,
    with_rank,
    without_repeats,
)
from importer.registry import Call, given, maps
from importer.values import Draft, Flow, Operand, Stored

Term = Operand | float


def unary(flow: Flow, kind: str, **keys: object) -> Flow:
    return Flow(Draft(kind, [flow.layer], flow.layer.shape, keys), flow.axes)


def affine(flow: Flow, factor: float = 1, offset: float = 0) -> Flow:
    # An inner offset stays, since (x - 1e6) * c would lose digits as x * c - 1e6 * c.
    if flow.layer.type == "affine" and "offset" not in flow.layer.keys:
        inner = flow.layer.keys["factor"]
        assert isinstance(inner, float)
        flow, factor = Flow(flow.layer.inputs[0], flow.axes), factor * inner
    factor = 1 if math.isclose(factor, 1, rel_tol=1e-12) else factor
    keys = given({"factor": 1, "offset": 0}, factor=finite(factor), offset=finite(offset))
    return unary(flow, "affine", **keys) if keys else flow


def finite(number: float) -> float:
    if math.isnan(number):
        raise UnmappedError("one of its arguments is not a number")
    return max(-HUGE, min(HUGE, float(number)))


def power(flow: Flow, exponent: float) -> Flow:
    return flow if exponent == 1 else unary(flow, "power", exponent=float(exponent))


def clamp(flow: Flow, low: float | None = None, high: float | None = None) -> Flow:
    bounds = {"min": low, "max": high}
    return unary(flow, "clamp", **{key: finite(bound) for key, bound in bounds.items() if bound is not None})


def number(term: Term) -> float | None:
    """The term's value, if it is a number or a folded tensor that is filled with one."""
    if isinstance(term, Tensor) and not term.is_complex():
        return float(term.flatten()[0]) if (term == term.flatten()[0]).all() else None
    if isinstance(term, complex):
        raise UnmappedError("complex numbers are supported only inside a spectral convolution")
    return float(term) if isinstance(term, int | float) else None


def as_flow(term: Term) -> Flow:
    return flow_of(torch.tensor(term) if isinstance(term, int | float) else term)


def _combine(kind: str, first: Flow, second: Flow) -> Flow:
    flows = [with_rank(flow, max(first.rank, second.rank)) for flow in (first, second)]
    if flows[0].axes == flows[1].axes and first.layer.shape == second.layer.shape:
        return Flow(Draft(kind, [first.layer, second.layer], first.layer.shape), flows[0].axes)
    lead = leader(flows)
    flows, _, restore = per_sample(flows)
    shape = torch.broadcast_shapes(*(flow.shape for flow in flows))
    dims, layers = shared_dims(flows, lead), []
    for index, flow in enumerate(flows):
        flow, own = without_repeats(flow, dims), list(dims)
        while index != lead and len(own) > len(flow.layer.shape) and flow.shape[own[0]] == 1:
            own.pop(0)
        layers.append(arranged(flow, [[dim] for dim in own]).layer)
    layer = Draft(kind, layers, tuple(torch.broadcast_shapes(*(layer.shape for layer in layers))))
    return restore(viewed(layer, dims, shape))


def _apply(kind: str, key: str, first: Term, second: Term) -> Flow:
    for one, other in ((first, second), (second, first)):
        if (value := number(other)) is not None:
            result = affine(as_flow(one), **{key: value})
            return expand(result, torch.broadcast_shapes(result.shape, getattr(other, "shape", ())))
    return _combine(kind, as_flow(first), as_flow(second))


def add(first: Term, second: Term) -> Flow:
    return _as_bias(first, second) or _as_bias(second, first) or _apply("add", "offset", first, second)


def _as_bias(x: Term, bias: Term) -> Flow | None:
    if not (isinstance(x, Flow) and isinstance(bias, Stored) and bias.parameter and bias.one_role):
        return None
    layer, rank = x.layer, len(x.layer.shape)
    in_order = x.rank == rank + 1 and all(x.whole_axis(dim) == dim for dim in range(1, x.rank))
    if layer.type != "spectral_conv" or len(layer.tensors) > 1 or not in_order:
        return None
    if bias.shape != (layer.shape[0], *[1] * (rank - 1)):
        return None
    keys = {key: value for key, value in layer.keys.items() if key != "bias"}
    return x.on(replace(layer, keys=keys, tensors=[*layer.tensors, bias]))


def multiply(first: Term, second: Term) -> Flow:
    return _apply("multiply", "factor", first, second)


def scaled(term: Term, factor: float) -> Term:
    if factor == 1:
        return term
    return affine(flow_of(term), factor) if isinstance(term, Flow | Stored) else term * factor


def subtract(first: Term, second: Term) -> Flow:
    return add(first, scaled(second, -1))


def divide(first: Term, second: Term) -> Flow:
    if isinstance(second, Flow | Stored):
        return multiply(first, power(flow_of(second), -1))
    return multiply(first, 1 / torch.as_tensor(second, dtype=torch.float64))


@maps("add")
def _add(call: Call, x: Term, y: Term, alpha: float) -> Flow:
    return add(x, scaled(y, alpha))


@maps("sub subtract")
def _subtract(call: Call, x: Term, y: Term, alpha: float) -> Flow:
    return add(x, scaled(y, -alpha))


@maps("rsub")
def _subtract_from(call: Call, x: Term, y: Term, alpha: float) -> Flow:
    return add(scaled(x, -alpha), y)


@maps("mul multiply")
def _multiply(call: Call, x: Term, y: Term) -> Flow:
    return multiply(x, y)


@maps("div divide true_divide")
def _divide(call: Call, x: Term, y: Term, rounding: str | None = None) -> Flow:
    if rounding is not None:
        raise UnmappedError(f"no layer rounds, as rounding_mode={rounding!r} asks")
    return divide(x, y)


@maps("addcmul")
def _add_product(call: Call, x: Term, y: Term, z: Term, value: float) -> Flow:
    return add(x, affine(multiply(y, z), value))


@maps("addcdiv")
def _add_quotient(call: Call, x: Term, y: Term, z: Term, value: float) -> Flow:
    return add(x, affine(divide(y, z), value))


@maps("lerp")
def _interpolate(call: Call, start: Term, end: Term, weight: Term) -> Flow:
    return add(start, multiply(subtract(end, start), weight))


@maps("pow")
def _power(call: Call, base: Term, exponent: Term) -> Flow:
    if (value := number(exponent)) is not None:
        return expand(power(as_flow(base), value), call.shape)
    if isinstance(base, Flow | Stored):
        return unary(multiply(unary(flow_of(base), "log"), exponent), "exp")
    return unary(multiply(exponent, torch.as_tensor(base, dtype=torch.float64).log()), "exp")


@maps("maximum max.other minimum min.other")
def _extreme(call: Call, x: Term, y: Term) -> Flow:
    """The mean, plus or minus half the distance, shares the gradient of a tie as PyTorch does."""
    sign = 1 if call.name.startswith("max") else -1
    return affine(add(add(x, y), affine(unary(subtract(x, y), "abs"), sign)), 0.5)


@maps("clamp clip clamp_min hardtanh")
def _clamp(call: Call, x: Term, low: Term | None, high: Term | None = None) -> Flow:
    flow, numbers = as_flow(x), [None if bound is None else number(bound) for bound in (low, high)]
    if low is not None and numbers[0] is None:
        flow = add(flow, unary(subtract(low, flow), "relu"))
    if numbers != [None, None]:
        flow = clamp(flow, *numbers)
    if high is not None and numbers[1] is None:
        flow = subtract(flow, unary(subtract(flow, high), "relu"))
    return expand(flow, call.shape)


@maps("clamp_max")
def _clamp_above(call: Call, x: Term, high: Term) -> Flow:
    return _clamp(call, x, None, high)


def known(value: object, what: str) -> Tensor:
    if isinstance(value, Stored) and not value.parameter:
        return value.tensor
    if not isinstance(value, Tensor):
        raise UnmappedError(f"its {what} must not depend on the input or on a parameter")
    return value
