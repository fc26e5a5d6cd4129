"""Generates decaying turbulence on a periodic square in The Well's layout, as flow.hdf5 in train/, valid/ and test/.

The flow obeys the incompressible Navier-Stokes equations. Each trajectory starts from random eddies that drift in a
random direction. The fields are /t0_fields/pressure, [trajectories, frames, size, size], and /t1_fields/velocity,
which has a last axis of two components. Every --size up to 48 samples the same flows, and larger ones solve them finer.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from preparation.hdf5_output import new_hdf5_file
from preparation.new_file import refuse_existing

Spectrum = NDArray[np.complex128]  # As rfft2 gives it, over the last two axes.
Field = NDArray[np.float64]

SIDE = 2 * math.pi
VISCOSITY = 0.01
FRAME_INTERVAL = 0.2
DRIFT = 1.0
LARGEST_FIRST_MODE = 6
COARSEST_SOLVER = 48
COURANT_NUMBER = 0.9


class Solver:
    """A pseudo-spectral method for the vorticity, with the two-thirds rule and Runge and Kutta's classical steps."""

    def __init__(self, points: int) -> None:
        self.points = points
        self.kx = np.fft.fftfreq(points, 1 / points)[:, np.newaxis]
        self.ky = np.fft.rfftfreq(points, 1 / points)
        self.squares = self.kx**2 + self.ky**2
        self.inverse_squares = np.divide(1, self.squares, out=np.zeros_like(self.squares), where=self.squares > 0)
        self.unaliased = (abs(self.kx) < points / 3) & (self.ky < points / 3)

    def field(self, spectrum: Spectrum) -> Field:
        return np.fft.irfft2(spectrum, (self.points, self.points), norm="forward")

    def spectrum(self, field: Field) -> Spectrum:
        result: Spectrum = np.fft.rfft2(field, norm="forward") * self.unaliased
        return result

    def velocity(self, vorticity: Spectrum) -> Spectrum:
        stream = vorticity * self.inverse_squares
        return np.stack([1j * self.ky * stream, -1j * self.kx * stream])

    def pressure(self, vorticity: Spectrum) -> Spectrum:
        u, v = self.field(self.velocity(vorticity))
        xx, xy, yy = self.spectrum(np.stack([u * u, u * v, v * v]))
        result: Spectrum = -(self.kx**2 * xx + 2 * self.kx * self.ky * xy + self.ky**2 * yy) * self.inverse_squares
        return result

    def advection(self, vorticity: Spectrum) -> Spectrum:
        u, v = self.field(self.velocity(vorticity))
        shear, strain = self.spectrum(np.stack([u * v, v * v - u * u]))
        result: Spectrum = (self.kx**2 - self.ky**2) * shear + self.kx * self.ky * strain
        return result

    def first_vorticity(self, random: np.random.Generator) -> Spectrum:
        """Eddies of about a third of the side, with a root-mean-square speed of 1."""
        modes = np.arange(-LARGEST_FIRST_MODE, LARGEST_FIRST_MODE + 1)
        vorticity = np.zeros(self.squares.shape, np.complex128)
        real, imaginary = random.standard_normal((2, len(modes), LARGEST_FIRST_MODE + 1))
        vorticity[modes, : LARGEST_FIRST_MODE + 1] = real + 1j * imaginary
        vorticity = self.spectrum(self.field(vorticity * self.squares * np.exp(-self.squares / 6)))
        return vorticity / math.sqrt(2 * np.mean(self.field(self.velocity(vorticity)) ** 2))

    def next_frame(self, vorticity: Spectrum, drift: Field) -> Spectrum:
        fastest = abs(self.field(self.velocity(vorticity))).sum(0).max()
        steps = math.ceil(FRAME_INTERVAL * fastest * self.points / SIDE / COURANT_NUMBER)
        dt = FRAME_INTERVAL / steps
        # Viscosity and drift are linear, so this factor integrates them exactly over half a step.
        half = np.exp(-dt / 2 * (VISCOSITY * self.squares + 1j * (drift[0] * self.kx + drift[1] * self.ky)))
        for _ in range(steps):
            a = self.advection(vorticity)
            b = self.advection(half * (vorticity + dt / 2 * a))
            c = self.advection(half * vorticity + dt / 2 * b)
            d = self.advection(half * (half * vorticity + dt * c))
            vorticity = half * (half * (vorticity + dt / 6 * a) + dt / 3 * (b + c)) + dt / 6 * d
        return vorticity

    def sampled(self, spectra: Spectrum, size: int) -> Field:
        """The modes that a grid of `size` points resolves, on that grid."""
        highest = (size - 1) // 2
        modes = np.arange(-highest, highest + 1)
        kept = np.zeros((len(spectra), size, size // 2 + 1), np.complex128)
        kept[:, modes, : highest + 1] = spectra[:, modes, : highest + 1]
        return np.fft.irfft2(kept, (size, size), norm="forward")

    def trajectory(self, random: np.random.Generator, frames: int, size: int) -> Iterator[tuple[Field, Field]]:
        """Each frame's pressure and velocity."""
        vorticity, direction = self.first_vorticity(random), random.uniform(0, 2 * math.pi)
        drift = DRIFT * np.array([math.cos(direction), math.sin(direction)])
        for _ in range(frames):
            vorticity = self.next_frame(vorticity, drift)
            pressure, u, v = self.sampled(np.stack([self.pressure(vorticity), *self.velocity(vorticity)]), size)
            yield pressure, np.stack([u, v], -1) + drift


def write_layout(file: h5py.File, trajectories: int, frames: int, size: int) -> None:
    """All of The Well's groups and attributes, with the fields still unwritten."""
    fixed = {"sample_varying": False, "time_varying": False}
    file.attrs.update(dataset_name="flow", grid_type="cartesian", n_spatial_dims=2, n_trajectories=trajectories)
    file.attrs["simulation_parameters"], file.attrs["viscosity"] = ["viscosity"], VISCOSITY
    file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
    file.create_dataset("dimensions/time", data=FRAME_INTERVAL * np.arange(frames), dtype="f4").attrs.update(fixed)
    for axis in "xy":
        file.create_dataset(f"dimensions/{axis}", data=SIDE / size * np.arange(size), dtype="f4").attrs.update(fixed)
        boundary = file.create_group(f"boundary_conditions/{axis}_periodic")
        boundary.attrs.update(fixed, associated_dims=[axis], associated_fields=[], bc_type="PERIODIC")
        boundary["mask"] = np.isin(np.arange(size), [0, size - 1])
    groups = {"scalars": ["viscosity"], "t0_fields": ["pressure"], "t1_fields": ["velocity"], "t2_fields": []}
    for group, names in groups.items():
        file.create_group(group).attrs["field_names"] = names
    file.create_dataset("scalars/viscosity", data=VISCOSITY, dtype="f4").attrs.update(fixed)
    for name, components in {"t0_fields/pressure": (), "t1_fields/velocity": (2,)}.items():
        field = file.create_dataset(name, (trajectories, frames, size, size, *components), "f4")
        field.attrs.update(dim_varying=[True, True], sample_varying=True, time_varying=True)


def write_flows(path: Path, trajectories: int, frames: int, size: int, random: np.random.Generator) -> None:
    solver = Solver(max(size, COARSEST_SOLVER))
    with new_hdf5_file(path) as file:
        write_layout(file, trajectories, frames, size)
        for number in range(trajectories):
            pressure, velocity = zip(*solver.trajectory(random, frames, size), strict=True)
            file["t0_fields/pressure"][number], file["t1_fields/velocity"][number] = pressure, velocity
    print(f"{path}: {trajectories:,} trajectories of {frames} frames on {size} x {size} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the three folders")
    parser.add_argument("--train", type=int, default=128, help="trajectories in train/ (default: %(default)s)")
    parser.add_argument("--test", type=int, default=8, help="in each of valid/ and test/ (default: %(default)s)")
    parser.add_argument("--frames", type=int, default=22, help="frames in a trajectory (default: %(default)s)")
    parser.add_argument("--size", type=int, default=32, help="points along a side (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="(default: %(default)s)")
    options = parser.parse_args()
    if min(options.train, options.test, options.frames) < 1 or options.size < 4 or options.seed < 0:
        parser.error("--train, --test and --frames must be at least 1, --size at least 4, and --seed at least 0")
    counts = {"train": options.train, "valid": options.test, "test": options.test}
    files = {options.folder / split / "flow.hdf5": count for split, count in counts.items()}
    try:
        for path in files:
            refuse_existing(path)
        for stream, (path, count) in enumerate(files.items()):
            write_flows(path, count, options.frames, options.size, np.random.default_rng([options.seed, stream]))
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
