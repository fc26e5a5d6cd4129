"""Prints documents as the model will see them, for --show."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

from tokenizers import Tokenizer
from tqdm import tqdm

from preparation.preference_pairs import SIDES
from preparation.text_tokens import Tokens

SHOWN_TEXT_TOKENS = 500


def marked_text(ids: list[int], mask: bytes, tokenizer: Tokenizer) -> str:
    """Cuts the decoded whole, since decoding each run alone would lose the spaces between them."""
    text, shown, count, begin = tokenizer.decode(ids, skip_special_tokens=False), "", 0, 0
    for scored, run in groupby(mask):
        count += len(list(run))
        end = len(tokenizer.decode(ids[:count], skip_special_tokens=False))
        shown += f"⟦{text[begin:end]}⟧" if scored else text[begin:end]
        begin = end
    return shown


def showing(parts: Iterable[Tokens], count: int, tokenizer: Tokenizer, pairs: bool) -> Iterator[Tokens]:
    """Passes all the parts on, and prints the first `count` documents or pairs. Of plain text, the start is enough."""
    number, starts = 0, True
    for part in parts:
        if starts and number < (2 * count if pairs else count):
            title = f"pair {number // 2 + 1}, {SIDES[number % 2]}" if pairs else f"document {number + 1}"
            number += 1
            ids = list(part.ids[:SHOWN_TEXT_TOKENS] if part.mask is None else part.ids)
            text = marked_text(ids, part.mask or b"\1" * len(ids), tokenizer)
            more = "" if part.ends_document and len(ids) == len(part.ids) else " ..."
            shown = f"--- {title}; ⟦this⟧ is scored\n{text}{more}"
            tqdm.write(shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        starts = part.ends_document
        yield part
