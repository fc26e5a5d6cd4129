"""Reads the inputs into batches for the workers. Where a batch ends depends on the inputs alone."""

import pickle
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from preparation.input_errors import BadInputError
from preparation.input_files import files_of, open_input
from preparation.json_records import Row
from preparation.table_records import Columns
from preparation.text_tokens import decoded_blocks, text_pieces

BATCH_BYTES = 1 << 18

# Rows, pickled one by one to learn their size. A row holds a record, a piece of a text file, a note or an error.
Batch = list[bytes]


@dataclass
class FileNote:
    text: str


def input_rows(paths: Sequence[Path], columns: Columns) -> Iterator[Row]:
    """The progress bar counts the bytes that have been read."""
    paths = [file for path in paths for file in files_of(path)]
    with tqdm(total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True, disable=None) as progress:
        for path in paths:
            before = progress.n
            with open_input(path) as file:
                rows = file.rows(columns)
                if rows is None:
                    if doubt := file.doubt(columns):
                        yield str(path), FileNote(f"{path} is read as one document of plain text: {doubt}")
                    rows = ((str(path), piece) for piece in text_pieces(decoded_blocks(file.stream, path)))
                seekable = file.stored.seekable()
                for row in rows:
                    if seekable and not progress.disable:
                        progress.update(before + file.stored.tell() - progress.n)
                    yield row
            progress.update(max(before + path.stat().st_size - progress.n, 0))


def packed(row: Row) -> bytes:
    try:
        return pickle.dumps(row)
    except RecursionError:
        raise BadInputError(f"{row[0]}: the record is nested too deeply") from None


def input_batches(paths: Sequence[Path], columns: Columns) -> Generator[Batch, None, None]:
    batch: Batch = []
    size = 0
    try:
        for row in map(packed, input_rows(paths, columns)):
            batch.append(row)
            size += len(row)
            if size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except (OSError, BadInputError) as error:
        # It waits its turn, since a record before it may be bad too.
        batch.append(packed(("", BadInputError(str(error)))))
    if batch:
        yield batch
