"""Renders a chat with transformers, checks that the template has lost nothing, and finds the replies in the text."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import jinja2

from preparation.chat_marks import STAND_IN, MarkedChat, Placement, Probe, is_parts, mark, with_marked_tags
from preparation.conversation import Conversation, Message, function_of, with_function
from preparation.input_errors import BadInputError, BadRecordError
from preparation.model_tokenizer import TokenizersBackend
from preparation.reply_spans import Reply, ReplyFinder, StopTokens, unplaced

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
REJECTED = "the chat template rejects this record"
REMEDY = "give --chat-template one that writes it, or take it out of the record"


@dataclass(frozen=True)
class Form:
    """One way to hand a chat to a template. They differ in what they expect, and do not say so."""

    nested_content: bool = False
    text_arguments: bool = False
    null_content: bool = False
    calls_both_ways: bool = False  # Flat, and under "function" too.

    def of(self, message: Message) -> Message:
        content, calls = message["content"], message.get("tool_calls")
        if not isinstance(content, str) and not self.nested_content:
            content = "".join(part["text"] for part in content) if content and is_parts(content) else as_json(content)
        if calls:
            message = message | {"tool_calls": [self._call(call) for call in calls]}
        return message | {"content": None if calls and self.null_content and not content else content}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        if self.text_arguments:
            function = function | {"arguments": as_json(function["arguments"])}
        if not self.calls_both_ways:
            return with_function(call, function)
        named = {key: function[key] for key in ("name", "arguments")}
        return {"type": "function"} | call | named | {"function": named}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def forms_for(messages: Sequence[Message]) -> Iterator[Form]:
    """Those that make a difference to these messages, with the closest to the record first."""
    nested = (True, False) if any(not isinstance(message["content"], str) for message in messages) else (False,)
    calls = (False, True) if any("tool_calls" in message for message in messages) else (False,)
    return (Form(*choice) for choice in product(nested, calls, calls, calls))


def is_garbled(text: str, conversation: Conversation, form: Form) -> bool:
    """Whether the template has printed a list or an object where it expected a string."""
    for message in conversation.messages:
        content = message["content"]
        if form.nested_content and not isinstance(content, str):
            printed = str(content) in text and str(content) != as_json(content)
            if printed or (is_parts(content) and as_json(content) in text):
                return True
        if conversation.had_text_arguments and not form.text_arguments:
            arguments = (function_of(call)["arguments"] for call in message.get("tool_calls", ()))
            if any(entry and str(entry) in text for entry in arguments):
                return True
    return False


def visible_length(text: str) -> int:
    return len("".join(text.split()))


def refuse_losses(conversation: Conversation, chat: MarkedChat, probe: Probe) -> None:
    for index, part in enumerate(chat.parts):
        # Reasoning models are used without their earlier reasoning, so their templates rightly leave it out.
        if part.kind == "reasoning" and part.turn != conversation.scored[-1]:
            continue
        kept = probe.kept(index)
        if kept == part.text:
            continue
        if kept is None or (part.turn in conversation.scored and visible_length(kept) < visible_length(part.text)):
            what = {"text": "a message", "reasoning": "the last reply's reasoning"}.get(part.kind, "a tool call")
            where = f"message {part.turn + 1} ({conversation.messages[part.turn]['role']}) loses its {part.kind}"
            raise BadRecordError(f"the chat template drops {what}", f"{where}; {REMEDY}")


class ChatTemplate:
    def __init__(self, tokenizer: TokenizersBackend, origin: object) -> None:
        self.tokenizer, self.origin = tokenizer, origin
        stored = tokenizer.chat_template
        self.sources: dict[str, str] = stored if isinstance(stored, dict) else {"default": stored}
        self.marked_sources = {source: with_marked_tags(source) for source in self.sources.values()}
        self.stops = StopTokens(tokenizer)
        self.known_gaps: dict[Hashable, tuple[int, str]] = {}
        self.known_for: object = None
        self.used: dict[str, str] = {}

    def apply(self, conversation: Conversation) -> tuple[str, list[Reply]]:
        source = self._source(conversation.variables)
        self._refuse_unknown_roles(conversation.messages, source)
        errors = {}
        for form in forms_for(conversation.messages):
            try:
                result = self._apply(conversation, source, form)
            except BadRecordError as error:
                errors[form] = error
            else:
                self.used[next(name for name, text in self.sources.items() if text == source)] = source
                return result
        # What is wrong with a form that the template accepts says more than its complaint about another.
        flat = [error for form, error in errors.items() if not form.nested_content]
        raise next((error for error in flat if error.cause != REJECTED), flat[0])

    @cached_property
    def stop(self) -> str:
        """The token that ends a plain reply, if there is one."""
        messages = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
        # Each worker asks this at another time, so it neither uses nor leaves any gaps.
        known = self.known_for, self.known_gaps
        self.known_for = None
        try:
            return self._apply(Conversation(messages, [1]), self._source({}), Form())[1][0].stop or ""
        except BadRecordError:
            return ""
        finally:
            self.known_for, self.known_gaps = known

    @cached_property
    def around_question(self) -> tuple[str, str]:
        with suppress(BadRecordError):
            text = self._render([{"role": "user", "content": mark(STAND_IN)}], self._source({}), {}, True)
            before, _, after = self.without_start(text).partition(mark(STAND_IN))
            return before.strip(), after.strip()
        return "", ""

    def without_start(self, text: str) -> str:
        start = self.tokenizer.bos_token
        return text.lstrip().removeprefix(start) if start and text.lstrip().startswith(start) else text

    def has_rendered(self, prompt: str) -> bool:
        """Whether a prompt has been through this template already."""
        before, after = self.around_question
        if token := self.stops.special.search(after):
            return prompt.rstrip().endswith(after) or bool(token[0] in prompt and self.stops.leading(prompt))
        prompt = self.without_start(prompt).strip()
        return bool(before and after) and prompt.startswith(before) and prompt.endswith(after)

    def _source(self, variables: Mapping[str, Any]) -> str:
        try:
            return self.tokenizer.get_chat_template(tools=variables.get("tools"))
        except ValueError:
            names = ", ".join(self.sources)
            raise BadRecordError(
                'no chat template is named "default"', f"the model has {names}; give one with --chat-template"
            ) from None

    def _refuse_unknown_roles(self, messages: Sequence[Message], source: str) -> None:
        """Most templates write any role, so a reply under another name would go unscored."""
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role not in USUAL_ROLES and not re.search(f"[\"']{re.escape(role)}[\"']", source):
                detail = f'message {number} has "{role}"; make it "system", "user", "assistant" or "tool"'
                raise BadRecordError("a role is unknown", detail)

    def _render(self, messages: Sequence[Message], source: str, variables: Mapping[str, Any], prompt: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), chat_template=source, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except jinja2.TemplateSyntaxError as error:
            raise BadInputError(f"{self.origin}: line {error.lineno} of the chat template: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise BadRecordError(REJECTED, str(error)) from None
        return str(text)

    def _apply(self, conversation: Conversation, source: str, form: Form) -> tuple[str, list[Reply]]:
        variables = conversation.variables

        def probe_of(messages: Sequence[Message], prompt: bool) -> Probe | None:
            with suppress(BadRecordError):
                return Probe(self._render([*map(form.of, messages)], self.marked_sources[source], variables, prompt))
            return None

        messages = [*map(form.of, conversation.messages)]
        text = self._render(messages, source, variables, False)
        if is_garbled(text, conversation, form):
            raise BadRecordError("the chat template garbles a tool call", REMEDY)
        for placement in Placement:
            chat = MarkedChat(conversation.messages, placement)
            probe = probe_of(chat.messages, False)
            # Marks in the middle of a reply would not show that one of its ends is lost.
            if probe and (probe.text == text or placement == Placement.ENDS_OF_REPLIES):
                refuse_losses(conversation, chat, probe)
            if probe and probe.text == text:
                self._refuse_unused_variables(messages, source, variables, text)
                finder = ReplyFinder(chat, probe, probe_of, self.stops, self._known_gaps(source, variables))
                if not (replies := finder.replies(conversation.scored)):
                    detail = "its {% generation %} tags enclose none of the replies that are to be trained on"
                    raise BadRecordError("the chat template scores nothing", detail)
                return text, replies
        raise unplaced()

    def _refuse_unused_variables(
        self, messages: Sequence[Message], source: str, variables: Mapping[str, Any], text: str
    ) -> None:
        for name in ("tools", "documents"):
            without = None
            if variables.get(name):
                with suppress(BadRecordError):
                    without = self._render(messages, source, {**variables, name: None}, False)
            if without == text:
                raise BadRecordError(f'the chat template drops "{name}"', REMEDY)

    def _known_gaps(self, source: str, variables: Mapping[str, Any]) -> dict[Hashable, tuple[int, str]]:
        """Variables such as enable_thinking move the generation prompt, so gaps are divided anew when they change."""
        setting = source, {name: value for name, value in variables.items() if name not in ("tools", "documents")}
        if setting != self.known_for:
            self.known_for, self.known_gaps = setting, {}
        return self.known_gaps
