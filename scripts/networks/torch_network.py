"""A network's description and stored tensors as a torch.nn.Module."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from networks.layer_table import complete_keys, stored_names
from networks.layers_file import Description, Layer
from networks.torch_layers import LAYERS, Call


@dataclass
class Step:
    layer: Layer
    keys: dict[str, Any]
    names: dict[str, str]  # The stored names, by role.


def step_of(layer: Layer, norm_epsilon: float) -> Step:
    try:
        keys = complete_keys(layer.type, layer.keys)
        if keys.get("epsilon") == "auto":
            keys["epsilon"] = norm_epsilon
        return Step(layer, keys, stored_names(layer.name, layer.type, keys))
    except ValueError as error:
        raise ValueError(f"[layer.{layer.name}] {error}") from None


def own_copy(tensor: Tensor, role: str) -> Tensor:
    """In the type that Tessera computes with."""
    dtype = torch.int64 if role == "num_batches_tracked" else torch.complex64 if tensor.is_complex() else torch.float32
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


def rename(state: dict[str, Any], prefix: str, new_names: Mapping[str, str]) -> None:
    moved = {prefix + new: state.pop(prefix + old) for old, new in new_names.items() if prefix + old in state}
    state.update(moved)


def give_stored_names(network: "TorchNetwork", state: dict[str, Any], prefix: str, *_: object) -> None:
    rename(state, prefix, {path: name for name, path in network._paths.items()})


def take_stored_names(network: "TorchNetwork", state: dict[str, Any], prefix: str, *_: object) -> None:
    rename(state, prefix, network._paths)


class TorchNetwork(nn.Module):
    """Runs the layers on copies of `tensors`, which go by their stored names. Those that no layer names are left out.

    In training, batch norm takes its statistics over each run of `norm_group` samples, or else over the whole batch.
    With `for_onnx`, layers take forms that ONNX can express, such as real products in place of the FFT.
    """

    def __init__(
        self,
        description: Description,
        tensors: Mapping[str, Tensor],
        norm_group: int | None = None,
        for_onnx: bool = False,
    ) -> None:
        super().__init__()
        self.description, self.norm_group, self.for_onnx = description, norm_group, for_onnx
        self._steps = [step_of(layer, description.norm_epsilon) for layer in description.layers]
        self._last_reader = {source: layer.name for layer in description.layers for source in layer.inputs}
        self._paths: dict[str, str] = {}
        uses = [(step, role, name) for step in self._steps for role, name in step.names.items()]
        frozen = {name for step, role, name in uses if role in (step.keys.get("frozen") or ())}
        for step, role, name in uses:
            if name not in tensors:
                raise ValueError(f"[layer.{step.layer.name}] needs the tensor {name}, which is missing")
            if name not in self._paths:
                holder, attribute = self._make_place(name)
                tensor = own_copy(tensors[name], role)
                if role in ("weight", "bias") and step.layer.type != "constant":
                    holder.register_parameter(attribute, nn.Parameter(tensor, requires_grad=name not in frozen))
                else:
                    holder.register_buffer(attribute, tensor, step.keys.get("persistent", True))
        self.register_state_dict_post_hook(give_stored_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(take_stored_names)  # type: ignore[no-untyped-call]

    def _make_place(self, name: str) -> tuple[nn.Module, str]:
        """A part of the name that is taken, as `type` is in every module, gains an underscore."""
        holder: nn.Module = self
        *folders, attribute = name.split(".")
        path = []
        for folder in folders:
            while not folder or (hasattr(holder, folder) and folder not in holder._modules):
                folder += "_"
            if folder not in holder._modules:
                holder.add_module(folder, nn.Module())
            holder = holder.get_submodule(folder)
            path.append(folder)
        while not attribute or hasattr(holder, attribute):
            attribute += "_"
        self._paths[name] = ".".join([*path, attribute])
        return holder, attribute

    def _tensor(self, name: str) -> Any:
        return functools.reduce(getattr, self._paths[name].split("."), self)

    def stored(self) -> dict[str, Tensor]:
        """The module's own parameters and buffers by their stored names, with the constants that are not persistent."""
        return {name: self._tensor(name) for name in self._paths}

    def results(self, inputs: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each layer's name and result in turn."""
        values = {"input": inputs}
        for step in self._steps:
            layer = step.layer
            tensors = {role: self._tensor(name) for role, name in step.names.items()}
            sources = [values[source] for source in layer.inputs]
            call = Call(sources, step.keys, tensors, inputs.shape[0], self.training, self.norm_group, self.for_onnx)
            values[layer.name] = LAYERS[layer.type](call)
            yield layer.name, values[layer.name]
            for source in layer.inputs:
                if self._last_reader[source] == layer.name:
                    values.pop(source, None)

    def forward(self, inputs: Tensor) -> Tensor:
        for _, result in self.results(inputs):
            outputs = result
        return outputs
