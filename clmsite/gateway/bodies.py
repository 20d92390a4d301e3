"""The JSON of a chat completion, whole or in chunks."""

from collections.abc import Sequence
from typing import Any

from clm_engine.protocol import Logprob, TokenLogprobs
from clmsite.gateway.exchange import Choice
from clmsite.monitoring.models import RequestRecord

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def envelope(record: RequestRecord, kind: str) -> Json:
    created = int(record.created.timestamp())
    return {"id": record.request_id, "object": kind, "created": created, "model": record.model}


def completion(record: RequestRecord, choices: Sequence[Choice], with_logprobs: bool) -> Json:
    return {
        **envelope(record, "chat.completion"),
        "choices": [
            {
                "index": index,
                "message": {"role": "assistant", "content": "".join(choice.texts), "refusal": None},
                "logprobs": logprobs(choice.logprobs) if with_logprobs else None,
                "finish_reason": choice.finish and choice.finish.reason,
            }
            for index, choice in enumerate(choices)
        ],
        "usage": usage(record),
        "clm": report(record),
    }


def usage(record: RequestRecord) -> Json:
    predicted = record.reuse["drafts"].get("prediction", {"proposed": 0, "accepted": 0})
    return {
        "prompt_tokens": record.prompt_tokens,
        "completion_tokens": record.completion_tokens,
        "total_tokens": record.prompt_tokens + record.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": predicted["accepted"],
            "rejected_prediction_tokens": predicted["proposed"] - predicted["accepted"],
        },
    }


def report(record: RequestRecord) -> Json:
    """The `clm` object of a response."""
    return {
        "worker": record.worker,
        "forward_passes": record.forward_passes,
        "spliced_tokens": record.reuse["spliced_tokens"],
        "miss_reason": record.miss_reason or None,
        "submitted_tokens": record.submitted_tokens,
        "dropped_messages": 0,
        "layers": {},
        "timings_ms": record.timings_ms,
        "arm": None,
    }


def logprobs(tokens: Sequence[TokenLogprobs]) -> Json:
    content = [
        {**_logprob(token.chosen), "top_logprobs": [_logprob(other) for other in token.top]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


def _logprob(entry: Logprob) -> Json:
    return {
        "token": entry.token_bytes.decode(errors="replace"),
        "logprob": max(entry.logprob, LOWEST_LOGPROB),
        "bytes": list(entry.token_bytes),
    }
