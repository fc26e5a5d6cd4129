"""Comparisons, whose results are the numbers 0 and 1, and the ops that choose by them."""

import torch

from importer.arithmetic import Term, add, affine, as_flow, known, multiply, subtract, unary
from importer.layout import HUGE, flow_of
from importer.registry import Call, maps
from importer.values import Flow, Operand, Stored


def _not_positive(flow: Flow) -> Flow:
    """A ramp too steep to land on. relu has the gradient 0 at its kink, so no gradient passes, even at 0."""
    return unary(affine(unary(affine(flow, HUGE), "relu"), -1, 1), "relu")


def _negated(flow: Flow) -> Flow:
    return affine(flow, -1, 1)


@maps("gt lt ge le")
def _compare(call: Call, x: Term, y: Term) -> Flow:
    fails = _not_positive(subtract(x, y) if call.name in ("gt", "le") else subtract(y, x))
    return fails if call.name.endswith("e") else _negated(fails)


@maps("sign sgn")
def _sign(call: Call, x: Operand) -> Flow:
    return subtract(_not_positive(affine(flow_of(x), -1)), _not_positive(flow_of(x)))


@maps("bitwise_not")
def _not(call: Call, x: Operand) -> Flow:
    return _negated(flow_of(x))


@maps("bitwise_and __and__")
def _and(call: Call, x: Term, y: Term) -> Flow:
    return multiply(x, y)


@maps("bitwise_or __or__")
def _or(call: Call, x: Term, y: Term) -> Flow:
    return _negated(multiply(_negated(as_flow(x)), _negated(as_flow(y))))


@maps("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def _where(call: Call, condition: Operand, x: Term, y: Term) -> Flow:
    if isinstance(condition, Flow):
        return add(multiply(condition, x), multiply(_negated(condition), y))
    mask = known(condition, "condition")

    def part(term: Term, chosen: torch.Tensor) -> Term:
        return multiply(term, chosen.float()) if isinstance(term, Flow | Stored) else torch.where(chosen, term, 0.0)

    return add(part(x, mask), part(y, ~mask))


@maps("masked_fill")
def _fill(call: Call, x: Term, mask: Operand, value: Term) -> Flow:
    return _where(call, mask, value, x)


@maps("tril triu")
def _triangle(call: Call, x: Operand, diagonal: int) -> Flow:
    return multiply(x, call.target(torch.ones(call.shape[-2:]), diagonal))


@maps("threshold")
def _threshold(call: Call, x: Operand, bound: float, value: float) -> Flow:
    return _where(call, _not_positive(subtract(x, bound)), value, x)
