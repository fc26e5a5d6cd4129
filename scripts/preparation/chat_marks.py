"""Follows the parts of a chat through a template, by rendering a copy with marks around each.

Searching the text for a message would not do: a short one also occurs in the others, and in the template's own words.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from preparation.conversation import REASONING_KEYS, Message, function_of, with_function

# Digits pass unchanged through JSON, repr and changes of case. Mark 2n opens part n, and 2n + 1 closes it.
PREFIX = "7305918264"
MARK = re.compile(PREFIX + r"(\d{7})")
GENERATION_BEGIN, GENERATION_END, STAND_IN = 9_999_997, 9_999_998, 9_999_999
GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
THINK_TAG = re.compile(r"(</?think>)")


def mark(number: int) -> str:
    return f"{PREFIX}{number:07}"


def with_marked_tags(template: str) -> str:
    """Marks what {% generation %} encloses. The empty `if` keeps the tag's control of white space."""

    def replace(tag: re.Match[str]) -> str:
        if tag[2]:
            return tag[1] + " if true %}{% endif %}" + mark(GENERATION_END) + "{% endgeneration " + tag[3]
        return tag[1] + " generation %}" + mark(GENERATION_BEGIN) + "{% if true %}{% endif " + tag[3]

    return GENERATION_TAG.sub(replace, template)


class Placement(IntEnum):
    """Marks at the ends of a text say most, but they disturb a template that looks at how it starts or ends."""

    ENDS = 0
    ENDS_OF_REPLIES = 1
    MIDDLES = 2


@dataclass
class Part:
    turn: int
    kind: str  # "text", "reasoning" or "tool call".
    text: str  # What stands between its marks.


class MarkedChat:
    def __init__(self, messages: Sequence[Message], placement: Placement) -> None:
        self.placement = placement
        self.parts: list[Part] = []
        self.messages = [self._message(turn, message) for turn, message in enumerate(messages)]

    def _message(self, turn: int, message: Message) -> Message:
        self.turn, self.is_reply = turn, message["role"] == "assistant"
        first, marked, content = len(self.parts), dict(message), message["content"]
        if message.get("reasoning"):
            marked |= dict.fromkeys(REASONING_KEYS, self._text(message["reasoning"], "reasoning"))
        if isinstance(content, str):
            marked["content"] = self._content(content)
        elif is_parts(content):
            marked["content"] = [part | {"text": self._content(part["text"])} for part in content]
        else:
            marked["content"] = self._value(content, "text")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if len(self.parts) == first and self.is_reply and isinstance(content, str):
            marked["content"] = content + self._pair("", "text")  # An empty reply has a place too.
        return marked

    def _content(self, content: str) -> str:
        """Templates take a reply apart at its think tags, so what is between them is marked piece by piece."""
        pieces = THINK_TAG.split(content) if self.is_reply else [content]
        answer = max((index for index, piece in enumerate(pieces) if piece == "</think>"), default=0)
        return "".join(
            piece if index % 2 else self._text(piece, "reasoning" if index < answer else "text")
            for index, piece in enumerate(pieces)
        )

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        marked = {key: self._value(function[key], "tool call") for key in ("name", "arguments")}
        return with_function(call, function | marked)

    def _value(self, value: Any, kind: str) -> Any:
        if isinstance(value, dict):
            # A number cannot be marked, but its key can.
            marks_keys = self.placement == Placement.ENDS
            return {
                f"{key}{self._pair('', kind) if marks_keys else ''}": self._value(entry, kind)
                for key, entry in value.items()
            }
        if isinstance(value, list):
            return [self._value(entry, kind) for entry in value]
        return self._text(value, kind) if isinstance(value, str) else value

    def _text(self, text: str, kind: str) -> str:
        """White space stays outside the marks, where a template can trim it."""
        begin, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if begin >= end:
            return text
        if self.placement >= (Placement.MIDDLES if self.is_reply else Placement.ENDS_OF_REPLIES):
            begin = end = (begin + end + 1) // 2
        return text[:begin] + self._pair(text[begin:end], kind) + text[end:]

    def _pair(self, text: str, kind: str) -> str:
        self.parts.append(Part(self.turn, kind, text))
        return mark(2 * len(self.parts) - 2) + text + mark(2 * len(self.parts) - 1)


def is_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


class Probe:
    """A rendering of marked messages: its text without the marks, and where they stood."""

    def __init__(self, rendered: str) -> None:
        pieces = MARK.split(rendered)
        self.text = "".join(pieces[::2])
        self.marks: list[tuple[int, int]] = []  # The number and position of each, in the order of the text.
        self.positions: dict[int, int] = {}
        position = 0
        for before, digits in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(before)
            number = int(digits)
            # A template may repeat a tool's name in the tool's answer.
            if number not in self.positions or number in (GENERATION_BEGIN, GENERATION_END):
                self.positions[number] = position
                self.marks.append((number, position))

    def kept(self, index: int) -> str | None:
        """What has become of a part, if both its ends are there."""
        begin, end = self.positions.get(2 * index), self.positions.get(2 * index + 1)
        return None if begin is None or end is None else self.text[begin:end]

    def after(self, number: int | None) -> str | None:
        """The text after a mark; all of it for None."""
        if number is None:
            return self.text
        return self.text[self.positions[number] :] if number in self.positions else None
