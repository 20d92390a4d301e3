"""From a JSON schema to a rule of a grammar, or to the reason why it cannot be one."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any

from clm_engine.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Schema = dict[str, Any]

# The spacing of chat templates, so that a reply renders to its own tokens when it is sent back.
# It also keeps a model from writing white space for ever.
_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ALTERNATIVES = {"$ref", "anyOf", "oneOf"}


def json_rule(schema: Schema) -> str:
    closed = schema if _merges_objects(schema) else _closed(schema)
    return "%json " + json.dumps({**closed, "x-guidance": _SPELLING}, ensure_ascii=False)


def check_rule(rule: str, param: str) -> None:
    """Takes up to a second for a large schema, mostly without the GIL. Nothing is fetched."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_byte_tokenizer(), f"start: {rule}", log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequestError(
            f"The schema in `{param}` cannot be enforced: {_cause(matcher.get_error())}",
            param,
            "invalid_json_schema",
        )


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _cause(error: str) -> str:
    """Without the excerpt of the grammar, and without advice that a client cannot follow."""
    if "does not fetch resources" in error:
        return "a `$ref` points outside it, and nothing is fetched. Put the definition in `$defs`."
    if "oneOf constraints" in error:
        return "the alternatives of a `oneOf` may overlap. Use `anyOf`."
    cause = error.partition("\n   1 | ")[0].split("failed to compile JSON schema: ")[-1]
    return " ".join(cause.split())[:400].rstrip(".") + "."


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless its schema speaks of them.

    Whatever matches the result matches the schema, and a small model cannot invent keys.
    """
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("anyOf", "prefixItems") and isinstance(value, list):
            closed[key] = [_closed(each) for each in value]
        elif key in ("items", "additionalProperties"):
            closed[key] = _closed(value)
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        listed
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and not schema.keys() & {"patternProperties", "minProperties"}
    ):
        closed.setdefault("additionalProperties", False)
    return closed


def _merges_objects(value: Any) -> bool:
    """Whether an object's properties may be listed in more than one place."""
    if isinstance(value, list):
        return any(map(_merges_objects, value))
    if not isinstance(value, dict):
        return False
    sources = len(value.keys() & _ALTERNATIVES) + bool(value.keys() & {"properties", "required"})
    parts = value.get("allOf")
    sources += len(parts) if isinstance(parts, list) else 0
    return sources > 1 or any(map(_merges_objects, value.values()))
