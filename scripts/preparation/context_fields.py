"""Finds the fields that hold what a prompt refers to, so that none is dropped unnoticed."""

from collections.abc import Iterator, Mapping
from typing import Any

from preparation.input_errors import BadRecordError
from preparation.instructions import INPUT_FIELDS, QUESTION_FIELDS, one_of
from preparation.stored_values import holds_messages

# Data sets use these for a part of the prompt, but also for a note on where it came from.
CONTEXT_FIELDS = {*INPUT_FIELDS, *QUESTION_FIELDS, "inputs", "contexts", "passage", "passages", "document", "article"}
CONTEXT_FIELDS |= {"background", "knowledge", "choices", "options"}


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from strings_in(entry)


def input_beside_prompt(record: Mapping[str, Any]) -> tuple[str, str]:
    """The field's name and its text, which is empty if there is none."""
    text = one_of(record, INPUT_FIELDS)
    return next((name for name in INPUT_FIELDS if text and str(record.get(name)) == text), ""), text


def unplaced_input(name: str) -> BadRecordError:
    detail = 'only a "prompt" string that gets the chat template has a place for it; move it into "prompt"'
    return BadRecordError(f'"{name}" would be left out', f"{detail}, or remove it")


def unread_context(record: Mapping[str, Any], text: str) -> Iterator[str]:
    """The fields with words that are not in the record's `text`. A prompt of messages has checks of its own."""
    for name, value in record.items():
        is_chat = name == "prompt" and (not isinstance(value, str) or holds_messages(value))
        if is_chat or name.lower() not in CONTEXT_FIELDS:
            continue
        if value != "[]" and any(part.strip() not in text for part in strings_in(value)):
            yield name
