"""From the body of a chat request to a request for the engine."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from django.conf import settings

from clm_engine.errors import InvalidRequestError
from clm_engine.protocol import Request, SamplingParams, SuffixOptions
from clm_engine.text.prompt import Piece
from clm_engine.validation import check_request
from clmsite.gateway import catalog, schema
from clmsite.gateway.errors import ApiError
from clmsite.gateway.formats import reply_grammar
from clmsite.gateway.messages import plain_messages, plain_text
from clmsite.gateway.schema import ChatRequest
from clmsite.monitoring.models import RequestRecord
from clmsite.tenants.access import Caller
from clmsite.tenants.policy import Policy
from clmsite.workers.interface import ServedModel

T = TypeVar("T")

# Work up to these sizes takes a millisecond or two. More would stall other clients' streams.
INLINE_BODY_BYTES = 128 * 1024
INLINE_TOKENIZE_CHARS = 4000
USUAL_CHARS_PER_TOKEN = 6
"""A prompt with more than this for each token of the window is first measured cheaply."""

# One thread: the other cores are the engine's, and tokenising takes much memory per character.
_large_inputs = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prompts")


async def prepare(
    caller: Caller, body: bytes, record: RequestRecord
) -> tuple[ChatRequest, Request]:
    """Notes in `record` what it learns on the way, so that a refusal is logged with it."""
    large = len(body) > INLINE_BODY_BYTES
    chat = await _call(large, lambda: schema.parse(body, settings.CLM.max_messages))
    record.streamed = bool(chat.stream)
    model = catalog.find(chat.model)
    record.model = model.info.model
    policy, sampling = _resolve_policy(caller, chat), chat.sampling()
    grammar = await reply_grammar(chat, model.prompts, caller.cache_identity)

    messages = await _call(large, lambda: plain_messages(chat.messages))
    pieces = await _call(large, lambda: model.prompts.render(messages, chat.offer.tools))
    record.conversation = _conversation_hash(caller, chat, messages)

    started = time.perf_counter()
    prompt, prediction = await _tokenize(caller, chat, pieces, model)
    record.timings_ms["tokenize"] = (time.perf_counter() - started) * 1000
    record.submitted_tokens = len(prompt)
    # Only now, so that a text far beyond the window does not fill the log.
    if caller.store_text:
        record.messages = await _call(large, lambda: _stored(chat, messages))

    request = Request(
        id=record.request_id,
        prompt=prompt,
        sampling=sampling,
        grammar=grammar,
        tenant=caller.cache_identity,
        cache_salt=chat.cache_salt or "",
        prefix_cache=policy.prefix_cache,
        priority=policy.priority,
        suffix=SuffixOptions(
            mode=policy.suffix, prediction=tuple(prediction), recent_replies=policy.recent_replies
        ),
    )
    check_request(request, model.info)
    record.parameters = _parameters(sampling, policy)
    return chat, request


async def _call(off_loop: bool, work: Callable[[], T]) -> T:
    if off_loop:
        return await asyncio.get_running_loop().run_in_executor(_large_inputs, work)
    return work()


def _resolve_policy(caller: Caller, chat: ChatRequest) -> Policy:
    overrides = chat.clm.overrides() if chat.clm else {}
    for name, value in overrides.items():
        yields = (name, value) == ("priority", "batch")  # Anyone may let others go first.
        if not (caller.allow_overrides or yields) and value != getattr(caller.policy, name):
            message = f"This tenant does not let requests override `{name}`."
            raise ApiError(403, message, code="override_not_allowed", param=f"clm.{name}")
    return caller.policy.model_copy(update=overrides) if overrides else caller.policy


async def _tokenize(
    caller: Caller, chat: ChatRequest, pieces: list[Piece], model: ServedModel
) -> tuple[list[int], list[int]]:
    """The prompt and the predicted reply."""
    prompts, scope = model.prompts, (caller.cache_identity, chat.cache_salt or "")
    window = model.info.window
    usual_chars = window * USUAL_CHARS_PER_TOKEN
    unseen_chars = prompts.unseen_chars(pieces, scope)
    content = chat.prediction.content if chat.prediction else None
    predicted = plain_text(content, "prediction.content")[: 2 * usual_chars]

    def encode() -> tuple[list[int], list[int]]:
        if unseen_chars > usual_chars and prompts.surely_exceeds(pieces, window):
            raise InvalidRequestError(
                f"This model's maximum context length is {window} tokens, reply included. However, "
                f"your messages have more tokens, in at least {unseen_chars} characters.",
                "messages",
                "context_length_exceeded",
            )
        prediction = prompts.encode_continuation(predicted) if predicted else []
        return prompts.encode(pieces, scope), prediction[:window]

    return await _call(unseen_chars + len(predicted) > INLINE_TOKENIZE_CHARS, encode)


def _conversation_hash(caller: Caller, chat: ChatRequest, messages: list[dict[str, Any]]) -> str:
    """Every turn repeats the opening: the messages up to the user's first."""
    first = next((index for index, m in enumerate(messages) if m["role"] == "user"), 0)
    opening = [(message["role"], message["content"]) for message in messages[: first + 1]]
    identity = [caller.cache_identity, chat.cache_salt or "", chat.user or "", opening]
    # Keyed, so that the log of a tenant that stores no text cannot confirm a guess at it.
    key = settings.SECRET_KEY.encode()[:64]
    return hashlib.blake2b(msgspec.json.encode(identity), key=key, digest_size=16).hexdigest()


def _stored(chat: ChatRequest, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The plain messages, but with tool calls as OpenAI writes them."""
    return [
        {**plain, "tool_calls": msgspec.to_builtins(sent.tool_calls)} if sent.tool_calls else plain
        for sent, plain in zip(chat.messages, messages, strict=True)
    ]


def _parameters(sampling: SamplingParams, policy: Policy) -> dict[str, Any]:
    """Sampling settings that are not the default. Stop strings and biases are the client's text."""
    defaults = vars(SamplingParams())
    changed = {name: value for name, value in vars(sampling).items() if value != defaults[name]}
    for name in changed.keys() & {"stop", "logit_bias"}:
        changed[f"{name}_count"] = len(changed.pop(name))
    return {**changed, "prefix_cache": policy.prefix_cache, "suffix": policy.suffix}
