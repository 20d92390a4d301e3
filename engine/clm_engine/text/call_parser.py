"""Splits a reply into its text and its tool calls, the same way however it arrives in pieces.

Only a call's own framing is dropped. What does not turn out to be a call of an offered tool stays
text, and arguments are passed on as the model wrote them, complete or not.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from clm_engine.text.tool_format import CLOSE_CALL, OPEN_CALL

_OPEN_THOUGHT, _CLOSE_THOUGHT = "<think>", "</think>"
_HEADER = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_FIRST_KEY = re.compile(r'\s*\{\s*"([^"]*)"')
_CALL_KEYS = {"type", "name", "arguments", "parameters"}
_STRUCTURE = re.compile(r'\\.?|["{}\[\]<]', re.DOTALL)


@dataclass(frozen=True)
class CallPart:
    index: int
    name: str | None
    """Set in a call's first part."""
    arguments: str


Part = str | CallPart


class CallParser:
    """Each state consumes what it can of the held text, and returns whether to go on."""

    def __init__(self, tagged: bool, names: Collection[str]) -> None:
        self.calls = 0
        self._tagged, self._names = tagged, names
        self._state: Callable[[], bool] = self._start
        self._parts: list[Part] = []
        self._held = ""
        self._opening = ""
        """What opened the supposed call, in case it is none."""
        self._final = False
        self._depth, self._in_string = 0, False

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and self._state != self._arguments

    def feed(self, text: str, final: bool = False) -> list[Part]:
        self._held += text
        self._final = final
        while self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def _start(self) -> bool:
        if not self._tagged:
            return self._enter(self._header)
        if self._may_become(self._held.lstrip(), _OPEN_THOUGHT):
            return False
        thinks = self._held.lstrip().startswith(_OPEN_THOUGHT)
        return self._enter(self._thought if thinks else self._text)

    def _thought(self) -> bool:
        """A call that the model only considers is not made."""
        if (at := self._held.find(_CLOSE_THOUGHT)) >= 0:
            self._say(self._take(at))
            return self._enter(self._text)
        self._say_all_but_start_of(_CLOSE_THOUGHT)
        return False

    def _text(self) -> bool:
        if not self._tagged:
            self._say(self._take(len(self._held)))
            return False
        if (at := self._held.find(OPEN_CALL)) < 0:
            self._say_all_but_start_of("\n" + OPEN_CALL, OPEN_CALL)
            return False
        # Templates put this line break back.
        start = at - 1 if self._held[:at].endswith("\n") else at
        self._say(self._take(start))
        self._opening = self._take(at - start + len(OPEN_CALL))
        return self._enter(self._header)

    def _header(self) -> bool:
        held = self._held
        if (header := _HEADER.match(held)) and header[1] in self._names:
            self._take(header.end())
            self._begin_call(header[1], "")
            self._depth, self._in_string = 0, False
            return self._enter(self._arguments)
        first_key = _FIRST_KEY.match(held)
        openers = ("", "{", "[") if self._tagged else ("", "{")
        if held.lstrip()[:1] not in openers or (first_key and first_key[1] not in _CALL_KEYS):
            return self._no_call()
        end = held.find(CLOSE_CALL) if self._tagged else -1
        if end < 0 and not self._final:
            return False
        if not (calls := self._unusual_calls(held if end < 0 else held[:end])):
            return self._no_call()
        self._take(len(held) if end < 0 else end + len(CLOSE_CALL))
        for name, arguments in calls:
            self._begin_call(name, arguments)
        return self._enter(self._between)

    def _unusual_calls(self, text: str) -> list[tuple[str, str]]:
        """Calls that cannot be streamed: in a list, with the name last, or with no arguments."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return []
        calls = []
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or not call.keys() <= _CALL_KEYS:
                return []
            if not isinstance(name := call.get("name"), str) or name not in self._names:
                return []
            arguments = call.get("arguments") or call.get("parameters") or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            # An escaped half of a surrogate pair goes back to being an escape.
            calls.append((name, arguments.encode(errors="backslashreplace").decode()))
        return calls

    def _arguments(self) -> bool:
        end, complete = self._scan_arguments()
        if text := self._take(end):
            self._parts.append(CallPart(self.calls - 1, None, text))
        return complete and self._enter(self._tail)

    def _scan_arguments(self) -> tuple[int, bool]:
        """How much of the held text is surely arguments, and whether they end there."""
        for mark in _STRUCTURE.finditer(self._held):
            if mark[0] == "\\" and not self._final:
                return mark.start(), False
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                continue
            elif mark[0] in "{[":
                self._depth += 1
            elif mark[0] in "}]":
                self._depth -= 1
                if not self._depth:
                    return mark.end(), True
            elif self._tagged:
                rest = self._held[mark.start() :]
                if rest.startswith(CLOSE_CALL) or self._may_become(rest, CLOSE_CALL):
                    return mark.start(), rest.startswith(CLOSE_CALL)
        return len(self._held), False

    def _tail(self) -> bool:
        if self._held.strip() == "" and not self._final:
            return False
        rest = self._held.lstrip().removeprefix("}")
        if self._tagged:
            closing = rest.lstrip()
            if self._may_become(closing, CLOSE_CALL):
                return False
            if CLOSE_CALL.startswith(closing[: len(CLOSE_CALL)]):
                rest = closing[len(CLOSE_CALL) :]
        self._held = rest
        return self._enter(self._between)

    def _between(self) -> bool:
        rest = self._held.lstrip() if self._tagged else self._held.lstrip("; \t\r\n")
        opener = OPEN_CALL if self._tagged else "{"
        if not rest or self._may_become(rest, opener):
            return False
        if not rest.startswith(opener):
            return self._enter(self._text)
        self._opening = self._take(len(self._held) - len(rest) + self._tagged * len(opener))
        return self._enter(self._header)

    def _begin_call(self, name: str, arguments: str) -> None:
        self._parts.append(CallPart(self.calls, name, arguments))
        self.calls += 1

    def _no_call(self) -> bool:
        self._say(self._opening)
        return self._enter(self._text)

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _may_become(self, text: str, marker: str) -> bool:
        return not self._final and len(text) < len(marker) and marker.startswith(text)

    def _say_all_but_start_of(self, *markers: str) -> None:
        held = self._held
        end = max(len(held) - max(map(len, markers)), 0)
        while end < len(held) and not any(self._may_become(held[end:], each) for each in markers):
            end += 1
        self._say(self._take(end))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _say(self, text: str) -> None:
        if text:
            self._parts.append(text)
