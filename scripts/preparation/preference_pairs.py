"""Reads the many ways to write a prompt with a chosen and a rejected reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from preparation.conversation import (
    MESSAGE_FIELDS,
    Conversation,
    ConversationReader,
    Message,
    add_setting,
    is_blank,
    refuse_unread_parts,
)
from preparation.input_errors import BadRecordError, UnwantedRecordError
from preparation.instructions import INPUT_FIELDS, read_instruction
from preparation.stored_values import unpacked

SIDES = ("chosen", "rejected")


def is_pair(record: Mapping[str, Any]) -> bool:
    """A null counts as an empty cell, unless the row uses neither column."""
    return all(side in record for side in SIDES) and any(record[side] is not None for side in SIDES)


def same_replies() -> UnwantedRecordError:
    return UnwantedRecordError('"chosen" and "rejected" are the same')


def no_prompt() -> BadRecordError:
    detail = 'give "prompt", "question" or "instruction", or start both "chosen" and "rejected" with it'
    return BadRecordError("the pair has no prompt", detail)


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    differences = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def pair_record(record: dict[str, Any]) -> dict[str, Any]:
    """The record with its messages unpacked, if both replies are there."""
    record = record | {name: unpacked(record[name], name) for name in ("prompt", *SIDES) if name in record}
    for side in SIDES:
        value = record.get(side, "")
        if not isinstance(value, str | list | dict):
            raise BadRecordError("the text is not a string", f'"{side}" must be a string or a list of messages')
        if not (value.strip() if isinstance(value, str) else value):
            raise UnwantedRecordError(f'"{side}" is empty')
    if record["chosen"] == record["rejected"]:
        raise same_replies()
    return record


def split_texts(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """The start that two whole texts share, and the rest of each. A space belongs to the word after it."""
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    if not prompt.strip():
        raise no_prompt()
    return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]


def messages_in(record: dict[str, Any], name: str, role: str | None = None) -> list[Message]:
    reader = ConversationReader()
    reader.add(record, name, role, scored=False)
    return reader.conversation.messages


def gist(messages: Sequence[Message]) -> list[object]:
    """What the messages say, without ids, ratings and the like."""
    return [[message.get(key) for key in ("role", "content", "tool_calls", "reasoning")] for message in messages]


def awaits_reply(record: dict[str, Any]) -> bool:
    """Whether the record's messages end with a question, as in ShareGPT's pairs."""
    name = next(name for name in MESSAGE_FIELDS if record.get(name))
    return bool(messages_in(record, name)[-1]["role"] != "assistant")


def prompt_source(record: dict[str, Any], sides: Sequence[list[Message]]) -> tuple[dict[str, Any], str, int] | None:
    """What holds the messages that precede both sides, under which name, and how many. None if the sides have them."""
    listed = messages_in(record, "prompt") if record.get("prompt") and not isinstance(record["prompt"], str) else []
    if any(side[0]["role"] != "assistant" for side in sides):
        # A string beside whole conversations only repeats their question, and so may a list.
        repeated = any(gist(side[: len(listed)]) == gist(listed) for side in sides)
        return None if repeated else (record, "prompt", len(listed))
    if name := next((name for name in MESSAGE_FIELDS if record.get(name)), None):
        messages = messages_in(record, name)
        if messages[-1]["role"] != "assistant":
            return record, name, len(messages)
        for side in sides:
            if gist(messages[-len(side) :]) == gist(side):
                return record, name, len(messages) - len(side)
    if listed:
        return record, "prompt", len(listed)
    if instruction := read_instruction(record):
        messages = instruction.messages()
        return {"history": messages}, "history", len(messages)
    return None


def read_conversations(record: dict[str, Any]) -> list[Conversation]:
    """The chosen and the rejected one. Only the replies after the point where they part are scored."""
    sides = [messages_in(record, side, "assistant") for side in SIDES]
    source = prompt_source(record, sides)
    conversations = []
    for side in SIDES:
        reader = ConversationReader()
        if source:
            holder, name, count = source
            reader.add(holder, name, scored=False)
            del reader.conversation.messages[count:]
        reader.add(record, side, "assistant")
        conversations.append(reader.conversation)
    chosen, rejected = (gist(conversation.messages) for conversation in conversations)
    if chosen == rejected:
        raise same_replies()
    start = shared_length(chosen, rejected)
    if start == 0 and all(side[0]["role"] == "assistant" for side in sides):
        raise no_prompt()
    rest = {key: value for key, value in record.items() if key not in SIDES}
    if source and source[1] == "history":
        rest.pop("history", None)
    elif source:
        refuse_unread_input(record, conversations[0].messages)
    for side, conversation in zip(SIDES, conversations, strict=True):
        replies = conversation.messages[start:]
        if not replies or replies[0]["role"] != "assistant":
            detail = f'they first differ at message {start + 1}, where "{side}" has no reply of the assistant'
            raise BadRecordError('"chosen" and "rejected" do not answer the same prompt', detail)
        if all(is_blank(message) for message in replies if message["role"] == "assistant"):
            raise UnwantedRecordError(f'"{side}" is empty')
        conversation.scored = [turn for turn in conversation.scored if turn >= start]
        refuse_unread_parts(rest, conversation.messages)
    return [add_setting(conversation, record) for conversation in conversations]


def refuse_unread_input(record: Mapping[str, Any], messages: Sequence[Message]) -> None:
    """A prompt that is a list of messages has no place for an input."""
    said = "\n".join(message["content"] for message in messages if isinstance(message["content"], str))
    for name in INPUT_FIELDS:
        if isinstance(record.get(name), str) and record[name].strip() not in said:
            raise BadRecordError(f'"{name}" would be left out', "move it into the prompt's messages, or remove it")
