"""Turns a record into the text to tokenize, with the spans to score."""

import json
from collections.abc import Iterable
from typing import Any

from preparation.chat_template import ChatTemplate
from preparation.conversation import MESSAGE_FIELDS, messages_if_json, read_conversation, refuse_unread_parts
from preparation.input_errors import BadInputError, BadRecordError, UnwantedRecordError
from preparation.text_tokens import Piece, text_pieces
from preparation.training_flags import veto


def refuse_surrogates(text: str) -> None:
    """They stand for bytes that are not UTF-8, or come from JSON that spells half a pair. No tokenizer takes them."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(error.start - 20, 0) : error.start + 1])
        raise BadRecordError("is not UTF-8", f"see the end of {near}; convert the file with iconv") from None


class RecordReader:
    def __init__(self, model: object, template: ChatTemplate | None, text_field: str | None) -> None:
        self.model, self.template, self.text_field = model, template, text_field
        self.fields = [text_field] if text_field else ["text", "prompt", "completion", *MESSAGE_FIELDS]
        self.stops: set[str] = set()

    def pieces_of(self, record: object) -> Iterable[Piece]:
        if isinstance(record, BadRecordError):
            raise record
        if not isinstance(record, dict):
            raise BadRecordError("is not a record", f"found a {type(record).__name__}; each must be one JSON object")
        # Tables that are exported as JSON have nulls in the columns that a row does not use.
        record = {key: value for key, value in record.items() if value is not None}
        has_messages = any(record.get(name) for name in MESSAGE_FIELDS)
        is_text = bool(self.text_field) or not (has_messages or ("prompt" in record and "completion" in record))
        if key := veto(record, is_text):
            raise UnwantedRecordError(f'"{key}" says not to train on it')
        if is_text:
            return self._text(record, self.text_field or "text")
        record |= {name: messages_if_json(record[name]) for name in ("prompt", "completion") if name in record}
        return [(None if has_messages else self._joined(record)) or self._chat(record)]

    def _text(self, record: dict[str, Any], field: str) -> Iterable[Piece]:
        if field not in record:
            found = (
                ", ".join(json.dumps(name) for name in record if name not in MESSAGE_FIELDS or record[name])
                or "nothing"
            )
            others = "" if self.text_field else ', "messages", or "prompt" and "completion" (see --text-field)'
            raise BadRecordError("a field is missing", f'the record has {found}; it needs "{field}"{others}')
        if not isinstance(record[field], str):
            raise BadRecordError("the text is not a string", f'"{field}" must be a string')
        refuse_surrogates(record[field])
        return text_pieces([record[field]])

    def _joined(self, record: dict[str, Any]) -> Piece | None:
        """A prompt and its completion as they stand, if there is no template or the prompt has been through it."""
        prompt, completion, stop = record["prompt"], record["completion"], ""
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            return None
        if self.template:
            if not self.template.has_rendered(prompt):
                return None
            stop = self.template.stop
            if stop not in completion:
                completion += stop
        elif any(record.get(name) for name in ("system", "system_prompt", "tools", "functions", "documents")):
            return None
        text = prompt + completion
        refuse_unread_parts(record, [{"role": "assistant", "content": text}])
        refuse_surrogates(text)
        if stop:
            self.stops.add(stop)
        return Piece(text, scored=[(len(prompt), len(text))] if completion else [], closed=bool(stop))

    def _chat(self, record: dict[str, Any]) -> Piece:
        if self.template is None:
            raise BadInputError(f"{self.model} has no chat template for this record; give one with --chat-template")
        conversation = read_conversation(record)
        if not conversation.scored:
            raise UnwantedRecordError("each reply says not to train on it")
        # The template ends each reply itself.
        stop = self.template.stop
        for message in conversation.messages:
            content = message["content"]
            if stop and message["role"] == "assistant" and isinstance(content, str) and content.rstrip().endswith(stop):
                message["content"] = content.rstrip().removesuffix(stop)
        text, replies = self.template.apply(conversation)
        refuse_surrogates(text)
        self.stops.update(reply.stop for reply in replies if reply.stop)
        return Piece(text, scored=[span for reply in replies for span in reply.spans], opened=True, closed=True)
