"""Shows the values that Tessera reads in a file."""

import json
import struct
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike

from harness import tessera, write_deck
from tiny_networks import read_predictions


def write_dataset(path: Path, values: ArrayLike, name: str = "x", **attributes: object) -> Path:
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values).attrs.update(attributes)
    return path


def predict_inputs(files: Path, status: int, **options: Any) -> str:
    """Runs a network whose outputs are its inputs /x."""
    header = json.dumps({"copy.weight": {"dtype": "F32", "shape": [3, 3], "data_offsets": [0, 36]}}).encode()
    weights = struct.pack("<Q", len(header)) + header + np.eye(3, dtype="<f4").tobytes()
    (files.parent / "model.safetensors").write_bytes(weights)
    keys = {"run.device": "cpu", "run.threads": 1, "model.family": "network", "model.loss": "mse"}
    keys |= {"data.inputs": "x", "data.input_shape": 3, "data.target_shape": 3, "train.batch_size": 5}
    keys |= {"layer.copy.type": "linear", "layer.copy.features": 3, "layer.copy.bias": False}
    deck = write_deck(files.parent / "copy.ini", keys | {"model.init_from": files.parent})
    words = ["--checkpoint", "initial", "--input", files, "--output", files.parent / "seen.out"]
    return tessera("predict", deck, *words, status=status, **options).stderr


def values_read(files: Path, **options: Any) -> np.ndarray:
    predict_inputs(files, 0, **options)
    return read_predictions(files.parent / "seen.out")


def refusal(file: Path, **options: Any) -> str:
    return tessera("inspect", file, status=2, **options).stderr
