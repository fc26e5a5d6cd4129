"""Compares the layers with the exported graph, on random inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from importer.archive import Archive, first_line, op_name, place_of
from importer.errors import RefusedError
from importer.joining import joining_dim, with_sample_dim
from importer.listing import Network
from importer.reference import Reference, in_precision
from networks.torch_network import TorchNetwork

# In fp64 only the folded constants are rounded, but that can move an activation across a kink.
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-5, 1e-3)}  # Of values, and of gradients.
OTHER_BATCH = "outputs at another batch size"


@dataclass
class Comparison:
    dtype: torch.dtype
    errors: dict[str, float]  # Relative, by what was compared.
    worst_gradient: str

    def mismatches(self) -> list[str]:
        return [what for what, error in self.errors.items() if not error <= TOLERANCES[self.dtype][what == "gradients"]]

    def __str__(self) -> str:
        errors = ", ".join(f"{what} {error:.1e}" for what, error in self.errors.items())
        return f"relative errors against the module, in fp{torch.finfo(self.dtype).bits}: {errors}"


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(in_precision(tensor.detach(), torch.float64).abs().double()))


def _error(found: Tensor, expected: Tensor, floor: float = 0) -> float:
    if found.shape != expected.shape:
        return math.inf
    error = _norm(found - expected) / max(_norm(expected), floor, 1e-30)
    return error if math.isfinite(error) else math.inf


def _joined(parts: Sequence[Tensor], what: str) -> Tensor:
    dim = joining_dim([part.shape for part in parts], what)
    return torch.cat([part.reshape(with_sample_dim(part.shape)) for part in parts], dim)


class Trial:
    """Both sides, with the same tensors."""

    def __init__(self, archive: Archive, network: Network, dtype: torch.dtype) -> None:
        self.archive, self.dtype, self.generator = archive, dtype, torch.Generator().manual_seed(0)
        self.tensors = {}
        for entry in dict.fromkeys(archive.stored.values()):
            tensor = in_precision(entry.tensor, torch.float32).clone()
            if entry.trained and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                # A gain or a head that starts at zero would hide every fault before it.
                tensor += 0.1 * torch.rand(tensor.shape, generator=self.generator)
            self.tensors[entry.name] = in_precision(tensor, dtype).requires_grad_(entry.trained)
        layers = [
            replace(layer, keys=layer.keys | {"rate": 0.0}) if layer.type == "dropout" else layer
            for layer in network.description.layers
        ]
        self.layers = TorchNetwork(replace(network.description, layers=layers), self.tensors | network.constants)
        for tensor in self.layers.stored().values():
            tensor.data = in_precision(tensor.data, dtype)

    def inputs(self, batch: int, positive: bool) -> list[Tensor]:
        draw = torch.rand if positive else torch.randn
        return [
            draw(batch, *shape[1:], generator=self.generator).to(self.dtype) for shape in self.archive.inputs.values()
        ]

    def module_outputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """The graph holds the example's batch size, so it takes the samples in turns, each in a new place."""
        count, batch = len(inputs[0]), self.archive.batch
        reference = Reference(self.archive, self.tensors, evaluating=True)
        if self.archive.dynamic_batch:
            return _joined(reference.outputs(inputs), "output")
        turns = (torch.arange(math.ceil(count / batch) * batch) % count).flip(0).split(batch)
        outputs = [_joined(reference.outputs([x[turn] for x in inputs]), "output") for turn in turns]
        return torch.cat(outputs).flip(0)[:count]

    def gradient_errors(self) -> dict[str, float]:
        ours = {name: tensor.grad for name, tensor in self.layers.stored().items() if tensor.grad is not None}
        theirs = {name: tensor.grad for name, tensor in self.tensors.items() if tensor.grad is not None}
        # A gradient that should be 0, as of a bias before a norm, is all rounding.
        floor = 1e-2 * max(map(_norm, theirs.values()), default=0)
        zeros = {name: torch.zeros_like(gradient) for name, gradient in (ours | theirs).items()}
        return {name: _error(ours.get(name, zero), theirs.get(name, zero), floor) for name, zero in zeros.items()}

    def compare(self) -> Comparison:
        for positive in (False, True):  # A module may take a logarithm or a root of its input.
            reference, inputs = Reference(self.archive, self.tensors), self.inputs(self.archive.batch, positive)
            expected = _joined(reference.outputs(inputs), "output")
            if expected.isfinite().all():
                break
        else:
            raise RefusedError("the module's outputs are not finite for random inputs, so nothing can be compared")
        with torch.no_grad():
            others = self.inputs(self.archive.batch + 1, positive)
            elsewhere = _error(self.layers.eval()(_joined(others, "input")), self.module_outputs(others))
        direction = torch.randn(expected.shape, generator=self.generator)
        _backward(expected, direction)
        found = self.layers.train()(_joined(inputs, "input"))
        errors = {"outputs": _error(found, expected)}
        if found.shape == expected.shape:
            _backward(found, direction)
        if gradients := self.gradient_errors():
            errors["gradients"] = max(gradients.values())
        if updates := self.archive.updates:
            ours: Mapping[str, Tensor] = self.layers.stored()
            errors["running statistics"] = max(
                _error(ours[name], reference.kept[node], 1e-2) for name, node in updates.items()
            )
        return Comparison(
            self.dtype, errors | {OTHER_BATCH: elsewhere}, max(gradients, key=gradients.__getitem__, default="")
        )


def _backward(outputs: Tensor, direction: Tensor) -> None:
    if outputs.requires_grad:
        (outputs * direction).sum().backward()


def compare(archive: Archive, network: Network) -> Comparison:
    """Refuses a network that differs from the module. fp64 is slow, and serves only to rule out rounding."""
    for dtype in TOLERANCES:
        try:
            comparison = Trial(archive, network, dtype).compare()
        except (RuntimeError, ValueError, IndexError) as error:
            raise RefusedError(f"the layers could not be compared with the module: {first_line(error)}") from None
        if not (wrong := comparison.mismatches()):
            return comparison
    lines = [f"the layers differ from the module in their {' and '.join(wrong)}", str(comparison)]
    if wrong == ["gradients"]:
        lines.append(f"The gradient of {comparison.worst_gradient} differs most.")
        stops = {place_of(node): None for node in archive.module.graph.nodes if op_name(node).startswith("detach")}
        lines += [f"No layer stops a gradient, as detach {place} does." for place in stops]
    elif wrong == [OTHER_BATCH]:
        lines.append("The module's result for a sample depends on the size of the batch, or on its place in it.")
    raise RefusedError("\n".join(lines))
