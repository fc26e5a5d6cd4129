"""Batch, group, instance, layer and RMS norms."""

from collections.abc import Sequence
from math import prod

import torch

from importer.arithmetic import add, affine, multiply, power, subtract, unary
from importer.errors import MixingError, UnmappedError
from importer.layout import channels_first, flow_of, is_batch_first, isolated, move, reshape, written_out
from importer.products import own
from importer.registry import Call, given, maps
from importer.values import Flow, Operand, Stored, Unusable

DEFAULTS: dict[str, object] = {"epsilon": 1e-5, "affine": True, "bias": True, "axes": 1, "momentum": 0.1}
DEFAULTS |= {"training": True}
NO_STATISTICS = Unusable("no layer gives a norm's statistics")


def _norm(flow: Flow, kind: str, tensors: Sequence[Stored], **keys: object) -> Flow:
    flow = unary(flow, kind, **given(DEFAULTS, **keys))
    flow.layer.tensors = list(tensors)
    return flow


def _pair(weight: Operand | None, bias: Operand | None) -> list[Stored]:
    """Both, if a layer can have them as its own."""
    gain, offsets = own(weight), own(bias)
    return [gain, offsets] if gain and offsets else []


def _per_channel(flow: Flow, values: Operand) -> Flow:
    return reshape(flow_of(values), [flow.shape[1], *[1] * (flow.rank - 2)])


def _scaled_channels(flow: Flow, weight: Operand | None, bias: Operand | None) -> Flow:
    flow = flow if weight is None else multiply(flow, _per_channel(flow, weight))
    return flow if bias is None else add(flow, _per_channel(flow, bias))


def _last_dims(x: Operand, kind: str, count: int, weight: Operand | None, bias: Operand | None, epsilon: float) -> Flow:
    flow, _ = isolated(flow_of(x), range(-count, 0), last=True)
    gain = own(weight)
    tensors = _pair(weight, bias) or ([gain] if gain else [])
    keys = {"bias": len(tensors) == 2} if gain and kind == "layer_norm" else {}
    flow = _norm(flow, kind, tensors, axes=count, affine=bool(tensors), **keys, epsilon=epsilon)
    flow = flow if weight is None or gain else multiply(flow, weight)
    return flow if bias is None or len(tensors) == 2 else add(flow, bias)


@maps("layer_norm")
def _layer_norm(
    call: Call, x: Operand, shape: list[int], weight: Operand | None, bias: Operand | None, epsilon: float, cudnn: bool
) -> Flow:
    return _last_dims(x, "layer_norm", len(shape), weight, bias, epsilon)


@maps("native_layer_norm")
def _layer_norm_and_statistics(
    call: Call, x: Operand, shape: list[int], weight: Operand | None, bias: Operand | None, epsilon: float
) -> list[object]:
    return [_last_dims(x, "layer_norm", len(shape), weight, bias, epsilon), NO_STATISTICS, NO_STATISTICS]


@maps("rms_norm")
def _rms_norm(call: Call, x: Operand, shape: list[int], weight: Operand | None, epsilon: float | None) -> Flow:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return _last_dims(x, "rms_norm", len(shape), weight, None, epsilon)


@maps("group_norm")
def _group_norm(
    call: Call, x: Operand, groups: int, weight: Operand | None, bias: Operand | None, epsilon: float, cudnn: bool
) -> Flow:
    flow = flow_of(x)
    if not is_batch_first(flow):
        grouped = reshape(flow, [flow.shape[0], groups, prod(flow.shape[1:]) // groups])
        flow = reshape(_last_dims(grouped, "layer_norm", 1, None, None, epsilon), flow.shape)
        return _scaled_channels(flow, weight, bias)
    pair = _pair(weight, bias)
    flow = _norm(channels_first(flow), "group_norm", pair, groups=groups, affine=bool(pair), epsilon=epsilon)
    return flow if pair else _scaled_channels(flow, weight, bias)


@maps("instance_norm")
def _instance_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    own_statistics: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> object:
    if mean is None or variance is None:
        return _group_norm(call, x, x.shape[1], weight, bias, epsilon, cudnn)
    if own_statistics:
        raise UnmappedError("no layer keeps running statistics for an instance norm; set track_running_stats=False")
    return _fixed_batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon)[0]


def _batch_norm(x: Operand, weight: Operand | None, bias: Operand | None, state: list[Stored], **keys: object) -> Flow:
    pair = _pair(weight, bias)
    flow = _norm(channels_first(written_out(flow_of(x))), "batch_norm", pair + state, affine=bool(pair), **keys)
    if "training" in keys:
        flow.layer.note = "was exported in eval mode, so it has training = false and keeps its running statistics"
    return flow if pair else _scaled_channels(flow, weight, bias)


@maps("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    momentum: float,
    epsilon: float,
) -> list[object]:
    if state := _pair(mean, variance):
        flow = _batch_norm(x, weight, bias, state, epsilon=epsilon, training=False)
    else:
        flow = flow_of(x)
        scales = power(affine(_per_channel(flow, variance), offset=epsilon), -0.5)
        flow = _scaled_channels(multiply(subtract(flow, _per_channel(flow, mean)), scales), weight, bias)
    return [flow, NO_STATISTICS, NO_STATISTICS]


@maps("_native_batch_norm_legit_functional")
def _training_batch_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[object]:
    if not training:
        return [*_fixed_batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon), mean, variance]
    if flow_of(x).batch_dim is None and call.batch > 1:
        raise MixingError
    if not (isinstance(mean, Stored) and isinstance(variance, Stored)):
        raise UnmappedError("its running statistics must be entries of the state_dict that no other call updates")
    counter = call.stored.get(mean.name.removesuffix("running_mean") + "num_batches_tracked")
    if counter is None:
        raise UnmappedError(f"{mean.name} has no num_batches_tracked beside it")
    flow = _batch_norm(x, weight, bias, [mean, variance, counter], momentum=momentum, epsilon=epsilon)
    updated = Unusable(
        "a batch norm in training mode can be called only once, and nothing else may read its statistics"
    )
    return [flow, NO_STATISTICS, NO_STATISTICS, updated, updated]


@maps("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(
    call: Call,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[object]:
    """timm standardises weights with this."""
    flow = flow_of(x)
    if flow.batch_dim is not None or (call.batch == 1 and flow.layer.inputs):
        raise UnmappedError("the batch_norm layer needs running statistics; set track_running_stats=True")
    flow = move(_last_dims(move(flow, 1, 0), "layer_norm", flow.rank - 1, None, None, epsilon), 0, 1)
    return [_scaled_channels(flow, weight, bias), NO_STATISTICS, NO_STATISTICS]
