"""Follows the input's grid axes through the layers, to find out whether the network suits other grids."""

from collections.abc import Sequence
from math import isclose, pi, prod
from typing import Any

from importer.values import Draft

# The factors that a smaller one gives are common in any module.
SMALLEST_TELLING_SIZE = 8


def _reshape(layer: Draft, grid: set[int]) -> set[int] | None:
    """Writes the shape with 0 and -1 in place of the grid's sizes, if it can."""
    old, new = layer.inputs[0].shape, layer.shape
    if len(new) == 1:
        layer.type, layer.keys = "flatten", {}
        return {1} if grid else set()
    same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new) - 1))
    result = {axis for axis in grid if axis <= same}
    shape = [0 if axis in result else size for axis, size in enumerate(new, 1)]
    if moved := grid - result:
        before, after = prod(old[: min(moved) - 1]), prod(old[max(moved) :])
        covering = [n for n in range(same, len(new)) if before % prod(new[:n]) == 0 and after % prod(new[n + 1 :]) == 0]
        if not covering:
            return None
        shape[covering[-1]] = -1
        result.add(covering[-1] + 1)
    layer.keys = {"shape": shape}
    return result


def _broadcast(layer: Draft, grids: Sequence[set[int]], apart: set[int]) -> set[int] | None:
    """None if an input has a fixed size along an axis that is the grid's in another."""
    shifts = [len(layer.shape) - len(source.shape) for source in layer.inputs]
    aligned = [{axis + shift for axis in grid} for grid, shift in zip(grids, shifts, strict=True)]
    result = set().union(*aligned)
    for source, own, shift in zip(layer.inputs, aligned, shifts, strict=True):
        if any(axis > shift and source.size(axis - shift) > 1 for axis in result - own - apart):
            return None
    return result


def _follow(layer: Draft, grids: Sequence[set[int]], grid_sizes: set[int]) -> set[int] | None:
    """The layer's axes that change with the grid, or None if it holds one of the grid's sizes."""
    keys: dict[str, Any] = layer.keys
    grid, last = grids[0] if grids else set(), len(layer.shape)
    if grid.intersection(layer.holds):
        return None
    if layer.type == "expand" or (layer.type == "upsample" and layer.holds):
        grown = {new for old, new in zip(layer.inputs[0].shape, layer.shape, strict=True) if old != new}
        return None if grown & grid_sizes else grid
    match layer.type:
        case "reshape":
            return _reshape(layer, grid)
        case "permute":
            return {keys["order"].index(axis) for axis in grid}
        case "add" | "multiply":
            return _broadcast(layer, grids, set())
        case "concat":
            return _broadcast(layer, grids, {keys.get("dim", 1)})
        case "matmul":
            if (last in grid) != (last - 1 in grids[1]):
                return None
            return _broadcast(layer, [grid - {last}, grids[1] - {last - 1}], {last - 1, last})
        case "mean" | "sum":
            left = grid - set(keys["dims"])
            return left if "keepdim" in keys else {axis - sum(dim < axis for dim in keys["dims"]) for axis in left}
        case "slice":
            return grid - {keys["dim"]} if layer.size(keys["dim"]) == 1 else grid
        case "linear" | "attention":
            return grid - {last}
        case "adaptive_avg_pool" | "adaptive_max_pool":
            return grid & {1}
    return grid - {1} if "channels" in keys or layer.type == "coordinates" else grid


def _scales_by_grid(layer: Draft, grid: Sequence[int]) -> bool:
    """Whether a factor is a size or a spacing of the grid, as in a finite difference on a domain of 1 or 2 pi."""
    factor = layer.keys.get("factor") if layer.type == "affine" else None
    if not isinstance(factor, float) or not grid:
        return False
    per_length = [size / length for size in grid if size >= SMALLEST_TELLING_SIZE for length in (1, 2 * pi)]
    usual = [value for n in per_length for value in (n, n / 2, n * n)] + [prod(grid)] * bool(per_length)
    return any(isclose(abs(factor), value**sign, rel_tol=1e-6) for value in usual for sign in (1, -1))


def first_sized_layer(source: Draft, layers: Sequence[Draft]) -> Draft | None:
    """The first layer that holds a size of the example's grid. Reshapes are freed of such sizes where they can be."""
    grids = {source: set(range(2, len(source.shape) + 1))}
    sizes, first = set(source.shape[1:]), None
    for layer in layers:
        grid = _follow(layer, [grids[other] for other in layer.inputs], sizes)
        if grid is None or _scales_by_grid(layer, source.shape[1:]):
            first = first or layer
        grids[layer] = grid or set()
        sizes.update(map(layer.size, grids[layer]))
    return first
