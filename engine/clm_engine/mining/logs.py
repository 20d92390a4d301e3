"""Reads conversations from JSON Lines."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

MAX_LOG_CHARS = 1 << 30
MAX_LINE_CHARS = 1 << 24
MAX_MESSAGES = 5_000_000

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "function": "tool",
}
_KEYS = ("sessionid", "user", "bot", "messages", "role", "content", "toolcalls")
_SEPARATORS = str.maketrans("", "", "_- ")


class LogError(ValueError):
    """The log cannot be used. The message is meant for the user."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason if line is None else f"Line {line}: {reason}")
        self.line = line


class Message(NamedTuple):
    role: str
    content: str
    """An assistant's tool calls are part of it, as a model writes them."""


@dataclass
class Conversation:
    id: str
    messages: list[Message] = field(default_factory=list)

    @property
    def replies(self) -> list[str]:
        return [message.content for message in self.messages if message.role == "assistant"]


def read_log(source: Path | str | IO[bytes]) -> list[Conversation]:
    """Read a path or an open binary file. Raises LogError, naming the first bad line."""
    with ExitStack() as stack:
        try:
            if isinstance(source, Path | str):
                source = stack.enter_context(Path(source).open("rb"))
            text = io.TextIOWrapper(source, encoding="utf-8", errors="surrogateescape")
            stack.callback(text.detach)
            conversations = _assemble(_records(text))
        except OSError as error:
            raise LogError(f"Cannot read {source}: {error.strerror}.") from error
    if not conversations:
        raise LogError("The log has no replies.")
    return conversations


def from_records(records: Iterable[Mapping[str, Any]]) -> list[Conversation]:
    """The same for objects that are already parsed, such as rows of the request log."""
    return _assemble(enumerate(records, 1))


def _records(text: IO[str]) -> Iterator[tuple[int, Any]]:
    size = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        size += len(line)
        if len(line) > MAX_LINE_CHARS:
            raise LogError(f"a line has at most {MAX_LINE_CHARS:,} characters.", number)
        if size > MAX_LOG_CHARS:
            raise LogError(f"a log has at most {MAX_LOG_CHARS:,} characters.", number)
        if line := line.lstrip("\ufeff").rstrip():
            yield number, _parse(line, number)


def _parse(line: str, number: int) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError:
        raise LogError("the text is not UTF-8. Save the file as UTF-8.", number) from None
    except json.JSONDecodeError as error:
        raise LogError(
            f"not JSON ({error.msg}: column {error.colno}). Each line must hold one whole object.",
            number,
        ) from None
    except (RecursionError, ValueError):
        raise LogError("the JSON is nested too deeply or has a huge number.", number) from None


def _assemble(records: Iterable[tuple[int, Any]]) -> list[Conversation]:
    conversations = _Conversations()
    for number, record in records:
        try:
            conversations.add(_fields(record, "a line"), f"line {number}")
        except LogError as error:
            raise LogError(str(error), number) from None
    return [conversation for conversation in conversations.all if conversation.replies]


class _Conversations:
    """A request log repeats the history in each request. What is repeated is kept once."""

    def __init__(self) -> None:
        self.all: list[Conversation] = []
        self._by_session: dict[str, Conversation] = {}
        self._by_history: dict[tuple[str, int], list[Conversation]] = {}
        self._messages = 0

    def add(self, fields: dict[str, Any], fallback_id: str) -> None:
        session = _session_id(fields.get("sessionid"))
        if fields.get("messages") is None:
            self._extend(self._of_session(session, fallback_id), _exchange(fields))
            return
        messages = _messages(fields["messages"])
        history, known, conversation = 0, 0, None
        histories = [history := hash((history, message)) for message in messages]
        for count in range(len(messages) - 1, 0, -1):
            if earlier := self._by_history.get((session, histories[count - 1])):
                known, conversation = count, earlier.pop()
                break
        if conversation is None:
            conversation = self._of_session(session, fallback_id)
        self._extend(conversation, messages[known:])
        self._by_history.setdefault((session, history), []).append(conversation)

    def _of_session(self, session: str, fallback_id: str) -> Conversation:
        if session in self._by_session:
            return self._by_session[session]
        self.all.append(Conversation(session or fallback_id))
        if session:
            self._by_session[session] = self.all[-1]
        return self.all[-1]

    def _extend(self, conversation: Conversation, messages: list[Message]) -> None:
        self._messages += len(messages) or 1  # A record without any takes memory too.
        if self._messages > MAX_MESSAGES:
            raise LogError(f"a log has at most {MAX_MESSAGES:,} messages.")
        conversation.messages += messages


def _fields(value: Any, what: str) -> dict[str, Any]:
    """The keys that matter, whatever their case and word separators."""
    if not isinstance(value, Mapping):
        raise LogError(f"{what} must be a JSON object.")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = key.lower().translate(_SEPARATORS)
        if name in _KEYS and fields.setdefault(name, item) is not item and fields[name] != item:
            raise LogError(f'"{key}" is given twice, with different values.')
    return fields


def _session_id(value: Any) -> str:
    if isinstance(value, dict | list):
        raise LogError('"session_id" must be text or a number.')
    return "" if value is None else _text(str(value), "session_id").strip()


def _exchange(fields: dict[str, Any]) -> list[Message]:
    if "bot" not in fields:
        raise LogError('expected "session_id", "user" and "bot", or "messages".')
    turns = (("user", "user"), ("assistant", "bot"))
    return [
        Message(role, text) for role, key in turns if (text := _text(fields.get(key), f'"{key}"'))
    ]


def _messages(items: Any) -> list[Message]:
    if not isinstance(items, list):
        raise LogError('"messages" must be a list.')
    messages = []
    for number, item in enumerate(items, 1):
        what = f"message {number}"
        fields = _fields(item, what)
        role = _ROLES.get(str(fields.get("role")).strip().lower())
        if role is None:
            raise LogError(f'{what} needs a "role": one of {", ".join(_ROLES)}.')
        parts = [_text(fields.get("content"), f"the content of {what}")]
        parts += _tool_calls(fields.get("toolcalls") or [], what)
        if content := "\n".join(filter(None, parts)):
            messages.append(Message(role, content))
    return messages


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        texts = (item for part in value for key, item in part.items() if key.lower() == "text")
        value = "\n".join(text for text in texts if isinstance(text, str))
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise LogError(f"{what} must be text.")
    # A logger that cuts text at a length can leave half of an emoji, which no tokenizer accepts.
    # PostgreSQL cannot store a NUL.
    return value.replace("\0", "").encode(errors="replace").decode()


def _tool_calls(calls: Any, what: str) -> Iterator[str]:
    try:
        for call in calls:
            function = _lowered(_lowered(call)["function"])
            name, arguments = function["name"], function.get("arguments") or "{}"
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            body = f'{{"name": "{name}", "arguments": {arguments}}}'
            yield _text(f"<tool_call>\n{body}\n</tool_call>", what)
    except (AttributeError, KeyError, TypeError):
        raise LogError(f'each tool call of {what} needs a "function" with a "name".') from None


def _lowered(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): item for key, item in value.items()}
