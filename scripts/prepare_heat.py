"""Generates a surrogate problem as train.h5 and test.h5: the steady temperature of a heated square plate.

The plate conducts unevenly, loses heat through its faces, and has its edges at the ambient temperature:

    -div(conductivity grad T) + LOSS (T - ambient) = source

The inputs are /conductivity in W/(m K) and /source in W/m^3, both [N, size, size], and /ambient in K, [N].
The target is /temperature in K, [N, size, size]. No dataset has a channel axis.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preparation.hdf5_output import new_hdf5_file

Fields = NDArray[np.float32]  # [plates, size, size]

SIDE = 0.1  # m
LOSS = 2e5  # W/(m^3 K)
PLATES_AT_A_TIME = 32


def smooth_noise(random: np.random.Generator, plates: int, size: int, length: float) -> Fields:
    """Gaussian fields of unit variance, correlated over `length` times the side."""
    cells = (np.arange(size) + 0.5) / size
    seeds = np.arange(-2 * length, 1 + 2 * length, length / 2)
    blur = np.exp(-(((cells[:, np.newaxis] - seeds) / length) ** 2))
    blur /= np.linalg.norm(blur, axis=1, keepdims=True)
    fields: Fields = (blur @ random.standard_normal((plates, len(seeds), len(seeds))) @ blur.T).astype(np.float32)
    return fields


def face_conductances(conductivity: Fields) -> Fields:
    """Between neighbours along the last axis, with an edge half a cell away at either end."""
    resistance = np.pad(0.5 / conductivity, [(0, 0), (0, 0), (1, 1)])
    conductances: Fields = (conductivity.shape[-1] / SIDE) ** 2 / (resistance[..., :-1] + resistance[..., 1:])
    return conductances


def temperature_rise(conductivity: Fields, source: Fields) -> Fields:
    """Finite volumes, solved by conjugate gradients with the diagonal as preconditioner."""
    across = face_conductances(conductivity)
    down = face_conductances(conductivity.swapaxes(1, 2)).swapaxes(1, 2)
    diagonal = LOSS + across[:, :, :-1] + across[:, :, 1:] + down[:, :-1] + down[:, 1:]

    def heat_lost(rise: Fields) -> Fields:
        lost: Fields = diagonal * rise
        lost[:, :, 1:] -= across[:, :, 1:-1] * rise[:, :, :-1]
        lost[:, :, :-1] -= across[:, :, 1:-1] * rise[:, :, 1:]
        lost[:, 1:] -= down[:, 1:-1] * rise[:, :-1]
        lost[:, :-1] -= down[:, 1:-1] * rise[:, 1:]
        return lost

    def dot(first: Fields, second: Fields) -> Fields:
        products: Fields = np.einsum("pij,pij->p", first, second)
        return products[:, np.newaxis, np.newaxis]

    rise, residual = np.zeros_like(source), source.copy()
    direction = residual / diagonal
    error = dot(residual, direction)
    tolerance = 1e-10 * error
    while (error > tolerance).any():
        lost = heat_lost(direction)
        step = error / dot(direction, lost)
        rise += step * direction
        residual -= step * lost
        correction = residual / diagonal
        previous, error = error, dot(residual, correction)
        direction = correction + error / previous * direction
    return rise


def write_plates(path: Path, count: int, size: int, random: np.random.Generator) -> None:
    with new_hdf5_file(path) as file:
        for name, units in {"conductivity": "W/(m K)", "source": "W/m^3", "temperature": "K"}.items():
            file.create_dataset(name, (count, size, size), np.float32).attrs["units"] = units
        file.create_dataset("ambient", (count,), np.float32).attrs["units"] = "K"
        for first in range(0, count, PLATES_AT_A_TIME):
            plates = min(PLATES_AT_A_TIME, count - first)
            conductivity = 20 * np.exp(0.5 * smooth_noise(random, plates, size, 0.15))
            source = 1e7 * np.exp(0.7 * smooth_noise(random, plates, size, 0.1))
            ambient = random.uniform(280, 310, plates)
            rows = slice(first, first + plates)
            file["conductivity"][rows], file["source"][rows], file["ambient"][rows] = conductivity, source, ambient
            file["temperature"][rows] = ambient[:, np.newaxis, np.newaxis] + temperature_rise(conductivity, source)
    print(f"{path}: {count:,} plates of {size} x {size} cells")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the two files")
    parser.add_argument("--train", type=int, default=2048, help="plates in train.h5 (default: %(default)s)")
    parser.add_argument("--test", type=int, default=256, help="plates in test.h5 (default: %(default)s)")
    parser.add_argument("--size", type=int, default=32, help="cells along a side (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="(default: %(default)s)")
    options = parser.parse_args()
    if min(options.train, options.test) < 1 or options.size < 4 or options.seed < 0:
        parser.error("--train and --test must be at least 1, --size at least 4, and --seed at least 0")
    try:
        for stream, (name, count) in enumerate({"train.h5": options.train, "test.h5": options.test}.items()):
            write_plates(options.folder / name, count, options.size, np.random.default_rng([options.seed, stream]))
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
