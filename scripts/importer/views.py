"""Ops that only rename or repeat a tensor's places."""

from collections.abc import Sequence

import torch

from importer.errors import MixingError, UnmappedError
from importer.layout import (
    expand,
    flow_of,
    move,
    permute,
    repeats,
    reshape,
    squeeze,
    unsqueeze,
    with_rank,
    within_samples,
)
from importer.registry import Call, maps
from importer.values import Flow, Operand, Stored


@maps("alias clone contiguous lift_fresh_copy positive")
def _same(call: Call, x: Operand, memory_format: object = None) -> Operand:
    return x


@maps("detach")
def _detach(call: Call, x: Operand) -> Operand:
    """No layer stops a gradient. The comparison of gradients shows whether that matters."""
    return flow_of(x) if isinstance(x, Stored) else x


def check_float(dtype: torch.dtype | None) -> None:
    if dtype is not None and not dtype.is_floating_point:
        raise UnmappedError(f"it gives {dtype}, and layers hold only real numbers")


@maps("_to_copy")
def _cast(call: Call, x: Operand, dtype: torch.dtype | None, *placement: object) -> Operand:
    check_float(dtype)
    return x


@maps("type_as")
def _cast_like(call: Call, x: Operand, other: Operand) -> Operand:
    check_float(other.dtype if isinstance(other, torch.Tensor) else None)
    return x


@maps("view.default _unsafe_view reshape view_copy.default view_as reshape_as flatten unflatten ravel")
def _reshape(call: Call, x: Operand, *sizes: object) -> Flow:
    return reshape(flow_of(x), call.shape)


@maps("unsqueeze")
def _unsqueeze(call: Call, x: Operand, dim: int) -> Flow:
    return unsqueeze(flow_of(x), dim)


@maps("squeeze")
def _squeeze(call: Call, x: Operand, dims: int | list[int] | None = None) -> Flow:
    named = range(len(x.shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    return squeeze(flow_of(x), [dim for dim in named if x.shape[dim] == 1])


@maps("permute")
def _permute(call: Call, x: Operand, order: list[int]) -> Flow:
    return permute(flow_of(x), order)


@maps("transpose.int swapaxes swapdims t mT")
def _transpose(call: Call, x: Operand, first: int = -2, second: int = -1) -> Flow:
    order = list(range(len(x.shape)))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return permute(flow_of(x), order)


@maps("numpy_T")
def _reverse(call: Call, x: Operand) -> Flow:
    return permute(flow_of(x), reversed(range(len(x.shape))))


@maps("movedim.int moveaxis.int")
def _move(call: Call, x: Operand, source: int, destination: int) -> Flow:
    return move(flow_of(x), source, destination)


@maps("expand expand_as broadcast_to")
def _expand(call: Call, x: Operand, *sizes: object) -> Flow:
    return expand(flow_of(x), call.shape)


@maps("broadcast_tensors")
def _broadcast(call: Call, operands: list[Operand]) -> list[Flow]:
    return [expand(flow_of(x), call.shape) for x in operands]


@maps("copy")
def _copy(call: Call, overwritten: Operand, x: Operand, non_blocking: bool) -> Flow:
    check_float(overwritten.dtype if isinstance(overwritten, torch.Tensor) else None)
    return expand(flow_of(x), call.shape)


@maps("repeat tile")
def _repeat(call: Call, x: Operand, counts: list[int]) -> Flow:
    flow = with_rank(flow_of(x), len(call.shape))
    for dim, size in enumerate(call.shape):
        if size > flow.shape[dim] == 1:
            flow = flow.with_axis(dim, repeats(size))
        else:
            flow = flow.with_axis(dim, repeats(size // flow.shape[dim]) + flow.axes[dim])
    return flow


def interleaved(flow: Flow, count: int, dim: int) -> Flow:
    dim %= flow.rank
    return flow.with_axis(dim, flow.axes[dim] + repeats(count))


@maps("repeat_interleave.self_int")
def _interleave(call: Call, x: Operand, count: int, dim: int | None, output_size: int | None) -> Flow:
    if dim is None:
        raise MixingError
    return interleaved(flow_of(x), count, dim)


def _shuffled(flow: Flow, dims: int, split: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Flow:
    """Splits the last dims, reorders the pieces and merges them again."""
    within_samples(flow, range(-dims, 0))
    lead = flow.rank - dims
    pieces = reshape(flow, [*flow.shape[:lead], *split])
    return reshape(permute(pieces, [*range(lead), *(lead + piece for piece in order)]), shape)


@maps("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Operand, factor: int) -> Flow:
    return _shuffled(flow_of(x), 3, [call.shape[-3], factor, factor, *x.shape[-2:]], [0, 3, 1, 4, 2], call.shape)


@maps("pixel_unshuffle")
def _pixel_unshuffle(call: Call, x: Operand, factor: int) -> Flow:
    split = [x.shape[-3], call.shape[-2], factor, call.shape[-1], factor]
    return _shuffled(flow_of(x), 3, split, [0, 2, 4, 1, 3], call.shape)


@maps("channel_shuffle native_channel_shuffle")
def _channel_shuffle(call: Call, x: Operand, groups: int) -> Flow:
    split = [groups, x.shape[1] // groups, *x.shape[2:]]
    return _shuffled(flow_of(x), len(split) - 1, split, [1, 0, *range(2, len(split))], call.shape)
