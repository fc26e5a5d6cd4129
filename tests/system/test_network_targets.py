"""The forms of a network's targets, and what evaluate and predict make of them."""

import shutil

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, tessera, tessera_json, write_deck
from tiny_networks import read_predictions

SAMPLES = 10


def regression(folder, outputs, targets, **keys):
    """A deck that takes the fields /u and /v to `outputs` numbers. `targets` gives each dataset's shape of a sample."""
    random = np.random.default_rng(0)
    with h5py.File(folder / "data.h5", "w") as file:
        for name, shape in ({"u": (4, 4), "v": (4, 4)} | targets).items():
            file[name] = random.normal(5, 2, (SAMPLES, *shape))
    base = {
        "run.directory": folder / "run",
        "run.device": "cpu",
        "run.threads": 1,
        "model.family": "network",
        "model.loss": "mse",
        "layer.mix.type": "conv2d",
        "layer.mix.channels": 2,
        "layer.mix.kernel": 3,
        "layer.flat.type": "flatten",
        "layer.out.type": "linear",
        "layer.out.features": outputs,
        "data.train": folder / "data.h5",
        "data.validation": folder / "data.h5",
        "data.inputs": ["/u", "/v"],
        "data.targets": list(targets),
        "data.channel_axis": "none",
        "train.steps": 1,
        "train.batch_size": 5,
    }
    return write_deck(folder / "deck.ini", base | keys)


def predict(deck, *words, source="data.h5", output="out.h5", status=0):
    files = ["--input", deck.parent / source, "--output", deck.parent / output]
    return tessera("predict", deck, *words, *files, status=status).stderr


@pytest.mark.parametrize(
    ("targets", "shape", "keys"),
    [
        ({"a": ()}, (), {}),
        ({"a": (1,)}, (1,), {}),
        ({"a": (3,)}, (3,), {}),
        ({"a": (1,), "b": (1,)}, (2,), {}),
        ({"a": (3,), "b": (2,)}, (5,), {}),
        ({"a": (3,), "b": ()}, (4,), {"data.target_shape": 4}),
    ],
)
def test_fields_go_in_and_parameters_come_out(tmp_path, targets, shape, keys):
    deck = regression(tmp_path, max((1, *shape)), targets, **keys, **{"data.normalize": "both"})
    tessera("train", deck)
    with h5py.File(tmp_path / "data.h5") as file:
        table = np.column_stack([file[name] for name in targets])
    scales = tessera_json("inspect", checkpoint_path(tmp_path / "run", 1))["normalization"]["targets"]
    assert [scale["mean"] for scale in scales] == pytest.approx(table.mean(0))
    predict(deck)
    found = read_predictions(tmp_path / "out.h5")
    assert (found.shape, found.dtype) == ((SAMPLES, *shape), np.float64)
    errors = found.reshape(table.shape) - table
    assert tessera_json("evaluate", deck)["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2, 0)), rel=1e-5)


@pytest.mark.parametrize("normalize", ["none", "both"])
def test_an_export_predicts_scalars_as_its_checkpoint_does(tmp_path, normalize):
    deck = regression(tmp_path, 1, {"a": ()}, **{"data.normalize": normalize})
    tessera("train", deck)
    tessera("export", tmp_path / "run", tmp_path / "export")
    predict(deck, output="a.h5")
    predict(deck, f"model.init_from={tmp_path}/export", "--checkpoint", "initial", output="b.h5")
    first, second = (read_predictions(tmp_path / name) for name in ("a.h5", "b.h5"))
    assert first.shape == (SAMPLES,)
    assert np.array_equal(first, second)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    deck = regression(tmp_path_factory.mktemp("trained"), 1, {"a": ()})
    tessera("train", deck)
    return deck


def test_predict_replaces_only_predictions(trained):
    folder = trained.parent
    (folder / "out.h5").touch()
    for _ in range(2):
        predict(trained)
    shutil.copy(folder / "out.h5", folder / "more.h5")
    with h5py.File(folder / "more.h5", "a") as file:
        file["notes"] = 1
    older = shutil.copy(checkpoint_path(folder / "run", 1), folder / "older.h5")
    cases = [
        (trained, "data.h5"),
        (older, "data.h5"),
        ("more.h5", "data.h5"),
        ("data.h5", "d*.h5"),
        ("out.h5", "ou*.h5"),
    ]
    for output, source in cases:
        before = (folder / output).read_bytes()
        assert "would replace" in predict(trained, source=source, output=output, status=2)
        assert (folder / output).read_bytes() == before


def test_datasets_in_another_order_feed_the_channels_that_they_trained(tmp_path):
    deck = regression(tmp_path, 5, {"a": (3,), "b": (2,)}, **{"data.normalize": "both"})
    tessera("train", deck)
    tessera("export", tmp_path / "run", tmp_path / "export")
    predict(deck)
    expected, scores = read_predictions(tmp_path / "out.h5"), tessera_json("evaluate", deck)
    swapped, columns = ["data.inputs=v,u", "data.targets=/b,/a"], [3, 4, 0, 1, 2]
    sources = [f"model.init_from={path}" for path in (checkpoint_path(tmp_path / "run", 1), tmp_path / "export")]
    tuned = f"run.directory={tmp_path}/tuned"
    tessera("train", deck, *swapped, sources[1], tuned, "train.steps=0")
    for weights in ([], [tuned], *([source, "--checkpoint", "initial"] for source in sources)):
        predict(deck, *swapped, *weights)
        assert np.array_equal(read_predictions(tmp_path / "out.h5"), expected[:, columns])
    found = tessera_json("evaluate", deck, *swapped)
    assert (found["loss"], found["rmse"]) == (scores["loss"], [scores["rmse"][column] for column in columns])


def test_other_names_are_taken_by_place_unless_a_known_one_moves(trained):
    folder = trained.parent
    predict(trained)
    expected = read_predictions(folder / "out.h5")
    with h5py.File(folder / "data.h5") as old, h5py.File(folder / "renamed.h5", "w") as new:
        for name, known in {"east": "u", "v": "v", "test/U": "u", "test/V": "v"}.items():
            new[name] = old[known][...]
    for names in ("east,v", "test/V,test/U"):
        predict(trained, f"data.inputs={names}", source="renamed.h5")
        assert np.array_equal(read_predictions(folder / "out.h5"), expected)
    assert "trained with /u, /v" in predict(trained, "data.inputs=v,east", source="renamed.h5", status=2)


def test_a_split_dataset_may_not_shift_a_known_one(tmp_path):
    keys = {"data.inputs": "u,wind", "data.targets": "a", "data.channel_axis": "first"}
    deck = regression(tmp_path, 1, {"a": (1,), "u": (1, 4, 4), "wind": (2, 4, 4)}, **keys)
    with h5py.File(tmp_path / "data.h5", "a") as file:
        file["east"], file["north"] = np.split(file["wind"][...], 2, axis=1)
    tessera("train", deck)
    assert tessera_json("evaluate", deck, "data.inputs=u,east,north") == tessera_json("evaluate", deck)
    assert "u at channel 1" in tessera("evaluate", deck, "data.inputs=east,u,north", status=2).stderr


def test_a_restart_finds_a_change_to_any_file_of_large_samples(tmp_path):
    fields = np.random.default_rng(1).normal(size=(60, 600, 600)).astype("f4")
    layout = h5py.VirtualLayout(fields.shape, "f4")
    for number, field in enumerate(fields):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["u"] = field[None]
            layout[number] = h5py.VirtualSource(file["u"])
    keys = {"data.inputs": "big", "data.targets": "a", "data.validation": None}
    deck = regression(tmp_path, 1, {"a": (1,)}, **keys)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_virtual_dataset("big", layout)
        file["a"] = np.zeros((60, 1))
    tessera("train", deck)
    with h5py.File(tmp_path / "30.h5", "a") as file:  # The fingerprint of the whole reads 28 and 32.
        file["u"][...] = 0
    assert "but other ones" in tessera("train", deck, status=2).stderr


def test_a_channel_axis_that_the_shapes_cannot_tell_must_be_stated(tmp_path):
    keys = {"data.inputs": "cube", "data.targets": "a", "data.channel_axis": None}
    deck = regression(tmp_path, 1, {"a": (), "cube": (4, 4, 4)}, **keys)
    tessera("train", deck, "data.channel_axis=last")
    assert "trained with data.channel_axis = last" in predict(deck, status=2)
    predict(deck, "data.channel_axis=last")


def test_targets_that_do_not_fit_come_with_advice(tmp_path):
    deck = regression(tmp_path, 3, {"a": (3,)})
    assert "one-hot" in tessera("train", deck, "model.loss=cross_entropy", status=2).stderr
    deck = regression(tmp_path, 4, {"a": (3,), "b": ()})
    assert "set data.target_shape" in tessera("train", deck, status=2).stderr
    image = {"layer.mix.channels": 1, "layer.mix.kernel": 1, "layer.flat.type": "relu", "data.channel_axis": "last"}
    deck = regression(tmp_path, 4, {"a": (4, 4), "w": (4, 4, 2)}, **image)
    assert "[N,H,W,1] for last" in tessera("train", deck, "data.inputs=w", "data.targets=a", status=2).stderr
