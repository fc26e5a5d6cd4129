"""A deck's layers as torch.nn modules, and its data as PyTorch would be given it."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tiny_networks import Network


def make_module(keys: dict, shape: torch.Size) -> nn.Module:
    """`shape` is that of the layer's input."""
    options = {key: keys[key] for key in ("stride", "padding", "bias", "inplace", "negative_slope") if key in keys}
    return {
        "linear": lambda: nn.Linear(shape[-1], keys["features"], **options),
        "conv2d": lambda: nn.Conv2d(shape[1], keys["channels"], keys["kernel"], **options),
        "max_pool": lambda: nn.MaxPool2d(keys["kernel"], **options),
        "avg_pool": lambda: nn.AvgPool2d(keys["kernel"], **options),
        "upsample": lambda: nn.Upsample(scale_factor=keys["scale"]),
        "relu": lambda: nn.ReLU(**options),
        "leaky_relu": lambda: nn.LeakyReLU(**options),
        "gelu": nn.GELU,
        "gelu_tanh": lambda: nn.GELU("tanh"),
        "silu": nn.SiLU,
        "tanh": nn.Tanh,
        "sigmoid": nn.Sigmoid,
        "softmax": lambda: nn.Softmax(keys.get("dim", -1)),
        "layer_norm": lambda: nn.LayerNorm(shape[-1]),
        "group_norm": lambda: nn.GroupNorm(keys["groups"], shape[1]),
        "dropout": nn.Identity,  # The two programs draw other masks, so decks for training set the rate to 0.
        "flatten": nn.Flatten,
    }[keys["type"]]()


class TorchNetwork(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        inputs, targets = network.samples("train")
        wanted = network.keys.get("data.normalize")
        self.input_scale = self.scale_of(inputs) if wanted in ("inputs", "both") else (0, 1)
        self.target_scale = self.scale_of(targets) if wanted in ("targets", "both") else (0, 1)
        self(inputs)  # Makes the modules.

    @staticmethod
    def scale_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        over = {"axis": (0, *range(2, values.ndim)), "keepdims": True, "dtype": np.float64}
        return values.mean(**over), values.std(**over)

    @staticmethod
    def normalized(values: np.ndarray, scale: tuple) -> torch.Tensor:
        return torch.from_numpy((values - scale[0]) / scale[1]).float()

    def forward(self, inputs: np.ndarray) -> torch.Tensor:
        results = {"input": self.normalized(inputs, self.input_scale)}
        for name, keys in self.network.layers.items():
            parts = [results[source] for source in keys.get("inputs", list(results)[-1:])]
            if keys["type"] == "add":
                results[name] = sum(parts)
            elif keys["type"] == "concat":
                results[name] = torch.cat(parts, keys.get("dim", 1))
            else:
                if not hasattr(self, name):
                    self.add_module(name, make_module(keys, parts[0].shape))
                results[name] = self.get_submodule(name)(parts[0])
        return results[name]

    def loss(self, outputs: torch.Tensor, targets: np.ndarray) -> torch.Tensor:
        if self.network.classes:
            return functional.cross_entropy(outputs, torch.from_numpy(targets))
        return functional.mse_loss(outputs, self.normalized(targets, self.target_scale))

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.detach().numpy().copy() for name, tensor in self.named_parameters()}
