"""Context ranks read, score and predict only their parts of a field."""

import json

import h5py
import numpy as np
import pytest

from equivalence import TOLERANCE, disagreements, pinned
from field_networks import conv, write_network
from harness import relative_error, tessera
from tiny_networks import read_predictions

GRID = (12, 8)
TOO_MANY_TO_KEEP = 400_000


def sparse(file, name, values, rows):
    """A dataset of so many rows, of which the file holds only the first."""
    shape = values.shape[1:]
    file.create_dataset(name, (rows, *shape), "f4", chunks=(1, *shape), fillvalue=1)[: len(values)] = values


def test_trajectories_with_static_fields_and_weights(tmp_path):
    random = np.random.default_rng(1)
    with h5py.File(tmp_path / "flow.h5", "w") as file:
        sparse(file, "flow", random.normal(size=(20, *GRID, 2)), TOO_MANY_TO_KEEP)
        file["depth"], file["latitude"] = random.normal(size=GRID), random.normal(size=12)
        file["longitude"], file["area"] = random.normal(size=8), random.random(GRID).round(1)
    keys = {"model.loss": "mse", "data.train": tmp_path / "flow.h5", "data.shuffle": False, "data.normalize": "none"}
    keys |= {"data.inputs": ["/flow", "/depth", "/latitude", "/longitude"], "data.targets": "/flow"}
    keys |= {"data.axes": ["/flow:tssc", "/depth:ss", "/latitude:s", "/longitude:s", "/area:ss"], "data.history": 2}
    deck = write_network(tmp_path, {"last": conv(2)}, keys | {"data.loss_weights": "/area"})
    tessera("train", deck)
    assert disagreements(deck, tmp_path / "split", 6, pinned("parallel.context=3")) == {}


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_targets_that_are_not_on_the_grid(tmp_path, loss):
    random = np.random.default_rng(2)
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        sparse(file, "inputs", random.normal(size=(20, 2, *GRID)), TOO_MANY_TO_KEEP)
        targets = random.normal(size=(20, 3)) if loss == "mse" else random.integers(3, size=20)
        file["targets"] = np.resize(targets, (TOO_MANY_TO_KEEP, *targets.shape[1:]))
    layers = {"stem": conv(2), "flat": {"type": "flatten"}, "last": {"type": "linear", "features": 3}}
    keys = {"model.loss": loss, "data.train": tmp_path / "samples.h5", "data.shuffle": False, "data.normalize": "none"}
    deck = write_network(tmp_path, layers, keys)
    tessera("train", deck)
    assert disagreements(deck, tmp_path / "split", 4, pinned("parallel.context=2")) == {}


def channel_figures(run):
    record = json.loads((run / "channels.json").read_text())
    pictures = [picture[kind] for picture in record["pictures"] for kind in ("truth", "error")]
    numbers = [channel[key] for channel in record["channels"] for key in ("rmse", "deviation")]
    numbers += [picture[key] for picture in pictures for key in ("low", "high")]
    return np.array(numbers), np.array([picture["levels"] for picture in pictures], dtype=float)


@pytest.mark.parametrize(
    ("grid", "ranks"), [((7, 12), 6), ((12, 7), 3), ((1201, 4704), 3)], ids=["columns", "rows", "too large to keep"]
)
def test_validation_prediction_and_rollout(tmp_path, grid, ranks):
    random = np.random.default_rng(3)
    with h5py.File(tmp_path / "flow.h5", "w") as file:
        file["flow"] = random.normal(size=(3, *grid, 2))
        file["sea"] = (random.random(grid) > 0.3).astype("u1")
    keys = dict.fromkeys(["data.train", "data.validation"], tmp_path / "flow.h5")
    keys |= {"model.loss": "mse", "data.inputs": "/flow", "data.targets": "/flow", "data.loss_weights": "/sea"}
    deck = write_network(tmp_path, {"last": conv(2)}, keys | {"data.axes": ["/flow:tssc", "/sea:ss"]})

    def results(name, ranks, *overrides):
        line = [deck, f"run.directory={tmp_path / name}", "train.steps=1", "train.batch_size=2", *overrides]
        tessera("train", *line, ranks=ranks)
        predictions = []
        for options in ([], ["--rollout", 2]):
            output = tmp_path / "predictions.h5"
            tessera("predict", *line, "--input", tmp_path / "flow.h5", "--output", output, *options, ranks=ranks)
            predictions.append(read_predictions(output).astype("f4"))
            output.unlink()
        return *channel_figures(tmp_path / name), predictions

    numbers, levels, predictions = results("whole", 1)
    split_numbers, split_levels, split_predictions = results("split", ranks, "parallel.context=3")
    (tmp_path / "flow.h5").unlink()
    np.testing.assert_allclose(split_numbers, numbers, rtol=TOLERANCE)
    np.testing.assert_allclose(split_levels, levels, atol=1)
    assert max(map(relative_error, split_predictions, predictions)) < TOLERANCE
