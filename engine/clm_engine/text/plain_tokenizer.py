"""Tokenises text in which nothing is a special token."""

import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer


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

    def opening(self, text: str) -> list[int]:
        # Unlike `encode`, this releases the GIL and tracks no offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids

    def continuation(self, text: str) -> list[int]:
        return self.opening(self._lead_in + text)[1:]
