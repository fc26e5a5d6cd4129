"""A worker's job: turns a batch of rows into tokens, or into the reasons why some have none."""

import pickle
from dataclasses import dataclass, field
from itertools import islice

from preparation.input_batches import Batch, FileNote
from preparation.input_errors import BadInputError, BadRecordError, UnwantedRecordError
from preparation.pair_tokens import align_pair
from preparation.record_pieces import RecordReader
from preparation.text_tokens import Piece, TextTokenizer, Tokens


@dataclass
class Outcome:
    """What has become of one row."""

    place: str
    error: BadInputError | UnwantedRecordError | None = None
    parts: list[Tokens] = field(default_factory=list)
    is_record: bool = True
    is_pair: bool = False
    passed_over: str | None = None
    notes: set[str] = field(default_factory=set)
    file_note: str | None = None
    stops: set[str] = field(default_factory=set)
    templates: dict[str, str] = field(default_factory=dict)


class BatchTokenizer:
    def __init__(self, reader: RecordReader, tokenizer: TextTokenizer) -> None:
        self.reader, self.tokenizer = reader, tokenizer

    def __call__(self, batch: Batch) -> list[Outcome]:
        if self.reader.template:
            # Nothing may depend on which batches this worker has had before.
            self.reader.template.known_gaps.clear()
        read = [self._read(*pickle.loads(row)) for row in batch]
        parts = self.tokenizer.encode(piece for _, pieces in read for piece in pieces)
        for outcome, pieces in read:
            outcome.parts = list(islice(parts, len(pieces)))
            if outcome.is_pair:
                try:
                    align_pair(pieces, outcome.parts)
                except (BadRecordError, UnwantedRecordError) as error:
                    outcome.error = error
        return [outcome for outcome, _ in read]

    def _read(self, place: str, row: object) -> tuple[Outcome, list[Piece]]:
        if isinstance(row, Piece):
            return Outcome(place, is_record=False), [row] if row.text else []
        if isinstance(row, FileNote):
            return Outcome(place, is_record=False, file_note=row.text), []
        if isinstance(row, BadInputError):
            return Outcome(place, row), []
        try:
            reading = self.reader.read(row)
        except (BadRecordError, UnwantedRecordError) as error:
            return Outcome(place, error), []
        except (BadInputError, RecursionError) as error:
            return Outcome(place, BadInputError(f"{place}: {error}")), []
        outcome = Outcome(
            place,
            is_pair=reading.is_pair,
            passed_over=reading.passed_over,
            notes=reading.notes,
            stops=reading.stops,
            templates=reading.templates,
        )
        return outcome, [piece for piece in reading.pieces if piece.text]
