"""Awkward tiny networks that have every type of layer between them, and data for them."""

from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np

from harness import write_deck

STEPS, BATCH = 5, 7
SAMPLES = {"train": 30, "validation": 17}  # Step 5 crosses into the second epoch, and the last batch is short.

Layers = dict[str, dict[str, object]]


def conv(channels: int, **keys: object) -> dict[str, object]:
    return {"type": "conv2d", "channels": channels, "kernel": 3, "padding": 1} | keys


MLP: Layers = {
    "flat": {"type": "flatten"},
    "first": {"type": "linear", "features": 16},
    "gelu": {"type": "gelu"},
    "norm": {"type": "layer_norm"},
    "second": {"type": "linear", "features": 16, "bias": False},
    "tanh": {"type": "tanh"},
    "drop": {"type": "dropout", "rate": 0.2},
    "sum": {"type": "add", "inputs": ["norm", "drop", "first"]},
    "third": {"type": "linear", "features": 12},
    "leaky": {"type": "leaky_relu", "negative_slope": 0.2},
    "softmax": {"type": "softmax"},
    "joined": {"type": "concat", "inputs": ["softmax", "flat"]},
    "sigmoid": {"type": "sigmoid"},
    "last": {"type": "linear", "features": 3},
}
RESNET: Layers = {
    "stem": conv(8),
    "norm": {"type": "group_norm", "groups": 2},
    "relu": {"type": "relu", "inplace": True},
    "inner": conv(6, bias=False),
    "gelu": {"type": "gelu_tanh"},
    "drop": {"type": "dropout", "rate": 0.2},
    "outer": conv(8, kernel=[1, 3], padding=[0, 1]),
    "sum": {"type": "add", "inputs": ["relu", "outer"]},
    "strided": conv(8, stride=2),
    "most": {"type": "max_pool", "kernel": 2, "stride": 1},
    "mean": {"type": "avg_pool", "kernel": 2},
    "flat": {"type": "flatten"},
    "last": {"type": "linear", "features": 6},
}
UNET: Layers = {
    "fine": conv(4),
    "fine_out": {"type": "silu"},
    "down1": {"type": "max_pool", "kernel": 2},
    "middle": conv(6),
    "middle_out": {"type": "relu"},
    "down2": {"type": "avg_pool", "kernel": 2},
    "coarse": conv(6),
    "up2": {"type": "upsample", "scale": 2},
    "join2": {"type": "concat", "inputs": ["up2", "middle_out"]},
    "mix": conv(4),
    "shares": {"type": "softmax", "dim": 1},
    "up1": {"type": "upsample", "scale": 2},
    "join1": {"type": "concat", "inputs": ["fine_out", "up1", "input"]},
    "last": conv(2, kernel=1, padding=0),
}


@dataclass
class Network:
    layers: Layers
    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    classes: int = 0  # Without any, the loss is mse.
    keys: dict[str, object] = field(default_factory=dict)

    @property
    def channels_last(self) -> bool:
        return self.keys.get("data.channel_axis") == "last"

    def samples(self, which: str) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets with channels first. Each channel has a mean and a scale of its own."""
        random = np.random.default_rng(SAMPLES[which])

        def fields(shape: tuple[int, ...]) -> np.ndarray:
            scales = np.arange(1, shape[0] + 1).reshape(-1, *[1] * (len(shape) - 1))
            return (scales * random.normal(0.5, 1, (SAMPLES[which], *shape))).astype(np.float32)

        inputs = fields(self.input_shape)
        if self.classes:
            return inputs, random.integers(self.classes, size=(SAMPLES[which], *self.target_shape))
        return inputs, fields(self.target_shape)

    def write_samples(self, path: Path, inputs: np.ndarray, targets: np.ndarray | None = None) -> Path:
        with h5py.File(path, "w") as file:
            for name, values in {"inputs": inputs, "targets": targets}.items():
                if values is not None:
                    file[name] = np.moveaxis(values, 1, -1) if self.channels_last else values
        return path

    def deck(self, folder: Path, **keys: object) -> Path:
        """Writes the data too. SGD shows errors of scale, which Adam would hide."""
        base = {
            "run.directory": folder / "run",
            "run.device": "cpu",
            "run.threads": 1,
            "model.family": "network",
            "model.loss": "cross_entropy" if self.classes else "mse",
            "train.steps": STEPS,
            "train.batch_size": BATCH,
            "optimizer.type": "sgd",
            "optimizer.momentum": 0.5,
            "optimizer.learning_rate": 0.2,
            "optimizer.schedule": "constant",
            "optimizer.weight_decay": 0.05,
            "optimizer.clip_norm": 0.5,
        }
        files = {f"data.{name}": self.write_samples(folder / f"{name}.h5", *self.samples(name)) for name in SAMPLES}
        layers = {f"layer.{name}.{key}": value for name, own in self.layers.items() for key, value in own.items()}
        return write_deck(folder / "network.ini", base | files | layers | self.keys | keys)


ADAMW = {
    "optimizer.type": "adamw",
    "optimizer.momentum": None,
    "optimizer.learning_rate": 0.01,
    "optimizer.epsilon": 1e-4,
}
NETWORKS = {
    "mlp": Network(MLP, (2, 3), (3,), keys={"data.normalize": "targets"}),
    "resnet": Network(RESNET, (3, 10, 8), (), classes=6, keys=ADAMW | {"data.normalize": "inputs"}),
    "unet": Network(UNET, (2, 8, 12), (2, 8, 12), keys={"data.normalize": "both", "data.channel_axis": "last"}),
    "segmenter": Network(UNET, (2, 8, 12), (8, 12), classes=2),
}


def read_predictions(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["predictions"][...]


def write_classifier_folder(folder: Path) -> Path:
    """Stands in for an imported ResNet where no weights are read."""
    keys = {"model.family": "network", "data.input_shape": (3, 56, 56), "data.target_shape": 1000}
    keys |= {f"layer.conv1.{key}": value for key, value in conv(64).items()}
    keys |= {"layer.pool.type": "mean", "layer.pool.dims": (2, 3), "layer.fc.type": "linear", "layer.fc.features": 1000}
    folder.mkdir(parents=True, exist_ok=True)
    write_deck(folder / "network.ini", keys)
    return folder
