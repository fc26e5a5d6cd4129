"""Reads records in the style of Alpaca and Dolly, and lays them out for a model that has no chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from preparation.conversation import (
    Conversation,
    ConversationReader,
    Message,
    add_setting,
    malformed,
    parsed,
    refuse_unread_parts,
)
from preparation.input_errors import BadRecordError, UnwantedRecordError
from preparation.stored_values import refuse_messages
from preparation.text_tokens import Span

QUESTION_FIELDS = ("instruction", "prompt", "question", "query")
INPUT_FIELDS = ("input", "context")
OUTPUT_FIELDS = ("output", "response")


def is_instruction(record: Mapping[str, Any]) -> bool:
    """A null counts as an empty cell, unless the row uses none of these columns."""
    named = "instruction" in record and any(name in record for name in OUTPUT_FIELDS)
    return named and any(record.get(name) is not None for name in ("instruction", *OUTPUT_FIELDS))


def text_of(record: Mapping[str, Any], name: str) -> str:
    """Empty for white space alone. Tables store an answer such as 42 as a number."""
    value = record.get(name, "")
    if not isinstance(value, str) and type(value) is not int:
        raise BadRecordError("the text is not a string", f'"{name}" must be a string')
    return str(value) if str(value).strip() else ""


def one_of(record: Mapping[str, Any], names: tuple[str, str]) -> str:
    for name in names:
        refuse_messages(record.get(name), name)
    texts = {text_of(record, name) for name in names} - {""}
    if len(texts) > 1:
        raise BadRecordError(f'"{names[0]}" and "{names[1]}" differ', "only one can be read, so remove the other")
    return texts.pop() if texts else ""


def history_of(record: Mapping[str, Any]) -> list[list[str]]:
    history = parsed(record.get("history"), '"history"') or []
    if not isinstance(history, list) or not all(
        isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn) for turn in history
    ):
        raise malformed('"history" must be a list of [instruction, response] pairs of strings')
    return history


@dataclass
class Instruction:
    """All that comes before the reply."""

    question: str
    input: str
    history: list[list[str]]
    record: dict[str, Any]  # Without the history, which has been read.

    def messages(self) -> list[Message]:
        earlier = [text for turn in self.history for text in turn]
        texts = [*earlier, "\n".join(filter(None, (self.question, self.input)))]
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    def conversation(self, reply: str) -> Conversation:
        reader = ConversationReader()
        reader.add({"messages": [*self.messages(), {"role": "assistant", "content": reply}]}, "messages")
        refuse_unread_parts(self.record, reader.conversation.messages)
        return add_setting(reader.conversation, self.record)

    def under_headings(self, reply: str, end: str) -> tuple[str, list[Span]]:
        """The text, and each reply's place in it. `end` closes the earlier replies, as the tokenizer does the last."""
        system = one_of(self.record, ("system", "system_prompt"))
        text, spans = f"{system}\n\n" if system else "", []
        for question, answer in self.history:
            text += f"### Instruction:\n{question}\n\n### Response:\n"
            spans.append((len(text), len(text + answer + end)))
            text += f"{answer}{end}\n\n"
        for heading, body in zip(("Instruction", "Input"), filter(None, (self.question, self.input)), strict=False):
            text += f"### {heading}:\n{body}\n\n"
        text += "### Response:\n"
        refuse_unread_parts(self.record, [{"role": "assistant", "content": text + reply}])
        return text + reply, [*spans, (len(text), len(text + reply))]


def read_instruction(record: dict[str, Any]) -> Instruction | None:
    """None if the record asks nothing."""
    questions = {name: text for name in QUESTION_FIELDS if (text := text_of(record, name))}
    question, given = next(iter(questions.values()), ""), one_of(record, INPUT_FIELDS)
    if not question and not given:
        return None
    refuse_messages(question, next(iter(questions), ""))
    # Data sets often repeat the question in another column, bare or inside a prompt of their own.
    for name, text in questions.items():
        if question.strip() not in text and text.strip() not in f"{question}\n{given}":
            detail = f'the question is in "{next(iter(questions))}"; move this to "input", or remove it'
            raise BadRecordError(f'"{name}" would be left out', detail)
    rest = {name: value for name, value in record.items() if name != "history"}
    return Instruction(question, given, history_of(record), rest)


def read_example(record: dict[str, Any]) -> tuple[Instruction, str]:
    instruction, reply = read_instruction(record), one_of(record, OUTPUT_FIELDS)
    if instruction is None:
        raise BadRecordError("there is no instruction", '"instruction" and "input" are both empty')
    if not reply:
        raise UnwantedRecordError("the reply is empty")
    return instruction, reply
