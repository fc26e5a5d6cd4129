"""Finds where each reply begins and ends in a rendered chat.

The marks give the reply's own words. What is left to divide are the gaps between those and the neighbouring messages:
the model is given the start of the gap before, and must write the start of the gap after, up to its stop token.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from preparation.chat_marks import GENERATION_BEGIN, GENERATION_END, STAND_IN, MarkedChat, Placement, Probe, mark
from preparation.conversation import Message
from preparation.input_errors import BadRecordError
from preparation.model_tokenizer import TokenizersBackend
from preparation.text_tokens import Span

# Renders messages, with or without the generation prompt. None if the template rejects them.
Render = Callable[[Sequence[Message], bool], Probe | None]

WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|#+|\w+|.", re.DOTALL)
REMEMBERED_GAPS = 4096


def unplaced() -> BadRecordError:
    return BadRecordError(
        "cannot tell where the chat template puts a reply",
        "give --chat-template one that writes each message once and in order, "
        "with {% generation %} and {% endgeneration %} around the replies",
    )


def common_start(text: str, other: str | None) -> str:
    """In whole words and tags, since "<|user|>" and "<|end|>" have nothing in common."""
    length = 0
    for word, counterpart in zip(WORD.findall(text), WORD.findall(other or ""), strict=False):
        if word != counterpart:
            break
        length += len(word)
    return text[:length]


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


class StopTokens:
    """Picks, from the text that follows a reply, the token at which generation must stop."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.special = any_of(token.content for token in added if token.special)
        self.added = any_of(token.content for token in added)
        self.end_of_text = tokenizer.eos_token

    def find(self, closing: str, plain: bool) -> re.Match[str] | None:
        """Unless the reply is `plain`, its own syntax may have special tokens before the one that ends it."""
        found = list(self.special.finditer(closing))
        if found:
            return next((token for token in found if token[0] == self.end_of_text), found[0 if plain else -1])
        return next((token for token in self.added.finditer(closing) if not closing[token.end() :].strip()), None)

    def leading(self, text: str, begin: int = 0) -> re.Match[str] | None:
        return self.special.match(text, len(text) - len(text[begin:].lstrip()))


@dataclass
class Reply:
    spans: list[Span]
    stop: str | None


class ReplyFinder:
    """For one chat. `known` is shared by all that have the same template and variables, and saves most renderings."""

    def __init__(
        self, chat: MarkedChat, probe: Probe, render: Render, stops: StopTokens, known: dict[Hashable, tuple[int, str]]
    ) -> None:
        self.chat, self.probe, self.render, self.stops, self.known = chat, probe, render, stops, known
        self.marks = [(number, position) for number, position in probe.marks if number < GENERATION_BEGIN]
        self.places: dict[int, list[int]] = {}  # For each turn, the indices of its marks.
        for index, (number, _) in enumerate(self.marks):
            self.places.setdefault(chat.parts[number // 2].turn, []).append(index)
        if len(known) > REMEMBERED_GAPS:
            known.clear()

    def replies(self, turns: Sequence[int]) -> list[Reply]:
        if any(turn not in self.places for turn in turns):
            raise unplaced()
        tagged = self._tagged_spans()
        if tagged is None:
            return [self._inferred(turn) for turn in turns]
        return [Reply(tagged[turn], self._tagged_stop(turn, tagged[turn])) for turn in turns if turn in tagged]

    def _is_reply(self, turn: int | None) -> bool:
        return turn is not None and self.chat.messages[turn]["role"] == "assistant"

    def _is_plain(self, turn: int) -> bool:
        """Whether the reply's last mark is at its very end."""
        last = self.chat.parts[self.marks[self.places[turn][-1]][0] // 2]
        return last.kind == "text" and self.chat.placement != Placement.MIDDLES

    def _tagged_spans(self) -> dict[int, list[Span]] | None:
        """What {% generation %} encloses of each reply. None without tags, or if a pair holds more than one reply."""
        spans: dict[int, list[Span]] = {}
        waiting: list[Span] = []
        begin, latest, inside = 0, None, set[int]()
        for number, position in self.probe.marks:
            if number == GENERATION_BEGIN:
                begin, inside = position, set()
            elif number != GENERATION_END:
                latest = self.chat.parts[number // 2].turn
                inside.add(latest)
                if waiting and self._is_reply(latest):
                    spans.setdefault(latest, []).extend(waiting)
                waiting = []
            elif len(inside) > 1 or not all(map(self._is_reply, inside)):
                return None
            elif latest is not None and self._is_reply(latest):
                spans.setdefault(latest, []).append((begin, position))
            else:
                waiting.append((begin, position))
        return spans or None

    def _tagged_stop(self, turn: int, spans: Sequence[Span]) -> str | None:
        text, last = self.probe.text, self.marks[self.places[turn][-1]][1]
        closings = (text[max(begin, last) : end] for begin, end in spans)
        stops = (self.stops.find(closing, self._is_plain(turn)) for closing in closings)
        stop = next(filter(None, stops), None) or self.stops.leading(text, spans[-1][1])
        return stop[0] if stop else None

    def _inferred(self, turn: int) -> Reply:
        text, (first, last) = self.probe.text, (self.places[turn][0], self.places[turn][-1])
        if last - first + 1 != len(self.places[turn]):
            raise unplaced()
        previous, gap_begin = self.marks[first - 1] if first else (None, 0)
        own, reply_end = self.marks[last]
        before = text[gap_begin : self.marks[first][1]]
        after = text[reply_end : self.marks[last + 1][1] if last + 1 < len(self.marks) else None]
        roles = tuple(message["role"] for message in self.chat.messages[max(turn - 1, 0) : turn + 2])
        opening, closing = ("before", before, roles), ("after", after, roles, self._is_plain(turn))
        if opening not in self.known:
            self.known[opening] = self._prompt_length(turn, previous, before), ""
        if closing not in self.known:
            self.known[closing] = self._closing(turn, own, after)
        length, stop = self.known[closing]
        return Reply([(gap_begin + self.known[opening][0], reply_end + length)], stop or None)

    def _tail(self, count: int, number: int | None, prompt: bool) -> str | None:
        """What follows a mark if the chat ends after `count` messages."""
        probe = self.render(self.chat.messages[:count], prompt) if count else None
        return probe.after(number) if probe else None

    def _prompt_length(self, turn: int, previous: int | None, gap: str) -> int:
        """How much of the gap before a reply the model is given."""
        prompt = self._tail(turn, previous, True)
        fits = prompt is not None and gap.startswith(prompt)
        if prompt is not None and fits and prompt != self._tail(turn, previous, False):
            return len(prompt)
        # There is no generation prompt to go by, so the header is what stands before a reply of plain text.
        messages = list(self.chat.messages)
        messages[turn] = {"role": "assistant", "content": mark(STAND_IN)}
        probe = self.render(messages, False) or self.render(messages[: turn + 1], False)
        if not probe or STAND_IN not in probe.positions or (previous is not None and previous not in probe.positions):
            raise unplaced()
        header = probe.text[0 if previous is None else probe.positions[previous] : probe.positions[STAND_IN]]
        if prompt is not None and fits and not header.removeprefix(prompt).strip():
            return len(prompt)
        return len(header) if gap.startswith(header) else len(common_start(gap, header))

    def _closing(self, turn: int, own: int, gap: str) -> tuple[int, str]:
        """How much of the gap after a reply the model must write, and the stop token in that."""
        plain = self._is_plain(turn)
        # The next message's header is not there when the chat ends here.
        ending = self._tail(turn + 1, own, False)
        if ending is None:
            raise unplaced()
        closing = ending if gap.startswith(ending) else common_start(gap, ending)
        # A token that closes the whole chat is not there when another reply is asked for.
        asking = self._tail(turn + 1, own, True) or ""
        if stop := self.stops.find(common_start(closing, asking), plain) or self.stops.find(closing, plain):
            return stop.end(), stop[0]
        # Some templates close the last turn with another token than the rest, or let the next header end a turn.
        stop = self.stops.leading(gap, len(closing))
        if stop and (not closing.strip() or (not plain and asking.startswith(gap[: stop.end()]))):
            return stop.end(), stop[0]
        return len(closing), ""
