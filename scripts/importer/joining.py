"""A network has one input and one output, so several of either are joined along a dim."""

from collections.abc import Sequence

from importer.errors import RefusedError


def with_sample_dim(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape, 1) if len(shape) == 1 else tuple(shape)


def joining_dim(shapes: Sequence[Sequence[int]], what: str) -> int:
    """The one dim in which the shapes differ, or else the channels."""
    full = [with_sample_dim(shape) for shape in shapes]
    differing = [dim for dim, sizes in enumerate(zip(*full, strict=False)) if len(set(sizes)) > 1]
    if len(set(map(len, full))) > 1 or len(differing) > 1 or 0 in differing:
        raise RefusedError(
            f"the module's {what}s have the shapes {' and '.join(str(list(shape)) for shape in shapes)}, which "
            f"cannot be joined along one dim into a network's one {what}; export a forward method that has only one"
        )
    return differing[0] if differing else 1
