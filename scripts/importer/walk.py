"""Walks the graph, folding what is constant and mapping the other ops to layers."""

import inspect
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

# Importing these fills the table of handlers.
from importer import activations, attention, conditions, convolutions, norms, resampling  # noqa: F401
from importer.archive import SHAPE_READERS, Archive, bare_name, first_line, module_of, op_name, place_of
from importer.dropout import ONLY_MASKS, Mask, Uniform
from importer.errors import RefusedError, UnmappedError
from importer.joining import joining_dim, with_sample_dim
from importer.layout import arranged, is_batch_first, plain, squeeze, unsqueeze
from importer.reference import all_arguments, evaluate, example_results, leaves
from importer.registry import HANDLERS, Call
from importer.slices import concat, cut
from importer.spectra import ONLY_CONVOLUTIONS, Modes, Spectrum, complex_weights
from importer.values import BATCH, REPEAT, Draft, Flow, Run, Stored, Unusable

SPECIAL = {
    Spectrum: ONLY_CONVOLUTIONS,
    Modes: "complex weights are supported only as one dense tensor that multiplies a spectrum through einsum",
    Mask: ONLY_MASKS,
    Uniform: ONLY_MASKS,
}
FAILED = Unusable("")  # Follows from an op that is already reported.
MOST_FAULTS_SHOWN = 20


@dataclass
class Graph:
    input: Draft
    output: Draft
    layers: list[Draft]  # In an order in which they can run. Some may not lead to the output.
    notes: list[str]
    sized_by: str | None  # A module that computes with a dynamic size of the grid.


@dataclass
class Walk:
    archive: Archive
    examples: dict[fx.Node, Any]
    guessing: bool  # Whether a dim that repeats as often as there are samples is taken for the batch.
    values: dict[fx.Node, Any] = field(default_factory=dict)
    layers: dict[Draft, None] = field(default_factory=dict)
    faults: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # The places, by op and reason.
    notes: list[str] = field(default_factory=list)
    sized_by: str | None = None

    def take_inputs(self) -> Draft:
        shapes = self.archive.inputs
        dim = joining_dim(list(shapes.values()), "input")
        ends = list(accumulate((with_sample_dim(shape)[dim] for shape in shapes.values()), initial=0))
        sample = list(with_sample_dim(next(iter(shapes.values())))[1:])
        sample[dim - 1] = ends[-1]
        layer = Draft("input", [], tuple(sample))
        whole = Flow(layer, ((Run(BATCH, self.archive.batch),), *plain(layer).axes))
        for (node, shape), (start, stop) in zip(shapes.items(), pairwise(ends), strict=True):
            part = cut(whole, dim, start, stop)
            part.layer.holds = ()
            self.values[node] = squeeze(part, [1]) if len(shape) == 1 else part
        if len(shapes) > 1:
            self.notes.append(f"the inputs {', '.join(node.name for node in shapes)} are joined along dim {dim}")
        for node, source in self.archive.sources.items():
            is_complex = isinstance(source, Stored) and source.parameter and source.tensor.is_complex()
            self.values[node] = complex_weights(source) if is_complex else source
        return layer

    def record(self, result: object, module: str) -> None:
        """Lists the layers that are new in a result, each after its inputs."""
        pending = [flow.layer for flow in leaves(result) if isinstance(flow, Flow)][::-1]
        while pending:
            layer = pending[-1]
            if waiting := [source for source in layer.inputs if source not in self.layers]:
                pending += reversed(waiting)
            else:
                layer.module = module if layer.module is None else layer.module
                self.layers[pending.pop()] = None

    def visit(self, node: fx.Node, ranges: list[tuple[float, float]]) -> None:
        try:
            self.values[node] = self._with_guess(self._result(node, ranges))
        except UnmappedError as error:
            self._fail(node, str(error))
        except Exception as error:  # An op has more forms than a handler foresees, and the user still needs its place.
            self._fail(node, f"this form of it is not supported: {first_line(error)}")
        self.record(self.values[node], module_of(node)[0])

    def _fail(self, node: fx.Node, reason: str) -> None:
        self.values[node] = FAILED
        places = self.faults.setdefault((bare_name(node).removeprefix("_unsafe_"), reason), [])
        if place_of(node) not in places:
            places.append(place_of(node))

    def _with_guess(self, value: object) -> object:
        if not self.guessing or not isinstance(value, Flow) or value.batch_dim is not None:
            return value
        dims = [dim for dim, runs in enumerate(value.axes) if runs == (Run(REPEAT, self.archive.batch),)]
        return value.with_axis(dims[0], [Run(BATCH, self.archive.batch)]) if dims else value

    def _result(self, node: fx.Node, ranges: list[tuple[float, float]]) -> object:
        target, name = node.target, bare_name(node)
        if not callable(target):
            return FAILED  # The graph of a branch or a loop, whose op is reported.
        args: Any = list(map_arg(node.args, self.values.get))
        kwargs = map_arg(node.kwargs, self.values.get)
        if target is operator.getitem:
            return args[0] if args[0] is FAILED else args[0][args[1]]
        for index in [0] if name in SHAPE_READERS else [1] if name in ("expand_as", "view_as", "type_as") else []:
            like = self.examples[node.all_input_nodes[min(index, len(node.all_input_nodes) - 1)]]
            args[index] = torch.zeros((), dtype=like.dtype).expand(like.shape)
        found = leaves([args, kwargs])
        if name != "_native_batch_norm_legit_functional" and any(isinstance(x, Stored) and x.updated for x in found):
            raise UnmappedError("it reads a buffer that the module updates")
        random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        branches = isinstance(target, torch._ops.HigherOrderOperator)
        if not random and not branches and all(map(_is_constant, found)):
            return evaluate(target, *map_aggregate((args, kwargs), lambda x: x.tensor if isinstance(x, Stored) else x))

        special = next((kind for kind in SPECIAL if any(isinstance(x, kind) for x in found)), None)
        handler = _handler(node, [special])
        unusable = [x for x in found if isinstance(x, Unusable)]
        if FAILED in unusable and (_handler(node, HANDLERS) or not (branches or hasattr(target, "_schema"))):
            return FAILED
        if handler is None:
            raise UnmappedError(SPECIAL[special] if special else "no layer does this")
        if unusable:
            raise UnmappedError(unusable[0].reason)
        if name in ("add", "sub", "mul", "div"):
            self._check_sizes_as_numbers(node)
        call = Call(
            name,
            target,
            [tuple(x.shape) for x in leaves(self.examples[node]) if isinstance(x, Tensor)],
            list(all_arguments(target, *map_arg((node.args, node.kwargs), self.examples.get)).values()),
            self.archive.batch,
            sum(bare_name(user) not in SHAPE_READERS for user in node.users),
            module_of(node)[1],
            ranges,
            self.archive.stored,
        )
        arguments = all_arguments(target, args, kwargs).values()
        try:
            inspect.signature(handler).bind(call, *arguments)
        except TypeError:
            raise UnmappedError(f"its form {op_name(node)} is not supported") from None
        return handler(call, *arguments)

    def _check_sizes_as_numbers(self, node: fx.Node) -> None:
        if any(isinstance(source.meta.get("val"), torch.SymInt | torch.SymFloat) for source in node.all_input_nodes):
            self.sized_by = self.sized_by or f"{bare_name(node)} {place_of(node)}"

    def refusal(self) -> RefusedError:
        lines = []
        for (name, reason), places in self.faults.items():
            more = f" and {len(places) - 3} more" if len(places) > 3 else ""
            lines.append(f"  {name} {', '.join(places[:3])}{more}: {reason}")
        if len(lines) > MOST_FAULTS_SHOWN:
            lines[MOST_FAULTS_SHOWN:] = [f"  and {len(lines) - MOST_FAULTS_SHOWN} more"]
        if self.archive.batch == 1:
            lines.append("The example has one sample, which hides where the batch is. A larger batch may help.")
        return RefusedError("\n".join(["these ops cannot be mapped to layers:", *lines]))

    def give_output(self) -> Draft:
        flows = []
        for node in self.archive.outputs:
            value = self.values[node]
            if not isinstance(value, Flow) or (value.batch_dim is None and self.archive.batch > 1):
                reason = value.reason if isinstance(value, Unusable) else SPECIAL.get(type(value))
                raise RefusedError(f"an output cannot be mapped: {reason or 'it does not depend on the input'}")
            if self.archive.batch == 1 and value.shape[:1] != (1,):
                raise RefusedError("the output's first dim must be the batch; export with a batch of 2 or more")
            if not value.rank or not is_batch_first(value) or value.shape[0] != self.archive.batch:
                raise RefusedError(f"an output has the shape {list(value.shape)}, and its first dim is not the batch")
            flows.append(unsqueeze(value, 1) if value.rank == 1 else value)
        dim = joining_dim([flow.shape for flow in flows], "output")
        if len(flows) > 1:
            self.notes.append(f"the {len(flows)} outputs are joined along dim {dim}")
        flow = concat(flows, dim)
        flow = arranged(flow, [[dim] for dim in range(1, flow.rank)])
        self.record(flow, "")
        return flow.layer


def _is_constant(value: object) -> bool:
    if isinstance(value, Stored):
        return not value.parameter
    return not isinstance(value, (Flow, Unusable, *SPECIAL))


def _handler(node: fx.Node, kinds: Iterable[type | None]) -> Any:
    name = op_name(node)
    if not hasattr(node.target, "_schema"):
        return None
    found = (HANDLERS[kind].get(key) for kind in kinds for key in (name, name.partition(".")[0]))
    return next(filter(None, found), None)


def _needed(archive: Archive) -> list[fx.Node]:
    needed = set(archive.outputs)
    for node in reversed(archive.module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in archive.module.graph.nodes if node in needed and node.op != "placeholder"]


def walk_graph(archive: Archive) -> Graph:
    joining_dim(list(archive.inputs.values()), "input")
    examples, nodes = example_results(archive), _needed(archive)
    ends: list[Any] = [node.args[:2] for node in nodes if op_name(node) == "linspace.default"]
    ranges = [
        (float(low), float(high))
        for low, high in ends
        if not isinstance(low, fx.Node) and not isinstance(high, fx.Node)
    ]
    # Learned queries may pass through many ops before they meet the input, and only then show which dim is the batch.
    attempts = [Walk(archive, examples, guessing) for guessing in (False, True)]
    for walk in attempts:
        source = walk.take_inputs()
        for node in nodes:
            walk.visit(node, ranges)
        if not walk.faults:
            break
    else:
        raise min(attempts, key=lambda walk: len(walk.faults)).refusal()
    output = walk.give_output()
    return Graph(source, output, list(walk.layers), walk.notes, walk.sized_by)
