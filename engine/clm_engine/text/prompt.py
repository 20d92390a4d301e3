"""Turns messages into the token ids of a prompt. Imports neither torch nor Transformers.

A tokenizer treats the text between two special tokens on its own. So the rendered conversation is
cut at the special tokens that the template wrote, and each piece between them is tokenised, once,
with special tokens switched off. The ids equal those of the whole text, except that a message can
never supply a special token. A long piece is also kept in parts, for texts that begin like it, such
as a template with other values.
"""

import hashlib
import re
import time
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from clm_engine.text.chat_format import ChatFormat
from clm_engine.text.chat_template import ChatTemplate, JsonText, Message
from clm_engine.text.piece_cache import PieceCache, Tally
from clm_engine.text.plain_tokenizer import PlainTokenizer
from clm_engine.text.tool_format import MARKERS, CallFormat, Tool, find_call_format, uses_tools
from clm_engine.text.transcript import Piece, Rendered, Transcript

__all__ = ["Piece", "PromptBuilder"]

# Breaks up special-token text in messages while the template runs. A lone surrogate is in no
# valid string, so removing it afterwards loses nothing.
_GUARD = "\ud800"
_NOTHING = "(?!)"

_SLICE_CHARS = 16_384
_TOKENS_ADDED_BY_A_CUT = 32
"""More than cutting a text in two can add to its length."""


class PromptBuilder:
    def __init__(self, chat_format: ChatFormat, cache_bytes: int = 64 << 20) -> None:
        self.fingerprint = hashlib.sha256(repr(chat_format).encode()).hexdigest()[:32]
        """The same for builders that make the same tokens of the same messages."""
        self._template = ChatTemplate(chat_format.template, chat_format.special_tokens)
        self.cache = PieceCache(cache_bytes)
        # Qwen's tool tags are tokens of their own, though its tokenizer does not call them special.
        tags = [tag for tag in MARKERS if tag in chat_format.template]
        self._tokenizer = PlainTokenizer(chat_format.tokenizer, also_special=tags)
        self._specials = self._tokenizer.specials
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or _NOTHING)
        self._longest_special = max(map(len, self._specials), default=0)
        self._initials = {text[0] for text in self._specials}
        self._guarded = {text: _GUARD.join(text) + _GUARD for text in self._specials}
        self._openings = {text[:end] for text in self._specials for end in range(1, len(text))}
        self._opening_lengths = {len(opening) for opening in self._openings}

    @cached_property
    def call_format(self) -> CallFormat:
        python_tag = self._specials.get("<|python_tag|>")
        return find_call_format(self._template, python_tag[0] if python_tag else None)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[Piece]:
        """Apply the chat template. Raises `InvalidRequestError` if it refuses the messages."""
        return self._split(self._text(messages, tools), 0)[0]

    def render_after(
        self, earlier: Transcript, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> Rendered:
        """Like `render`, but leaves out the start that the prompt shares with `earlier`."""
        text = self._text(messages, tools)
        mark = earlier.last_shared_mark(text, self._longest_special)
        start = 0 if mark is None else earlier.char_marks[mark]
        return Rendered(text, earlier, mark, *self._split(text, start))

    def transcribe(
        self, rendered: Rendered, scope: Hashable = "", tally: Tally | None = None
    ) -> Transcript:
        earlier, mark = rendered.earlier, rendered.mark
        tokens = [] if mark is None else earlier.tokens[: earlier.token_marks[mark]]
        token_marks = self._extend(tokens, rendered.pieces, scope, tally or Tally())
        return Transcript(
            rendered.text,
            tokens,
            earlier.char_marks[: mark or 0] + rendered.char_marks,
            earlier.token_marks[: mark or 0] + token_marks,
        )

    def unseen(self, pieces: Sequence[Piece], scope: Hashable = "") -> list[tuple[str, bool]]:
        """The texts that `encode` would tokenise, and whether each continues the prompt."""
        unseen = []
        for position, piece in enumerate(pieces):
            if isinstance(piece, str) and not self.cache.get(scope, piece, position > 0):
                parts = self._parts(piece, position > 0)
                if self.cache.get(scope, *next(parts)):
                    unseen += [part for part in parts if not self.cache.get(scope, *part)]
                else:
                    unseen.append((piece, position > 0))
        return unseen

    def unseen_chars(self, pieces: Sequence[Piece], scope: Hashable = "") -> int:
        return sum(len(text) for text, _ in self.unseen(pieces, scope))

    def surely_exceeds(self, pieces: Sequence[Piece], max_tokens: int) -> bool:
        """Whether the prompt is too long, found without tokenising much beyond `max_tokens`.

        Tokenising takes hundreds of bytes a token, so a huge text must not reach `encode`.
        """
        tokens = 0
        for piece in pieces:
            if isinstance(piece, int):
                tokens += 1
                continue
            for start in range(0, len(piece), _SLICE_CHARS):
                tokens += len(self.encode_continuation(piece[start : start + _SLICE_CHARS]))
                tokens -= _TOKENS_ADDED_BY_A_CUT if start else 0
                if tokens > max_tokens:
                    return True
        return False

    def encode(self, pieces: Sequence[Piece], scope: Hashable = "") -> list[int]:
        """Token ids. Work is reused only within a `scope`, such as a tenant, and not in None."""
        prompt: list[int] = []
        self._extend(prompt, pieces, scope, Tally())
        return prompt

    def encode_text(
        self, text: str, continues: bool, scope: Hashable, tally: Tally
    ) -> Sequence[int]:
        """Token ids of one piece, which opens the prompt unless it `continues` it."""
        if known := self.cache.get(scope, text, continues):
            tally.reused_tokens += len(known.token_ids)
            tally.saved_ms += known.ms
            return known.token_ids
        started, saved_before = time.perf_counter(), tally.saved_ms
        parts = [] if scope is None else list(self._parts(text, continues))
        token_ids: list[int] = []
        if len(parts) > 1:
            for part in parts:
                token_ids += self.encode_text(*part, scope, tally)
        else:
            token_ids = (self.encode_continuation if continues else self._tokenizer.opening)(text)
            tally.new_tokens += len(token_ids)
        ms = (time.perf_counter() - started) * 1000 + tally.saved_ms - saved_before
        self.cache.put(scope, text, token_ids, continues, ms)
        return token_ids

    def encode_continuation(self, text: str) -> list[int]:
        """Token ids of ordinary text that does not open the prompt, such as a reply."""
        return self._tokenizer.continuation(text)

    def _text(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        if tools or uses_tools(messages):
            return self._render_with_tools(messages, tools)
        return self._template.render(list(map(self._guard_message, messages)))

    def _split(self, text: str, start: int) -> tuple[list[Piece], list[int]]:
        """The pieces from `start` on, and where the special tokens among them begin."""
        pieces: list[Piece] = []
        marks, strip_start = [], False
        for match in self._special_text.finditer(text, start):
            token_id, token = self._specials[match[0]]
            pieces += [_ordinary(text[start : match.start()], strip_start, token.lstrip), token_id]
            marks.append(match.start())
            start, strip_start = match.end(), token.rstrip
        pieces.append(_ordinary(text[start:], strip_start, False))
        return [piece for piece in pieces if piece != ""], marks

    def _parts(self, text: str, continues: bool) -> Iterator[tuple[str, bool]]:
        return ((part, continues or at > 0) for at, part in enumerate(self._tokenizer.parts(text)))

    def _extend(
        self, prompt: list[int], pieces: Sequence[Piece], scope: Hashable, tally: Tally
    ) -> list[int]:
        """Returns where the special tokens went."""
        marks, started = [], time.perf_counter()
        for position, piece in enumerate(pieces):
            if isinstance(piece, int):
                marks.append(len(prompt))
                prompt.append(piece)
            else:
                prompt += self.encode_text(piece, position > 0, scope, tally)
        tally.ms += (time.perf_counter() - started) * 1000
        return marks

    def _render_with_tools(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        guarded = self._guard(self.call_format.adapt(messages, tools))
        for message in guarded:
            for function in (call["function"] for call in message.get("tool_calls") or ()):
                if isinstance(function["arguments"], str):
                    function["arguments"] = JsonText(function["arguments"])
        return self._template.render(guarded, self._guard(tools) if self.call_format.native else ())

    def _guard_message(self, message: Message) -> Message:
        """A long chat sends thousands, so the usual kind takes a short cut."""
        if len(message) == 2 and message["role"] in ("user", "assistant"):
            return {"role": message["role"], "content": self._guard(message["content"])}
        guarded: Message = self._guard(message)
        return guarded

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
            for initial in self._initials:
                if initial in value:
                    break
            else:
                return str(value)
            text = self._special_text.sub(lambda match: self._guarded[match[0]], value)
            # The next message could finish a special token that this one begins.
            visible = text.rstrip()
            if any(visible[-length:] in self._openings for length in self._opening_lengths):
                return visible + _GUARD + text[len(visible) :]
            return text
        if isinstance(value, dict):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guard(item) for item in value]
        return value


def _ordinary(text: str, strip_start: bool, strip_end: bool) -> str:
    """Some special tokens swallow the white space beside them."""
    text = text.replace(_GUARD, "")
    if strip_start:
        text = text.lstrip()
    return text.rstrip() if strip_end else text
