"""Runs the exported graph itself, on the CPU and with every random mask replaced by its mean."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from importer.archive import Archive, bare_name, first_line, op_name, place_of, quiet
from importer.errors import RefusedError
from importer.values import Stored


def in_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(
        dtype.to_complex() if tensor.is_complex() else dtype if tensor.is_floating_point() else tensor.dtype
    )


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return found


def all_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of an op's schema, in order, with the defaults that the graph leaves out."""
    return {
        entry.name: args[index] if index < len(args) else kwargs.get(entry.name, entry.default_value)
        for index, entry in enumerate(target._schema.arguments)
    }


def _overwritten(name: str, base: Tensor, source: Any = 0, *place: Any) -> Tensor:
    result = base.clone(memory_format=torch.contiguous_format)
    if name == "slice_scatter":
        torch.ops.aten.slice(result, *place)[...] = source
    elif name == "select_scatter":
        result.select(*place)[...] = source
    else:
        result[...] = source
    return result


def evaluate(target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls an op in the widest precision of its arguments, and in fp32 at least."""
    wide = any(isinstance(x, Tensor) and x.dtype in (torch.float64, torch.complex128) for x in leaves([args, kwargs]))
    dtype = torch.float64 if wide else torch.float32

    def adapted(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value != torch.float64 and value.is_floating_point:
            return dtype
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return in_precision(value, dtype) if isinstance(value, Tensor) else value

    adapted_args, adapted_kwargs = map_aggregate((tuple(args), dict(kwargs)), adapted)
    result = target(*adapted_args, **adapted_kwargs)
    return result.zero_() if "empty" in str(target) and isinstance(result, Tensor) else result


class Reference(fx.Interpreter):
    """`evaluating` makes batch norms use their running statistics, so that no sample affects another."""

    def __init__(self, archive: Archive, tensors: Mapping[str, Tensor], evaluating: bool = False) -> None:
        super().__init__(archive.module)
        self.extra_traceback = False
        self.archive, self.tensors, self.evaluating = archive, tensors, evaluating
        self.examples: dict[fx.Node, Any] = {}  # Each op's result, without its values.
        self.kept: dict[fx.Node, Any] = dict.fromkeys([*archive.outputs, *archive.updates.values()])
        self.uniform: set[fx.Node] = set()  # Uniform random numbers, which stand as their lowest value.

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given: dict[fx.Node, Any] = dict(zip(self.archive.inputs, (x.clone() for x in inputs), strict=True))
        for node, source in self.archive.sources.items():
            given[node] = self.tensors[source.name] if isinstance(source, Stored) else source
        with quiet():
            self.run(*(given[node] for node in self.graph.find_nodes(op="placeholder")), enable_io_processing=False)
        return [self.kept[node] for node in self.archive.outputs]

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = self._call(n) if n.op == "call_function" else super().run_node(n)
        except Exception as error:
            raise RefusedError(f"PyTorch cannot run {op_name(n)} {place_of(n)}: {first_line(error)}") from None
        self.examples[n] = map_aggregate(result, lambda x: x.detach().to("meta") if isinstance(x, Tensor) else x)
        if n in self.kept:
            self.kept[n] = result
        return result

    def _call(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name, target = bare_name(node), node.target
        assert callable(target)
        if name.startswith(("_assert", "sym_constrain")):
            return None
        if not hasattr(target, "_schema"):
            return target(*args, **kwargs)
        named = all_arguments(target, args, kwargs)
        if name in (
            "slice_scatter",
            "select_scatter",
            "copy",
            "fill",
            "zero",
        ):  # Only in place can all be differentiated.
            return evaluate(_overwritten, (name, *named.values()), {})
        if name == "native_dropout":
            return args[0], torch.ones_like(args[0], dtype=torch.bool)
        if name == "dropout":
            return args[0]
        if name == "bernoulli":
            return torch.full_like(args[0], named["p"], dtype=torch.float32) if "p" in named else args[0]
        if name in ("rand", "rand_like"):
            self.uniform.add(node)
            return evaluate(target, args, kwargs).zero_()
        if args and node.args[0] in self.uniform:
            if name == "add":
                self.uniform.add(node)
            elif name in ("floor", "lt", "le", "gt", "ge"):
                below = (named.get("other", 1) - args[0]).clamp(0, 1)
                return below if name.startswith("l") else 1 - below
        if name == "scaled_dot_product_attention":
            return evaluate(torch.nn.functional.scaled_dot_product_attention, (), named | {"dropout_p": 0.0})
        if name == "rms_norm" and named["eps"] is None:
            return evaluate(target, (), named | {"eps": torch.finfo(torch.float32).eps})
        if name == "_native_batch_norm_legit_functional" and self.evaluating:
            return evaluate(target, (), named | {"training": False})
        return evaluate(target, args, kwargs)


def example_results(archive: Archive) -> dict[fx.Node, Any]:
    """What each op gives for inputs of the example's shapes. Tensors have shapes and types, but no values."""
    tensors = {entry.name: in_precision(entry.tensor, torch.float32).clone() for entry in archive.stored.values()}
    reference, generator = Reference(archive, tensors), torch.Generator().manual_seed(0)
    with torch.no_grad():
        reference.outputs([torch.rand(shape, generator=generator) for shape in archive.inputs.values()])
    return reference.examples
