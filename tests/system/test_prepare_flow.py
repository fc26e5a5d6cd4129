"""scripts/prepare_flow.py solves the equations that it names, and writes files that Tessera takes for The Well's."""

import subprocess
import sys

import h5py
import numpy as np

import prepare_flow
from harness import ROOT, relative_error, tessera


def generate(folder, *options):
    line = [sys.executable, ROOT / "scripts/prepare_flow.py", folder, "--train=1", "--test=1", "--frames=3", *options]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_flow_obeys_the_navier_stokes_equations(monkeypatch):
    monkeypatch.setattr(prepare_flow, "FRAME_INTERVAL", dt := 1e-3)
    size = 48
    frames = prepare_flow.Solver(size).trajectory(np.random.default_rng(1), 3, size)
    (_, before), (pressure, velocity), (_, after) = frames

    def slope(field, axis):
        waves = 1j * np.fft.fftfreq(size, 1 / size).reshape(-1, *[1] * (field.ndim - 1 - axis))
        return np.fft.ifft(waves * np.fft.fft(field, axis=axis), axis=axis).real

    assert np.abs(slope(velocity[..., 0], 0) + slope(velocity[..., 1], 1)).max() < 1e-10
    change = -np.stack([slope(pressure, axis) for axis in (0, 1)], -1)
    for axis in (0, 1):
        change += prepare_flow.VISCOSITY * slope(slope(velocity, axis), axis)
        change -= velocity[..., [axis]] * slope(velocity, axis)
    assert relative_error((after - before) / (2 * dt), change) < 1e-4


def test_a_finer_grid_has_the_same_flow_in_the_wells_layout(tmp_path):
    velocities = []
    for size in (32, 64):
        assert generate(tmp_path / str(size), f"--size={size}").returncode == 0
        with h5py.File(tmp_path / f"{size}/test/flow.hdf5") as file:
            velocities.append(file["t1_fields/velocity"][...])
    assert relative_error(velocities[0], velocities[1][:, :, ::2, ::2]) < 0.01
    suggested = tessera("inspect", tmp_path / "32/valid/flow.hdf5").stdout
    assert "/t0_fields/pressure:ntss, /t1_fields/velocity:ntssc" in suggested


def test_nothing_is_written_if_one_file_exists(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/flow.hdf5").write_text("mine")
    result = generate(tmp_path)
    assert result.returncode == 2
    assert "exists" in result.stderr
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["mine"]
