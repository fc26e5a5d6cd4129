"""Reads the lists and objects that tables store as strings: in JSON, or in Python's notation, as pandas writes CSV."""

import json
import re
from typing import Any

from preparation.input_errors import BadRecordError

ESCAPE = r"""\\[\\'"abfnrtvxuU0-7]"""
STRING = rf"""'[^'\\]*(?:{ESCAPE}[^'\\]*)*'|"[^"\\]*(?:{ESCAPE}[^"\\]*)*\""""
PYTHON_TOKEN = re.compile(rf"""(?P<string>{STRING})|[A-Za-z_]+|-?\d[\d.eE+-]*|[()'"]""")
AS_JSON = {"None": "null", "nan": "null", "True": "true", "False": "false", "(": "[", ")": "]"}
ANY_STRING = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?""", re.DOTALL)
BRACKET = re.compile(rf"{ANY_STRING.pattern}|[\[\]{{}}]", re.DOTALL)
NUMPY_NOTATION = re.compile(r"""\}\s+\{|\]\s+\[|' +'|\barray\(\[""")
SAVE_AGAIN = 'save the table as Parquet, or as JSON Lines with to_json(orient="records", lines=True)'

SPEAKERS = "user|human|assistant|gpt|chatgpt|model|bot|ai|system|developer|tool|function|function_call|observation"
OBJECTS_START = re.compile(r"""\s*(?:\[\s*)?\{\s*["']\w+["']\s*:""")
NAMES_A_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({SPEAKERS})["']""", re.IGNORECASE)
NAMES_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")


def json_token(token: re.Match[str]) -> str:
    if token["string"]:
        return json.dumps(token[0][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape"))
    if token[0] in ("'", '"'):
        raise ValueError("a string is not closed")
    return AS_JSON.get(token[0], token[0])


def stored_value(text: str) -> Any:
    """Raises ValueError, with advice.

    Python's notation is rewritten as JSON. ast.literal_eval would join the strings of NumPy's ['a' 'b'] into one.
    """
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        cause = str(error)
    if not text.lstrip().startswith(("[", "{")):
        raise ValueError(cause)
    try:
        return json.loads(PYTHON_TOKEN.sub(json_token, text))
    except (ValueError, RecursionError):
        if NUMPY_NOTATION.search(ANY_STRING.sub("''", text)):
            cause = "it is a NumPy array as pandas prints it"
        elif re.match(r"[\s\[{(]*'", text):
            cause = "it is in Python's notation, but cut short or with more than plain values"
        raise ValueError(f"{cause}; {SAVE_AGAIN}") from None


def goes_on(text: str) -> bool:
    """Whether something follows the bracket that closes the first one, as in prose that starts with an example."""
    depth = 0
    for token in BRACKET.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth == 0:
            return bool(text[token.end() :].strip())
    return False


def is_message(entry: object, listed: bool) -> bool:
    """A reply may well be JSON with a "role" or a "from" of its own, such as a list of users or of flights."""
    if not isinstance(entry, dict):
        return False
    speaks = bool(re.fullmatch(SPEAKERS, str(entry.get("role") or entry.get("from")), re.IGNORECASE))
    if speaks and entry.keys() & {"content", "value", "tool_calls"}:
        return True
    return listed and (entry.keys() >= {"role", "content"} or (speaks and next(iter(entry)) in ("role", "from")))


def unpacked(value: Any, name: str) -> Any:
    """The messages that a string holds, which must not pass for text. Any other value stays as it is."""
    if not (isinstance(value, str) and OBJECTS_START.match(value) and re.search("role|from", value)):
        return value
    try:
        stored = stored_value(value)
    except ValueError as error:
        if NAMES_A_SPEAKER.search(value) and NAMES_CONTENT.search(value) and not goes_on(value):
            raise BadRecordError("the chat is malformed", f'"{name}" holds unreadable messages: {error}') from None
        return value
    listed = isinstance(stored, list)
    return stored if any(is_message(entry, listed) for entry in (stored if listed else [stored])) else value


def holds_messages(value: object) -> bool:
    try:
        return unpacked(value, "") is not value
    except BadRecordError:
        return True


def refuse_messages(value: object, name: str) -> None:
    """For a field that takes only text."""
    if holds_messages(value):
        detail = 'it takes only text; put messages in "messages", or in "prompt" and "completion"'
        raise BadRecordError(f'"{name}" holds messages', detail)
