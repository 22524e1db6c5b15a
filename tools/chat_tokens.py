"""Turns a conversation into tokens through a tokeniser's chat template, and finds its answers.

Few templates mark the assistant's turns. So the template is applied once more for each turn, with
another text in that turn's place, and the answer is the stretch in which the two results differ.
"""

import bisect
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]
# Characters for private use, with which no template has anything to do.
PRIVATE = range(0xF0000, 0xFFFFE)


class Token(NamedTuple):
    id: int
    start: int
    end: int


class Tokens(NamedTuple):
    ids: list[int]
    scored: list[bool]
    text_bytes: int  # Of the text that has a loss.


def shared_length(text: str, other: str) -> int:
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071 (These are not paths.)


def check_messages(messages: object) -> list[Message]:
    """Raises ValueError, with the cause."""
    form = 'write "messages" as a list of {"role": "...", "content": "..."}'
    if not isinstance(messages, list):
        raise ValueError(form)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'message {number} has no "role"; {form}')
        calls_tools = message.get("content") is None and message.get("tool_calls")
        if not isinstance(message.get("content"), str) and not calls_tools:
            raise ValueError(f'message {number} has no string named "content"; {form}')
    if all(message["role"] != "assistant" for message in messages):
        raise ValueError('no message has the role "assistant", so there is nothing to learn')
    # A table gives every message the keys that any of them has.
    return [{key: value for key, value in one.items() if value is not None} for one in messages]


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.markers = {id: str(token) for id, token in added.items() if token.special}
        self.added = set(added)
        spellings = sorted(self.markers.values(), key=len, reverse=True)
        self.spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def encode(self, messages: list[Message], tools: Any) -> Tokens:
        """Raises ValueError, with the cause."""
        if not self.tokenizer.chat_template:
            raise ValueError("the tokeniser has no chat template; give one that has")
        text = self.render(messages, tools)
        used = set(text)
        spare = (chr(code) for code in PRIVATE if chr(code) not in used)
        stand_in = next(spare)
        tokens = self.tokens_of(text, 0, with_markers=True)
        hidden = self.hide_markers([messages, tools], stand_in)
        if hidden != [messages, tools]:
            tokens = self.without_false_markers(tokens, text, self.render(*hidden))
        scored = [False] * len(tokens)
        text_bytes = 0
        for start, end in self.answers(messages, tools, text, stand_in):
            first = bisect.bisect_right(tokens, start, key=lambda token: token.end)
            last = self.end_of_turn(tokens, end, text)
            if last == len(tokens):
                tokens.append(Token(self.end_of_text(), len(text), len(text)))
                scored.append(False)
            scored[first : last + 1] = [True] * (last + 1 - first)
            text_bytes += len(text[start:end].encode())
        if not any(scored[1:]):
            raise ValueError("the chat template leaves out the assistant's turns; check their form")
        return Tokens([token.id for token in tokens], [False, *scored[1:]], text_bytes)

    def end_of_text(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise ValueError("nothing ends the last turn; give the tokeniser an eos_token")
        return int(self.tokenizer.eos_token_id)

    def render(self, messages: list[Message], tools: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template refuses the messages: {error}") from error

    def tokens_of(self, text: str, start: int, with_markers: bool) -> list[Token]:
        encoded = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=not with_markers,
            return_offsets_mapping=True,
            verbose=False,
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [Token(id, start + first, start + end) for id, (first, end) in pairs]

    def hide_markers(self, value: Any, stand_in: str) -> Any:
        """Every string keeps its length."""
        if isinstance(value, dict):
            return {key: self.hide_markers(item, stand_in) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide_markers(item, stand_in) for item in value]
        if isinstance(value, str):
            return self.spelling.sub(lambda found: stand_in * len(found[0]), value)
        return value

    def without_false_markers(self, tokens: list[Token], text: str, hidden: str) -> list[Token]:
        """Encodes again, as text, what lies between two true markers and spells another."""
        if len(hidden) != len(text):
            raise ValueError("a message spells a special token, and the template acts on that")
        result: list[Token] = []
        run: list[Token] = []

        def end_run() -> None:
            if any(token.id in self.markers for token in run):
                start = run[0].start
                run[:] = self.tokens_of(text[start : run[-1].end], start, with_markers=False)
            result.extend(run)
            run.clear()

        for token in tokens:
            own = slice(token.start, token.end)
            if token.id in self.markers and hidden[own] == text[own]:
                end_run()
                result.append(token)
            else:
                run.append(token)
        end_run()
        return result

    def answers(
        self, messages: list[Message], tools: Any, text: str, stand_in: str
    ) -> Iterator[tuple[int, int]]:
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            changed = {"role": "assistant", "content": stand_in}
            other = self.render([*messages[:turn], changed, *messages[turn + 1 :]], tools)
            if stand_in in other:
                start = shared_length(text, other)
                after = shared_length(text[start:][::-1], other[::-1])
                yield start, len(text) - after

    def end_of_turn(self, tokens: list[Token], end: int, text: str) -> int:
        """It is a marker that follows after nothing but whitespace, or else the next token."""
        following = bisect.bisect_left(tokens, end, key=lambda token: token.start)
        for place in range(following, len(tokens)):
            if tokens[place].id in self.added:
                return place
            if text[tokens[place].start : tokens[place].end].strip():
                return following
        return len(tokens)
