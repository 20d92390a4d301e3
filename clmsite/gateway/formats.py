"""The grammar that a request's `response_format` and tools set for its reply, if they set one."""

import asyncio
import hashlib
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from clm_engine.errors import InvalidRequestError
from clm_engine.grammar import lark
from clm_engine.grammar.json_schema import Schema, json_rule
from clm_engine.grammar.trial import first_fault
from clm_engine.text.prompt import PromptBuilder
from clm_engine.text.tool_format import CallFormat
from clmsite.gateway.schema import ChatRequest
from clmsite.gateway.tools import Offer

MAX_SCHEMA_BYTES = 200_000
"""Over all the schemas that are enforced in one request."""

_ANY_OBJECT = {"type": "object"}
_SCHEMA_PARAM = "response_format.json_schema.schema"

_REMEMBERED_RULES = 65_536

_sound: set[tuple[Hashable, bytes]] = set()
"""Rules that passed their trial, each with the scope that may know so."""
_trials = ThreadPoolExecutor(max_workers=2, thread_name_prefix="schemas")


async def reply_grammar(chat: ChatRequest, prompts: PromptBuilder, tenant: str) -> str:
    answer, offer = _answer_schema(chat), chat.offer
    if answer is None and not _needs_grammar(offer):
        return ""
    rules = await asyncio.to_thread(_rules, answer, offer)
    await _check(rules, (tenant, chat.cache_salt or ""))
    return _grammar(rules, offer, prompts.call_format)


def _answer_schema(chat: ChatRequest) -> Schema | None:
    wanted = chat.response_format
    if wanted is None or wanted.type in (None, "text"):
        return None
    if wanted.type == "json_object":
        return _ANY_OBJECT
    if wanted.json_schema is None:
        raise InvalidRequestError(f"`{_SCHEMA_PARAM}` is required.", "response_format.json_schema")
    return wanted.json_schema.schema


def _needs_grammar(offer: Offer) -> bool:
    """A model that may call any of its tools, as often as it likes, is left to itself."""
    return bool(offer.tools) and (
        offer.required
        or not offer.parallel
        or len(offer.callable) < len(offer.tools)
        or any(tool["function"].get("strict") for tool in offer.tools)
    )


def _rules(answer: Schema | None, offer: Offer) -> dict[str, str]:
    """By the parameter that holds the schema."""
    schemas = {_tool_param(at): _arguments_schema(offer, at) for at in offer.callable.values()}
    if answer is not None:
        schemas[_SCHEMA_PARAM] = answer
    sizes = {param: len(msgspec.json.encode(schema)) for param, schema in schemas.items()}
    if (size := sum(sizes.values())) > MAX_SCHEMA_BYTES:
        raise InvalidRequestError(
            f"The schemas to enforce may have {MAX_SCHEMA_BYTES:,} bytes in all, "
            f"and these have {size:,}.",
            max(sizes, key=sizes.__getitem__),
            "schema_too_large",
        )
    # Agents bring other people's tools, and one `uniqueItems` among them must not stop every call.
    strict = {_SCHEMA_PARAM} | {
        _tool_param(at) for at, tool in enumerate(offer.tools) if tool["function"].get("strict")
    }
    return {param: json_rule(each, lenient=param not in strict) for param, each in schemas.items()}


def _tool_param(at: int) -> str:
    return f"tools[{at}].function.parameters"


def _arguments_schema(offer: Offer, at: int) -> Schema:
    function = offer.tools[at]["function"]
    if not (offer.required or function.get("strict")):
        return _ANY_OBJECT
    schema: Schema = _ANY_OBJECT | function.get("parameters", {})
    if schema["type"] != "object":
        raise _unenforceable(_tool_param(at), "arguments must have the type `object`.")
    said = schema.keys() - {"type", "title", "description", "$schema"}
    takes_none = not any(schema[key] for key in said)
    return {"additionalProperties": False} | schema if takes_none else schema


async def _check(rules: dict[str, str], scope: Hashable) -> None:
    params = {(scope, hashlib.sha256(rules[param].encode()).digest()): param for param in rules}
    if not (new := [param for key, param in params.items() if key not in _sound]):
        return
    loop = asyncio.get_running_loop()
    if fault := await loop.run_in_executor(_trials, first_fault, [rules[param] for param in new]):
        raise _unenforceable(new[fault.index], fault.cause)
    if len(_sound) > _REMEMBERED_RULES:
        _sound.clear()
    _sound.update(params)


def _unenforceable(param: str, cause: str) -> InvalidRequestError:
    message = f"The schema in `{param}` cannot be enforced: {cause}"
    return InvalidRequestError(message, param, "invalid_json_schema")


def _grammar(rules: dict[str, str], offer: Offer, form: CallFormat) -> str:
    answer = rules.get(_SCHEMA_PARAM)
    if not offer.callable:
        return lark.only(answer) if answer else lark.without_calls(form)
    arguments = {name: rules[_tool_param(at)] for name, at in offer.callable.items()}
    return lark.calls(
        form, arguments, parallel=offer.parallel, required=offer.required, answer=answer
    )
