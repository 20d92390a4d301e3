"""Renders a model's chat template as Transformers does, but always to the same text."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from clm_engine.errors import InvalidRequestError, ModelError

Message = Mapping[str, Any]

# Today's date in a system prompt would empty the prefix cache every midnight. This is the date
# that Llama 3 templates print when they are given none.
FIXED_DATE = datetime(2024, 7, 26)

# Marks the text to train on, and renders as its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class JsonText(str):
    """JSON as somebody wrote it, which `tojson` leaves alone."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja judges an attribute by its name and its owner's type, and anew for each message."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables, raise_exception=_raise_exception, strftime_now=FIXED_DATE.strftime
        )
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
        )
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise ModelError(f"The model's chat template cannot be read: {error}") from error

    def render(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> str:
        """The conversation, followed by the opening of the assistant's turn."""
        # Llama 3 puts the tools into the first message after the system's, as if it were a user's.
        asks_first = any(message["role"] == "user" for message in messages[:2])
        try:
            return self._template.render(
                messages=messages,
                tools=tools or None,
                tools_in_user_message=asks_first,
                documents=None,
                add_generation_prompt=True,
            )
        except (TemplateError, TypeError) as error:
            raise InvalidRequestError(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from error


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    if isinstance(value, JsonText):
        return value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
