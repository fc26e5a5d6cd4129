"""The shipped networks learn their problems. Each takes a minute or two."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from harness import ROOT, relative_error, tessera


def train_and_predict(folder, script, data, deck):
    """Follows the deck's own instructions. Returns what `evaluate` says, and the predictions for the test file."""
    subprocess.run([sys.executable, ROOT / "scripts" / script, data], cwd=folder, check=True)
    line = [ROOT / "inputs" / deck, "run.device=cpu"]
    tessera("train", *line, cwd=folder, timeout=1800)
    tessera("predict", *line, "--input", f"{data}/test.h5", "--output", "out.h5", cwd=folder)
    with h5py.File(folder / "out.h5") as file:
        return json.loads(tessera("evaluate", *line, "--json", cwd=folder).stdout), file["predictions"][...]


def test_fashion_mnist_reaches_90_percent(tmp_path):
    result, logits = train_and_predict(tmp_path, "prepare_fashion_mnist.py", "data/fashion-mnist", "fashion-mnist.ini")
    with h5py.File(tmp_path / "data/fashion-mnist/test.h5") as file:
        assert result["accuracy"] == np.mean(logits.argmax(1) == file["targets"][...]) >= 0.9


def test_the_surrogate_has_a_tenth_of_the_error_of_the_mean(tmp_path):
    result, fields = train_and_predict(tmp_path, "prepare_heat.py", "data/heat", "surrogate.ini")
    with h5py.File(tmp_path / "data/heat/test.h5") as file:
        truth = file["temperature"][...].astype(np.float64)
    error = np.sqrt(np.mean((fields - truth) ** 2))
    np.testing.assert_allclose(result["rmse"], [error], rtol=1e-3)
    assert error < 0.1 * np.sqrt(np.mean((truth - truth.mean(0)) ** 2))  # The mean field is better than one number.


@pytest.mark.parametrize(("deck", "sizes"), [("flow.ini", [32]), ("flow-fno.ini", [32, 64])])
def test_a_rollout_follows_the_flow_for_ten_frames(tmp_path, deck, sizes):
    script = [sys.executable, ROOT / "scripts/prepare_flow.py"]
    subprocess.run([*script, "data/flow"], cwd=tmp_path, check=True)
    line = [ROOT / "inputs" / deck, "run.device=cpu"]
    tessera("train", *line, cwd=tmp_path, timeout=1800)
    for size in sizes:
        subprocess.run([*script, str(size), f"--size={size}", "--train=1", "--frames=12"], cwd=tmp_path, check=True)
        source = tmp_path / f"{size}/test/flow.hdf5"
        tessera("predict", *line, "--input", source, "--output", "out.h5", "--rollout", 10, cwd=tmp_path)
        with h5py.File(source) as test, h5py.File(tmp_path / "out.h5") as rollout:
            truth = np.moveaxis(test["t1_fields/velocity"][:, -1], -1, 1)
            assert relative_error(rollout["predictions"][::11, -1, 1:], truth) < 0.3  # Standing still gives 1.
