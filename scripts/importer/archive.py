"""Loads a torch.export archive, and says what its inputs, outputs and tensors are."""

import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from importer.errors import RefusedError
from importer.values import Stored

# These read only the shape and type of their first argument.
SHAPE_READERS = {"sym_size", "sym_numel", "zero", "fill", "_assert_tensor_metadata"}
SHAPE_READERS |= {name for kind in ("empty", "zeros", "ones", "full") for name in (f"new_{kind}", f"{kind}_like")}


@dataclass
class Archive:
    module: fx.GraphModule
    state: dict[str, Tensor]  # The state_dict, as it is.
    stored: dict[str, Stored]  # By every name. The names of a tied tensor share one entry.
    sources: dict[fx.Node, Any]  # For the graph's other inputs: a Stored, or a constant.
    inputs: dict[fx.Node, tuple[int, ...]]  # The example's shapes.
    outputs: list[fx.Node]
    updates: dict[str, fx.Node]  # The new values of buffers.
    dynamic_batch: bool
    idle_dropout: bool  # A dropout was in eval mode.

    @property
    def batch(self) -> int:
        return next(iter(self.inputs.values()))[0]


def op_name(node: fx.Node) -> str:
    """Such as add.Tensor."""
    return (
        str(node.target).removeprefix("aten.")
        if hasattr(node.target, "_schema")
        else getattr(node.target, "__name__", "")
    )


def bare_name(node: fx.Node) -> str:
    return op_name(node).partition(".")[0]


def module_of(node: fx.Node) -> tuple[str, str]:
    """The path and class of the innermost module that ran the op."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ("", "") if path.startswith("_empty_nn_module_stack") else (path.partition("@")[0], str(kind))


def place_of(node: fx.Node) -> str:
    path, kind = module_of(node)
    return f"in module {path} ({kind.rpartition('.')[2]})" if path else "in the top module"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch warns of its own internals, and logs a traceback for a damaged archive."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _load(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        if not any("models/" in name or name.startswith("serialized_") for name in names):
            raise RefusedError(
                f"{path} is not an archive of torch.export.save, or is cut short. "
                "Make one with torch.export.save(torch.export.export(module, (example,)), path)"
            )
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:
            raise RefusedError(
                f"PyTorch {torch.__version__} cannot load {path}: {first_line(error)}\n"
                "Export the module on the CPU, with this version of PyTorch."
            ) from None


def _check_gradient_modes(program: ExportedProgram) -> None:
    """Decomposing would dissolve a no_grad block, and its parameters would then be trained."""
    names = program.graph_signature.inputs_to_parameters
    trained: set[fx.Node] = set()
    for node in program.graph.nodes:
        if node.name in names and program.state_dict[names[node.name]].requires_grad:
            trained.add(node)
        elif trained.intersection(node.all_input_nodes):
            if op_name(node) == "wrap_with_set_grad_enabled" and not node.args[0]:
                raise RefusedError(
                    f"a no_grad block {place_of(node)} reads trained values, and no layer stops a gradient; "
                    "set requires_grad=False on the parameters instead"
                )
            trained.add(node)


def _first_names(state: dict[str, Tensor]) -> dict[str, str]:
    """For each entry, the first name under which the state_dict has that tensor."""
    firsts: dict[int, str] = {}
    names = {}
    for name, tensor in state.items():
        names[name] = firsts.setdefault(tensor.data_ptr(), name) if tensor.numel() else name
        other = state[names[name]]
        if (other.shape, other.stride(), other.dtype) != (tensor.shape, tensor.stride(), tensor.dtype):
            if tensor.requires_grad or other.requires_grad:
                raise RefusedError(f"{names[name]} and {name} are different views of the same memory")
            names[name] = name
    return names


def _roles(nodes: list[fx.Node]) -> set[tuple[str, int]]:
    readers = [(bare_name(user), user, node) for node in nodes for user in node.users]
    return {
        (name, user.args.index(node) if node in user.args else -1)
        for name, user, node in readers
        if name not in SHAPE_READERS
    }


def _example_shape(node: fx.Node) -> tuple[int, ...]:
    value = node.meta["val"]
    if not value.dtype.is_floating_point:
        raise RefusedError(f"the input {node.name} holds {value.dtype}, and a network's inputs are real numbers")
    if value.dim() == 0 or 0 in value.shape:
        raise RefusedError(f"the input {node.name} must have the batch as its first dim, and must not be empty")
    return tuple(size if isinstance(size, int) else int(size.node.hint) for size in value.shape)


def load_archive(path: Path) -> Archive:
    with quiet():
        loaded = _load(path)
        _check_gradient_modes(loaded)
        try:
            program = loaded.run_decompositions({})
        except Exception as error:
            raise RefusedError(f"PyTorch cannot trace the graph in {path}: {first_line(error)}") from None
    signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
    passing = set(signature.non_persistent_buffers)
    state = {name: tensor for name, tensor in loaded.state_dict.items() if name not in passing}
    firsts = _first_names(state)
    updates = {
        firsts.get(spec.target, spec.target): nodes[spec.arg.name]
        for spec in signature.output_specs
        if spec.target and spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    }
    holders: dict[str, list[fx.Node]] = {name: [] for name in firsts.values()}
    sources: dict[fx.Node, Any] = {}
    inputs = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.target in firsts:
            holders[firsts[spec.target]].append(node)
        elif spec.kind != InputKind.USER_INPUT:
            value = {**program.state_dict, **program.constants}.get(spec.target or "")
            sources[node] = value.detach().cpu() if isinstance(value, Tensor) else value
        elif isinstance(node.meta.get("val"), Tensor):
            inputs[node] = _example_shape(node)
        else:
            sources[node] = getattr(spec.arg, "value", None)

    stored = {}
    for name, own in holders.items():
        tensor = state[name]
        parameter = name in signature.parameters and (tensor.is_floating_point() or tensor.is_complex())
        trained = parameter and tensor.requires_grad
        stored[name] = Stored(name, tensor.detach().cpu(), parameter, trained, name in updates, len(_roles(own)) <= 1)
        sources |= dict.fromkeys(own, stored[name])
    results = [nodes.get(spec.arg.name) for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [node for node in results if node and isinstance(node.meta.get("val"), Tensor)]
    if not inputs or not outputs:
        raise RefusedError("the module must take a tensor and return one")
    dynamic = not isinstance(next(iter(inputs)).meta["val"].shape[0], int)
    by_every_name = {name: stored[first] for name, first in firsts.items()}
    idle = any("dropout" in op_name(node) and node.args[2:] == (False,) and node.args[1] for node in loaded.graph.nodes)
    return Archive(program.graph_module, state, by_every_name, sources, inputs, outputs, updates, dynamic, idle)
