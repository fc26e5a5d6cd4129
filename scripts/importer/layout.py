"""Views of flows, and the reshape, permute and expand layers that give an op the layout it needs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import prod

import torch
from torch import Tensor

from importer.errors import MixingError, UnmappedError
from importer.values import BATCH, REPEAT, Axis, Draft, Flow, Operand, Run, Stored, size_of

HUGE = 1e30  # Stands for infinity, as in a mask, since 0 times it is still a number.


def plain(layer: Draft) -> Flow:
    """One sample of a layer, as it lies."""
    return Flow(layer, tuple((Run(axis, size),) for axis, size in enumerate(layer.shape, 1)))


def repeats(size: int) -> Axis:
    return (Run(REPEAT, size),) if size > 1 else ()


def flow_of(value: Operand) -> Flow:
    if isinstance(value, Flow):
        return value
    tensor = value.tensor if isinstance(value, Stored) else value
    if tensor.is_complex():
        raise UnmappedError("complex numbers are supported only inside a spectral convolution")
    if isinstance(value, Stored) and (value.parameter or (tensor.is_floating_point() and tensor.isfinite().all())):
        shape = value.shape or (1,)
        layer = Draft("parameter" if value.parameter else "constant", [], shape, {"shape": list(shape)}, [value])
        return Flow(layer, plain(layer).axes[: tensor.dim()])
    return _folded_flow(tensor)


def _folded_flow(tensor: Tensor) -> Flow:
    """Keeps only the dims along which the values change, which drops the batch."""
    values = tensor.detach().float().clamp(-HUGE, HUGE)
    for dim in range(values.dim()):
        if (values == values.narrow(dim, 0, 1)).all():
            values = values.narrow(dim, 0, 1)
    kept = [dim for dim, size in enumerate(values.shape) if size > 1]
    shape = tuple(values.shape[dim] for dim in kept) or (1,)
    keys = {"shape": list(shape), "persistent": False}
    layer = Draft("constant", [], shape, keys, folded=values.reshape(shape).contiguous())
    axes = ((Run(kept.index(dim) + 1, n),) if dim in kept else repeats(n) for dim, n in enumerate(tensor.shape))
    return Flow(layer, tuple(axes))


def folded_values(flow: Flow) -> Tensor | None:
    values = flow.layer.folded
    if values is None:
        return None
    runs = [run for axis in flow.axes for run in axis]
    strides = [values.stride(run.axis - 1) * run.step if run.axis > BATCH else 0 for run in runs]
    return values.as_strided([run.size for run in runs], strides).reshape(flow.shape)


def joined(runs: Iterable[Run]) -> Axis:
    """Makes one run of neighbours that continue each other."""
    result: list[Run] = []
    for run in runs:
        if result and result[-1].axis == run.axis and (run.axis == REPEAT or result[-1].step == run.step * run.size):
            run = Run(run.axis, result.pop().size * run.size, run.step)
        result.append(run)
    return tuple(result)


def regrouped(runs: Iterable[Run], shape: Sequence[int]) -> tuple[Axis, ...] | None:
    """Deals the runs out to dims of these sizes, if that cuts neither the batch nor any run unevenly."""
    queue, axes = list(joined(runs)), []
    for left in shape:
        axis = [queue.pop(0)] if left == 1 and queue and queue[0].size == 1 else []
        while left > 1:
            run = queue.pop(0)
            if left % run.size:
                if run.size % left or run.axis == BATCH:
                    return None
                queue.insert(0, Run(run.axis, run.size // left, run.step))
                run = Run(run.axis, left, 1 if run.axis == REPEAT else run.step * run.size // left)
            if run.size > 1:
                axis.append(run)
            left //= run.size
        axes.append(tuple(axis))
    return tuple(axes)


def reshape(flow: Flow, shape: Sequence[int]) -> Flow:
    if flow.shape == tuple(shape):
        return flow
    runs = [run for axis in flow.axes for run in axis]
    axes = regrouped(runs, shape)
    if axes is None:
        flow = arranged(Flow(flow.layer, (tuple(runs),)), [[0]])
        axes = regrouped(flow.axes[0], shape)
    if axes is None:
        raise MixingError
    return Flow(flow.layer, axes)


def permute(flow: Flow, order: Iterable[int]) -> Flow:
    return Flow(flow.layer, tuple(flow.axes[dim] for dim in order))


def move(flow: Flow, source: int, destination: int) -> Flow:
    order = list(range(flow.rank))
    order.insert(destination % flow.rank, order.pop(source))
    return permute(flow, order)


def unsqueeze(flow: Flow, dim: int) -> Flow:
    dim %= flow.rank + 1
    return Flow(flow.layer, (*flow.axes[:dim], (), *flow.axes[dim:]))


def squeeze(flow: Flow, dims: Iterable[int]) -> Flow:
    dropped = {dim % flow.rank for dim in dims}
    return permute(flow, (dim for dim in range(flow.rank) if dim not in dropped))


def with_rank(flow: Flow, rank: int) -> Flow:
    return Flow(flow.layer, ((),) * (rank - flow.rank) + flow.axes)


def expand(flow: Flow, shape: Sequence[int]) -> Flow:
    flow = with_rank(flow, len(shape))
    axes = (runs if size_of(runs) == size else repeats(size) for runs, size in zip(flow.axes, shape, strict=True))
    return Flow(flow.layer, tuple(axes))


def _reshape_layer(layer: Draft, shape: Iterable[int]) -> Draft:
    shape = tuple(shape) or (1,)
    if layer.shape != shape and layer.type == "reshape":
        layer = layer.inputs[0]
    return layer if layer.shape == shape else Draft("reshape", [layer], shape, {"shape": list(shape)})


def _permute_layer(layer: Draft, order: list[int]) -> Draft:
    if order == sorted(order):
        return layer
    return Draft("permute", [layer], tuple(map(layer.size, order)), {"order": [0, *order]})


def _laid_out(layer: Draft, groups: Sequence[Axis]) -> Draft:
    """A layer with one axis for each group of runs."""
    shape = [size_of(group) for group in groups]
    if any(run.axis == REPEAT for group in groups for run in group):
        parts = [
            tuple(part) for group in groups for _, part in groupby(group or [Run(REPEAT, 1)], lambda run: run.axis < 0)
        ]
        narrow = _laid_out(layer, [() if part[0].axis == REPEAT else part for part in parts])
        wide = tuple(map(size_of, parts))
        keys: dict[str, object] = {"shape": [-1 if a == b else b for a, b in zip(narrow.shape, wide, strict=True)]}
        return _reshape_layer(Draft("expand", [narrow], wide, keys), shape)

    runs = [run for group in groups for run in group]
    whole = all(run.size == layer.size(run.axis) for run in runs)
    spare = [axis for axis in range(1, len(layer.shape) + 1) if all(run.axis != axis for run in runs)]
    if whole and len(groups) == len(layer.shape) and all(len(group) <= 1 for group in groups):
        return _permute_layer(layer, [group[0].axis if group else spare.pop(0) for group in groups])
    runs = list(joined(run for run in runs if run.size > 1))
    lying = sorted(runs, key=lambda run: (run.axis, -run.step))
    if runs == lying:
        return _reshape_layer(layer, shape)
    if whole:
        return _reshape_layer(_permute_layer(layer, [run.axis for group in groups for run in group] + spare), shape)
    pieces = _reshape_layer(layer, (run.size for run in lying))
    return _reshape_layer(_permute_layer(pieces, [lying.index(run) + 1 for run in runs]), shape)


def arranged(flow: Flow, groups: Sequence[Sequence[int]]) -> Flow:
    """The same tensor, on a layer that has one axis for each group of dims. Other dims must store nothing."""
    axes = [tuple(run for run in runs if run.axis <= BATCH) for runs in flow.axes]
    wanted = []
    for axis, dims in enumerate(groups, 1):
        wanted.append(joined(run for dim in dims for run in flow.axes[dim] if run.axis != BATCH))
        step = size_of(wanted[-1])
        for dim in dims:
            runs = []
            for run in flow.axes[dim]:
                step //= 1 if run.axis == BATCH else run.size
                runs.append(run if run.axis == BATCH else Run(axis, run.size, step))
            axes[dim] = joined(runs) if runs or len(dims) > 1 else (Run(axis, 1),)
    return Flow(_laid_out(flow.layer, wanted), tuple(axes))


def written_out(flow: Flow) -> Flow:
    """For a layer to which the number of elements matters: the tensor without runs along REPEAT."""
    if all(run.axis != REPEAT for runs in flow.axes for run in runs):
        return flow
    return arranged(flow, [[dim] for dim in range(flow.rank) if sample_runs(flow, dim)])


def within_samples(flow: Flow, dims: Iterable[int]) -> list[int]:
    """The dims as numbers from 0, none of which may hold the batch."""
    found = [dim % flow.rank for dim in dims]
    if flow.batch_dim in found:
        raise MixingError
    return found


def isolated(flow: Flow, dims: Iterable[int], last: bool = False) -> tuple[Flow, list[int]]:
    """The tensor on a layer in which each of the dims is a whole axis, and those axes. `last` puts them at the end."""
    dims = within_samples(flow, dims)
    axes, rank = [flow.whole_axis(dim) for dim in dims], len(flow.layer.shape)
    seen = {run.axis for runs in flow.axes for run in runs if run.axis > BATCH}
    if None in axes or (last and (axes != list(range(rank - len(dims) + 1, rank + 1)) or len(seen) < rank)):
        others = [dim for dim in range(flow.rank) if dim not in dims and flow.stores(dim)]
        flow = arranged(flow, [[dim] for dim in (others + dims if last else sorted(others + dims))])
    return flow, [flow.axes[dim][0].axis for dim in dims]


def channels_first(flow: Flow) -> Flow:
    """The tensor on a layer whose first axis is dim 1. The other axes stay as they are if they can."""
    within_samples(flow, [1])
    if flow.whole_axis(1) == 1 and (len(flow.layer.shape) > 1 or flow.rank == 2):
        return flow
    return arranged(flow, [[dim] for dim in (1, *range(2, flow.rank), 0) if dim or size_of(sample_runs(flow, 0)) > 1])


def sample_runs(flow: Flow, dim: int) -> Axis:
    return tuple(run for run in flow.axes[dim] if run.axis != BATCH)


def is_batch_first(flow: Flow) -> bool:
    """Whether dim 0 is the batch and nothing else, or is a mere 1 in a flow that has no batch."""
    return size_of(sample_runs(flow, 0)) == 1 and flow.batch_dim in (0, None)


def _batch_place(flow: Flow) -> tuple[int, int, int, int] | None:
    """The batch's dim, and that dim's factors: before the batch, the batch, and after it."""
    if (dim := flow.batch_dim) is None:
        return None
    runs = flow.axes[dim]
    at = [run.axis for run in runs].index(BATCH)
    return dim, size_of(runs[:at]), runs[at].size, size_of(runs[at + 1 :])


def _one_sample(flow: Flow, dim: int, factors: Sequence[int]) -> Flow:
    if flow.batch_dim is not None:
        return flow.with_axis(flow.batch_dim, joined(sample_runs(flow, flow.batch_dim)))
    if flow.shape[dim] == 1 or factors[1] == 1:
        return flow
    parts = regrouped(flow.axes[dim], factors)
    if parts is not None and all(run.axis == REPEAT for run in parts[1]):
        return flow.with_axis(dim, joined(parts[0] + parts[2]))
    if (values := folded_values(flow)) is not None:
        values = torch.unflatten(values, dim, factors)
        if (values == values.narrow(dim + 1, 0, 1)).all():
            return _folded_flow(values.select(dim + 1, 0).flatten(dim, dim + 1))
    raise MixingError


def per_sample(flows: Sequence[Flow]) -> tuple[list[Flow], int | None, Callable[[Flow], Flow]]:
    """Takes the batch out of flows of one rank. Also gives its dim, and a function that puts it back into a result."""
    places = [place for place in map(_batch_place, flows) if place]
    if not places:
        return list(flows), None, lambda result: result
    dim, before, batch, after = places[0]
    if batch > 1 and len(set(places)) > 1:
        raise MixingError

    def restore(result: Flow) -> Flow:
        if batch == 1:  # A lone sample's place is only a guess, so it is given up where it does not fit.
            return result.with_axis(dim, [Run(BATCH, 1)]) if result.shape[dim] == 1 else result
        parts = regrouped(result.axes[dim], (before, after))
        if parts is None:
            raise MixingError
        return result.with_axis(dim, (*parts[0], Run(BATCH, batch), *parts[1]))

    return [_one_sample(flow, dim, (before, batch, after)) for flow in flows], dim, restore


def leader(flows: Sequence[Flow]) -> int:
    """Which of an op's inputs it would cost most to lay out anew."""
    costs = [(flow.batch_dim is not None, prod(flow.layer.shape)) for flow in flows]
    return costs.index(max(costs))


def shared_dims(flows: Sequence[Flow], lead: int, also: Iterable[int] = ()) -> list[int]:
    """The dims that an op's inputs must have as axes, in an order that suits them."""
    first = flows[lead]
    stored = {dim for flow in flows for dim in range(flow.rank) if flow.stores(dim) and flow.shape[dim] > 1}
    dims = sorted(stored | {dim for dim in range(first.rank) if first.stores(dim)} | set(also))
    large = [flow for flow in flows if prod(flow.layer.shape) >= prod(first.layer.shape)]
    orders = {tuple(flow.whole_axis(dim) or 0 for dim in dims) for flow in large}
    if len(orders) == 1 and 0 not in (order := orders.pop()):
        return [dim for _, dim in sorted(zip(order, dims, strict=True))]
    return dims


def viewed(layer: Draft, dims: Sequence[int | None], shape: Sequence[int]) -> Flow:
    """A tensor of this shape, of which the layer's axes are these dims. It repeats along the others."""
    axes = {dim: (Run(axis, layer.size(axis)),) for axis, dim in enumerate(dims, 1) if dim is not None}
    return expand(Flow(layer, tuple(axes.get(dim, ()) for dim in range(len(shape)))), shape)


def without_repeats(flow: Flow, dims: Iterable[int]) -> Flow:
    """Leaves it to a layer's own broadcasting to repeat along these dims."""
    for dim in dims:
        if not flow.stores(dim):
            flow = flow.with_axis(dim, ())
    return flow
