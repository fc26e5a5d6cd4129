"""Loads a folder that `tessera export` wrote as a torch.nn.Module that works in the data's own units."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from networks.layers_file import read_description
from networks.torch_network import TorchNetwork


def along_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


class Scale(nn.Module):
    """Each channel's mean and deviation. They are float64, so that a small deviation from a large mean survives."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, statistics: Mapping[str, list[float]]) -> None:
        super().__init__()
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.tensor(statistics[name], dtype=torch.float64))

    def normalized(self, x: Tensor) -> Tensor:
        """A missing value and a constant channel both become 0."""
        mean, deviation = along_channels(self.mean, x), along_channels(self.deviation, x)
        return ((x.double() - mean) / deviation).masked_fill(x.isnan() | (deviation == 0), 0)

    def in_own_units(self, y: Tensor) -> Tensor:
        return y.double() * along_channels(self.deviation, y) + along_channels(self.mean, y)


class Predictor(nn.Module):
    """Takes and gives batches with channels first. The result is float64 for such an input, and otherwise float32."""

    input_means: Tensor | None

    def __init__(self, network: TorchNetwork, normalization: Mapping[str, Any]) -> None:
        super().__init__()
        self.network = network
        self.input_scale = Scale(normalization["inputs"]) if "inputs" in normalization else None
        self.target_scale = Scale(normalization["targets"]) if "targets" in normalization else None
        means = normalization.get("input_means")
        self.register_buffer("input_means", torch.tensor(means, dtype=torch.float32) if means else None)
        self.scalar_targets = bool(normalization.get("scalar_targets"))

    def forward(self, inputs: Tensor) -> Tensor:
        description = self.network.description
        shape, wanted = list(inputs.shape[1:]), description.input_shape
        if len(shape) != len(wanted) or shape[0] != wanted[0] or (description.fixed_grid and shape != wanted):
            raise ValueError(f"the network takes samples of shape {wanted}, with channels first, and not {shape}")
        dtype = torch.float64 if inputs.dtype == torch.float64 else torch.float32
        x = inputs.to(dtype)
        if self.input_scale is not None:
            x = self.input_scale.normalized(x)
        elif self.input_means is not None:
            x = torch.where(x.isnan(), along_channels(self.input_means, x), x)
        y: Tensor = self.network(x.float())
        if self.target_scale is not None:
            y = self.target_scale.in_own_units(y)
        return (y.squeeze(1) if self.scalar_targets else y).to(dtype)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path}: is damaged: {error}") from None


def load_network(folder: str | Path) -> Predictor:
    """The network of an export or an import, in eval mode. Raises ValueError or OSError for any other folder."""
    folder = Path(folder)
    if not (folder / "network.ini").is_file():
        raise ValueError(f"{folder}: has no network.ini; name a folder that `tessera export` wrote for a network")
    description = read_description(folder / "network.ini")
    tensors = read_tensors(folder / "model.safetensors")
    if (constants := folder / "constants.safetensors").exists():
        tensors |= read_tensors(constants)
    network = TorchNetwork(description, tensors)
    path = folder / "normalization.json"
    try:
        # Only an export names its loss, and without its statistics it would silently give wrong numbers.
        normalization = json.loads(path.read_text()) if description.loss or path.exists() else {}
        return Predictor(network, normalization).eval()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: is damaged: {error}") from None
