"""Files in published layouts train as they are, and give the losses of the same pairs written out by NumPy."""

import h5py
import numpy as np
import pytest

from harness import read_metrics, tessera, tessera_json, write_deck
from stored_layouts import LAYOUTS, frames_to_pairs, network_keys, write_pairs
from tiny_networks import read_predictions

RANDOM = np.random.default_rng(1)


def losses(folder, name, keys, ranks=None):
    tessera("train", write_deck(folder / f"{name}.ini", keys | {"run.directory": folder / name}), ranks=ranks)
    return read_metrics(folder / name)["loss"]


def assert_trains_like(folder, keys, inputs, targets, ranks=None):
    base = network_keys(inputs, targets) | {"data.normalize": "both"}
    expected = losses(folder, "pairs", base | {"data.train": write_pairs(folder / "pairs.h5", inputs, targets)})
    assert losses(folder, "stored", base | keys, ranks) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout_trains_with_the_keys_that_inspect_suggests(tmp_path, name):
    (tmp_path / "data").mkdir()
    keys, inputs, targets = LAYOUTS[name](tmp_path / "data")
    suggested = tessera_json("inspect", min((tmp_path / "data").iterdir()))["suggested_keys"]
    suggested = {key: value.split(", ") for key, value in suggested.items()}
    assert_trains_like(tmp_path, suggested | keys | {"data.train": tmp_path / "data/*"}, inputs, targets)


@pytest.mark.parametrize(
    ("letters", "storage"),
    [
        ("ntcss", {}),
        ("nssct", {"chunks": (2, 3, 2, 1, 4), "compression": "lzf", "shuffle": True}),
        ("tsscn", {}),
        ("ctnss", {"chunks": (2, 4, 1, 4, 2), "compression": "gzip"}),
    ],
)
def test_axes_may_come_in_any_order(tmp_path, letters, storage):
    fields = RANDOM.normal(size=(3, 9, 2, 4, 5)).round(1)
    order = ["ntcs".index(letter) + letters[:index].count(letter) for index, letter in enumerate(letters)]
    with h5py.File(tmp_path / "u.h5", "w") as file:
        file.create_dataset("u", data=fields.transpose(order), **storage)
    keys = {"data.train": tmp_path / "u.h5", "data.inputs": "u", "data.targets": "u", "data.axes": f"u:{letters}"}
    pairs = frames_to_pairs(fields, history=3, lead=2)
    assert_trains_like(tmp_path, keys | {"data.history": 3, "data.lead": 2}, *pairs, ranks=2)


@pytest.fixture
def flow(tmp_path):
    """A deck on two fields that move and one that does not, with two frames of history."""
    moving, depth = RANDOM.normal(5, 2, size=(4, 6, 2, 4, 5)), RANDOM.normal(size=(4, 5))
    moving[:, :, 0, 1, 2] = np.nan
    with h5py.File(tmp_path / "flow.h5", "w") as file:
        file["u"], file["v"], file["depth"], file["y"] = moving[:, :, 0], moving[:, :, 1], depth, np.arange(4.0)
        file["u"].attrs["_FillValue"] = np.nan
    keys = network_keys(np.zeros((1, 5, 4, 5)), moving[0]) | {"run.directory": tmp_path / "run"}
    keys |= {"data.train": tmp_path / "flow.h5", "data.axes": ["u:ntss", "v:ntss", "depth:ss"], "data.history": 2}
    keys |= {"data.inputs": ["u", "depth", "v"], "data.targets": ["v", "u"], "data.normalize": "both"}
    return write_deck(tmp_path / "flow.ini", keys), moving, depth


@pytest.mark.parametrize(("normalize", "ranks"), [("both", None), ("none", 2), ("targets", None)])
def test_a_rollout_is_repeated_prediction(flow, tmp_path, normalize, ranks):
    deck, moving, depth = flow
    tessera("train", deck, f"data.normalize={normalize}")

    def predict(frames, *options, ranks=None):
        with h5py.File(tmp_path / "start.h5", "w") as file:
            file["u"], file["v"], file["depth"] = frames[:, :, 0], frames[:, :, 1], depth
            file["u"].attrs["_FillValue"] = np.nan
        tessera("predict", deck, "--input", file_in, "--output", file_out, *options, ranks=ranks)
        with h5py.File(file_out) as file:
            return file["predictions"][...]

    file_in, file_out = tmp_path / "start.h5", tmp_path / "out.h5"
    frames = moving[:, :2]
    found = predict(frames, "--rollout", 4, "train.batch_size=3", ranks=ranks)
    assert found.shape == (4, 4, 2, 4, 5)
    for step in range(4):
        expected = predict(frames)
        assert found[:, step] == pytest.approx(expected, rel=1e-4, abs=1e-5)
        following = np.where(np.isnan(frames[:, -1]), np.nan, expected[:, ::-1])
        frames = np.stack([frames[:, -1], following], axis=1)


@pytest.mark.parametrize(("fraction", "held", "trained"), [(0.25, 4, 12), (0.1, 2, 12)])
def test_validation_shares_no_frame_with_training(flow, fraction, held, trained):
    words = [flow[0], f"data.validation_fraction={fraction}"]
    tessera("train", *words, "train.steps=none", "train.epochs=1", "train.batch_size=1")
    assert len(read_metrics(flow[0].parent / "run")["loss"]) == trained
    assert tessera_json("evaluate", *words)["samples"] == held


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("data.axes=u:ntx", "DATASET:LETTERS"),
        ("data.axes=u:nnss", "DATASET:LETTERS"),
        ("data.axes=u:ntss,/u:ntss", "names /u twice"),
        ("data.axes=u:nts,v:ntss,depth:ss", "has shape [4, 6, 4, 5], but data.axes gives it the 3 letters"),
        ("data.axes=u:ntss,v:ntss,depth:ts", "has 6 frames but depth has 4"),
        ("data.axes=u:ncss,v:ncss,depth:ss", "need an input with a t"),
        ("data.axes=u:ntss,depth:ss", "v has an axis as long as the time"),
        ("data.history=6", "at most 6 frames"),
        ("data.inputs=/*/u", "has no dataset /*/u"),
        ("data.loss_weights=depth", "must be 0 or more"),
    ],
)
def test_what_cannot_be_cut_into_samples_is_refused(flow, keys, named):
    assert named in tessera("train", flow[0], keys, status=2).stderr


def test_a_rollout_needs_targets_that_are_the_inputs(flow, tmp_path):
    words = [flow[0], "data.targets=v,v"]
    tessera("train", *words)
    line = ["predict", *words, "--input", tmp_path / "flow.h5", "--output", tmp_path / "out.h5", "--rollout", 2]
    assert "must be the inputs that change in time" in tessera(*line, status=2).stderr


def test_a_group_that_lacks_a_dataset_is_refused(tmp_path):
    with h5py.File(tmp_path / "groups.h5", "w") as file:
        for name in ("a/x", "a/y", "b/y", "c/x", "c/y", "notes/other"):
            file[name] = np.ones(3)
    keys = network_keys(np.zeros((1, 3)), np.zeros((1, 3))) | {"data.inputs": "/*/x", "data.targets": "/*/y"}
    deck = write_deck(
        tmp_path / "deck.ini", keys | {"data.train": tmp_path / "groups.h5", "run.directory": tmp_path / "run"}
    )
    assert "has no dataset /b/x" in tessera("train", deck, status=2).stderr
    with h5py.File(tmp_path / "groups.h5", "a") as file:
        file["b/x"] = np.ones(3)
    assert "3 samples of shape [3]" in tessera("train", deck).stdout


def test_trained_weights_keep_their_channels_and_frames(flow, tmp_path):
    deck, moving, depth = flow
    tessera("train", deck, "data.history=1", "data.lead=2")
    with h5py.File(tmp_path / "start.h5", "w") as file:
        file["u"], file["v"], file["depth"] = np.nan_to_num(moving[:, :1, 0]), moving[:, :1, 1], depth
        file["east"], file["north"] = file["u"], file["v"]
    line = [
        "predict",
        deck,
        "data.history=1",
        "data.lead=2",
        "--input",
        tmp_path / "start.h5",
        "--output",
        tmp_path / "out.h5",
    ]

    def predict(*words):
        tessera(*line, *words)
        with h5py.File(tmp_path / "out.h5") as file:
            return file["predictions"][...]

    assert np.array_equal(predict("data.axes=u:ncss,v:ncss,depth:ss", "data.lead=1"), predict())
    renamed = ["data.axes=east:ntss,north:ntss,depth:ss", "data.inputs=east,depth,north", "data.targets=north,east"]
    assert np.array_equal(predict(*renamed, "--rollout", 3), predict("--rollout", 3))
    for words, named in [
        ("data.lead=1", "data.lead is 1, but"),
        ("data.history=2", "data.history is 2, but"),
        ("data.axes=u:ncss,v:ntss,depth:ss", "where it is at channel 0"),
    ]:
        assert named in tessera(*line, words, status=2).stderr


def test_a_star_may_be_part_of_a_name(tmp_path):
    with h5py.File(tmp_path / "star.h5", "w") as file:
        file["x*"], file["x1"], file["targets"] = np.ones((6, 3)), np.ones(2), np.ones((6, 3))
    keys = network_keys(np.zeros((1, 3)), np.zeros((1, 3))) | {"data.inputs": "x*", "data.train": tmp_path / "star.h5"}
    assert (
        "6 samples" in tessera("train", write_deck(tmp_path / "deck.ini", keys), f"run.directory={tmp_path}/run").stdout
    )


def test_an_mlp_is_told_which_letters_it_needs(tmp_path):
    _, inputs, targets = LAYOUTS["pdebench_tensor"](tmp_path)
    file = tmp_path / "burgers.hdf5"
    assert "need c in place of s.\naxes = /tensor:nts\n" in tessera("inspect", file).stdout
    keys = network_keys(inputs, targets[:, 0]) | {"run.directory": tmp_path / "run", "data.train": file}
    deck = write_deck(tmp_path / "deck.ini", keys | {"data.inputs": "/tensor", "data.targets": "/tensor"})
    assert "write /tensor:ntc in data.axes" in tessera("train", deck, "data.axes=/tensor:nts", status=2).stderr
    assert "12 samples of shape [8]" in tessera("train", deck, "data.axes=/tensor:ntc").stdout


def test_inspect_takes_a_star(tmp_path):
    file, values = tmp_path / "groups.h5", {"a": RANDOM.normal(size=(5, 3)), "b": RANDOM.normal(size=(2, 3))}
    with h5py.File(file, "w") as opened:
        opened["a/u"], opened["b/u"], opened["c/broken"] = values["a"], values["b"], [np.inf]
        opened["x*"], opened["x1"] = np.ones(4), np.zeros(4)
    found = tessera_json("inspect", file, "--datasets", "/*/u,x*")["datasets"]
    both = np.concatenate(list(values.values()))
    assert list(found) == ["/*/u", "x*"]
    assert [found["/*/u"][key] for key in ("groups", "smallest", "largest")] == [2, both.min(), both.max()]
    assert found["x*"]["smallest"] == 1
    assert "differ in length" not in tessera("inspect", file, "--datasets", "*/u").stdout
    for names, named in [("/*/v", "has no dataset /*/v"), ("/*/*", "only one *"), ("/*/broken", "/c/broken[0]")]:
        assert named in tessera("inspect", file, "--datasets", names, status=2).stderr


@pytest.mark.parametrize(
    ("letters", "normalize", "ranks"), [("", "both", None), ("ntcss", "none", 2), ("n", "both", None)]
)
def test_a_rollout_keeps_masked_cells_as_they_were_stored(flow, tmp_path, letters, normalize, ranks):
    deck, moving, depth = flow
    shape = {"": (4, 5), "ntcss": moving.shape, "n": (4,)}[letters]
    weights = RANDOM.random(shape) * (RANDOM.permutation(np.prod(shape)).reshape(shape) % 3 > 0)
    with h5py.File(tmp_path / "flow.h5", "a") as file:
        file["w"] = weights
    axes = "u:ntss,v:ntss,depth:ss" + (f",w:{letters}" if letters else "")
    words = [deck, f"data.normalize={normalize}", "data.loss_weights=w", f"data.axes={axes}"]
    tessera("train", *words)

    def write(name, frames, masked):
        with h5py.File(tmp_path / name, "w") as file:
            file["u"], file["v"], file["depth"] = frames[:, :, 0], frames[:, :, 1], depth
            file["u"].attrs["_FillValue"] = np.nan
            if masked:
                file["w"] = weights[:, :2] if "t" in letters else weights
        return ["predict", *words, "--output", tmp_path / "out.h5", "--input", tmp_path / name]

    def predict(frames, masked, *options, ranks=None):
        tessera(*write("start1.h5", frames, masked), *options, ranks=ranks)
        return read_predictions(tmp_path / "out.h5")

    # The weights' channels are in the order of the targets, v and u.
    keeps = False if letters == "n" else (weights[:, 1, ::-1] if letters else weights) == 0
    for masked in (True, False):
        frames = moving[:, :2]
        found = predict(frames, masked, "--rollout", 3, "train.batch_size=3", ranks=ranks)
        for step in range(3):
            expected = predict(frames, False)
            assert found[:, step] == pytest.approx(expected, rel=1e-4, abs=1e-5)
            following = np.where(np.isnan(frames[:, -1]) | (keeps & masked), frames[:, -1], expected[:, ::-1])
            frames = np.stack([frames[:, -1], following], axis=1)
    line = [*write("start2.h5", frames, True)[:-1], tmp_path / "start?.h5", "--rollout", 2]
    assert "has w, which data.loss_weights names; all files must agree" in tessera(*line, status=2).stderr
