"""The table from PyTorch's ops to the functions that map them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from importer.values import Stored

Handler = TypeVar("Handler", bound=Callable[..., object])


@dataclass(frozen=True)
class Call:
    """One op of the graph. A handler takes this, and then every argument of the op's schema, in order."""

    name: str
    target: Callable[..., Any]
    shapes: list[tuple[int, ...]]  # Of the results, for the example.
    inputs: list[Any]  # The arguments for the example, with tensors that have no values.
    batch: int
    readers: int
    module_class: str
    ranges: list[tuple[float, float]]  # The ends of every linspace in the graph.
    stored: dict[str, Stored]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]


# A value of a special type, such as a spectrum, has a table of its own. The key None is for all others.
HANDLERS: dict[type | None, dict[str, Callable[..., object]]] = {}


def maps(names: str, of: type | None = None) -> Callable[[Handler], Handler]:
    """Registers a handler for ops such as `add` or `max.dim`, which spaces separate."""

    def register(handler: Handler) -> Handler:
        HANDLERS.setdefault(of, {}).update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def given(defaults: dict[str, object], **keys: object) -> dict[str, object]:
    """The keys that differ from their defaults. A per-axis list of equal numbers becomes one number."""
    short = {
        key: value[0] if isinstance(value, list) and len(set(value)) == 1 else value for key, value in keys.items()
    }
    return {key: value for key, value in short.items() if key not in defaults or value != defaults[key]}


def per_axis(sizes: int | list[int], count: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed
