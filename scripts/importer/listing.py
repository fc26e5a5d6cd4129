"""Turns the drafts into a network's description: prunes them, names them and names their tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count

from torch import Tensor

from importer.archive import Archive
from importer.errors import RefusedError
from importer.grid import first_sized_layer
from importer.values import Draft, Stored
from importer.walk import Graph
from networks.layer_table import complete_keys, stored_names, tensor_roles
from networks.layers_file import Description, Layer

MOST_LAYERS, MOST_AXES, LONGEST_STEM = 4096, 7, 94
RESERVED = {"input", "loss", "auto"}
HELPERS = {"reshape", "flatten", "permute", "expand", "constant", "parameter"}


@dataclass
class Network:
    description: Description
    stored: dict[str, Stored]  # Those that layers name.
    constants: dict[str, Tensor]
    notes: list[str]


def _distinct(graph: Graph) -> list[Draft]:
    """The layers that lead to the output, with one of each set that computes the same."""
    needed = {graph.output}
    for layer in reversed(graph.layers):
        if layer in needed:
            needed.update(layer.inputs)
    if graph.input not in needed or graph.output is graph.input:
        raise RefusedError("the module's output must be computed from its input")
    firsts: dict[object, Draft] = {}
    same = {graph.input: graph.input}
    for layer in graph.layers:
        if layer in needed and layer is not graph.input:
            layer.inputs = [same[source] for source in layer.inputs]
            values = None if layer.folded is None else layer.folded.numpy().tobytes()
            identity = (layer.type, *layer.inputs, repr(layer.keys), *layer.tensors, values)
            same[layer] = firsts.setdefault(layer if layer.type == "dropout" else identity, layer)
            same[layer].holds = [*same[layer].holds, *layer.holds]
    return list(firsts.values())


def _wanted_name(layer: Draft, busy: set[str]) -> str:
    """`busy` has the modules whose path alone would not say which layer is meant."""
    module = layer.module or ""
    if layer.tensors:
        tensor = layer.tensors[0].name
        if not layer.inputs:
            return tensor
        owner = re.sub(r"[._](weight|running_mean)$", "", tensor)
        inside = owner != tensor and (not module or f"{owner}.".startswith(f"{module}."))
        return owner if inside else module or layer.type
    return module if module and module not in busy and layer.type not in HELPERS else f"{module}.{layer.type}"


def _legal(name: str) -> str:
    parts = re.sub(r"[^a-z0-9_.-]", "_", name.lower())[-LONGEST_STEM:].split(".")
    return ".".join(filter(None, parts))


def _names(layers: Sequence[Draft], state: Iterable[str]) -> dict[Draft, str]:
    working = [layer for layer in layers if layer.type not in HELPERS]
    busy = {layer.module or "" for layer in working if layer.tensors}
    kinds = Counter(module for module, _ in {(layer.module or "", layer.type) for layer in working})
    busy |= {module for module, number in kinds.items() if number > 1}
    busy |= {module[: dot.start()] for module in kinds for dot in re.finditer(r"\.", module)}
    names, taken, stored = {}, set(RESERVED), set(state)
    for layer in sorted(layers, key=lambda layer: not layer.tensors):
        stem = _legal(_wanted_name(layer, busy))
        choices = chain([stem], (f"{stem}_{number}" for number in count(2)))
        # A folded constant's tensor goes by the layer's name.
        names[layer] = next(
            name for name in choices if name not in taken and (layer.folded is None or name not in stored)
        )
        taken.add(names[layer])
    return names


def _fresh_start(values: Tensor) -> dict[str, object]:
    """For model.reinitialize. The graph does not say how a free parameter began, so it begins on its present scale."""
    values = values.detach().double()
    mean, spread = float(values.mean()), float(values.std(correction=0))
    if abs(mean) < spread:
        return {"deviation": float(f"{spread:.3g}")}
    return {"value": float(f"{mean:.3g}")} if mean else {}


def _keys(layer: Draft, name: str) -> dict[str, object]:
    keys, complete = dict(layer.keys), complete_keys(layer.type, layer.keys)
    if layer.type == "parameter":
        keys |= _fresh_start(layer.tensors[0].tensor)
    if layer.tensors:
        names = [entry.name for entry in layer.tensors]
        if names != list(stored_names(name, layer.type, complete).values()):
            keys["tensors"] = names
        roles = zip(tensor_roles(layer.type, complete), layer.tensors, strict=True)
        frozen = [role for role, entry in roles if role in ("weight", "bias") and not entry.trained]
        if frozen and layer.type != "constant":
            keys["frozen"] = frozen
    return keys


def _check(archive: Archive, names: dict[Draft, str]) -> None:
    if len(names) > MOST_LAYERS:
        raise RefusedError(f"the module needs {len(names):,} layers, and a network has at most {MOST_LAYERS:,}")
    users: dict[Stored, Draft] = {}
    for layer, name in names.items():
        if len(layer.shape) > MOST_AXES:
            raise RefusedError(f"the layer {name} needs {len(layer.shape)} axes, and a sample has at most {MOST_AXES}")
        for entry in layer.tensors:
            other = users.setdefault(entry, layer)
            if other.type != layer.type:
                raise RefusedError(
                    f"{entry.name} is used by the {other.type} layer {names[other]} and the {layer.type} layer {name}, "
                    "and only layers of one type can share a tensor"
                )
            if not entry.tensor.isfinite().all():
                raise RefusedError(f"{entry.name} has values that are not finite")
    tracked = {
        entry.name for entry, layer in users.items() if layer.type == "batch_norm" and "training" not in layer.keys
    }
    if others := [name for name in archive.updates if name not in tracked]:
        raise RefusedError(
            f"the module updates {', '.join(others)} as it runs, and layers update only the statistics of a batch norm"
        )


def _notes(archive: Archive, names: dict[Draft, str], layers: Sequence[Draft]) -> list[str]:
    def some(chosen: Sequence[Draft]) -> str:
        return names[chosen[0]] + (f" (and {len(chosen) - 1} more)" if len(chosen) > 1 else "")

    remarks: dict[str, list[Draft]] = {}
    for layer in layers:
        if layer.note:
            remarks.setdefault(layer.note, []).append(layer)
    notes = [f"the layer {some(chosen)} {remark}" for remark, chosen in remarks.items()]
    if archive.idle_dropout:
        notes.append("a dropout was exported in eval mode, so it is left out; call train() before exporting to keep it")
    if archive.batch == 1:
        notes.append("the example has one sample, so the layers treat each sample as the module treats a lone one")
    return notes


def list_layers(archive: Archive, graph: Graph) -> Network:
    layers = _distinct(graph)
    sized = first_sized_layer(graph.input, layers)
    names = _names(layers, archive.state)
    _check(archive, names)
    notes = graph.notes + _notes(archive, names, layers)
    if cause := f"the layer {names[sized]}" if sized else graph.sized_by:
        notes.append(f"the network is fixed to the example's grid, since {cause} may depend on its size")
    names[graph.input] = "input"
    listed = [
        Layer(names[layer], layer.type, [names[source] for source in layer.inputs], _keys(layer, names[layer]))
        for layer in layers
    ]
    return Network(
        Description(listed, list(graph.input.shape), list(graph.output.shape), fixed_grid=bool(cause)),
        {entry.name: entry for layer in layers for entry in layer.tensors},
        {names[layer]: layer.folded for layer in layers if layer.folded is not None},
        notes,
    )
