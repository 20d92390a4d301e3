"""Turns messages into the token ids of a prompt. Imports neither torch nor Transformers.

A tokenizer treats the text between two special tokens on its own. So the rendered conversation is
cut at the special tokens that the template wrote, and each piece between them is tokenised, once,
with special tokens switched off. The ids equal those of the whole text, except that a message can
never supply a special token.
"""

import hashlib
import re
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from clm_engine.text.chat_format import ChatFormat
from clm_engine.text.chat_template import ChatTemplate, JsonText, Message
from clm_engine.text.piece_cache import PieceCache
from clm_engine.text.plain_tokenizer import PlainTokenizer
from clm_engine.text.tool_format import MARKERS, CallFormat, Tool, find_call_format, uses_tools

Piece = str | int
"""Ordinary text, or the id of a special token."""

# Breaks up special-token text in messages while the template runs. A lone surrogate is in no
# valid string, so removing it afterwards loses nothing.
_GUARD = "\ud800"
_NOTHING = "(?!)"

_SLICE_CHARS = 16_384
_TOKENS_ADDED_BY_A_CUT = 32
"""More than cutting a text in two can add to its length."""


class PromptBuilder:
    def __init__(self, chat_format: ChatFormat, cache_bytes: int = 32 * 2**20) -> None:
        self.fingerprint = hashlib.sha256(repr(chat_format).encode()).hexdigest()[:32]
        """The same for builders that make the same tokens of the same messages."""
        self._template = ChatTemplate(chat_format.template, chat_format.special_tokens)
        self._cache = PieceCache(cache_bytes)
        # Qwen's tool tags are tokens of their own, though its tokenizer does not call them special.
        tags = [tag for tag in MARKERS if tag in chat_format.template]
        self._tokenizer = PlainTokenizer(chat_format.tokenizer, also_special=tags)
        self._specials = self._tokenizer.specials
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or _NOTHING)
        self._guarded = {text: _GUARD.join(text) + _GUARD for text in self._specials}
        self._openings = {text[:end] for text in self._specials for end in range(1, len(text))}
        self._opening_lengths = {len(opening) for opening in self._openings}

    @cached_property
    def call_format(self) -> CallFormat:
        python_tag = self._specials.get("<|python_tag|>")
        return find_call_format(self._template, python_tag[0] if python_tag else None)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[Piece]:
        """Apply the chat template. Raises `InvalidRequestError` if it refuses the messages."""
        if tools or uses_tools(messages):
            text = self._render_with_tools(messages, tools)
        else:
            text = self._template.render(self._guard(messages))
        pieces: list[Piece] = []
        start, strip_start = 0, False
        for match in self._special_text.finditer(text):
            token_id, token = self._specials[match[0]]
            pieces += [_ordinary(text[start : match.start()], strip_start, token.lstrip), token_id]
            start, strip_start = match.end(), token.rstrip
        pieces.append(_ordinary(text[start:], strip_start, False))
        return [piece for piece in pieces if piece != ""]

    def unseen_chars(self, pieces: Sequence[Piece], scope: Hashable = "") -> int:
        """How much text `encode` would have to tokenise."""
        return sum(
            len(piece)
            for position, piece in enumerate(pieces)
            if isinstance(piece, str) and self._cache.get((scope, position > 0), piece) is None
        )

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
        """Token ids. Work is reused only within a `scope`, such as a tenant."""
        prompt: list[int] = []
        for position, piece in enumerate(pieces):
            if isinstance(piece, int):
                prompt.append(piece)
                continue
            continues = position > 0
            token_ids = self._cache.get((scope, continues), piece)
            if token_ids is None:
                tokenise = self.encode_continuation if continues else self._tokenizer.opening
                token_ids = tokenise(piece)
                self._cache.put((scope, continues), piece, token_ids)
            prompt.extend(token_ids)
        return prompt

    def encode_continuation(self, text: str) -> list[int]:
        """Token ids of ordinary text that does not open the prompt, such as a reply."""
        return self._tokenizer.continuation(text)

    def _render_with_tools(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        guarded = self._guard(self.call_format.adapt(messages, tools))
        for message in guarded:
            for function in (call["function"] for call in message.get("tool_calls") or ()):
                if isinstance(function["arguments"], str):
                    function["arguments"] = JsonText(function["arguments"])
        return self._template.render(guarded, self._guard(tools) if self.call_format.native else ())

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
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
