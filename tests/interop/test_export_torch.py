"""scripts/export_torch.py: the normalisation, both kinds of file, and bad input."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import onnxruntime
import pytest
import torch

import export_torch
from export_torch import load_network
from harness import ROOT, relative_error, tessera
from layer_networks import layers
from networks.layers_file import Description, Layer, read_description, write_description
from networks.torch_network import TorchNetwork
from tiny_networks import SAMPLES, Network, read_predictions

TOLERANCE = 1e-4
FIELDS = """
    first conv1d channels=4 kernel=3 padding=1 padding_mode=circular
    tanh tanh
    waves spectral_conv channels=2 modes=4
"""
NUMBER = """
    first conv1d channels=4 kernel=3 bias=false
    norm batch_norm
    drop dropout
    mean mean dims=2
    last linear features=1
"""


def train_and_export(folder, text, inputs, targets, normalize):
    """Returns what `tessera predict` gives for the inputs. A NaN among them is a missing value."""
    network = Network(layers(text), inputs.shape[1:], targets.shape[1:] or (1,), keys={"data.normalize": normalize})
    deck = network.deck(folder)
    for name in SAMPLES:
        with h5py.File(network.write_samples(folder / f"{name}.h5", inputs, targets), "a") as file:
            file["inputs"].attrs["_FillValue"] = np.nan
    tessera("train", deck)
    tessera("export", folder / "run", folder / "export")
    tessera("predict", deck, "--input", folder / "train.h5", "--output", folder / "out.h5")
    return read_predictions(folder / "out.h5")


def run_file(path, inputs):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["predictions"], {"inputs": inputs})[0]
    return torch.export.load(path).module()(torch.from_numpy(inputs)).numpy()


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["export_torch.py", *map(str, arguments)])
    export_torch.main()


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    """An export, inputs and their predictions. Both sides have a constant channel, and one that float32 would blur."""
    folder, random = tmp_path_factory.mktemp("fields"), np.random.default_rng(1)
    inputs = random.normal([[1e6], [5], [-2]], [[1e-3], [0], [3]], (20, 3, 9))
    inputs[::3, 2, 4] = np.nan
    targets = random.normal([[1e6], [7]], [[1e-3], [0]], (20, 2, 9))
    return folder / "export", inputs, train_and_export(folder, FIELDS, inputs, targets, "both")


def test_the_module_normalises_as_predict_does(fields):
    export, inputs, predictions = fields
    module = load_network(export).requires_grad_(False)
    assert not module.training
    inputs = inputs + np.array([[0], [9], [0]])  # A channel that was constant in training is ignored.
    outputs = module(torch.from_numpy(inputs)).numpy()
    assert relative_error(outputs[:, 0] - 1e6, predictions[:, 0] - 1e6) < TOLERANCE
    assert (outputs[:, 1] == 7).all()
    with pytest.raises(ValueError, match=r"takes samples of shape \[3, 9\], with channels first"):
        module(torch.zeros(2, 9, 3))


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_file_takes_any_batch_in_float64(fields, tmp_path, monkeypatch, suffix):
    export, inputs, predictions = fields
    command(monkeypatch, export, tmp_path / f"network{suffix}", "--float64")
    for batch in (1, 20):
        outputs = run_file(tmp_path / f"network{suffix}", inputs[:batch])
        assert relative_error(outputs - [[1e6], [7]], predictions[:batch] - [[1e6], [7]]) < TOLERANCE


def test_scalar_targets_and_missing_inputs_that_are_not_normalised(tmp_path):
    random = np.random.default_rng(2)
    inputs = random.normal([[1], [-2]], 1, (20, 2, 6)).astype(np.float32)
    inputs[::2, 0, 1] = inputs[::3, 1, 3] = np.nan
    predictions = train_and_export(tmp_path, NUMBER, inputs, random.normal(3, 2, 20), "targets")
    assert predictions.shape == (20,)
    for name in ("network.onnx", "network.pt2"):
        export_torch.export(tmp_path / "export", tmp_path / name)
        outputs = run_file(tmp_path / name, inputs)
        assert outputs.dtype == np.float32
        assert relative_error(outputs, predictions) < TOLERANCE


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("network.ini", lambda path: path.unlink(), "has no network.ini"),
        ("network.ini", edit("type = tanh", "type = than"), "[layer.tanh] has the unknown type than"),
        ("network.ini", edit("inputs = tanh", "inputs = other"), "reads other, which is no earlier layer"),
        ("network.ini", edit("groups = 1", "groups = 3"), "does not run on samples of shape [3, 9]"),
        ("network.ini", edit("[layer.waves]", "layer.waves"), "is neither a [section] nor one of its keys"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-8]), "model.safetensors: is damaged"),
        ("model.safetensors", lambda path: path.write_bytes(b"\2" + bytes(7) + b"{}"), "needs the tensor first.weight"),
        ("normalization.json", lambda path: path.unlink(), "normalization.json"),
        ("normalization.json", edit('"deviation"', '"std"'), "normalization.json: is damaged"),
    ],
)
def test_a_damaged_export_is_refused(fields, tmp_path, monkeypatch, capsys, file, damage, message):
    damage(shutil.copytree(fields[0], tmp_path / "export") / file)
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, tmp_path / "export", tmp_path / "network.pt2")
    assert (error := capsys.readouterr().err).startswith("error: ")
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_a_fixed_grid_and_an_unknown_suffix_are_refused(fields, tmp_path):
    edit("[model]", "[model]\nfixed_grid = true")(shutil.copytree(fields[0], tmp_path / "export") / "network.ini")
    edit("fixed_grid = false", "")(tmp_path / "export/network.ini")
    with pytest.raises(ValueError, match=r"not \[3, 12\]"):
        export_torch.export(tmp_path / "export", tmp_path / "network.pt2", [12])
    with pytest.raises(ValueError, match=r"must end in \.onnx or \.pt2"):
        export_torch.export(fields[0], tmp_path / "network.pt")


def test_a_file_that_disagrees_is_not_written(fields, tmp_path, monkeypatch):
    monkeypatch.setitem(export_torch.WRITERS, ".pt2", lambda module, *_: lambda inputs: module(inputs.flip(2)))
    with pytest.raises(ValueError, match="would differ from the network"):
        export_torch.export(fields[0], tmp_path / "network.pt2", dtype=torch.float64)
    assert list(tmp_path.iterdir()) == []


def test_the_script_replaces_no_file(fields, tmp_path):
    (tmp_path / "network.onnx").write_text("mine")
    line = [sys.executable, ROOT / "scripts/export_torch.py", fields[0], tmp_path / "network.onnx"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "network.onnx").read_text()) == (2, "mine")
    assert result.stderr == f"error: {tmp_path / 'network.onnx'} exists; remove it, or name another output\n"


def test_awkward_names_survive_the_description_and_the_state_dict(tmp_path):
    names = ["type.a, #b", "type.it's", "type"]  # Every module has a method `type`, and the last is a prefix too.
    linear = Layer("first", "linear", ["input"], {"features": 2, "tensors": names[:2], "frozen": ["bias"]})
    free = Layer("free", "parameter", [], {"shape": [2], "tensors": names[2:]})
    description = Description([linear, free, Layer("sum", "add", ["first", "free"], {})], [2], [], 1e-3, True, "l1")
    (tmp_path / "network.ini").write_text(write_description(description))
    assert read_description(tmp_path / "network.ini") == description

    tensors = dict(zip(names, [torch.eye(2), torch.ones(2), torch.full((2,), 3.0)], strict=True))
    module = TorchNetwork(description, {name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    module.load_state_dict(tensors)
    assert module.state_dict().keys() == tensors.keys()
    assert [tensor.requires_grad for tensor in module.stored().values()] == [True, False, True]
    assert module(torch.tensor([[1.0, 2.0]])).tolist() == [[5, 6]]
