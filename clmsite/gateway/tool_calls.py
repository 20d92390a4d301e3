"""A choice's text as OpenAI's `content` and `tool_calls`, in deltas or whole."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from clm_engine.text.call_parser import CallParser, CallPart

Json = dict[str, Any]


@dataclass(frozen=True)
class CallSyntax:
    """What counts as a call in the replies to one request."""

    tagged: bool
    names: Collection[str]


class CallReader:
    """Reads one choice. Its calls get the same ids each time that it is read."""

    def __init__(self, syntax: CallSyntax, request_id: str, index: int) -> None:
        self._parser = CallParser(syntax.tagged, syntax.names)
        self._choice = f"{request_id}/{index}"
        self._empty = True

    def deltas(self, text: str, final: bool) -> list[Json]:
        parts = self._parser.feed(text, final)
        if final and self._empty and not parts:
            parts = [""]
        self._empty &= not parts
        return [
            {"content": part} if isinstance(part, str) else {"tool_calls": [self._call(part)]}
            for part in parts
        ]

    def whole(self, text: str) -> Json:
        texts: list[str] = []
        calls: list[Json] = []
        for delta in self.deltas(text, final=True):
            if "content" in delta:
                texts.append(delta["content"])
            elif "id" in (call := delta["tool_calls"][0]):
                calls.append({key: value for key, value in call.items() if key != "index"})
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        fields: Json = {"content": "".join(texts) if texts else None}
        return fields | {"tool_calls": calls} if calls else fields

    def finish_reason(self, reason: str | None) -> str | None:
        """`tool_calls` tells a client to run them, so a reply that was cut off never has it."""
        return "tool_calls" if reason == "stop" and self._parser.has_whole_calls else reason

    def _call(self, part: CallPart) -> Json:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        digest = hashlib.blake2b(f"{self._choice}/{part.index}".encode(), digest_size=12)
        return {
            "index": part.index,
            "id": f"call_{digest.hexdigest()}",
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }
