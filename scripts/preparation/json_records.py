"""Streams the records of JSON Lines, of a JSON array, or of objects that span lines."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from preparation.input_errors import BadInputError, BadRecordError

# A record's place, as in "a.jsonl:3", and its value or the error that reading it gave.
Row = tuple[str, object]

BLOCK_CHARACTERS = 1 << 20
OBJECT_START = r"""\{\s*(?:["'][^\n]*?["']\s*:|\})"""
STRING_ENTRY = r'"(?:[^"\\]|\\.)*(?:"\s*[,\]]|$)'
# Prose may start with "[1, 2]" too, but goes on in the same line.
NUMBER_ENTRIES = r"\d+,[\d, \[\]]*(?:[\r\n]|$)"
ARRAY_START = re.compile(rf"\s*(?:\[\s*)+(?:{OBJECT_START}|{STRING_ENTRY}|{NUMBER_ENTRIES}|\]\s*$)")
SEPARATORS = re.compile(r"[\s,\ufeff]*")
# pandas writes an empty cell as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def first_lines(head: str) -> list[str]:
    return [line for line in re.split("[\r\n]", head) if line.strip()][:20]


def looks_like_json(head: str) -> bool:
    """Also true of damaged JSON Lines, which must be reported and not taken for prose."""
    lines = first_lines(head)
    objects = sum(bool(re.match(OBJECT_START, line)) for line in lines)
    return bool(ARRAY_START.match(head) or re.match(rf"\s*{OBJECT_START}", head) or 0 < len(lines) <= 2 * objects)


def ends_early(error: json.JSONDecodeError) -> bool:
    return error.pos == len(error.doc) or error.msg.startswith("Unterminated")


def parse_line(line: str) -> object:
    line = line.lstrip("\ufeff").rstrip(" \t\r\n")
    try:
        return DECODER.decode(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if ends_early(error):
            cause = f"the line is cut short: it ends at column {len(line)}, before the record is closed"
        return BadRecordError("is not JSON", f"{cause}; each line must be one JSON object")
    except (ValueError, RecursionError) as error:
        return BadRecordError("is not JSON", str(error))


def json_rows(file: io.TextIOBase, head: str, path: Path) -> Iterator[Row]:
    lines = first_lines(head)
    has_whole_line = any(line.startswith("{") and isinstance(parse_line(line), dict) for line in lines)
    spans_lines = head.lstrip().startswith("{") and not has_whole_line and len(lines) > 1 and lines[1][0] != "{"
    if spans_lines or ARRAY_START.match(head):
        yield from spanning_rows(file, path)
        return
    for number, line in enumerate(file, 1):
        if line.strip():
            yield f"{path}:{number}", parse_line(line)


def spanning_rows(file: io.TextIOBase, path: Path) -> Iterator[Row]:
    """A fault of syntax ends the file here, since nothing says where the next record starts."""
    text, at, line, count, in_array = "", 0, 1, 0, False
    while True:
        separators = SEPARATORS.match(text, at)
        start = separators.end() if separators else at
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            record, end = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if cut_short and (more := file.read(max(BLOCK_CHARACTERS, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, error.pos)
            cause = "the file is cut short: it ends inside a record" if ends_early(error) else error.msg
            cause = "the array is not closed" if at == len(text) else cause
            raise BadInputError(f"{path}:{line}: is not JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{path}:{line}: is not JSON: {error}") from None
        count += 1
        yield f"{path}:{line}: record {count}", record
        line += text.count("\n", at, end)
        at = end
