"""Turns text and chats into an HDF5 token file, with a model's own tokenizer.

An input is one document of UTF-8 text, or it holds records, as JSON Lines, a JSON array, Parquet, Arrow or CSV. It may
be compressed. A record is one of:

    {"text": "..."}
    {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
    {"prompt": "...", "completion": "..."}
    {"instruction": "...", "input": "...", "output": "..."}
    {"prompt": "...", "chosen": "...", "rejected": "..."}

Text is followed by the end-of-text token. The others get the model's chat template, and a loss mask that scores only
the replies. The last is a preference pair, for DPO. docs/reference/text-records.md has the details.
"""

import argparse
import sys
from array import array
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if __name__ == "__main__":
    # transformers would import PyTorch if it is installed, which takes seconds and 600 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]

from preparation.batch_tokens import BatchTokenizer
from preparation.chat_template import ChatTemplate
from preparation.hdf5_output import new_hdf5_file
from preparation.input_batches import input_batches
from preparation.input_errors import BadInputError
from preparation.model_tokenizer import end_of_text, load_tokenizer
from preparation.record_pieces import RecordReader
from preparation.record_tally import Tally
from preparation.show_tokens import showing
from preparation.text_tokens import TextTokenizer, Tokens
from preparation.tokenizer_record import write_tokenizer_record
from preparation.workers import map_in_order, usable_cores

CHUNK_ENTRIES = 1 << 15
BUFFERED_TOKENS = 1 << 20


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
        ending = "".join(map(tokenizer.spelling, tokenizer.closing))
        reader = RecordReader(options.model, template, options.text_field, options.kind, ending)
        tally = Tally(options.skip_bad, options.kind == "pair")
        writer = TokenWriter(file, max(vocabulary.values(), default=0) + 1)
        with (
            closing(input_batches(options.inputs, reader.columns)) as batches,
            closing(map_in_order(BatchTokenizer(reader, tokenizer), batches, options.workers)) as outcomes,
        ):
            parts = tally.kept(chain.from_iterable(outcomes))
            first = list(islice(parts, 1))  # It decides whether the file holds pairs.
            for part in showing(chain(first, parts), options.show, tokenizer.tokenizer, tally.pairs):
                writer.add(part)
        writer.flush()
        if writer.scored == 0:
            cause = "nothing would be scored" if writer.tokens or tally.left_out else "there is no text"
            raise BadInputError("\n".join([f"{', '.join(map(str, options.inputs))}: {cause}", *tally.report()]))
        if tally.pairs:
            file["pairs"] = np.int64(writer.documents // 2)
        stops = writer.end_tokens | {vocabulary[stop] for stop in tally.stops}
        write_tokenizer_record(file, options.model, loaded, tally.templates, stops)
    scored = f", {writer.scored:,} of them scored," if writer.masked else ""
    pairs = f", which are {writer.documents // 2:,} pair{'s' * (writer.documents > 2)}" if tally.pairs else ""
    return [
        *tally.report(),
        f"{options.output}: {writer.tokens:,} tokens{scored} in {writer.documents:,} documents{pairs}; "
        f"the longest has {writer.longest:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a model's folder, which holds tokenizer.json")
    parser.add_argument("output", type=Path, help="the HDF5 file to write; it must not exist")
    parser.add_argument("inputs", type=Path, nargs="+")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--text-field", metavar="NAME", help="take this field of each record as plain text")
    for kind, fields in (("pair", "chosen and rejected"), ("instruction", "instruction and output")):
        about = f"read each record's {fields}, even if it also has messages or text"
        kinds.add_argument(f"--{kind}s", dest="kind", action="store_const", const=kind, help=about)
    parser.add_argument("--chat-template", metavar="FILE", type=Path, help="a Jinja template, in place of the model's")
    parser.add_argument("--skip-bad", action="store_true", help="leave out records that would be refused; count them")
    parser.add_argument("--show", metavar="N", type=int, default=0, help="print N records, with the scored text marked")
    parser.add_argument("--workers", metavar="N", type=int, default=usable_cores(), help="default: one for each core")
    options = parser.parse_intermixed_args()
    if options.show < 0:
        parser.error("--show must be at least 0")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        summary = prepare(options)
    except (OSError, BadInputError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted; nothing was written\n")
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
