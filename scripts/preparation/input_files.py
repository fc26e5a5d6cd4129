"""Opens an input, and tells from its first bytes what it holds, since names mislead."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from preparation.input_errors import BadInputError
from preparation.json_records import Row, json_rows, looks_like_json
from preparation.table_records import (
    Columns,
    arrow_rows,
    csv_rows,
    import_pyarrow,
    parquet_rows,
    starts_with_header,
    table_delimiter,
)

HEAD_BYTES = 1 << 16
JSON_NAME = re.compile(r"\.(json|jsonl|ndjson|jsonlines|jl)(\.(\d+|gz|bz2|xz|zstd?|lz4))*$", re.IGNORECASE)
TABLE_NAME = re.compile(r"\.[ct]sv(\.(\d+|gz|bz2|xz|zstd?|lz4))*$", re.IGNORECASE)


class Rejoined(io.RawIOBase):
    """A stream with the bytes that were taken from its start put back. A pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.head.readinto(buffer) or self.rest.readinto(buffer)


Stream: TypeAlias = "io.BufferedReader[Rejoined]"


def decompressor(head: bytes, stream: Stream, path: Path) -> io.BufferedIOBase | None:
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return bz2.BZ2File(stream)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(stream)
    codec = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(head[:4])
    return import_pyarrow(path, codec).CompressedInputStream(stream, codec) if codec else None


def is_binary(head: str) -> bool:
    """Logs and scraped text have a stray NUL now and then."""
    nuls = head.count("\0")
    return nuls > max(1, len(head) // 100) or (nuls > 0 and head.count("\ufffd") > 1) or head.startswith("%PDF-")


@dataclass
class Input:
    path: Path
    stored: io.BufferedReader
    stream: Stream  # Decompressed.
    head: bytes

    def rows(self, columns: Columns) -> Iterator[Row] | None:
        """The records, or None for a document of text. A CSV file has records if it has the `columns`."""
        if self.head.startswith(b"PAR1\x15"):
            return parquet_rows(self.stream, self.path)
        if self.head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
            return arrow_rows(self.stream, self.head, self.path)
        if self.head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise BadInputError(f"{self.path}: is not UTF-8; convert it with iconv -f UTF-16 -t UTF-8")
        head = self.head.decode("utf-8-sig", "replace")
        if is_binary(head):
            raise BadInputError(
                f"{self.path}: holds binary data; unpack it, or convert it to UTF-8 text, JSON Lines or Parquet"
            )
        if self.head.startswith(b"version https://git-lfs."):
            raise BadInputError(f"{self.path}: is only a Git LFS pointer; fetch the file with git lfs pull")
        if JSON_NAME.search(self.path.name) or looks_like_json(head):
            return json_rows(self._text(), head, self.path)
        if TABLE_NAME.search(self.path.name) and (delimiter := table_delimiter(head, columns, self.path)):
            return csv_rows(self._text(), delimiter, columns, self.path)
        return None

    def doubt(self, columns: Columns) -> str | None:
        """Why a document of text may have been meant as records."""
        if TABLE_NAME.search(self.path.name):
            return "no header names the fields of a record; rename the columns, or see --text-field"
        if starts_with_header(self.head.decode("utf-8-sig", "replace"), columns):
            return "its first line looks like a table's header; name it *.tsv or *.csv to read each row as a record"
        return None

    def _text(self) -> io.TextIOWrapper:
        # A byte that is not UTF-8 is the fault of one record, and is reported with it.
        return io.TextIOWrapper(self.stream, "utf-8-sig", "surrogateescape")


def files_of(path: Path) -> list[Path]:
    """The Arrow files of a folder that datasets' save_to_disk has written, in their order. Any other path is itself."""
    try:
        if (path / "dataset_dict.json").is_file():
            splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
            folders = ", ".join(str(path / split) for split in splits)
            raise BadInputError(f"{path}: holds the splits of a data set; name the ones to read: {folders}")
        if not ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
            return [path]
        state = json.loads((path / "state.json").read_bytes())
        files = [path / file["filename"] for file in state["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadInputError(f"{path}: its list of files is damaged; name the .arrow files in it instead") from None
    if state.get("_indices_data_files"):
        raise BadInputError(f"{path}: uses only some rows of its files; save it again after flatten_indices()")
    return files


@contextmanager
def open_input(path: Path) -> Iterator[Input]:
    if path.is_dir():
        raise BadInputError(f"{path}: is a folder; name the files in it, as in {path / '*'}")
    with path.open("rb") as stored:
        try:
            source: io.BufferedIOBase | None = stored
            while source is not None:
                head = source.read(HEAD_BYTES)
                stream = io.BufferedReader(Rejoined(head, source), HEAD_BYTES)
                source = decompressor(head, stream, path)
            yield Input(path, stored, stream, head)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise BadInputError(f"{path}: {error}") from None
