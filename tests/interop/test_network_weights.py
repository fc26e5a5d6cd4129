"""A network's weights on their way from PyTorch through Tessera and back."""

import json

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from harness import checkpoint_path, read_metrics, read_tensors, tessera, write_deck

LAYERS = {
    "model.family": "network",
    "model.loss": "mse",
    "layer.body.0.type": "conv2d",
    "layer.body.0.channels": 4,
    "layer.body.0.kernel": (3, 2),
    "layer.body.1.type": "group_norm",
    "layer.body.1.groups": 2,
    "layer.body.2.type": "flatten",
    "layer.Head.type": "linear",
    "layer.Head.features": 3,
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, (3, 2)), nn.GroupNorm(2, 4), nn.Flatten())
        self.head = nn.Linear(4 * 3 * 5, 3)

    def forward(self, x):
        return self.head(self.body(x))


def test_import_export_and_init_from_a_checkpoint(tmp_path):
    torch.manual_seed(1)
    model, inputs, targets = Network(), 5 + 3 * torch.randn(8, 2, 5, 6), 2 * torch.randn(8, 3) - 7
    (tmp_path / "torch").mkdir()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "torch/model.safetensors")
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        file["inputs"], file["targets"] = inputs.numpy(), targets.numpy()
    keys = {
        "data.train": tmp_path / "samples.h5",
        "data.normalize": "both",
        "train.steps": 3,
        "train.batch_size": 8,
        "optimizer.learning_rate": 0.01,
    }
    tessera("train", write_deck(tmp_path / "first.ini", keys | LAYERS), "model.init_from=torch", cwd=tmp_path)
    run, export = tmp_path / "runs/first", tmp_path / "export"
    tessera("export", run, export)
    assert {path.name for path in export.iterdir()} == {"model.safetensors", "network.ini", "normalization.json"}

    scales = json.loads((export / "normalization.json").read_text())
    x, y = (
        ((values.movedim(1, -1) - torch.tensor(own["mean"])) / torch.tensor(own["deviation"])).movedim(-1, 1)
        for values, own in [(inputs, scales["inputs"]), (targets, scales["targets"])]
    )
    before = functional.mse_loss(model(x), y).item()
    assert read_metrics(run)["loss"][0] == pytest.approx(before, rel=1e-5)
    model.load_state_dict(safetensors.torch.load_file(export / "model.safetensors"))
    after = functional.mse_loss(model(x), y).item()
    assert after < before

    # This deck has no layers: the checkpoint supplies them.
    source = checkpoint_path(run, 3)
    second = write_deck(tmp_path / "second.ini", keys | {"model.init_from": source, "model.freeze": "body.*"})
    tessera("train", second, cwd=tmp_path)
    assert read_metrics(tmp_path / "runs/second")["loss"][0] == pytest.approx(after, rel=1e-5)
    old, new = read_tensors(source), read_tensors(checkpoint_path(tmp_path / "runs/second", 3))
    assert {name for name in old if not np.array_equal(old[name], new[name])} == {"head.weight", "head.bias"}
