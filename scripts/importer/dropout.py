"""Dropout, and the random masks of which stochastic depth and Dropout2d are made."""

import math
from dataclasses import dataclass, replace

from importer.arithmetic import Term, affine, number, unary
from importer.errors import UnmappedError
from importer.layout import arranged, expand, flow_of, sample_runs, written_out
from importer.registry import Call, given, maps
from importer.values import Flow, Operand, Unusable, size_of

ONLY_MASKS = "random numbers are supported only as the mask of a dropout"
SHARED_MASK = "all samples would share its mask, and the layer draws one for each"


@dataclass(frozen=True)
class Uniform:
    """Random numbers from `low` to `low` + 1."""

    shape: tuple[int, ...]
    low: float = 0


@dataclass(frozen=True)
class Mask:
    """Each element is `scale` with the probability `keep`, and otherwise 0."""

    shape: tuple[int, ...]
    keep: float
    scale: float = 1


def dropout(flow: Flow, rate: float, varying: list[int] | None = None) -> Flow:
    """`varying` lists the dims along which the mask changes, if not all."""
    if rate == 0:
        return flow
    if rate >= 1:
        raise UnmappedError("it drops everything")
    dims = [dim for dim in range(flow.rank) if sample_runs(flow, dim)]
    keys = given({"rate": 0.5}, rate=round(rate, 12))
    if varying is None:
        return unary(written_out(flow), "dropout", **keys)
    first = [dim for dim in dims if dim in varying and size_of(sample_runs(flow, dim)) > 1]
    if first:
        flow = arranged(flow, [[dim] for dim in first + [dim for dim in dims if dim not in first]])
    return unary(flow, "dropout", **keys, mask_axes=len(first))


@maps("dropout")
def _dropout(call: Call, x: Operand, rate: float, training: bool | None) -> Operand:
    if training is False or rate == 0:
        return x
    flow = flow_of(x)
    if flow.batch_dim is None and call.batch > 1:
        raise UnmappedError(SHARED_MASK)
    return dropout(flow, rate)


@maps("native_dropout")
def _dropout_and_mask(call: Call, x: Operand, rate: float, training: bool | None) -> list[object]:
    return [_dropout(call, x, rate, training), Unusable("no layer gives dropout's mask")]


def _unshared(call: Call) -> None:
    if call.readers > 1:
        raise UnmappedError("its random numbers are used more than once, and each dropout layer draws its own")


@maps("bernoulli.p")
def _mask(call: Call, like: object, keep: float, generator: object) -> Mask:
    _unshared(call)
    return Mask(call.shape, keep)


@maps("bernoulli.default")
def _mask_from_chances(call: Call, chances: Term, generator: object) -> Mask:
    if (keep := number(chances)) is None:
        raise UnmappedError("its probabilities must all be one constant")
    return _mask(call, chances, keep, generator)


@maps("rand rand_like")
def _uniform(call: Call, *shape_and_placement: object) -> Uniform:
    _unshared(call)
    return Uniform(call.shape)


def _constant(term: Term) -> float:
    if (value := number(term)) is None:
        raise UnmappedError(ONLY_MASKS)
    return value


@maps("add", of=Uniform)
def _shift(call: Call, x: Uniform | Term, y: Uniform | Term, alpha: float) -> Uniform:
    _unshared(call)
    if isinstance(x, Uniform) and not isinstance(y, Uniform):
        return replace(x, low=x.low + alpha * _constant(y))
    raise UnmappedError(ONLY_MASKS)


@maps("floor", of=Uniform)
def _floor(call: Call, x: Uniform) -> Mask:
    if not 0 < x.low <= 1:
        raise UnmappedError(ONLY_MASKS)
    return _mask(call, x, x.low, None)


@maps("lt.Scalar le.Scalar gt.Scalar ge.Scalar", of=Uniform)
def _threshold(call: Call, x: Uniform, bound: float) -> Mask:
    below = min(1, max(0, bound - x.low))
    return _mask(call, x, below if call.name.startswith("l") else 1 - below, None)


@maps("_to_copy clone alias", of=Mask)
def _same(call: Call, mask: Mask, *placement: object) -> Mask:
    _unshared(call)
    return mask


@maps("div.Tensor div.Scalar", of=Mask)
def _divide(call: Call, mask: Mask | Term, divisor: Term) -> Mask:
    _unshared(call)
    scale = _constant(divisor)
    assert isinstance(mask, Mask)
    return replace(mask, scale=mask.scale / scale)


@maps("mul", of=Mask)
def _apply(call: Call, x: Mask | Term, y: Mask | Term) -> Flow | Mask:
    mask, other = (x, y) if isinstance(x, Mask) else (y, x)
    assert isinstance(mask, Mask)
    if isinstance(other, Mask):
        raise UnmappedError("it multiplies two random masks")
    if isinstance(other, int | float):
        _unshared(call)
        return replace(mask, scale=mask.scale * other)
    flow = expand(flow_of(other), call.shape)
    varying = [dim for dim, size in enumerate(mask.shape, flow.rank - len(mask.shape)) if size > 1]
    if call.batch > 1 and flow.batch_dim not in varying:
        raise UnmappedError(SHARED_MASK)
    flow = affine(flow, mask.scale * mask.keep)
    result = dropout(flow, 1 - mask.keep, varying)
    if flow.layer.type == "affine" and not math.isclose(mask.scale * mask.keep, 1):
        result.layer.note = "has a mask that the module does not rescale at once; evaluation uses the mask's mean"
    return result
