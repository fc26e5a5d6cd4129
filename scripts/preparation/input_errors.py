"""What the scripts that prepare text refuse."""


class BadInputError(Exception):
    """Something that the user must change."""


class BadRecordError(BadInputError):
    """A fault of one record, which --skip-bad may leave out. `cause` is the same for all faults of a kind."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)  # Pickling makes it anew from these.
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


class UnwantedRecordError(Exception):
    """The record itself says that it must not be trained on, or it has nothing to teach."""
