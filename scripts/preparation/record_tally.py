"""Takes the workers' outcomes in the order of the inputs: stops at the first fault, and counts what is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from preparation.batch_tokens import Outcome
from preparation.input_errors import BadInputError, BadRecordError, UnwantedRecordError
from preparation.text_tokens import Tokens


def records(count: int) -> str:
    return f"{count:,} record{'s' * (count > 1)}"


class Tally:
    def __init__(self, skip_bad: bool, pairs: bool) -> None:
        self.skip_bad = skip_bad
        # Whether the file holds pairs, and what has decided that.
        self.pairs, self.decided_by = pairs, "--pairs is given" if pairs else ""
        self.left_out: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()
        self.file_notes: list[str] = []
        self.first_places: dict[str, str] = {}
        self.stops: set[str] = set()
        self.templates: dict[str, str] = {}

    def kept(self, outcomes: Iterable[Outcome]) -> Iterator[Tokens]:
        for outcome in outcomes:
            if error := outcome.error or self._mixture(outcome):
                cause = self._excused(error, outcome.place)
                self.left_out[cause] += 1
                self.first_places.setdefault(cause, outcome.place)
                continue
            if outcome.passed_over:
                self.passed_over[outcome.passed_over] += 1
            if outcome.file_note:
                self.file_notes.append(outcome.file_note)
            for note in sorted(outcome.notes):
                self.noted[note] += 1
                self.first_places.setdefault(note, outcome.place)
            self.stops |= outcome.stops
            self.templates |= outcome.templates
            yield from outcome.parts

    def _mixture(self, outcome: Outcome) -> BadInputError | None:
        if outcome.parts and not self.decided_by:
            self.pairs = outcome.is_pair
            self.decided_by = f"{outcome.place} is {'one' if self.pairs else 'not'}"
        if not outcome.parts or outcome.is_pair == self.pairs:
            return None
        cause = "is a preference pair" if outcome.is_pair else "is not a preference pair"
        detail = f"{self.decided_by}, and a token file holds only pairs or none; prepare them separately"
        if outcome.passed_over and self.pairs:
            detail += f". This record has {outcome.passed_over}"
        if outcome.is_record:
            return BadRecordError(cause, detail)
        return BadInputError(f"{outcome.place}: {cause}: {detail}")

    def _excused(self, error: Exception, place: str) -> str:
        """The cause to count a record under. Any other fault is raised."""
        if isinstance(error, UnwantedRecordError):
            return str(error)
        if not isinstance(error, BadRecordError):
            raise error
        if not self.skip_bad:
            raise BadInputError(f"{place}: {error}. --skip-bad leaves such records out")
        return error.cause

    def report(self) -> list[str]:
        notes = [f"note: {note}" for note in self.file_notes]
        notes += [f"note: {records(count)} also had {what}" for what, count in self.passed_over.items()]
        notes += [
            f"note: {records(count)} had {what} (first at {self.first_places[what]})"
            for what, count in self.noted.items()
        ]
        return notes + [
            f"left out {records(count)}: {cause} (first at {self.first_places[cause]})"
            for cause, count in self.left_out.most_common()
        ]
