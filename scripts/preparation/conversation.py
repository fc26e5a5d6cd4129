"""Brings the many ways to write a chat into the one that chat templates read."""

import json
from dataclasses import dataclass, field
from typing import Any

from preparation.input_errors import BadRecordError
from preparation.stored_values import refuse_messages, stored_value
from preparation.training_flags import reply_is_wanted

Message = dict[str, Any]

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
# Templates disagree on the name, so a reply's reasoning goes under all of them.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TURN_FIELDS = ("history", "tool_calls", "function_call", *REASONING_KEYS)
ANSWER_FIELDS = ("response", "answer", "output", "chosen")
ROLES = dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant")
ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool") | {"human": "user"}
# apply_chat_template would take these for its own options.
RESERVED = {"messages", "conversation", "conversations", "chat_template", "tokenize", "add_generation_prompt"}
RESERVED |= {"continue_final_message", "return_assistant_tokens_mask", "self"}


@dataclass
class Conversation:
    messages: list[Message]
    scored: list[int] = field(default_factory=list)  # Indices of the replies to train on.
    variables: dict[str, Any] = field(default_factory=dict)
    had_text_arguments: bool = False


def malformed(detail: str) -> BadRecordError:
    return BadRecordError("the chat is malformed", detail)


def parsed(value: Any, name: str) -> Any:
    """Tables store nested values as strings, sometimes twice over."""
    while isinstance(value, str) and value.strip():
        try:
            value = stored_value(value)
        except ValueError as error:
            raise malformed(f"{name} is a string that is not JSON: {error}") from None
    return None if isinstance(value, str) else value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value, name) or []
    entries = [parsed(entry, f"an entry of {name}") for entry in (value if isinstance(value, list) else [value])]
    if not all(isinstance(entry, dict) for entry in entries):
        raise malformed(f"{name} must be a list of objects")
    return entries


def tool_of(tool: dict[str, Any]) -> dict[str, Any]:
    if functions := objects(tool.get("function"), "a tool"):
        return tool | {"function": tool_of(functions[0])}
    if isinstance(tool.get("parameters"), str):
        return tool | {"parameters": parsed(tool["parameters"], 'a tool\'s "parameters"') or {}}
    return tool


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A call has its name and arguments either in itself or under "function"."""
    function: dict[str, Any] = call.get("function", call)
    return function


def with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": function} if "function" in call else function


def is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type", "text"))


def is_blank(message: Message) -> bool:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return not (text.strip() or message.get("tool_calls") or message.get("reasoning"))


def with_text_key(part: Any) -> Any:
    """LLaMA-Factory keeps a part's text under "value"."""
    return {"text": part.get("value")} | part if isinstance(part, dict) and part.get("type") == "text" else part


class ConversationReader:
    """Collects one record's messages."""

    def __init__(self) -> None:
        self.conversation = Conversation([])

    def add(self, record: dict[str, Any], name: str, role: str | None = None, scored: bool = True) -> None:
        """Where there is a `role`, a string will do for one message of it."""
        value = record[name]
        entries = [{"role": role, "content": value}] if role and isinstance(value, str) else objects(value, f'"{name}"')
        if not entries:
            raise malformed(f'"{name}" must be {"a string or " if role else ""}a list of messages')
        for number, entry in enumerate(entries, 1):
            message = self._message(entry, f'message {number} of "{name}"')
            if scored and message["role"] == "assistant" and reply_is_wanted(message):
                self.conversation.scored.append(len(self.conversation.messages))
            self.conversation.messages.append(message)

    def _message(self, entry: dict[str, Any], name: str) -> Message:
        message = {key: value for key, value in entry.items() if value is not None}
        for key, other in (("role", "from"), ("content", "value")):
            if key not in message and other in message:
                message[key] = message.pop(other)
        if not isinstance(message.get("role"), str):
            raise malformed(f'{name} needs "role" and "content", or "from" and "value"')
        role = message["role"].strip().lower()
        message["role"] = ROLES.get(role, role)
        if refusal := message.pop("refusal", None):
            if message.get("content"):
                raise malformed(f'{name} has both "content" and "refusal"; remove one of them')
            message["content"] = refusal
        calls = [message.pop("tool_calls", None), message.pop("function_call", None)]
        if role in ("function_call", "tool_call"):
            calls.append(message.pop("content", None))
        if found := [self._call(call, name) for value in calls for call in objects(value, f"the tool call of {name}")]:
            message["tool_calls"] = found
            message.setdefault("content", "")
        thoughts = [message.pop(key) for key in REASONING_KEYS if message.get(key)]
        message["content"] = self._content(message.get("content", "" if thoughts else None), message, thoughts, name)
        if thoughts:
            if not isinstance(thoughts[0], str) or any(thought != thoughts[0] for thought in thoughts):
                raise malformed(f'{name} must have its reasoning as one string, in "reasoning_content"')
            message |= dict.fromkeys(REASONING_KEYS, thoughts[0])
        return message

    def _content(self, content: Any, message: Message, thoughts: list[Any], name: str) -> Any:
        """A string, a list of text parts, or a tool's result. Parts that hold reasoning go to `thoughts`."""
        if isinstance(content, str):
            return content
        parts = content if isinstance(content, list) else [content]
        if message["role"] in ("tool", "ipython") and content is not None and not any(map(is_text_part, parts)):
            return content if isinstance(content, (dict, list)) else json.dumps(content, default=str)
        texts = []
        for part in map(with_text_key, parts):
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(part, str) or is_text_part(part):
                if isinstance(part, dict) and not reply_is_wanted(part):
                    raise malformed(f'{name} exempts a part from training; give the whole message "weight": 1 or 0')
                texts.append(part if isinstance(part, str) else part["text"])
            elif kind in ("thinking", "reasoning"):
                thoughts.append(part.get(kind) or part.get("text"))
            elif kind:
                detail = f'{name} has one of type "{kind}"; only text is read, and tool calls from "tool_calls"'
                raise BadRecordError("a part of a message is not text", detail)
            else:
                raise malformed(f'{name} needs "content" that is a string or a list of text parts')
        return [{"type": "text", "text": text} for text in texts] if any(texts) else ""

    def _call(self, call: dict[str, Any], name: str) -> dict[str, Any]:
        call = {key: value for key, value in call.items() if value is not None}
        nested = objects(call.get("function"), f"a tool call of {name}")
        function = dict(nested[0] if nested else call)
        if not isinstance(function.get("name"), str):
            raise malformed(f'a tool call of {name} has no "name"')
        other = next((key for key in ("parameters", "args", "input") if key in function), None)
        given = function.pop(other) if other and "arguments" not in function else function.get("arguments")
        self.conversation.had_text_arguments |= isinstance(given, str)
        arguments = parsed(given, f'"arguments" in {name}')
        if not isinstance(arguments, dict | None):
            raise malformed(f'"arguments" in {name} must be a JSON object')
        return with_function(call, function | {"arguments": arguments or {}})


def template_variables(record: dict[str, Any]) -> dict[str, Any]:
    variables = parsed(record.get("chat_template_kwargs"), '"chat_template_kwargs"') or {}
    if not isinstance(variables, dict) or RESERVED & variables.keys():
        raise malformed('"chat_template_kwargs" must be an object of the template\'s own variables')
    given = {"tools": record.get("tools") or record.get("functions"), "documents": record.get("documents")} | variables
    tools = [tool_of(tool) for tool in objects(given["tools"], '"tools"')]
    return given | {"tools": tools or None, "documents": objects(given["documents"], '"documents"') or None}


def refuse_unread_parts(record: dict[str, Any], messages: list[Message]) -> None:
    """Other keys, such as an id or a source, describe the record. These hold a part of the chat itself."""
    texts = [text for message in messages for text in message.values() if isinstance(text, str)]
    unanswered = bool(messages) and messages[-1]["role"] != "assistant"
    for key in (*TURN_FIELDS, *(ANSWER_FIELDS if unanswered else ())):
        value = record.get(key)
        if value and value != "[]" and not (isinstance(value, str) and any(value.strip() in text for text in texts)):
            raise BadRecordError(
                f'"{key}" would be left out', 'move it into a list of "messages", or remove it if that is meant'
            )


def repeats_reply(record: dict[str, Any], reply: Message) -> bool:
    completion = record["completion"]
    if completion and isinstance(completion, list | dict):
        reader = ConversationReader()
        reader.add(record, "completion", scored=False)
        return bool(reader.conversation.messages[-1]["content"] == reply["content"])
    return not isinstance(completion, str) or completion == reply["content"]


def read_conversation(record: dict[str, Any]) -> Conversation:
    reader = ConversationReader()
    conversation, messages = reader.conversation, reader.conversation.messages
    name = next((name for name in MESSAGE_FIELDS if record.get(name)), None)
    first = 0
    if name:
        reader.add(record, name)
    # Messages that end with a question are the prompt of the completion beside them.
    if "completion" in record and (not name or messages[-1]["role"] != "assistant"):
        conversation.scored.clear()
        if not name:
            reader.add(record, "prompt", "user", scored=False)
        first = len(messages)
        reader.add(record, "completion", "assistant")
    elif "completion" in record and not repeats_reply(record, messages[-1]):
        raise malformed(f'"{name}" ends with one reply and "completion" is another; remove one of them')
    refuse_unread_parts(record, messages)
    if all(message["role"] != "assistant" for message in messages[first:]):
        raise BadRecordError("there is no reply", 'no message has the role "assistant", so nothing would be scored')
    return add_setting(conversation, record)


def add_setting(conversation: Conversation, record: dict[str, Any]) -> Conversation:
    """Adds what stands beside the messages: a system prompt, and the template's variables."""
    messages = conversation.messages
    system = record.get("system") or record.get("system_prompt")
    if system and not (messages[0]["role"] == "system" and messages[0]["content"] == system):
        if not isinstance(system, str) or messages[0]["role"] == "system":
            raise malformed('there must be one system prompt: the string "system", or the first message')
        refuse_messages(system, "system" if record.get("system") else "system_prompt")
        messages.insert(0, {"role": "system", "content": system})
        conversation.scored = [turn + 1 for turn in conversation.scored]
    conversation.variables = template_variables(record)
    return conversation
