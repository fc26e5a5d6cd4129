"""Functions of one element, as a layer or as a few."""

import math
from collections.abc import Callable

from importer.arithmetic import add, affine, clamp, divide, multiply, power, subtract, unary
from importer.errors import UnmappedError
from importer.layout import flow_of, reshape
from importer.registry import Call, given, maps
from importer.values import Flow, Operand

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _exp(x: Flow, factor: float) -> Flow:
    return unary(affine(x, factor), "exp")


def _hard_sigmoid(x: Flow) -> Flow:
    return clamp(affine(x, 1 / 6, 0.5), 0, 1)


COMPOSED: dict[str, Callable[[Flow], Flow]] = {
    "neg": lambda x: affine(x, -1),
    "square": lambda x: power(x, 2),
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "reciprocal": lambda x: power(x, -1),
    "relu6": lambda x: clamp(x, 0, 6),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: multiply(x, _hard_sigmoid(x)),
    "mish": lambda x: multiply(x, unary(unary(x, "softplus"), "tanh")),
    "selu": lambda x: affine(unary(x, "elu", alpha=SELU_ALPHA), SELU_SCALE),
    "log_sigmoid": lambda x: affine(unary(affine(x, -1), "softplus"), -1),
    "log1p": lambda x: unary(affine(x, offset=1), "log"),
    "log2": lambda x: affine(unary(x, "log"), 1 / math.log(2)),
    "log10": lambda x: affine(unary(x, "log"), 1 / math.log(10)),
    "exp2": lambda x: _exp(x, math.log(2)),
    "expm1": lambda x: affine(unary(x, "exp"), offset=-1),
    "sinh": lambda x: affine(subtract(_exp(x, 1), _exp(x, -1)), 0.5),
    "cosh": lambda x: affine(add(_exp(x, 1), _exp(x, -1)), 0.5),
    "tan": lambda x: divide(unary(x, "sin"), unary(x, "cos")),
}


@maps("exp log abs sin cos relu silu tanh sigmoid")
def _same_name(call: Call, x: Operand) -> Flow:
    return unary(flow_of(x), call.name)


@maps(" ".join(COMPOSED))
def _composed(call: Call, x: Operand) -> Flow:
    return COMPOSED[call.name](flow_of(x))


@maps("gelu")
def _gelu(call: Call, x: Operand, approximate: str) -> Flow:
    return unary(flow_of(x), "gelu_tanh" if approximate == "tanh" else "gelu")


@maps("leaky_relu")
def _leaky_relu(call: Call, x: Operand, slope: float) -> Flow:
    return unary(flow_of(x), "leaky_relu", **given({"negative_slope": 0.01}, negative_slope=float(slope)))


@maps("elu")
def _elu(call: Call, x: Operand, alpha: float, scale: float, input_scale: float) -> Flow:
    if input_scale <= 0:
        raise UnmappedError("the scale of its input is not positive")
    keys = given({"alpha": 1}, alpha=float(alpha * input_scale))
    return affine(unary(affine(flow_of(x), input_scale), "elu", **keys), scale / input_scale)


@maps("celu")
def _celu(call: Call, x: Operand, alpha: float) -> Flow:
    return _elu(call, x, alpha, 1, 1 / alpha)


@maps("softplus")
def _softplus(call: Call, x: Operand, beta: float, threshold: float) -> Flow:
    if threshold < 20:  # From there on, the two branches are the same in fp32.
        raise UnmappedError(f"its threshold is {threshold}, and the layer's is 20")
    return unary(flow_of(x), "softplus", **given({"beta": 1}, beta=float(beta)))


@maps("prelu")
def _prelu(call: Call, x: Operand, weight: Operand) -> Flow:
    flow, slopes = flow_of(x), flow_of(weight)
    slopes = reshape(slopes, [math.prod(slopes.shape), *[1] * (flow.rank - 2)])
    return add(unary(flow, "relu"), multiply(clamp(flow, high=0), slopes))
