"""Traces a refused record to a cause that the user can find in the file."""

from typing import Any

from preparation.context_fields import strings_in
from preparation.input_errors import BadRecordError

NOT_UTF8 = "is not UTF-8"


def refuse_surrogates(text: str, where: str = "the record") -> None:
    """They stand for bytes that are not UTF-8, or come from JSON that spells half a pair. No tokenizer takes them."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code, before = ord(text[error.start]), text[max(error.start - 20, 0) : error.start]
        place = f"after {before!r}" if before else "at the start of a text"
        if not 0xDC80 <= code <= 0xDCFF:
            raise BadRecordError(NOT_UTF8, f"{where} has \\u{code:x}, half of a surrogate pair, {place}") from None
        remedy = 'save the file as UTF-8 ("CSV UTF-8" in Excel), or convert it, as with iconv -f CP1252 -t UTF-8'
        raise BadRecordError(NOT_UTF8, f"{where} has the byte 0x{code - 0xDC00:X} {place}; {remedy}") from None


def is_whole_table(row: dict[str, Any]) -> bool:
    """As pandas' to_json writes it with the orient "columns", which is the default, or "index", "split" or "table"."""
    if isinstance(row.get("data"), list) and row.keys() & {"columns", "schema"}:
        return True
    if not row or not all(isinstance(value, dict) and value for value in row.values()):
        return False
    first, *rest = (value.keys() for value in row.values())
    alike = all(keys == first for keys in rest) and not first & {"role", "from", "content", "value"}
    return alike and (bool(rest) or all(key.isdigit() for key in first) or all(key.isdigit() for key in row))


def refuse_by_origin(row: dict[str, Any], error: BadRecordError) -> None:
    """Raises a better error than `error`, if there is one."""
    if error.cause == NOT_UTF8:
        # It quotes the text as the template has rendered it.
        for name, value in row.items():
            for text in strings_in(value):
                refuse_surrogates(text, f'"{name}"')
    elif is_whole_table(row):
        detail = 'write one record for each row, in pandas with to_json(orient="records", lines=True)'
        raise BadRecordError("is a whole table, not a record", detail)
