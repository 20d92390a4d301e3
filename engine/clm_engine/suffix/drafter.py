"""Proposes the tokens that a reply is likely to go on with, for the model to check."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from clm_engine.protocol import Pattern, Request, Whitelist
from clm_engine.suffix.automaton import Automaton
from clm_engine.suffix.calibration import Rates, TokenKinds, match_prior, prediction_prior
from clm_engine.suffix.pattern_source import PatternSource
from clm_engine.suffix.phrases import tokenize_patterns
from clm_engine.suffix.recent import RecentReplies
from clm_engine.suffix.session import Draft, DraftSession
from clm_engine.suffix.sources import CopySource, PredictionSource, Source
from clm_engine.suffix.token_index import TokenIndex
from clm_engine.suffix.tracker import PhraseAhead, PhraseTracker, PhraseTrie

__all__ = ["Draft", "DraftSession", "Drafter", "PhraseAhead"]

MAX_CALIBRATED_TENANTS = 1024


@dataclass(frozen=True)
class _Approved:
    patterns: tuple[Pattern, ...]
    source: PatternSource
    trie: PhraseTrie


class Drafter:
    """Used from one thread, except that `set_whitelists` may run on another."""

    def __init__(self, tokenizer: Tokenizer, end_token: int) -> None:
        self._tokenizer = tokenizer
        self._end_token = end_token
        self._kinds = TokenKinds(tokenizer, end_token)
        self._approved: dict[str, _Approved] = {}
        self._rates: OrderedDict[str, dict[str, Rates]] = OrderedDict()
        self._recent = RecentReplies(end_token)

    def set_whitelists(self, whitelists: Mapping[str, Whitelist]) -> None:
        """Replace all whitelists. Running replies keep the one they started with.

        Tokens that several patterns share are credited to the earliest.
        """
        self._approved = {
            tenant: self._compile(whitelist.patterns, self._approved.get(tenant))
            for tenant, whitelist in whitelists.items()
            if whitelist.patterns
        }

    def _compile(self, patterns: tuple[Pattern, ...], old: _Approved | None) -> _Approved:
        if old is not None and old.patterns == patterns:
            return old
        phrases = tokenize_patterns(patterns, self._tokenizer)
        rates = Rates(match_prior) if old is None else old.source.rates
        source = PatternSource(Automaton(phrases, self._end_token), rates, self._kinds)
        return _Approved(patterns, source, PhraseTrie(phrases))

    def start(self, request: Request) -> DraftSession:
        """A session for one choice. With suffix mode `off` it never drafts."""
        end, options = self._end_token, request.suffix
        if options.mode == "off":
            return DraftSession(
                sources=(), context=None, tracker=None, end_token=end, remember=None
            )
        rates = self._rates_of(request.tenant)
        context = TokenIndex(request.prompt, end)
        sources: list[Source[Any]] = [CopySource("context", context, rates["context"], self._kinds)]
        tracker = remember = None
        if approved := self._approved.get(request.tenant):
            sources.append(approved.source)
            tracker = PhraseTracker(approved.trie)
        if options.prediction:
            index = TokenIndex((*options.prediction, end), end)
            sources.append(PredictionSource("prediction", index, rates["prediction"], self._kinds))
        if options.recent_replies:
            remember = partial(self._recent.add, request.tenant, request.cache_salt)
            if recent := self._recent.get(request.tenant, request.cache_salt):
                sources.append(CopySource("recent", recent, rates["recent"], self._kinds))
        return DraftSession(
            sources=sources, context=context, tracker=tracker, end_token=end, remember=remember
        )

    def _rates_of(self, tenant: str) -> dict[str, Rates]:
        if tenant not in self._rates:
            self._rates[tenant] = {
                "context": Rates(match_prior),
                "prediction": Rates(prediction_prior),
                "recent": Rates(match_prior),
            }
            if len(self._rates) > MAX_CALIBRATED_TENANTS:
                self._rates.popitem(last=False)
        self._rates.move_to_end(tenant)
        return self._rates[tenant]
