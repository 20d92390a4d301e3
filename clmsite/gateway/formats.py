"""The grammar that a request's `response_format` and tools set for its reply, if they set one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from clm_engine.errors import InvalidRequestError
from clm_engine.grammar import lark
from clm_engine.grammar.json_schema import Schema, check_rule, json_rule
from clm_engine.text.prompt import PromptBuilder
from clm_engine.text.tool_format import CallFormat
from clmsite.gateway.schema import ChatRequest
from clmsite.gateway.tools import Offer

MAX_SCHEMA_CHARACTERS = 200_000
"""Over all the schemas that are enforced in one request."""

_ANY_OBJECT = {"type": "object"}
_SCHEMA_PARAM = "response_format.json_schema.schema"

_checker = ThreadPoolExecutor(max_workers=2, thread_name_prefix="schemas")


async def reply_grammar(chat: ChatRequest, prompts: PromptBuilder) -> str:
    answer, offer = _answer_schema(chat), chat.offer
    if answer is None and not _needs_grammar(offer):
        return ""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_checker, _grammar, answer, offer, prompts.call_format)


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


def _grammar(answer: Schema | None, offer: Offer, form: CallFormat) -> str:
    params = {name: f"tools[{at}].function.parameters" for name, at in offer.callable.items()}
    schemas = {param: _arguments_schema(offer, name, param) for name, param in params.items()} | (
        {} if answer is None else {_SCHEMA_PARAM: answer}
    )
    rules = _checked_rules(schemas)
    if not offer.callable:
        return lark.without_calls(form) if answer is None else lark.only(rules[_SCHEMA_PARAM])
    return lark.calls(
        form,
        {name: rules[param] for name, param in params.items()},
        parallel=offer.parallel,
        required=offer.required,
        answer=rules.get(_SCHEMA_PARAM),
    )


def _arguments_schema(offer: Offer, name: str, param: str) -> Schema:
    function = offer.tools[offer.callable[name]]["function"]
    if not (offer.required or function.get("strict")):
        return _ANY_OBJECT
    schema: Schema = _ANY_OBJECT | function.get("parameters", {})
    if schema["type"] != "object":
        message = f"The schema in `{param}` must have the type `object`."
        raise InvalidRequestError(message, param, "invalid_json_schema")
    takes_none = not any(
        schema.get(key) for key in schema.keys() - {"type", "title", "description"}
    )
    return schema | {"additionalProperties": False} if takes_none else schema


def _checked_rules(schemas: dict[str, Schema]) -> dict[str, str]:
    rules = {param: json_rule(schema) for param, schema in schemas.items()}
    distinct = {rule: param for param, rule in reversed(rules.items())}
    if (size := sum(map(len, distinct))) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequestError(
            f"The schemas to enforce may have {MAX_SCHEMA_CHARACTERS:,} characters in all, "
            f"and these have {size:,}.",
            distinct[max(distinct, key=len)],
            "schema_too_large",
        )
    for rule, param in distinct.items():
        check_rule(rule, param)
    return rules
