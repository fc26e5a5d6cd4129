"""Turns a record into the text to tokenize, with the spans to score."""

import json
from dataclasses import dataclass, field
from typing import Any

from preparation.chat_template import ChatTemplate
from preparation.context_fields import input_beside_prompt, strings_in, unplaced_input, unread_context
from preparation.conversation import (
    MESSAGE_FIELDS,
    Conversation,
    is_blank,
    read_conversation,
    refuse_unread_parts,
)
from preparation.input_errors import BadInputError, BadRecordError, UnwantedRecordError
from preparation.instructions import (
    INPUT_FIELDS,
    OUTPUT_FIELDS,
    QUESTION_FIELDS,
    Instruction,
    is_instruction,
    read_example,
    read_instruction,
)
from preparation.preference_pairs import SIDES, awaits_reply, is_pair, pair_record, read_conversations, split_texts
from preparation.record_faults import refuse_by_origin, refuse_surrogates
from preparation.stored_values import holds_messages, unpacked
from preparation.table_records import Columns
from preparation.text_tokens import Piece, text_pieces
from preparation.training_flags import veto

TEMPLATE_FIELDS = ("tools", "functions", "documents")
PAIR_FIELDS = '"chosen" and "rejected"'
INSTRUCTION_FIELDS = '"instruction" and "output"'
EMPTY_REPLY = "an empty reply, which teaches the model to end its turn at once"


@dataclass
class Reading:
    """A record's documents, and what the token file must note about them."""

    pieces: list[Piece] = field(default_factory=list)
    is_pair: bool = False
    passed_over: str | None = None  # Fields that an option would read instead.
    notes: set[str] = field(default_factory=set)  # Each completes "N records had".
    stops: set[str] = field(default_factory=set)
    templates: dict[str, str] = field(default_factory=dict)


def has_messages(record: dict[str, Any]) -> bool:
    return any(record.get(name) for name in MESSAGE_FIELDS)


def missing(record: dict[str, Any], needed: str) -> BadRecordError:
    names = (name for name, value in record.items() if (value if name in MESSAGE_FIELDS else value is not None))
    found = ", ".join(map(json.dumps, names)) or "nothing"
    return BadRecordError("a field is missing", f"the record has {found}; it needs {needed}")


class RecordReader:
    """`kind` is "pair" or "instruction" if every record is to be read as one. `end` spells the end-of-text token."""

    def __init__(
        self, model: object, template: ChatTemplate | None, text_field: str | None, kind: str | None, end: str
    ) -> None:
        self.model, self.template, self.text_field, self.end = model, template, text_field, end
        self.kind = "text" if text_field else kind
        self.columns = Columns([text_field or "text"])
        if not text_field:
            groups = [SIDES, *(("instruction", name) for name in OUTPUT_FIELDS)]
            companions = (*QUESTION_FIELDS, *INPUT_FIELDS, "history", "system_prompt")
            self.columns = Columns(("text", "prompt", "completion", *MESSAGE_FIELDS), groups, companions)
        self.stops: set[str] = set()
        self.notes: set[str] = set()

    def read(self, row: object) -> Reading:
        if not isinstance(row, dict):
            raise BadRecordError("is not a record", f"found a {type(row).__name__}; each must be one JSON object")
        try:
            return self._read(row)
        except BadRecordError as error:
            refuse_by_origin(row, error)
            raise

    def _read(self, row: dict[str, Any]) -> Reading:
        # Tables have nulls in the columns that a row does not use.
        record = {key: value for key, value in row.items() if value is not None}
        kind = self.kind or self._kind_of(row, record)
        if key := veto(record, kind == "text"):
            raise UnwantedRecordError(f'"{key}" says not to train on it')
        reading = Reading(is_pair=kind == "pair")
        self.stops, self.notes = reading.stops, reading.notes
        if self.template:
            self.template.used = reading.templates
        if kind == "pair":
            if not is_pair(row):
                raise missing(record, PAIR_FIELDS)
            reading.pieces = self._pair(pair_record(record))
        elif kind == "instruction":
            if not is_instruction(row):
                raise missing(record, INSTRUCTION_FIELDS)
            reading.pieces = [self._instruction(*read_example(record))]
        else:
            reading.pieces = self._text(record) if kind == "text" else [self._chat(record)]
            if not self.kind and is_pair(row):
                reading.passed_over = f"{PAIR_FIELDS}, which --pairs reads instead"
            elif not self.kind and kind == "text" and is_instruction(row):
                reading.passed_over = f'{INSTRUCTION_FIELDS}, which --instructions reads instead of "text"'
        if kind != "text":
            for name in unread_context(record, reading.pieces[0].text):
                self.notes.add(f'"{name}", which is not read; move it into the prompt if the model should see it')
        return reading

    def _kind_of(self, row: dict[str, Any], record: dict[str, Any]) -> str:
        if has_messages(record):
            return "pair" if is_pair(row) and "completion" not in record and awaits_reply(record) else "chat"
        if "prompt" in record and "completion" in record:
            return "chat"
        if "text" in record:
            return "text"
        return "pair" if is_pair(row) else "instruction" if is_instruction(row) else "text"

    def _text(self, record: dict[str, Any]) -> list[Piece]:
        field = self.text_field or "text"
        if field not in record:
            others = f', "messages", "prompt" and "completion", {INSTRUCTION_FIELDS}, or {PAIR_FIELDS}'
            raise missing(record, f'"{field}"' + ("" if self.text_field else f"{others} (see --text-field)"))
        if not isinstance(record[field], str):
            raise BadRecordError("the text is not a string", f'"{field}" must be a string')
        refuse_surrogates(record[field])
        if holds_messages(record[field]):
            self.notes.add(f'messages in "{field}", which are read as plain text; a chat belongs in "messages"')
        return list(text_pieces([record[field]]))

    def _chat(self, record: dict[str, Any]) -> Piece:
        record = record | {name: unpacked(record[name], name) for name in ("prompt", "completion") if name in record}
        if not has_messages(record):
            record["prompt"] = self._prompt_with_input(record)
        if not has_messages(record) and isinstance(record["completion"], str) and self._stands_as_it_is(record):
            return self._joined(record, record["prompt"], record["completion"])
        return self._rendered(self._template(), read_conversation(record))

    def _prompt_with_input(self, record: dict[str, Any]) -> Any:
        prompt, (name, given) = record["prompt"], input_beside_prompt(record)
        if not given:
            return prompt
        if any(given.strip() in text for text in strings_in(prompt)):
            self.notes.add(f'"{name}" whose text is already in "prompt", so it is not added again')
            return prompt
        if not isinstance(prompt, str) or self._stands_as_it_is(record):
            raise unplaced_input(name)
        return "\n".join(filter(None, (prompt, given)))

    def _instruction(self, instruction: Instruction, reply: str, with_history: bool = True) -> Piece:
        if self.template or any(instruction.record.get(name) for name in TEMPLATE_FIELDS):
            return self._rendered(self._template(), instruction.conversation(reply))
        text, spans = instruction.under_headings(reply, self.end)
        refuse_surrogates(text)
        if with_history and not all(answer.strip() for _, answer in instruction.history):
            self.notes.add(EMPTY_REPLY)
        return Piece(text, scored=spans if with_history else spans[-1:])

    def _pair(self, record: dict[str, Any]) -> list[Piece]:
        replies = [record[side] for side in SIDES]
        if not has_messages(record) and all(isinstance(text, str) for text in (record.get("prompt", ""), *replies)):
            instruction = read_instruction(record)
            if instruction is None:
                if self._has_setting(record):
                    raise missing(record, '"prompt", since whole texts have no place for a system prompt or tools')
                prompt, replies = split_texts(*replies)
                return [self._joined(record, prompt, reply) for reply in replies]
            is_bare = instruction.question == record.get("prompt") and not (instruction.input or instruction.history)
            if is_bare and self._stands_as_it_is(record):
                return [self._joined(record, instruction.question, reply) for reply in replies]
            if not self.template:
                return [self._instruction(instruction, reply, with_history=False) for reply in replies]
        return [self._rendered(self._template(), conversation) for conversation in read_conversations(record)]

    def _has_setting(self, record: dict[str, Any]) -> bool:
        return any(record.get(name) for name in ("system", "system_prompt", *TEMPLATE_FIELDS))

    def _stands_as_it_is(self, record: dict[str, Any]) -> bool:
        """Whether the prompt is a string that has been through the template, or that needs none."""
        if not isinstance(record["prompt"], str):
            return False
        return self.template.has_rendered(record["prompt"]) if self.template else not self._has_setting(record)

    def _joined(self, record: dict[str, Any], prompt: str, completion: str) -> Piece:
        stop = self.template.stop if self.template and self.template.has_rendered(prompt) else ""
        if not completion.replace(stop or self.end, "").strip():
            self.notes.add(EMPTY_REPLY)
        if stop not in completion:
            completion += stop
        text = prompt + completion
        refuse_unread_parts(record, [{"role": "assistant", "content": text}])
        refuse_surrogates(text)
        if stop:
            self.stops.add(stop)
        return Piece(text, scored=[(len(prompt), len(text))] if completion else [], closed=bool(stop))

    def _template(self) -> ChatTemplate:
        if self.template is None:
            raise BadInputError(f"{self.model} has no chat template for this record; give one with --chat-template")
        return self.template

    def _rendered(self, template: ChatTemplate, conversation: Conversation) -> Piece:
        if not conversation.scored:
            raise UnwantedRecordError("each reply says not to train on it")
        # The template ends each reply itself.
        stop = template.stop
        for message in conversation.messages:
            content = message["content"]
            if stop and message["role"] == "assistant" and isinstance(content, str) and content.rstrip().endswith(stop):
                message["content"] = content.rstrip().removesuffix(stop)
        if any(is_blank(conversation.messages[turn]) for turn in conversation.scored):
            self.notes.add(EMPTY_REPLY)
        text, replies = template.apply(conversation)
        refuse_surrogates(text)
        self.stops.update(reply.stop for reply in replies if reply.stop)
        return Piece(text, scored=[span for reply in replies for span in reply.spans], opened=True, closed=True)
