"""From the body of a chat request to a request for the engine."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from django.conf import settings

from clm_engine.errors import InvalidRequestError
from clm_engine.protocol import Request, SamplingParams, Shift, SuffixOptions
from clm_engine.text.prompt import Piece
from clm_engine.validation import check_request
from clmsite.gateway import catalog, schema, sessions
from clmsite.gateway.errors import ApiError
from clmsite.gateway.exchange import Exchange
from clmsite.gateway.formats import reply_grammar
from clmsite.gateway.messages import plain_messages, plain_text, stored_messages
from clmsite.gateway.schema import ChatRequest
from clmsite.history import planning
from clmsite.history.summaries import Conversation
from clmsite.monitoring.models import RequestRecord
from clmsite.tenants.access import Caller
from clmsite.tenants.policy import Policy
from clmsite.workers.interface import ServedModel

T = TypeVar("T")

# Work up to these sizes takes a millisecond or two. More would stall other clients' streams.
INLINE_BODY_BYTES = 128 * 1024
INLINE_TOKENIZE_CHARS = 4000
INLINE_MESSAGES = 1000
HUGE_HISTORY_CHARS = 1 << 20
USUAL_CHARS_PER_TOKEN = 6
"""A prompt with more than this for each token of the window is first measured cheaply."""

# One thread: the other cores are the engine's, and tokenising takes much memory per character.
_large_inputs = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prompts")


async def prepare(exchange: Exchange, body: bytes) -> tuple[ChatRequest, Request]:
    """Notes in the record what it learns on the way, so that a refusal is logged with it."""
    caller, record = exchange.caller, exchange.record
    large = len(body) > INLINE_BODY_BYTES
    chat = await _call(large, lambda: schema.parse(body, settings.CLM.max_messages))
    record.streamed = bool(chat.stream)
    model = catalog.find(chat.model)
    record.model = model.info.model
    policy, sampling = _resolve_policy(caller, chat), chat.sampling()
    grammar = await reply_grammar(chat, model.prompts, caller.cache_identity)

    if chat.session:
        chat.messages = await sessions.begin_turn(exchange, chat, chat.session)
    large = large or len(chat.messages) > INLINE_MESSAGES
    messages = await _call(large, lambda: plain_messages(chat.messages))
    record.conversation = _conversation_hash(caller, chat, messages)
    prompt = await _prompt(exchange, chat, messages, model, policy)

    request = Request(
        id=record.request_id,
        prompt=prompt.tokens,
        sampling=sampling,
        grammar=grammar,
        tenant=caller.cache_identity,
        cache_salt=prompt.salt,
        shift=prompt.shift,
        prefix_cache=policy.prefix_cache,
        priority=policy.priority,
        suffix=SuffixOptions(
            mode=policy.suffix,
            prediction=await _prediction(chat, model),
            recent_replies=policy.recent_replies,
        ),
    )
    check_request(request, model.info)
    record.parameters = _parameters(sampling, policy)
    return chat, request


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]
    salt: str
    shift: Shift | None = None


async def _prompt(
    exchange: Exchange,
    chat: ChatRequest,
    messages: list[dict[str, Any]],
    model: ServedModel,
    policy: Policy,
) -> _Prompt:
    """The messages as they are if they fit, which needs no plan."""
    caller, record, window = exchange.caller, exchange.record, model.info.window
    conversation = Conversation(caller, model, chat.cache_salt or "", chat.session)
    options = planning.plan_options(policy, caller.store_text, chat.sampling().max_tokens)
    chars = sum([len(message["content"]) for message in messages])
    whole = policy.history == "full"
    if whole or chars + len(messages) <= window * USUAL_CHARS_PER_TOKEN:
        large = chars > INLINE_BODY_BYTES or len(messages) > INLINE_MESSAGES
        pieces = await _call(large, lambda: model.prompts.render(messages, chat.offer.tools))
        with _timed(record, "tokenize"):
            tokens = await _tokenize(pieces, conversation)
        if tokens is None and whole:
            raise InvalidRequestError(
                f"This model's maximum context length is {window} tokens, reply included. However, "
                f"your messages have more tokens, in at least {chars} characters.",
                "messages",
                "context_length_exceeded",
            )
        if tokens is not None and (whole or not planning.needs_plan(len(tokens), window, options)):
            record.submitted_tokens = len(tokens)
            # Only now, so that a text far beyond the window does not fill the log.
            if caller.store_text:
                record.messages = await _call(
                    large, lambda: stored_messages(chat.messages, messages)
                )
            return _Prompt(tokens, conversation.salt)

    run: planning.Runner = _off_loop if chars > HUGE_HISTORY_CHARS else asyncio.to_thread
    with _timed(record, "history"):
        planned = await planning.plan(
            conversation, messages, chat.offer.tools, policy, options, run
        )
    plan = planned.plan
    record.submitted_tokens, record.reuse["history"] = plan.submitted_tokens, planned.report
    record.reuse.setdefault("removed", {})["history"] = max(
        plan.submitted_tokens - len(plan.prompt), 0
    )
    if caller.store_text:
        # What the model saw. The whole history with each turn would grow the log quadratically.
        record.messages = stored_messages([chat.messages[at] for at in plan.kept], plan.messages)
    exchange.on_close.append(planned.after_reply)
    return _Prompt(plan.prompt, planned.salt, planned.shift)


@contextmanager
def _timed(record: RequestRecord, stage: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    record.timings_ms[stage] = (time.perf_counter() - started) * 1000


async def _call(off_loop: bool, work: Callable[[], T]) -> T:
    return await _off_loop(work) if off_loop else work()


async def _off_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_large_inputs, work)


def _resolve_policy(caller: Caller, chat: ChatRequest) -> Policy:
    overrides = chat.clm.overrides() if chat.clm else {}
    for name, value in overrides.items():
        yields = (name, value) == ("priority", "batch")  # Anyone may let others go first.
        if not (caller.allow_overrides or yields) and value != getattr(caller.policy, name):
            message = f"This tenant does not let requests override `{name}`."
            raise ApiError(403, message, code="override_not_allowed", param=f"clm.{name}")
    return caller.policy.model_copy(update=overrides) if overrides else caller.policy


async def _tokenize(pieces: list[Piece], conversation: Conversation) -> list[int] | None:
    """None for a prompt so far past the window that it is not worth tokenising."""
    prompts, window = conversation.model.prompts, conversation.model.info.window
    unseen_chars = prompts.unseen_chars(pieces, conversation.scope)

    def encode() -> list[int] | None:
        if unseen_chars > window * USUAL_CHARS_PER_TOKEN and prompts.surely_exceeds(pieces, window):
            return None
        return prompts.encode(pieces, conversation.scope)

    return await _call(unseen_chars > INLINE_TOKENIZE_CHARS, encode)


async def _prediction(chat: ChatRequest, model: ServedModel) -> tuple[int, ...]:
    window, content = model.info.window, chat.prediction.content if chat.prediction else None
    text = plain_text(content, "prediction.content")[: 2 * window * USUAL_CHARS_PER_TOKEN]
    if not text:
        return ()
    large = len(text) > INLINE_TOKENIZE_CHARS
    return tuple((await _call(large, lambda: model.prompts.encode_continuation(text)))[:window])


def _conversation_hash(caller: Caller, chat: ChatRequest, messages: list[dict[str, Any]]) -> str:
    """Every turn repeats the opening: the messages up to the user's first."""
    first = next((index for index, m in enumerate(messages) if m["role"] == "user"), 0)
    opening = [(message["role"], message["content"]) for message in messages[: first + 1]]
    identity = [caller.cache_identity, chat.cache_salt or "", chat.user or "", opening]
    identity += [chat.session] if chat.session else []
    # Keyed, so that the log of a tenant that stores no text cannot confirm a guess at it.
    key = settings.SECRET_KEY.encode()[:64]
    return hashlib.blake2b(msgspec.json.encode(identity), key=key, digest_size=16).hexdigest()


def _parameters(sampling: SamplingParams, policy: Policy) -> dict[str, Any]:
    """Sampling settings that are not the default. Stop strings and biases are the client's text."""
    defaults = vars(SamplingParams())
    changed = {name: value for name, value in vars(sampling).items() if value != defaults[name]}
    for name in changed.keys() & {"stop", "logit_bias"}:
        changed[f"{name}_count"] = len(changed.pop(name))
    return {**changed, "prefix_cache": policy.prefix_cache, "suffix": policy.suffix}
