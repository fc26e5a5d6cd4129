"""What stands for a tensor while the graph is walked.

A tensor that depends on neither the input nor a parameter stands for itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod

from torch import Tensor

BATCH, REPEAT = 0, -1


@dataclass(frozen=True, eq=False)
class Stored:
    """An entry of the state_dict."""

    name: str
    tensor: Tensor
    parameter: bool
    trained: bool
    updated: bool = False  # The forward pass writes to it.
    one_role: bool = True  # Every op that reads it is of one kind, and takes it as the same argument.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)


@dataclass(eq=False)
class Draft:
    """A layer that has no name yet. `shape` is one sample's."""

    type: str
    inputs: list[Draft]
    shape: tuple[int, ...]
    keys: dict[str, object] = field(default_factory=dict)
    tensors: list[Stored] = field(default_factory=list)
    folded: Tensor | None = None  # The values of a constant that is not in the state_dict.
    holds: Sequence[int] = ()  # The axes from whose sizes the module may have computed the keys.
    note: str = ""
    module: str | None = None

    def size(self, axis: int) -> int:
        return self.shape[axis - 1]

    def resized(self, sizes: dict[int, int]) -> tuple[int, ...]:
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape, 1))


@dataclass(frozen=True)
class Run:
    """`size` places that lie `step` apart along a layer's axis. Along REPEAT they are all the same place."""

    axis: int
    size: int
    step: int = 1


Axis = tuple[Run, ...]


def size_of(runs: Iterable[Run]) -> int:
    return prod(run.size for run in runs)


@dataclass(frozen=True)
class Flow:
    """A view of a layer's output. Each of the tensor's dims is made of runs, the slowest first.

    Views cost no layer until an op needs its input in another layout. A flow without a run along BATCH describes what
    each sample sees, as for a parameter.
    """

    layer: Draft
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def batch_dim(self) -> int | None:
        return next((dim for dim, runs in enumerate(self.axes) if any(run.axis == BATCH for run in runs)), None)

    def stores(self, dim: int) -> bool:
        return any(run.axis > BATCH for run in self.axes[dim])

    def whole_axis(self, dim: int) -> int | None:
        """The layer's axis that is exactly this dim."""
        runs = self.axes[dim]
        whole = len(runs) == 1 and self.stores(dim) and runs[0].size == self.layer.size(runs[0].axis)
        return runs[0].axis if whole else None

    def with_axis(self, dim: int, runs: Iterable[Run]) -> Flow:
        return Flow(self.layer, (*self.axes[:dim], tuple(runs), *self.axes[dim + 1 :]))

    def on(self, layer: Draft) -> Flow:
        """The same view of another layer, in which whole axes may have new sizes."""
        wholes = map(self.whole_axis, range(self.rank))
        axes = ((Run(axis, layer.size(axis)),) if axis else runs for axis, runs in zip(wholes, self.axes, strict=True))
        return Flow(layer, tuple(axes))


@dataclass(frozen=True)
class Unusable:
    """A result that no layer can read. That matters only if an op reads it."""

    reason: str


Operand = Flow | Stored | Tensor
