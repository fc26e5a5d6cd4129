"""Turns text of any length into tokens, a batch at a time, with a model's tokenizer."""

import codecs
import io
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Encoding, Tokenizer, processors

from preparation.input_errors import BadInputError
from preparation.model_tokenizer import TokenizersBackend

PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 20
# A piece is tokenized with this much of its neighbours, so that the cut changes no token.
MARGIN = 256
WORD_END = re.compile(r"(?<=\S)\s")

Span = tuple[int, int]


@dataclass
class Piece:
    """A document, or a part of a long one. Spans count characters of `text`."""

    text: str
    own: Span | None = None  # Tokens that start elsewhere belong to its neighbours.
    scored: Sequence[Span] | None = None  # None: there is no mask.
    first: bool = True
    last: bool = True
    opened: bool = False  # A template has decided how the text starts,
    closed: bool = False  # and how it ends.


@dataclass
class Tokens:
    ids: "array[int]"
    mask: bytes | None
    ends_document: bool
    end_token: int | None = None  # The end-of-text token, if that is what ends the document.


def decoded_blocks(file: io.BufferedIOBase, name: object) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    line = 1
    try:
        while block := file.read(PIECE_CHARACTERS):
            yield decoder.decode(block)
            line += block.count(b"\n")
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise BadInputError(f"{name}:{line}: is not UTF-8: {error.reason}; convert it with iconv") from None


def text_pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document, cut at the ends of words."""
    text, start, searched = "", 0, PIECE_CHARACTERS
    for block in blocks:
        text += block
        while found := WORD_END.search(text, searched, max(len(text) - MARGIN, 0)):
            cut = found.start()
            yield Piece(text[: cut + MARGIN], own=(start, cut), first=start == 0, last=False)
            text, start, searched = text[cut - MARGIN :], MARGIN, PIECE_CHARACTERS
        searched = max(searched, len(text) - MARGIN)
    yield Piece(text, own=(start, len(text) + 1) if start else None, first=start == 0)


class TextTokenizer:
    """`opening` and `closing` frame each document. They start as the tokens that the tokenizer itself adds."""

    def __init__(self, loaded: TokenizersBackend) -> None:
        # A copy, since the changes below must not reach the tokenizer that is saved with the tokens.
        self.tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        self.tokenizer.encode_special_tokens = loaded.split_special_tokens
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        probe = self.tokenizer.encode("a 1 the")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.opening: list[int] = probe.ids[: own[0]] if own else []
        self.closing: list[int] = probe.ids[own[-1] + 1 :] if own else []
        # Besides adding those, a post-processor may trim spaces from the offsets.
        self.tokenizer.post_processor = processors.Sequence([])

    def encode(self, pieces: Iterable[Piece]) -> Iterator[Tokens]:
        batch: list[Piece] = []
        size = 0
        for piece in pieces:
            batch.append(piece)
            size += len(piece.text) + 1
            if size >= BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch)

    def _encode_batch(self, batch: list[Piece]) -> Iterator[Tokens]:
        encodings = self.tokenizer.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        return map(self._tokens_of, batch, encodings)

    def spelling(self, token: int) -> str:
        return self.tokenizer.id_to_token(token) or ""

    def _tokens_of(self, piece: Piece, encoding: Encoding) -> Tokens:
        ids = encoding.ids
        if piece.own is not None:
            begin, end = (bisect_left(encoding.offsets, (character,)) for character in piece.own)
            ids = ids[begin:end]
        opening = self.opening if piece.first and not piece.opened else []
        closing = self.closing if piece.last and not piece.closed else []
        end_token = closing[-1] if closing else None
        # Text that was rendered beforehand has them already.
        if opening and piece.text.lstrip().startswith(self.spelling(opening[0])) and opening[0] in ids:
            opening = []
        if closing and piece.text.rstrip().endswith(self.spelling(closing[-1])) and closing[-1] in ids:
            closing = []
        mask = None
        if piece.scored is not None:
            mask = bytes(len(opening)) + mask_of(encoding.offsets, piece.scored) + b"\1" * len(closing)
        return Tokens(array("I", opening + ids + closing), mask, piece.last, end_token)


def mask_of(offsets: Sequence[Span], scored: Sequence[Span]) -> bytes:
    """1 for each token that has a character in one of the spans."""
    mask = bytearray(len(offsets))
    for begin, end in scored:
        first = bisect_right(offsets, begin, key=lambda token: token[1])
        count = max(bisect_left(offsets, end, key=lambda token: token[0]) - first, 0)
        mask[first : first + count] = b"\1" * count
    return bytes(mask)
