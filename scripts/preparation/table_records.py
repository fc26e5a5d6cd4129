"""Streams the rows of Parquet, Arrow and CSV files as records."""

import csv
import importlib
import io
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from preparation.input_errors import BadInputError, BadRecordError
from preparation.json_records import Row, first_lines
from preparation.training_flags import RECORD_FLAGS

BATCH_ROWS = 256
# Excel takes the delimiter from such a first line.
DELIMITER_LINE = re.compile(r'"?sep=([^\r\n"])"?[ ,;]*(?:\r\n?|\n)', re.IGNORECASE)


def import_pyarrow(path: Path, kind: str, module: str = "pyarrow") -> Any:
    """It is large, so only those who have such files need it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInputError(f"{path}: reading {kind} needs pyarrow: pip install pyarrow") from None


def without_nulls(value: object) -> object:
    """A column has one type, so each object in it has gained the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [without_nulls(entry) for entry in value] if isinstance(value, list) else value


def batch_rows(batches: Iterable[Any], path: Path) -> Iterator[Row]:
    parts = (batch.slice(first, BATCH_ROWS) for batch in batches for first in range(0, len(batch), BATCH_ROWS))
    for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
        yield f"{path}: row {number}", {name: without_nulls(cell) for name, cell in row.items()}


@contextmanager
def random_access(stream: io.BufferedIOBase, path: Path, signature: bytes) -> Iterator[Any]:
    """These formats keep their index at the end, so a pipe or a compressed file is copied first."""
    if path.is_file():
        with path.open("rb") as stored:
            if stored.read(len(signature)) == signature:
                yield stored
                return
    with TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


def parquet_rows(stream: io.BufferedIOBase, path: Path) -> Iterator[Row]:
    parquet = import_pyarrow(path, "Parquet", "pyarrow.parquet")
    try:
        with random_access(stream, path, b"PAR1") as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from batch_rows(table.iter_batches(BATCH_ROWS, use_threads=False), path)
    except (ValueError, NotImplementedError) as error:
        raise BadInputError(f"{path}: cannot be read as Parquet: {error}") from None


def arrow_rows(stream: io.BufferedIOBase, head: bytes, path: Path) -> Iterator[Row]:
    ipc = import_pyarrow(path, "Arrow", "pyarrow.ipc")
    try:
        if head.startswith(b"ARROW1"):
            with random_access(stream, path, b"ARROW1") as file:
                table = ipc.open_file(file)
                yield from batch_rows(map(table.get_batch, range(table.num_record_batches)), path)
        else:
            yield from batch_rows(ipc.open_stream(stream), path)
    except (ValueError, NotImplementedError) as error:
        raise BadInputError(f"{path}: cannot be read as Arrow: {error}") from None


CHAT_COLUMNS = {"question", "answer", "instruction", "response", "input", "output", "query", "user", "assistant"}


@dataclass(frozen=True)
class Columns:
    """The header of a table of records has one of the `fields`, or all the names of one of the `groups`."""

    fields: Collection[str] = ()
    groups: Collection[Collection[str]] = ()
    companions: Collection[str] = ()  # Read beside a field or a group.

    def has_group(self, names: Iterable[str]) -> bool:
        found = {name.strip(' "').lower() for name in names}
        return any(found.issuperset(group) for group in self.groups)

    def spelled(self, header: list[str]) -> list[str]:
        """The names that are read, in the letter case that they are read in."""
        grouped = chain(self.companions, *(self.groups if self.has_group(header) else ()))
        spellings = {name.lower(): name for name in (*RECORD_FLAGS, "system", "tools", *grouped, *self.fields)}
        return [spellings.get(name.strip().lower(), name) for name in header]

    def are_in(self, names: set[str]) -> bool:
        return bool(names.intersection(map(str.lower, self.fields))) or self.has_group(names)


def without_delimiter_line(head: str) -> tuple[str, str]:
    """The rest of the head, and the delimiters that it may have."""
    declared = DELIMITER_LINE.match(head)
    return (head[declared.end() :], declared[1]) if declared else (head, ",\t;")


def header_names(line: str, delimiters: str) -> tuple[str, set[str]]:
    delimiter = max(delimiters, key=line.count)
    return delimiter, {name.strip(' "').lower() for name in line.split(delimiter)}


def starts_with_header(head: str, columns: Columns) -> bool:
    """Whether a file that is not named as a table looks like one of records."""
    head, delimiters = without_delimiter_line(head)
    _, names = header_names(next(iter(first_lines(head)), ""), delimiters)
    is_prose = any(len(name.split()) > 3 for name in names)
    return len(names) > 1 and not is_prose and (columns.are_in(names) or len(CHAT_COLUMNS & names) > 1)


def table_delimiter(head: str, columns: Columns, path: Path) -> str | None:
    """None if no header names the columns."""
    head, delimiters = without_delimiter_line(head)
    for number, line in enumerate(first_lines(head)):
        delimiter, names = header_names(line, delimiters)
        if columns.are_in(names):
            if number > 0 or re.match("[\r\n]", head):
                raise BadInputError(f"{path}: the header must be the first line; to read it as text, name it *.txt")
            return delimiter
        if number == 0 and len(CHAT_COLUMNS & names) > 1:
            raise BadInputError(
                f"{path}: has columns of questions and answers under other names; call them prompt and completion, "
                "or instruction, input and output, or name the file *.txt to read it as text"
            )
    return None


def csv_rows(file: io.TextIOBase, delimiter: str, columns: Columns, path: Path) -> Iterator[Row]:
    csv.field_size_limit(1 << 30)
    header, first = file.readline(), 1
    if DELIMITER_LINE.match(header):
        header, first = file.readline(), 2
    # A space after a delimiter is part of the text, unless the header has them too.
    reader = csv.reader(
        chain([header], file), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True
    )
    line = first
    try:
        names = columns.spelled(next(reader))
        line = reader.line_num + first
        for cells in reader:
            filled = any(cell.strip() for cell in cells)
            if filled and (len(cells) < len(names) or any(cells[len(names) :])):
                detail = f"{len(cells)} for {len(names)} columns; put a cell that holds {delimiter!r} in double quotes"
                yield f"{path}:{line}", BadRecordError("has the wrong number of cells", detail)
            elif filled:
                used = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
                yield f"{path}:{line}", dict.fromkeys(names) | used
            line = reader.line_num + first
    except csv.Error as error:
        raise BadInputError(f"{path}:{line}: is not CSV: {error}") from None
