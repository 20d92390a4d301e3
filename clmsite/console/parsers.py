from collections.abc import Mapping
from typing import IO, Any

import msgspec
from rest_framework import exceptions, parsers

from clm_engine.errors import InvalidRequestError
from clmsite.gateway import json_body


class JsonParser(parsers.JSONParser):
    """Reads JSON as /v1 does. The framework's own fails on deep nesting and lone surrogates."""

    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return json_body.decode(stream.read(), msgspec.json.Decoder())
        except InvalidRequestError as error:
            raise exceptions.ParseError(str(error)) from None
