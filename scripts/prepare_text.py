"""Turns text or JSON Lines into an HDF5 token file, with a model's own tokenizer.

A file named *.jsonl, *.ndjson or *.json holds one record a line; any other is one document of UTF-8 text. Either
may be compressed as *.gz. A record is one of:

    {"text": "..."}
    {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
    {"prompt": "...", "completion": "..."}

Text is followed by the end-of-text token. The other two get the model's chat template, and a loss mask that scores
only the replies; Tessera then trains on one record a sample.
"""

import argparse
import gzip
import io
import json
import re
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from tqdm import tqdm

from chat_template import ChatTemplate, Message, named_tokens, read_config, template_source
from hdf5_output import new_hdf5_file
from model_tokenizer import load_tokenizer
from text_tokens import BadInputError, Piece, TextTokenizer, Tokens, decoded_blocks, text_pieces
from tokenizer_record import write_tokenizer_record

RECORD_EXTENSIONS = (".jsonl", ".ndjson", ".json")
CHUNK_ENTRIES = 1 << 15
BUFFERED_TOKENS = 1 << 20


def end_of_text(folder: Path, tokenizer: TextTokenizer) -> int | None:
    """GPT-2's folder names it only in config.json."""
    name = named_tokens(folder).get("eos_token")
    found = tokenizer.tokenizer.token_to_id(name) if name else read_config(folder / "config.json").get("eos_token_id")
    first = found[0] if isinstance(found, list) and found else found
    return first if isinstance(first, int) and 0 <= first < tokenizer.tokenizer.get_vocab_size() else None


def messages_of(record: dict[str, Any], field: str, role: str | None = None) -> list[Message]:
    """Where there is a `role`, a string will do for one message of it."""
    messages = record.get(field)
    if role and isinstance(messages, str):
        return [{"role": role, "content": messages}]
    if not isinstance(messages, list) or not messages:
        raise BadInputError(f'"{field}" must be {"a string or " if role else ""}a list of messages')
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise BadInputError(
                f'message {number} of "{field}" must be an object with the strings "role" and "content"'
            )
    return messages


class Records:
    """Turns the records of JSON Lines into pieces of text."""

    def __init__(self, options: argparse.Namespace, tokenizer: TextTokenizer) -> None:
        self.options = options
        self.tokenizer = tokenizer

    @cached_property
    def template(self) -> ChatTemplate | None:
        source = template_source(self.options.model, self.options.chat_template)
        added = self.tokenizer.tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        return ChatTemplate(*source, named_tokens(self.options.model), special) if source else None

    def read(self, file: io.BufferedIOBase, path: Path) -> Iterator[Piece]:
        for number, line in enumerate(file, 1):
            try:
                for piece in self.pieces_of(json.loads(line.decode("utf-8-sig"))) if line.strip() else ():
                    piece.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
                    yield piece
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}; each line must be one JSON object"
                raise BadInputError(f"{path}:{number}: {cause}") from None
            except UnicodeError as error:
                raise BadInputError(f"{path}:{number}: is not UTF-8: {error}") from None
            except (BadInputError, RecursionError) as error:
                raise BadInputError(f"{path}:{number}: {error}") from None

    def pieces_of(self, record: object) -> Iterable[Piece]:
        if not isinstance(record, dict):
            raise BadInputError(f"found a {type(record).__name__}; each line must be one JSON object")
        # Tables that are exported as JSON have nulls in the columns that a row does not use.
        record = {key: value for key, value in record.items() if value is not None}
        if self.options.text_field:
            return self.text(record, self.options.text_field)
        if "messages" in record:
            return [self.chat(record, [], messages_of(record, "messages"))]
        if "prompt" in record and "completion" in record:
            return [self.completion(record)]
        return self.text(record, "text")

    def text(self, record: dict[str, Any], field: str) -> Iterable[Piece]:
        if field not in record:
            found = ", ".join(map(json.dumps, record)) or "no fields"
            others = "" if self.options.text_field else ', "messages", or "prompt" and "completion" (see --text-field)'
            raise BadInputError(f'the record has {found}; it needs "{field}"{others}')
        if not isinstance(record[field], str):
            raise BadInputError(f'"{field}" must be a string')
        return text_pieces([record[field]])

    def completion(self, record: dict[str, Any]) -> Piece:
        prompt, completion = record["prompt"], record["completion"]
        if self.template is None and isinstance(prompt, str) and isinstance(completion, str):
            return Piece(prompt + completion, scored=[(len(prompt), len(prompt + completion))] if completion else [])
        return self.chat(record, messages_of(record, "prompt", "user"), messages_of(record, "completion", "assistant"))

    def chat(self, record: dict[str, Any], context: list[Message], messages: list[Message]) -> Piece:
        if self.template is None:
            raise BadInputError(
                f"{self.options.model} has no chat template for messages; give one with --chat-template"
            )
        variables = record.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise BadInputError('"chat_template_kwargs" must be an object')
        variables = {name: record.get(name) for name in ("tools", "documents")} | variables
        text, replies = self.template.apply(context + messages, len(context), variables)
        return Piece(text, scored=replies, framed=True)


def read_pieces(paths: Sequence[Path], records: Records) -> Iterator[Piece]:
    """All the files' documents that are not empty. The progress bar counts the bytes that have been read."""
    with tqdm(total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True) as progress:
        for path in paths:
            before = progress.n
            with path.open("rb") as stored:
                file = gzip.GzipFile(fileobj=stored) if path.suffix == ".gz" else stored
                has_records = path.name.lower().removesuffix(".gz").endswith(RECORD_EXTENSIONS)
                try:
                    for piece in records.read(file, path) if has_records else text_pieces(decoded_blocks(file, path)):
                        if stored.seekable():
                            progress.update(before + stored.tell() - progress.n)
                        if piece.text:
                            yield piece
                except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                    raise BadInputError(f"{path}: {error}") from None


class TokenWriter:
    """Appends to the three datasets. /loss_mask appears with the first tokens that have one."""

    def __init__(self, file: h5py.File, vocabulary: int) -> None:
        self.file = file
        self.token_type = np.uint16 if vocabulary <= 1 << 16 else np.uint32
        self.ids, self.mask, self.offsets = array("I"), bytearray(), [0]
        self.tokens = self.scored = self.documents = self.longest = self.document_start = 0
        self.masked = False

    def add(self, part: Tokens) -> None:
        self.ids.extend(part.ids)
        self.mask += b"\1" * len(part.ids) if part.mask is None else part.mask
        self.masked |= part.mask is not None
        self.tokens += len(part.ids)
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


def prepare(options: argparse.Namespace) -> TokenWriter:
    if options.output.exists():
        raise BadInputError(f"{options.output} exists; remove it, or name another output")
    tokenizer = TextTokenizer(options.model)
    if (end := end_of_text(options.model, tokenizer)) is not None:
        tokenizer.closing = [end]
    elif not tokenizer.closing:
        print(f"warning: {options.model} names no end-of-text token, so none follows a text", file=sys.stderr)
    with new_hdf5_file(options.output) as file:
        writer = TokenWriter(file, max(tokenizer.tokenizer.get_vocab().values(), default=0) + 1)
        loaded = load_tokenizer(options.model, options.chat_template)
        special = {number for number, token in loaded.added_tokens_decoder.items() if token.special}
        records, stops = Records(options, tokenizer), set()
        for part in tokenizer.encode(read_pieces(options.inputs, records)):
            writer.add(part)
            mask = part.mask or b"\1" * len(part.ids)
            stops |= special & {part.ids[run.end() - 1] for run in re.finditer(b"\1+", mask)}
        templates = {"default": loaded.get_chat_template()} if vars(records).get("template") else {}
        write_tokenizer_record(file, options.model, loaded, templates, stops)
        if writer.tokens == 0:
            raise BadInputError(f"{', '.join(map(str, options.inputs))}: there is no text")
        writer.flush()
    return writer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a model's folder, which holds tokenizer.json")
    parser.add_argument("output", type=Path, help="the HDF5 file to write; it must not exist")
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("--text-field", metavar="NAME", help="take this field of each record as plain text")
    parser.add_argument("--chat-template", metavar="FILE", type=Path, help="a Jinja template, in place of the model's")
    options = parser.parse_args()
    try:
        written = prepare(options)
    except (OSError, BadInputError) as error:
        parser.exit(2, f"error: {error}\n")
    scored = f", {written.scored:,} of them scored," if written.masked else ""
    print(
        f"{options.output}: {written.tokens:,} tokens{scored} in {written.documents:,} documents; "
        f"the longest has {written.longest:,}"
    )


if __name__ == "__main__":
    main()
