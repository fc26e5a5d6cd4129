"""What the importer refuses."""


class RefusedError(Exception):
    """Something that the user must change."""


class UnmappedError(Exception):
    """Why one op has no layers. The walk adds the op's name and its module."""


class MixingError(UnmappedError):
    def __init__(self) -> None:
        super().__init__("it mixes the samples of a batch, or treats them differently")
