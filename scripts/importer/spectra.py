"""Spectral convolutions, however they are written.

Between the forward and the inverse transform, each frequency carries a label that says what it holds. The module's own
slices, shifts and copies move the labels. The inverse transform then looks for the layers that give the same labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import isclose, prod
from typing import Any

import torch
from torch import Tensor

from importer.arithmetic import add, affine
from importer.errors import UnmappedError
from importer.layout import arranged, flow_of, is_batch_first, within_samples
from importer.products import subscripts
from importer.registry import Call, given, maps
from importer.values import Draft, Flow, Operand, Stored

# A label is 0 for a zero. Otherwise it has three fields, from the lowest: 1 + the input's frequency, the index among a
# weight's modes, and 1 + the weight's number, or 0 before any product. It is negative if only the real part is left.
FIELD = 1 << 26
ONLY_CONVOLUTIONS = "a spectrum can only be cut, shifted, multiplied by weights [in, out, modes] and transformed back"


@dataclass(frozen=True, eq=False)
class Modes:
    """A view of complex weights. Each element is its own index in the stored tensor."""

    weight: Stored
    indices: Tensor


@dataclass(frozen=True, eq=False)
class Spectrum:
    source: Flow
    labels: Tensor  # One for all samples and channels.
    weights: list[Stored]  # Shared by all that come from one transform.
    scale: float  # What the transforms so far have multiplied by.
    shifts: int = 0  # How often fftshift was applied, less ifftshift.
    inverted: frozenset[int] = frozenset()


def _dims(rank: int, sizes: int | list[int] | None, dims: int | list[int] | None) -> tuple[list[int], list[int] | None]:
    listed = [sizes] if isinstance(sizes, int) else sizes
    dims = [dims] if isinstance(dims, int) else dims or list(range(-len(listed) if listed else -rank, 0))
    return [dim % rank for dim in dims], listed


def _norm_exponent(norm: str | None, inverse: bool) -> float:
    return -0.5 if norm == "ortho" else -1 if (norm == "forward") != inverse else 0


@maps("fft_rfft fft_rfft2 fft_rfftn")
def _transform(call: Call, x: Operand, sizes: Any, dims: Any, norm: str | None) -> Spectrum:
    flow = flow_of(x)
    dims, sizes = _dims(flow.rank, sizes, dims)
    within_samples(flow, dims)
    if (
        sorted(dims) != list(range(2, flow.rank))
        or dims[-1] != flow.rank - 1
        or len(dims) > 3
        or not is_batch_first(flow)
    ):
        raise UnmappedError("it must transform all of the 1 to 3 dims that follow the batch and the channels")
    if sizes and any(size not in (-1, flow.shape[dim]) for size, dim in zip(sizes, dims, strict=True)):
        raise UnmappedError("it must keep the size of the grid")
    if prod(call.shape[2:]) >= FIELD:
        raise UnmappedError("the example's grid is too large; export with a smaller one")
    labels = torch.arange(1, prod(call.shape[2:]) + 1).reshape(1, 1, *call.shape[2:])
    scale = prod(flow.shape[2:]) ** _norm_exponent(norm, inverse=False)
    source = arranged(flow, [[dim] for dim in range(1, flow.rank)])
    return Spectrum(source, labels, [], scale)


def complex_weights(weight: Stored) -> Modes:
    shape = _weight_shape(weight)
    return Modes(weight, torch.arange(prod(shape), dtype=torch.int32).reshape(shape))


def _weight_shape(weight: Stored) -> tuple[int, ...]:
    return weight.shape if weight.tensor.is_complex() else weight.shape[:-1]


@maps("slice.Tensor", of=Modes)
def _cut_weights(call: Call, modes: Modes, *bounds: object) -> Modes:
    return replace(modes, indices=call.target(modes.indices, *bounds))


@maps("alias clone", of=Modes)
def _same_weights(call: Call, modes: Modes, memory_format: object = None) -> Modes:
    return modes


@maps("view_as_complex")
def _as_complex(call: Call, x: Operand) -> Modes:
    if not isinstance(x, Stored):
        raise UnmappedError("complex numbers are supported only inside a spectral convolution")
    return complex_weights(x)


@maps("einsum", of=Spectrum)
def _mix_channels(call: Call, equation: str, operands: list[object], path: object) -> Spectrum:
    at = int(isinstance(operands[-1], Spectrum))
    x, modes = operands[-at], operands[at - 1]
    if len(operands) != 2 or not isinstance(x, Spectrum) or not isinstance(modes, Modes):
        raise UnmappedError("the weights of a spectral convolution must be one dense parameter")
    ranks = [x.labels.dim(), modes.indices.dim()]
    terms, result = subscripts(equation, ranks[::-1] if at else ranks)
    ours, shape = terms[at], _weight_shape(modes.weight)
    fits = result == ours[0] + result[1:2] + ours[2:] and terms[1 - at] == ours[1] + result[1:]
    if not fits or len(shape) != x.labels.dim() or modes.indices.shape != (*shape[:2], *x.labels.shape[2:]):
        raise UnmappedError(ONLY_CONVOLUTIONS)
    if x.inverted or (x.labels >= FIELD).any() or (x.labels < 0).any():
        raise UnmappedError(ONLY_CONVOLUTIONS)
    x.weights.append(modes.weight)
    marks = (len(x.weights) * FIELD + modes.indices[:1, :1].long()) * FIELD
    return replace(x, labels=torch.where(x.labels > 0, x.labels + marks, 0))


def _together(values: Sequence[object]) -> tuple[Spectrum, list[Tensor]]:
    """The labels of spectra of one transform, and of zeros."""
    spectra = [value for value in values if isinstance(value, Spectrum)]
    first, labels = spectra[-1], []
    if any((x.weights is not first.weights or x.scale != first.scale or x.inverted != first.inverted) for x in spectra):
        raise UnmappedError("it combines the spectra of different transforms")
    for value in values:
        if isinstance(value, Spectrum):
            labels.append(value.labels)
        elif isinstance(value, Tensor) and not value.any():
            labels.append(torch.zeros((1, 1, *value.shape[2:]) if value.dim() else (), dtype=torch.int64))
        else:
            raise UnmappedError(ONLY_CONVOLUTIONS)
    return first, labels


def _frequency_dims(x: Spectrum, dims: Sequence[int]) -> None:
    if any(dim % x.labels.dim() in {0, 1, *x.inverted} for dim in dims):
        raise UnmappedError(ONLY_CONVOLUTIONS)


@maps("alias clone _to_copy", of=Spectrum)
def _same(call: Call, x: Spectrum, *placement: object) -> Spectrum:
    return x


@maps("slice.Tensor select.int", of=Spectrum)
def _cut(call: Call, x: Spectrum, dim: int, *bounds: int) -> Spectrum:
    if call.name == "slice" and call.shape == call.inputs[0].shape:
        return x
    _frequency_dims(x, [dim])
    return replace(x, labels=call.target(x.labels, dim, *bounds))


@maps("slice_scatter select_scatter", of=Spectrum)
def _put(call: Call, base: object, part: object, dim: int, *bounds: Any) -> Spectrum:
    x, (old, new) = _together([base, part])
    if call.name == "slice_scatter" and len(range(call.shape[dim])[slice(*bounds)]) == call.shape[dim]:
        return replace(x, labels=new)
    _frequency_dims(replace(x, labels=old), [dim])
    return replace(x, labels=call.target(old, new, dim, *bounds))


@maps("copy", of=Spectrum)
def _copy(call: Call, overwritten: object, x: object, non_blocking: bool) -> object:
    return x.expand(call.shape) if isinstance(x, Tensor) else x


@maps("cat", of=Spectrum)
def _concat(call: Call, parts: list[object], dim: int) -> Spectrum:
    x, labels = _together(parts)
    _frequency_dims(x, [dim])
    return replace(x, labels=torch.cat(labels, dim))


@maps("pad", of=Spectrum)
def _pad(call: Call, x: Spectrum, sides: list[int], mode: str, value: float | None) -> Spectrum:
    if mode != "constant" or value:
        raise UnmappedError(ONLY_CONVOLUTIONS)
    _frequency_dims(x, range(-len(sides) // 2, 0))
    return replace(x, labels=torch.constant_pad_nd(x.labels, sides))


@maps("add", of=Spectrum)
def _add(call: Call, first: object, second: object, alpha: float) -> Spectrum:
    x, (one, other) = _together([first, second])
    if alpha != 1 or ((one != 0) & (other != 0)).any():
        raise UnmappedError("spectra can be added only where one of them is zero")
    return replace(x, labels=one + other)


@maps("fft_fftshift fft_ifftshift", of=Spectrum)
def _shift(call: Call, x: Spectrum, dims: list[int] | None) -> Spectrum:
    _frequency_dims(x, dims or [0])
    return replace(x, labels=call.target(x.labels, dims), shifts=x.shifts + (-1 if "ifft" in call.name else 1))


@maps("view_as_real", of=Spectrum)
def _as_pairs(call: Call, x: Spectrum) -> Spectrum:
    return replace(x, labels=torch.stack([x.labels.abs(), x.labels.clamp(min=0)], -1))


@maps("imag", of=Spectrum)
def _imaginary(call: Call, x: Spectrum) -> Spectrum:
    return replace(x, labels=x.labels.clamp(min=0))


@maps("view_as_complex", of=Spectrum)
def _from_pairs(call: Call, x: Spectrum) -> Spectrum:
    real, imaginary = x.labels.unbind(-1)
    if ((imaginary != real) & (imaginary != 0)).any():
        raise UnmappedError(ONLY_CONVOLUTIONS)
    return replace(x, labels=torch.where(imaginary == 0, -real, real))


@maps("fft_ifft fft_ifft2 fft_ifftn", of=Spectrum)
def _invert(call: Call, x: Spectrum, sizes: Any, dims: Any, norm: str | None) -> Spectrum:
    grid, labels = x.source.shape, x.labels
    dims, _ = _dims(len(grid), sizes, dims)
    _frequency_dims(x, dims)
    if labels.dim() != len(grid):
        raise UnmappedError(ONLY_CONVOLUTIONS)
    for dim in dims:
        if call.shape[dim] != grid[dim]:
            raise UnmappedError("it must give the size of the grid that was transformed")
        size = grid[dim] // 2 + 1 if dim == len(grid) - 1 else grid[dim]
        labels = torch.constant_pad_nd(labels, [0, 0] * (len(grid) - 1 - dim) + [0, size - labels.shape[dim]])
    scale = x.scale * prod(grid[dim] for dim in dims) ** _norm_exponent(norm, inverse=True)
    return replace(x, labels=labels, scale=scale, inverted=x.inverted | set(dims))


def _layer_labels(grid: Sequence[int], modes: Sequence[int], lowest: Sequence[int] | None, odd_shift: bool) -> Tensor:
    """What a spectral_conv layer computes, without the weight's number."""
    sizes = [*grid[:-1], grid[-1] // 2 + 1]
    frequencies, indices, places = torch.tensor(0), torch.tensor(0), []
    for axis, (size, count) in enumerate(zip(sizes, modes, strict=True)):
        kept, last = torch.arange(min(size, count)), axis == len(sizes) - 1
        own = kept if last else (kept + (lowest[axis] if lowest else -(len(kept) // 2))) % size
        frequencies = frequencies[..., None] * size + own
        indices = indices[..., None] * count + kept + (0 if last else (count - len(kept)) // 2)
        places.append((own - 1) % size if odd_shift and size % 2 and not last else own)
    labels = torch.zeros(sizes, dtype=torch.int64)
    labels[torch.meshgrid(*places, indexing="ij")] = indices * FIELD + frequencies + 1
    return labels


def _convolution(x: Spectrum, weight: Stored, labels: Tensor) -> Flow:
    grid, (_, channels, *modes) = x.source.shape[2:], _weight_shape(weight)
    odd_shift = x.shifts == 2
    choices: list[list[int] | None] = [None]
    corner = labels[(labels > 0) & (labels < FIELD)]
    if len(corner) == 1 and all(count <= size for count, size in zip(modes, labels.shape, strict=True)):
        starts = zip(map(int, torch.unravel_index(corner[0] - 1, labels.shape)), grid[:-1], strict=False)
        choices.append([start - size if 2 * start >= size else start for start, size in starts])
    for lowest in choices:
        if torch.equal(labels, _layer_labels(grid, modes, lowest, odd_shift)):
            break
    else:
        raise UnmappedError(
            f"the modes of {weight.name} must all be used, on one block of frequencies that no other weight overwrites"
        )
    defaults: dict[str, object] = {"lowest_modes": None, "odd_shift": False, "complex": True}
    keys = given(defaults, channels=channels, modes=[*modes[:-1], max(1, 2 * modes[-1] - 2)], odd_shift=odd_shift)
    keys |= {"lowest_modes": lowest} if lowest else {}
    keys |= given(defaults, complex=weight.tensor.is_complex(), bias=False)
    return x.source.on(Draft("spectral_conv", [x.source.layer], (channels, *grid), keys, [weight]))


@maps("fft_irfft fft_irfft2 fft_irfftn", of=Spectrum)
def _transform_back(call: Call, x: Spectrum, sizes: Any, dims: Any, norm: str | None) -> Flow:
    grid = x.source.shape[2:]
    last = _dims(len(call.shape), sizes, dims)[0][-1]
    x = _invert(call, x, sizes, dims, norm)
    labels = x.labels[0, 0]
    # The transform reads no imaginary part at frequency 0 or at the Nyquist frequency.
    if len(x.inverted) < len(grid) or last != len(grid) + 1 or (labels[..., 1 : (grid[-1] + 1) // 2] < 0).any():
        raise UnmappedError(ONLY_CONVOLUTIONS)
    numbers, labels = labels.abs() // FIELD**2, labels.abs() % FIELD**2
    if not numbers.any() or ((numbers == 0) & (labels > 0)).any():
        raise UnmappedError("every frequency that it keeps must have been multiplied by weights")
    parts = [_convolution(x, x.weights[n - 1], labels * (numbers == n)) for n in numbers.unique().tolist() if n]
    result = reduce(add, parts)
    if not isclose(x.scale * prod(grid), 1):
        result = affine(result, x.scale * prod(grid))
        result.layer.holds = range(2, result.rank)
    return result
