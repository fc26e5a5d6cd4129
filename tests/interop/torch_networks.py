"""A test network's training in PyTorch: its layers as torch's own functions, with its data, loss and optimizer."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from networks.layer_table import WITHOUT_INPUTS
from networks.layers_file import Description, Layer
from networks.torch_network import TorchNetwork
from tiny_networks import BATCH, SAMPLES, STEPS, Network


def description_of(network: Network) -> Description:
    layers, previous = [], "input"
    for name, own in network.layers.items():
        keys = {key: value for key, value in own.items() if key not in ("type", "inputs")}
        keys |= {"rate": 0} if own["type"] == "dropout" else {}  # The two programs draw other masks.
        inputs = own.get("inputs", [] if own["type"] in WITHOUT_INPUTS else [previous])
        layers.append(Layer(name, own["type"], inputs, keys))
        previous = name
    shapes = list(network.input_shape), list(network.target_shape)
    return Description(layers, *shapes, network.keys.get("model.norm_epsilon", 1e-5))


def real(tensor: torch.Tensor) -> np.ndarray:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().numpy().copy()


class Reference:
    def __init__(self, network: Network, tensors: Mapping[str, object]) -> None:
        self.network = network
        stored = {name: torch.as_tensor(values) for name, values in tensors.items()}
        self.module = TorchNetwork(description_of(network), stored, network.keys.get("model.norm_group"))
        inputs, targets = network.samples("train")
        wanted = network.keys.get("data.normalize")
        self.input_scale = self.scale_of(inputs) if wanted in ("inputs", "both") else (0, 1)
        self.target_scale = self.scale_of(targets) if wanted in ("targets", "both") else (0, 1)

    @staticmethod
    def scale_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        over = {"axis": (0, *range(2, values.ndim)), "keepdims": True, "dtype": np.float64}
        return values.mean(**over), values.std(**over)

    @staticmethod
    def normalized(values: np.ndarray, scale: tuple) -> torch.Tensor:
        return torch.from_numpy((values - scale[0]) / scale[1]).float()

    def outputs(self, inputs: np.ndarray) -> torch.Tensor:
        return self.module(self.normalized(inputs, self.input_scale))

    def predictions(self, inputs: np.ndarray) -> np.ndarray:
        """In the targets' own units."""
        self.module.eval()
        return real(self.outputs(inputs)) * self.target_scale[1] + self.target_scale[0]

    def loss(self, outputs: torch.Tensor, targets: np.ndarray) -> torch.Tensor:
        if self.network.classes:
            return functional.cross_entropy(outputs, torch.from_numpy(targets))
        wanted = self.normalized(targets, self.target_scale)
        match self.network.keys.get("model.loss"):
            case "l1":
                return functional.l1_loss(outputs, wanted)
            case "relative_l2":
                return ((outputs - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)).mean()
        return functional.mse_loss(outputs, wanted)

    def accuracy(self, outputs: torch.Tensor, targets: np.ndarray) -> float:
        return np.mean(outputs.argmax(1).numpy() == targets) if self.network.classes else np.nan

    def train(self) -> dict[str, tuple[float, ...]]:
        """Takes the steps of the network's deck, and returns the columns of metrics.csv."""
        trained = [tensor for tensor in self.module.train().parameters() if tensor.requires_grad]
        decay = self.network.keys.get("optimizer.weight_decay", 0.05)
        groups = [{"params": [tensor], "weight_decay": decay * (tensor.dim() > 1)} for tensor in trained]
        if self.network.keys.get("optimizer.type") == "adamw":
            optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4)
        else:
            optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.5)
        inputs, targets = self.network.samples("train")
        rows = []
        for step in range(STEPS):
            batch = np.arange(step * BATCH, (step + 1) * BATCH) % SAMPLES["train"]
            outputs = self.outputs(inputs[batch])
            loss = self.loss(outputs, targets[batch])
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 0.5)
            optimizer.step()
            rows.append((loss.item(), norm.item(), self.accuracy(outputs, targets[batch])))
        return dict(zip(("loss", "grad_norm", "accuracy"), zip(*rows, strict=True), strict=True))

    def evaluation(self) -> dict[str, object]:
        """What `tessera evaluate --json` should print after training."""
        inputs, targets = self.network.samples("validation")
        predictions, outputs = self.predictions(inputs), self.outputs(inputs)
        scored = len(inputs) if self.network.keys.get("model.loss") == "relative_l2" else targets.size
        result = {"step": STEPS, "samples": len(inputs), "scored_targets": scored}
        result["loss"] = self.loss(outputs, targets).item()
        if self.network.classes:
            return result | {"accuracy": self.accuracy(outputs, targets)}
        return result | {"rmse": np.sqrt(np.mean((predictions - targets) ** 2, (0, *range(2, targets.ndim)))).tolist()}

    def weights(self) -> dict[str, np.ndarray]:
        """All stored tensors, with a complex number as a pair."""
        return {name: real(tensor) for name, tensor in self.module.stored().items()}
