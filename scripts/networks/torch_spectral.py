"""The layer spectral_conv in PyTorch: by FFT, or by real products with tables for formats without complex numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Band:
    """The frequencies that the layer keeps along one axis of the grid."""

    size: int
    weights: slice
    read: range
    written: range


def bands_of(grid: list[int], stored_modes: list[int], keys: Mapping[str, Any]) -> list[Band]:
    lowest_modes = keys["lowest_modes"]
    bands = []
    for axis, (size, modes) in enumerate(zip(grid[:-1], stored_modes[:-1], strict=True)):
        kept = min(modes, size)
        if lowest_modes == "auto":
            lowest = -(kept // 2)
        elif kept == modes:
            lowest = lowest_modes[axis % len(lowest_modes)]
        else:
            raise ValueError(f"{modes} modes do not fit an axis of {size} points")
        first, shifted = (modes - kept) // 2, lowest - (size % 2 if keys["odd_shift"] else 0)
        bands.append(
            Band(size, slice(first, first + kept), range(lowest, lowest + kept), range(shifted, shifted + kept))
        )
    kept = min(stored_modes[-1], grid[-1] // 2 + 1)
    return [*bands, Band(grid[-1], slice(kept), range(kept), range(kept))]


def by_fft(x: Tensor, weight: Tensor, bands: list[Band]) -> Tensor:
    def places(frequencies: range, size: int) -> Tensor:
        return torch.arange(frequencies.start, frequencies.stop, device=x.device) % size

    spectrum = torch.fft.rfftn(x, dim=list(range(2, x.ndim)))
    for axis, band in enumerate(bands, 2):
        spectrum = spectrum.index_select(axis, places(band.read, band.size))
    spectrum = torch.einsum("bi...,io...->bo...", spectrum, torch.complex(weight[..., 0], weight[..., 1]))
    for axis, band in enumerate(bands[:-1], 2):
        whole = spectrum.new_zeros(*spectrum.shape[:axis], band.size, *spectrum.shape[axis + 1 :])
        spectrum = torch.fft.ifft(whole.index_copy(axis, places(band.written, band.size), spectrum), dim=axis)
    result: Tensor = torch.fft.irfft(spectrum, bands[-1].size)
    return result


def by_tables(x: Tensor, weight: Tensor, bands: list[Band]) -> Tensor:
    def waves(frequencies: range, size: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [frequencies, size]. Python works them out, so that they are exported as constants."""
        angles = [[2 * math.pi * (k * j % size) / size for j in range(size)] for k in frequencies]
        cosines, sines = ([[wave(angle) for angle in row] for row in angles] for wave in (math.cos, math.sin))
        return x.new_tensor(cosines), x.new_tensor(sines)

    def turned(real: Tensor, imaginary: Tensor, axis: int, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
        a, b = real.transpose(axis, -1), imaginary.transpose(axis, -1)
        return (a @ cosines - b @ sines).transpose(axis, -1), (a @ sines + b @ cosines).transpose(axis, -1)

    def mixed(spectrum: Tensor, part: int) -> Tensor:
        product = spectrum.flatten(2).permute(2, 0, 1) @ weight[..., part].flatten(2).permute(2, 0, 1)
        return product.permute(1, 2, 0).reshape(x.shape[0], *weight.shape[1:-1])

    last = bands[-1]
    last_cosines, last_sines = waves(last.read, last.size)
    real, imaginary = x @ last_cosines.T, x @ -last_sines.T
    for axis, band in enumerate(bands[:-1], 2):
        cosines, sines = waves(band.read, band.size)
        real, imaginary = turned(real, imaginary, axis, cosines.T, -sines.T)
    real, imaginary = mixed(real, 0) - mixed(imaginary, 1), mixed(real, 1) + mixed(imaginary, 0)
    for axis, band in enumerate(bands[:-1], 2):
        real, imaginary = turned(real, imaginary, axis, *waves(band.written, band.size))
    # A frequency stands for its negative too, unless the two are the same.
    points = math.prod(band.size for band in bands)
    shares = x.new_tensor([[(2 if 2 * k % last.size else 1) / points] for k in last.written])
    return real @ (shares * last_cosines) - imaginary @ (shares * last_sines)


def spectral_conv(x: Tensor, weight: Tensor, bias: Tensor | None, keys: Mapping[str, Any], tables: bool) -> Tensor:
    pairs = torch.view_as_real(weight) if weight.is_complex() else weight
    bands = bands_of(list(x.shape[2:]), list(pairs.shape[2:-1]), keys)
    pairs = pairs[(slice(None), slice(None), *(band.weights for band in bands))].to(x.dtype)
    result = (by_tables if tables else by_fft)(x, pairs, bands)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(bands))
