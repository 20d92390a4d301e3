"""How a model writes tool calls, and how messages that hold them are put to its template."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from clm_engine.errors import InvalidRequestError
from clm_engine.text.chat_template import ChatTemplate, Message

Tool = Mapping[str, Any]
"""As OpenAI's API has it: `{"type": "function", "function": {"name": ...}}`."""

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_RESULT, CLOSE_RESULT = "<tool_response>", "</tool_response>"
MARKERS = (OPEN_CALL, CLOSE_CALL, OPEN_RESULT, CLOSE_RESULT)

_INSTRUCTIONS = f"""You can call these tools, one described on each line:
<tools>
{{tools}}
</tools>

To call a tool, write its name and its arguments like this, then end your turn:
{OPEN_CALL}
{{{{"name": "the tool's name", "arguments": {{{{"an argument": "its value"}}}}}}}}
{CLOSE_CALL}
The result comes back between {OPEN_RESULT} and {CLOSE_RESULT}. If you need no tool, just answer."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    tagged: bool = True
    """Calls stand between tags, as Qwen's do. If not, a call is the whole reply, as Llama 3's."""
    native: bool = True
    """Whether the model's template renders tools, calls and results itself."""
    lead_token: int | None = None
    """A special token that the model may put before a call, and that the template leaves out."""

    def before_arguments(self, name: str) -> str:
        """A call's text from the end of its opening tag."""
        if self.tagged:
            return f'\n{{"name": "{name}", "arguments": '
        return f'{{"name": "{name}", "parameters": '

    @property
    def after_arguments(self) -> str:
        return f"}}\n{CLOSE_CALL}" if self.tagged else "}"

    def write(self, name: str, arguments: object) -> str:
        text = arguments if isinstance(arguments, str) else _json(arguments)
        opening = OPEN_CALL if self.tagged else ""
        return opening + self.before_arguments(name) + text + self.after_arguments

    def adapt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Sequence[Message]:
        """Messages of which the template loses nothing."""
        if not self.native:
            return _with_instructions(list(self._as_text(messages)), tools)
        if self.tagged:
            return messages
        return [part for message in messages for part in _one_thing_each(message)]

    def _as_text(self, messages: Sequence[Message]) -> Iterator[Message]:
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = (f"{OPEN_RESULT}\n{result['content']}\n{CLOSE_RESULT}" for result in run)
                yield {"role": "user", "content": "\n".join(results)}
                continue
            for message in run:
                if not message.get("tool_calls"):
                    yield message
                    continue
                functions = [call["function"] for call in message["tool_calls"]]
                calls = [self.write(each["name"], each["arguments"]) for each in functions]
                content = "\n".join(filter(None, [message["content"], *calls]))
                yield {"role": message["role"], "content": content}


def find_call_format(template: ChatTemplate, lead_token: int | None) -> CallFormat:
    """Has the template render a call, since its source can spell one in many ways."""
    name, arguments, description, result = "probe", {"key": 1}, "Described here.", "Returned here."
    parameters = {"type": "object", "properties": {"key": {"type": "integer", "description": ""}}}
    function = {"name": name, "description": description, "parameters": parameters}
    call = {"id": "123456789", "function": {"name": name, "arguments": arguments}}
    messages: list[Message] = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "", "tool_calls": [{**call, "type": "function"}]},
        {"role": "tool", "content": result, "tool_call_id": call["id"]},
    ]
    try:
        text = template.render(messages, [{"type": "function", "function": function}])
    except InvalidRequestError:
        text = ""
    for known in (CallFormat(), CallFormat(tagged=False, lead_token=lead_token)):
        if all(part in text for part in (description, known.write(name, arguments), result)):
            return known
    return CallFormat(native=False)


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _with_instructions(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    if not tools:
        return messages
    text = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _one_thing_each(message: Message) -> Iterator[Message]:
    """Llama 3's template refuses a second call in a message, and drops the text beside a call."""
    if message["content"] or not message.get("tool_calls"):
        yield {key: value for key, value in message.items() if key != "tool_calls"}
    for call in message.get("tool_calls") or ():
        yield {"role": message["role"], "content": "", "tool_calls": [call]}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
