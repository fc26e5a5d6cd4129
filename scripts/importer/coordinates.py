"""Finds grid coordinates among the constants that a module appends to its channels, so that they suit any grid."""

import math
from collections.abc import Sequence
from itertools import groupby, product

import torch
from torch import Tensor

from importer.layout import arranged, flow_of, is_batch_first, move
from importer.registry import given
from importer.values import Draft, Flow, Operand

USUAL_RANGES = [(0.0, 1.0), (-1.0, 1.0), (0.0, 2 * math.pi), (-math.pi, math.pi)]
Ramp = tuple[int, float, float, bool]  # The dim, low, high and endpoint.


def _ramp(channel: Tensor, ranges: Sequence[tuple[float, float]]) -> Ramp | None:
    """Only known ends are tried, since the values alone do not say how they change with the grid."""
    for dim, (low, high), endpoint in product(range(2, channel.dim()), ranges, (False, True)):
        size = channel.shape[dim]
        if size > 2:
            ramp = low + (high - low) * torch.arange(size, dtype=torch.float64) / (size - endpoint)
            if (channel.movedim(dim, -1) - ramp).abs().max() <= 3e-7 * max(abs(low), abs(high)):
                return dim, low, high, endpoint
    return None


def _coordinate_flows(like: Flow, ramps: list[Ramp]) -> list[Flow]:
    like = arranged(like, [[dim] for dim in range(1, like.rank)])
    everywhere = ramps == [(dim, *ramps[0][1:]) for dim in range(2, like.rank)]
    flows = []
    for dim, low, high, endpoint in ramps[:1] if everywhere else ramps:
        defaults: dict[str, object] = {"dim": None, "low": 0, "high": 1, "endpoint": False}
        keys = given(defaults, dim=None if everywhere else dim, low=low, high=high, endpoint=endpoint)
        shape = like.layer.resized({1: len(ramps) if everywhere else 1})
        flows.append(like.on(Draft("coordinates", [like.layer], shape, keys)))
    return flows


def with_coordinates(operands: Sequence[Operand], dim: int, ranges: Sequence[tuple[float, float]]) -> list[Flow]:
    """The flows of tensors that are to be joined along a dim."""
    fields = [move(x, dim, 1) for x in operands if isinstance(x, Flow) and 2 < x.rank <= 5 and x.batch_dim == 0]
    if not fields or not is_batch_first(fields[0]):
        return list(map(flow_of, operands))
    flows = []
    for folded, group in groupby(operands, lambda x: isinstance(x, Tensor) and x.is_floating_point()):
        parts = list(group)
        channels = [one for x in parts if folded and isinstance(x, Tensor) for one in x.movedim(dim, 1).split(1, 1)]
        ramps = [ramp for channel in channels if (ramp := _ramp(channel, [*ranges, *USUAL_RANGES]))]
        if ramps and len(ramps) == len(channels):
            flows += [move(flow, 1, dim) for flow in _coordinate_flows(fields[0], ramps)]
        else:
            flows += map(flow_of, parts)
    return flows
