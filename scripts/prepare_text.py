"""Turns text and chats into an HDF5 token file, with a model's own tokenizer.

An input is one document of UTF-8 text, or it holds records, as JSON Lines, a JSON array, Parquet, Arrow or CSV. It may
be compressed. A record is one of:

    {"text": "..."}
    {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
    {"prompt": "...", "completion": "..."}

Text is followed by the end-of-text token. The other two get the model's chat template, and a loss mask that scores
only the replies. docs/reference/text-records.md has the details.
"""

import argparse
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from tqdm import tqdm

if __name__ == "__main__":
    # transformers would import PyTorch if it is installed, which takes seconds and 600 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]

from preparation.chat_template import ChatTemplate
from preparation.hdf5_output import new_hdf5_file
from preparation.input_errors import BadInputError, BadRecordError, UnwantedRecordError
from preparation.input_files import open_input
from preparation.json_records import Row
from preparation.model_tokenizer import end_of_text, load_tokenizer
from preparation.record_pieces import RecordReader
from preparation.show_tokens import showing
from preparation.text_tokens import Piece, TextTokenizer, Tokens, decoded_blocks, text_pieces
from preparation.tokenizer_record import write_tokenizer_record

CHUNK_ENTRIES = 1 << 15
BUFFERED_TOKENS = 1 << 20


class Inputs:
    """Reads the files' documents, and counts the records that are left out."""

    def __init__(self, reader: RecordReader, skip_bad: bool) -> None:
        self.reader, self.skip_bad = reader, skip_bad
        self.left_out: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def pieces(self, paths: Sequence[Path]) -> Iterator[Piece]:
        """Those that are not empty. The progress bar counts the bytes that have been read."""
        with tqdm(
            total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True, disable=None
        ) as progress:
            for path in paths:
                before = progress.n
                with open_input(path) as file:
                    rows = file.rows(self.reader.fields)
                    pieces = text_pieces(decoded_blocks(file.stream, path)) if rows is None else self._records(rows)
                    for piece in pieces:
                        if file.stored.seekable():
                            progress.update(before + file.stored.tell() - progress.n)
                        if piece.text:
                            yield piece
                progress.update(max(before + path.stat().st_size - progress.n, 0))

    def _records(self, rows: Iterable[Row]) -> Iterator[Piece]:
        for place, record in rows:
            try:
                yield from self.reader.pieces_of(record)
            except UnwantedRecordError as reason:
                self._leave_out(str(reason), place)
            except BadRecordError as error:
                if not self.skip_bad:
                    raise BadInputError(f"{place}: {error}. --skip-bad leaves such records out") from None
                self._leave_out(error.cause, place)
            except (BadInputError, RecursionError) as error:
                raise BadInputError(f"{place}: {error}") from None

    def _leave_out(self, cause: str, place: str) -> None:
        self.left_out[cause] += 1
        self.first_places.setdefault(cause, place)

    def report(self) -> list[str]:
        return [
            f"left out {count:,} record{'s' * (count > 1)}: {cause} (first at {self.first_places[cause]})"
            for cause, count in self.left_out.most_common()
        ]


class TokenWriter:
    """Appends to the three datasets. /loss_mask appears with the first tokens that have one."""

    def __init__(self, file: h5py.File, vocabulary: int) -> None:
        self.file = file
        self.token_type = np.uint16 if vocabulary <= 1 << 16 else np.uint32
        self.ids, self.mask, self.offsets = array("I"), bytearray(), [0]
        self.tokens = self.scored = self.documents = self.longest = self.document_start = 0
        self.masked = False
        self.end_tokens: set[int] = set()

    def add(self, part: Tokens) -> None:
        self.ids.extend(part.ids)
        self.mask += b"\1" * len(part.ids) if part.mask is None else part.mask
        self.masked |= part.mask is not None
        self.tokens += len(part.ids)
        if part.end_token is not None:
            self.end_tokens.add(part.end_token)
        if part.ends_document:
            self.offsets.append(self.tokens)
            self.documents += 1
            self.longest = max(self.longest, self.tokens - self.document_start)
            self.document_start = self.tokens
        if len(self.ids) >= BUFFERED_TOKENS:
            self.flush()

    def flush(self) -> None:
        self._write("tokens", self.token_type, self.tokens, self.ids)
        self._write("document_offsets", np.int64, self.documents + 1, self.offsets)
        if self.masked:
            self._write("loss_mask", np.uint8, self.tokens, self.mask, fill=1)
        self.scored += self.mask.count(1)
        self.ids, self.mask, self.offsets = array("I"), bytearray(), []

    def _write(self, name: str, kind: DTypeLike, end: int, values: ArrayLike, fill: int = 0) -> None:
        if name not in self.file:
            self.file.create_dataset(name, (0,), kind, maxshape=(None,), chunks=(CHUNK_ENTRIES,), fillvalue=fill)
        entries = np.asarray(values, kind)
        self.file[name].resize((end,))
        self.file[name][end - len(entries) :] = entries


def prepare(options: argparse.Namespace) -> list[str]:
    """Writes the file, and gives the lines that sum it up."""
    with new_hdf5_file(options.output) as file:
        loaded = load_tokenizer(options.model, options.chat_template)
        tokenizer, vocabulary = TextTokenizer(loaded), loaded.get_vocab()
        if (end := end_of_text(options.model, loaded)) is not None:
            tokenizer.closing = [end]
        elif not tokenizer.closing:
            print(f"warning: {options.model} names no end-of-text token, so none follows a text", file=sys.stderr)
        template = ChatTemplate(loaded, options.chat_template or options.model) if loaded.chat_template else None
        inputs = Inputs(RecordReader(options.model, template, options.text_field), options.skip_bad)
        writer = TokenWriter(file, max(vocabulary.values(), default=0) + 1)
        for part in showing(tokenizer.encode(inputs.pieces(options.inputs)), options.show, tokenizer.tokenizer):
            writer.add(part)
        writer.flush()
        if writer.scored == 0:
            cause = "nothing would be scored" if writer.tokens or inputs.left_out else "there is no text"
            raise BadInputError("\n".join([f"{', '.join(map(str, options.inputs))}: {cause}", *inputs.report()]))
        stops = writer.end_tokens | {vocabulary[stop] for stop in inputs.reader.stops}
        write_tokenizer_record(file, options.model, loaded, template.used if template else {}, stops)
    scored = f", {writer.scored:,} of them scored," if writer.masked else ""
    return [
        *inputs.report(),
        f"{options.output}: {writer.tokens:,} tokens{scored} in {writer.documents:,} documents; "
        f"the longest has {writer.longest:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a model's folder, which holds tokenizer.json")
    parser.add_argument("output", type=Path, help="the HDF5 file to write; it must not exist")
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("--text-field", metavar="NAME", help="take this field of each record as plain text")
    parser.add_argument("--chat-template", metavar="FILE", type=Path, help="a Jinja template, in place of the model's")
    parser.add_argument("--skip-bad", action="store_true", help="leave out records that would be refused; count them")
    parser.add_argument("--show", metavar="N", type=int, default=0, help="print N records, with the scored text marked")
    options = parser.parse_intermixed_args()
    if options.show < 0:
        parser.error("--show must be at least 0")
    try:
        summary = prepare(options)
    except (OSError, BadInputError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; nothing was written\n")
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
