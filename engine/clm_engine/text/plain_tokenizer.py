"""Tokenises text in which nothing is a special token."""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer

PART_CHARS = 1024
_WORD_END = re.compile("[A-Za-zА-я\u4e00-\u9fa5](?=[ ，。])")
_PROBE = "".join(
    f"{word}{gap}{rest}"
    for word in ("ab", "AB", "яя", "你好")
    for gap in " ，。"
    for rest in ("", " ", "\n", "1", "?")
)


class PlainTokenizer:
    def __init__(self, source: str, also_special: Iterable[str] = ()) -> None:
        """`source` is a `tokenizer.json`. Added tokens in `also_special` count as special."""
        self._tokenizer = tokenizer = Tokenizer.from_str(source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([added[text] for text in also_special if text in added])
        self.specials: dict[str, tuple[int, AddedToken]] = {
            token.content: (token_id, token)
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        # SentencePiece tokenizers put a space before the first piece alone. Later pieces follow
        # this stand-in for the special token before them.
        self._lead_in = f"<{secrets.token_hex(16)}>"
        tokenizer.add_tokens([AddedToken(self._lead_in, normalized=False, special=False)])
        ordinary = (token for text, token in added.items() if text not in self.specials)
        self._cuts_at_words = not any(map(_may_span_words, ordinary)) and self._ends_words()

    def parts(self, text: str) -> Iterator[str]:
        """Their tokens add up to the text's. Texts that begin alike have the same first parts."""
        start = 0
        while self._cuts_at_words and (word := _WORD_END.search(text, start + PART_CHARS)):
            yield text[start : word.end()]
            start = word.end()
        yield text[start:]

    def opening(self, text: str) -> list[int]:
        # Unlike `encode`, this releases the GIL and tracks no offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids

    def continuation(self, text: str) -> list[int]:
        return self.opening(self._lead_in + text)[1:]

    def _ends_words(self) -> bool:
        """No token spans a cut of the pre-tokenizer. SentencePiece's makes none."""
        if (splitter := self._tokenizer.pre_tokenizer) is None:
            return False
        cuts = [word.end() for word in _WORD_END.finditer(_PROBE)]
        if not set(cuts) <= {end for _, (_, end) in splitter.pre_tokenize_str(_PROBE)}:
            return False
        parts = (_PROBE[start:end] for start, end in pairwise([0, *cuts, len(_PROBE)]))
        joined = [token for part in parts for token in self.continuation(part)]
        return joined == self.continuation(_PROBE)


def _may_span_words(token: AddedToken) -> bool:
    return bool(token.rstrip or token.single_word or _WORD_END.search(token.content))
