"""Linear layers, matrix products and einsum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from importer.arithmetic import add, affine, multiply, scaled
from importer.errors import MixingError, UnmappedError
from importer.layout import (
    arranged,
    expand,
    flow_of,
    isolated,
    move,
    per_sample,
    squeeze,
    unsqueeze,
    viewed,
    with_rank,
    without_repeats,
)
from importer.reductions import reduce
from importer.registry import Call, maps
from importer.values import Draft, Flow, Operand, Stored

MOST_TABLE_ENTRIES = 1 << 24


def own(value: object) -> Stored | None:
    """The value, if a layer can have it as its weight or bias."""
    return value if isinstance(value, Stored) and value.one_role and value.tensor.is_floating_point() else None


def contract(first: Flow, second: Flow, summed: Sequence[int]) -> Flow:
    """Multiplies two flows of one rank with broadcasting, and sums over some dims, which keep the size 1."""
    (first, second), batch_dim, restore = per_sample([first, second])
    if batch_dim in summed:
        raise MixingError
    shape = list(torch.broadcast_shapes(first.shape, second.shape))
    free = [dim for dim in range(first.rank) if dim not in summed]
    first, second = (without_repeats(expand(flow, shape), free) for flow in (first, second))
    free = [dim for dim in free if first.shape[dim] > 1 or second.shape[dim] > 1]
    rows = [dim for dim in free if second.shape[dim] == 1][-1:]
    columns = [dim for dim in free if first.shape[dim] == 1][-1:]
    leading = [dim for dim in free if dim not in rows + columns]
    groups = [[dim] for dim in leading]
    left, right = arranged(first, [*groups, rows, summed]).layer, arranged(second, [*groups, summed, columns]).layer
    sizes = (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    dims = [*leading, rows[0] if rows else None, columns[0] if columns else None]
    result = [1 if dim in summed else size for dim, size in enumerate(shape)]
    return restore(viewed(Draft("matmul", [left, right], sizes), dims, result))


def matmul(first: Flow, second: Flow) -> Flow:
    if second.rank == 1:
        return squeeze(matmul(first, unsqueeze(second, 1)), [-1])
    if first.rank == 1:
        return squeeze(matmul(unsqueeze(first, 0), second), [-2])
    rank = max(first.rank, second.rank) + 1
    product = contract(with_rank(unsqueeze(first, -1), rank), with_rank(unsqueeze(second, -3), rank), [rank - 2])
    return squeeze(product, [-2])


def check_table(rows: int, columns: int) -> None:
    if rows * columns > MOST_TABLE_ENTRIES:
        raise UnmappedError(f"it would need a table of {rows} by {columns} numbers")


def along(flow: Flow, dim: int, table: Tensor) -> Flow:
    """Applies a fixed linear map [old size, new size] along a dim."""
    return move(matmul(move(flow, dim, -1), flow_of(table)), -1, dim)


@maps("linear")
def _linear(call: Call, x: Operand, weight: Operand, bias: Operand | None) -> Flow:
    matrix, offsets = own(weight), own(bias)
    if matrix is None or len(matrix.shape) != 2:
        result, offsets = matmul(flow_of(x), move(flow_of(weight), 0, -1)), None
    else:
        offsets = offsets if offsets and offsets.shape == matrix.shape[:1] else None
        flow, (axis,) = isolated(flow_of(x), [-1], last=True)
        keys: dict[str, object] = {"features": matrix.shape[0]} | ({} if offsets else {"bias": False})
        tensors = [matrix, offsets] if offsets else [matrix]
        result = flow.on(Draft("linear", [flow.layer], flow.layer.resized({axis: matrix.shape[0]}), keys, tensors))
    return result if bias is None or offsets else add(result, bias)


@maps("matmul mm bmm mv dot linalg_matmul")
def _matmul(call: Call, x: Operand, y: Operand) -> Flow:
    return matmul(flow_of(x), flow_of(y))


@maps("addmm baddbmm")
def _add_matmul(call: Call, start: Operand, x: Operand, y: Operand, beta: float, alpha: float) -> Flow:
    product = affine(matmul(flow_of(x), flow_of(y)), alpha)
    return add(product, scaled(start, beta)) if beta else product


@maps("cumsum")
def _running_sum(call: Call, x: Operand, dim: int, dtype: object) -> Flow:
    check_table(x.shape[dim], x.shape[dim])
    return along(flow_of(x), dim, torch.ones(x.shape[dim], x.shape[dim]).triu())


def subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits in place of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(spans)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", digits[len(digits) - span :]) for term, span in zip(terms, spans, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise UnmappedError(f"no layer takes a diagonal, as {equation} asks")
    return terms, result.replace("...", digits)


@maps("einsum")
def _einsum(call: Call, equation: str, operands: list[Operand], path: object) -> Flow:
    terms, result = subscripts(equation, [len(x.shape) for x in operands])
    letters = list(dict.fromkeys(result + "".join(terms)))
    flows = [
        Flow(flow.layer, tuple(flow.axes[term.index(letter)] if letter in term else () for letter in letters))
        for flow, term in zip(map(flow_of, operands), terms, strict=True)
    ]
    total = flows[0]
    for index, flow in enumerate(flows[1:], 1):
        done = set(terms[index]) & set("".join(terms[:index])) - set(result + "".join(terms[index + 1 :]))
        summed = sorted(map(letters.index, done))
        total = contract(total, flow, summed) if summed else multiply(total, flow)
    extra = range(len(result), len(letters))
    if left := [dim for dim in extra if total.shape[dim] > 1]:
        total = reduce(total, "sum", left, True)
    return squeeze(total, extra) if extra else total
