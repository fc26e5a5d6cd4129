"""Checks a tokenized pair, and makes both of its documents start scoring at the same token."""

from collections.abc import Sequence

from preparation.input_errors import BadRecordError
from preparation.preference_pairs import same_replies, shared_length
from preparation.text_tokens import Piece, Tokens


def align_pair(pieces: Sequence[Piece], parts: Sequence[Tokens]) -> None:
    chosen, rejected = parts
    if chosen.ids == rejected.ids:  # A template may trim all that set them apart.
        raise same_replies()
    masks = [part.mask or b"" for part in parts]
    if not all(1 in mask[1:] for mask in masks):
        raise BadRecordError("a reply has no token to score", "give it a prompt, and the model an end-of-text token")
    # The prompt's last token may merge with one reply and not the other. The loss must then count it in both.
    if len({piece.text[: piece.scored[0][0]] for piece in pieces if piece.scored}) == 1:
        start = min(shared_length(chosen.ids, rejected.ids), *(mask.index(1) for mask in masks))
        for part, mask in zip(parts, masks, strict=True):
            part.mask = bytes(start) + b"\1" * (mask.index(1) - start) + mask[mask.index(1) :]
