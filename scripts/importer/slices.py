"""Ops that cut tensors apart, pick from them, join them and pad them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from importer.arithmetic import finite, known, multiply, subtract, unary
from importer.coordinates import with_coordinates
from importer.errors import MixingError, UnmappedError
from importer.layout import (
    arranged,
    expand,
    flow_of,
    isolated,
    leader,
    move,
    per_sample,
    repeats,
    reshape,
    shared_dims,
    squeeze,
    unsqueeze,
    viewed,
    within_samples,
)
from importer.products import along, check_table
from importer.registry import Call, given, maps
from importer.values import BATCH, Draft, Flow, Operand, Run

MOST_PIECES = 16  # Beyond this, picking places is a product with a table of ones.


def cut(flow: Flow, dim: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Flow:
    """Python's slice. Ends that count from the back stay so, to suit other grids."""
    dim %= flow.rank
    size = flow.shape[dim]
    kept = range(size)[start:stop:step]
    if len(kept) == size:
        return flow
    if not kept:
        raise UnmappedError("it gives an empty tensor")
    within_samples(flow, [dim])
    if not flow.stores(dim):
        return flow.with_axis(dim, repeats(len(kept)))
    outer, *inner = flow.axes[dim]
    slowest = not inner and outer.axis > BATCH and outer.size * outer.step == flow.layer.size(outer.axis)
    if slowest and step == 1 and outer.step > 1:  # Such as the 3 of a qkv, whose parts lie one after another.
        axis, scale = outer.axis, outer.step
    else:
        (flow, (axis,)), scale = isolated(flow, [dim]), 1
    first = start if start is not None and -size < start < 0 else kept.start
    last = None if kept.stop == size else stop if stop is not None and stop < 0 else kept.stop
    keys = given(
        {"start": 0, "stop": None, "step": 1}, dim=axis, start=first * scale, stop=last and last * scale, step=step
    )
    holds = [axis] if last is not None and last > 1 else []
    layer = Draft("slice", [flow.layer], flow.layer.resized({axis: len(kept) * scale}), keys, holds=holds)
    return Flow(layer, flow.axes).with_axis(dim, [Run(axis, len(kept), scale)] if len(kept) > 1 or scale == 1 else [])


def concat_layers(layers: list[Draft], axis: int) -> Draft:
    shape = layers[0].resized({axis: sum(layer.size(axis) for layer in layers)})
    starts = accumulate((layer.size(axis) for layer in layers), initial=0)
    whole = layers[0].inputs[:1]
    rejoined = all(
        layer.type == "slice"
        and layer.inputs == whole
        and (layer.keys["dim"], layer.keys.get("start", 0), layer.keys.get("step", 1)) == (axis, start, 1)
        for layer, start in zip(layers, starts, strict=False)
    )
    if rejoined and whole[0].shape == shape:
        return whole[0]
    return Draft("concat", layers, shape, given({"dim": 1}, dim=axis))


def concat(flows: Sequence[Flow], dim: int) -> Flow:
    if len(flows) == 1:
        return flows[0]
    dim %= flows[0].rank
    lead = leader(flows)
    flows, batch_dim, restore = per_sample(flows)
    if batch_dim == dim:
        raise MixingError
    dims = shared_dims(flows, lead, [dim])
    layer = concat_layers([arranged(flow, [[dim] for dim in dims]).layer for flow in flows], dims.index(dim) + 1)
    shape = list(flows[lead].shape)
    shape[dim] = sum(flow.shape[dim] for flow in flows)
    return restore(viewed(layer, dims, shape))


def pick(flow: Flow, dim: int, indices: Tensor) -> Flow:
    """Puts the dims of the indices in place of a dim."""
    dim %= flow.rank
    size = flow.shape[dim]
    places = indices.flatten().long() % size
    breaks = [0, *((places.diff() != 1).nonzero().flatten() + 1).tolist(), len(places)]
    if len(breaks) - 1 <= MOST_PIECES:
        pieces = [cut(flow, dim, int(places[begin]), int(places[end - 1]) + 1) for begin, end in pairwise(breaks)]
        picked = concat(pieces, dim)
        if len(pieces) > 1 and picked.layer is not flow.layer:
            picked.layer.holds = [picked.axes[dim][0].axis]
    else:
        check_table(size, len(places))
        picked = along(flow, dim, (torch.arange(size)[:, None] == places).float())
    return reshape(picked, [*flow.shape[:dim], *indices.shape, *flow.shape[dim + 1 :]])


def windows(flow: Flow, dim: int, size: int, step: int, dilation: int = 1) -> Flow:
    """Tensor.unfold: the dim counts the windows, and a new last dim runs along each."""
    dim %= flow.rank
    taps = [cut(flow, dim, tap * dilation, (tap + 1 - size) * dilation or None, step) for tap in range(size)]
    return concat([unsqueeze(tap, -1) for tap in taps], -1)


def pad(flow: Flow, sides: Sequence[int], mode: str = "constant", value: float = 0, sized: bool = False) -> Flow:
    """F.pad. `sized` says that the module may have computed the sides from the grid."""
    pairs = {-1 - n: (sides[2 * n], sides[2 * n + 1]) for n in range(len(sides) // 2) if any(sides[2 * n : 2 * n + 2])}
    if not pairs:
        return flow
    flow, axes = isolated(flow, pairs)
    source, by_axis = flow.layer, dict(zip(axes, pairs.values(), strict=True))
    listed = [side for axis in range(len(source.shape), min(axes) - 1, -1) for side in by_axis.get(axis, (0, 0))]
    mode = "zeros" if mode == "constant" else mode
    keys = {"sides": listed} | given({"padding_mode": "zeros", "value": 0}, padding_mode=mode, value=finite(value))
    shape = source.resized({axis: source.size(axis) + sum(pair) for axis, pair in by_axis.items()})
    return flow.on(Draft("pad", [source], shape, keys, holds=axes if sized else ()))


@maps("slice.Tensor slice_copy.Tensor")
def _slice(call: Call, x: Operand, dim: int, start: int | None, stop: int | None, step: int) -> Operand:
    if 0 in call.shape:
        return torch.zeros(call.shape)
    return x if call.shape == tuple(x.shape) else cut(flow_of(x), dim, start, stop, step)


@maps("narrow.default")
def _narrow(call: Call, x: Operand, dim: int, start: int, length: int) -> Flow:
    return cut(flow_of(x), dim, start, start + length or None)


@maps("select.int")
def _select(call: Call, x: Operand, dim: int, index: int) -> Flow:
    within_samples(flow_of(x), [dim])
    return squeeze(cut(flow_of(x), dim, index, index + 1 or None), [dim])


@maps("unbind.int")
def _unbind(call: Call, x: Operand, dim: int) -> list[Flow]:
    return [_select(call, x, dim, index) for index in range(x.shape[dim])]


@maps("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split.sections tensor_split.indices")
def _split(call: Call, x: Operand, sizes: object, dim: int) -> list[Flow]:
    ends = list(accumulate((shape[dim] for shape in call.shapes), initial=0))
    if ends[-1] != x.shape[dim]:
        raise UnmappedError("its parts overlap")
    flow = flow_of(x)
    parts = [cut(flow, dim, start, stop) for start, stop in pairwise(ends)]
    for part in parts:
        if part.layer.type == "slice" and part.layer is not flow.layer:
            part.layer.holds = [run.axis for run in part.axes[dim]]
    return parts


@maps("glu")
def _gated(call: Call, x: Operand, dim: int) -> Flow:
    flow, half = flow_of(x), call.shape[dim]
    return multiply(cut(flow, dim, 0, half), unary(cut(flow, dim, half), "sigmoid"))


@maps("cat concat concatenate")
def _concat(call: Call, operands: list[Operand], dim: int) -> Flow:
    return concat(with_coordinates([x for x in operands if 0 not in x.shape], dim, call.ranges), dim)


@maps("stack")
def _stack(call: Call, operands: list[Operand], dim: int) -> Flow:
    parts = [x.unsqueeze(dim) if isinstance(x, Tensor) else unsqueeze(flow_of(x), dim) for x in operands]
    return _concat(call, list(parts), dim)


@maps("slice_scatter")
def _put_slice(call: Call, base: Operand, x: Operand, dim: int, start: int | None, stop: int | None, step: int) -> Flow:
    old, new, size = flow_of(base), flow_of(x), base.shape[dim]
    places = range(size)[start:stop:step]
    if step > 1:
        indices = torch.arange(size)
        indices[start:stop:step] = size + torch.arange(len(places))
        return pick(concat([old, new], dim), dim, indices)
    before = [cut(old, dim, 0, start)] if places.start else []
    after = [cut(old, dim, stop)] if places.stop < size else []
    return concat([*before, new, *after], dim)


@maps("select_scatter")
def _put_place(call: Call, base: Operand, x: Operand, dim: int, index: int) -> Flow:
    return _put_slice(call, base, unsqueeze(flow_of(x), dim), dim, index, index + 1 or None, 1)


@maps("roll")
def _roll(call: Call, x: Operand, shifts: list[int], dims: list[int]) -> Flow:
    flow = flow_of(x)
    if not dims:
        raise MixingError
    for shift, dim in zip(shifts, within_samples(flow, dims), strict=True):
        size = flow.shape[dim]
        if shift % size:
            at = -shift if abs(shift) < size else -shift % size
            flow = concat([cut(flow, dim, at), cut(flow, dim, 0, at)], dim)
            if abs(shift) >= size // 2:
                flow.layer.holds = [flow.axes[dim][0].axis]
    return flow


@maps("flip")
def _flip(call: Call, x: Operand, dims: list[int]) -> Flow:
    flow = flow_of(x)
    for dim in within_samples(flow, dims):
        flow = pick(flow, dim, torch.arange(flow.shape[dim]).flip(0))
    return flow


@maps("index_select")
def _index_select(call: Call, x: Operand, dim: int, indices: Operand) -> Flow:
    return pick(flow_of(x), dim, known(indices, "indices").reshape(-1))


@maps("index.Tensor")
def _index(call: Call, x: Operand, indices: list[Operand | None]) -> Flow:
    flow = flow_of(x)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    tables = [known(indices[dim], "indices") for dim in dims]
    if dims != list(range(dims[0], dims[-1] + 1)) or any(table.dtype == torch.bool for table in tables):
        raise UnmappedError("its indices must be integers, for neighbouring dims")
    within_samples(flow, dims)
    places, count = torch.tensor(0), 1
    for dim, table in zip(dims, tables, strict=True):
        places, count = places * flow.shape[dim] + table % flow.shape[dim], count * flow.shape[dim]
    return pick(reshape(flow, [*flow.shape[: dims[0]], count, *flow.shape[dims[-1] + 1 :]]), dims[0], places)


@maps("embedding")
def _embedding(call: Call, table: Operand, indices: Operand, padding: int, by_frequency: bool, sparse: bool) -> Flow:
    places = known(indices, "indices")
    if by_frequency or (places == padding).any():
        raise UnmappedError("no layer changes gradients as padding_idx and scale_grad_by_freq do")
    for dim in range(places.dim()):  # Positions are often repeated for each sample.
        if (places == places.narrow(dim, 0, 1)).all():
            places = places.narrow(dim, 0, 1)
    return expand(pick(flow_of(table), 0, places), call.shape)


@maps("unfold")
def _unfold(call: Call, x: Operand, dim: int, size: int, step: int) -> Flow:
    flow, dim = flow_of(x), dim % len(x.shape)
    if size != step:
        return windows(flow, dim, size, step)
    flow = cut(flow, dim, 0, call.shape[dim] * size)
    return move(reshape(flow, [*call.shape[: dim + 1], size, *call.shape[dim + 1 : -1]]), dim + 1, -1)


@maps("diff")
def _difference(call: Call, x: Operand, order: int, dim: int, before: Operand | None, after: Operand | None) -> Flow:
    flow = concat([flow_of(part) for part in (before, x, after) if part is not None], dim)
    for _ in range(order):
        flow = subtract(cut(flow, dim, 1), cut(flow, dim, 0, -1))
    return flow


@maps("pad")
def _pad(call: Call, x: Operand, sides: list[int], mode: str, value: float | None) -> Flow:
    return pad(flow_of(x), sides, mode, value or 0, sized=not call.module_class.startswith("torch.nn."))


@maps("constant_pad_nd")
def _pad_constant(call: Call, x: Operand, sides: list[int], value: float) -> Flow:
    return _pad(call, x, sides, "constant", value)
