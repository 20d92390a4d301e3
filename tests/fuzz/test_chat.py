"""Chat requests that are nearly sound, and so get further than those that Schemathesis makes."""

from tests.chats import SYSTEM, assistant, tool_step, user
from tests.fuzz.mutation import altered

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": CITY}}
PARTS = [{"type": "text", "text": "Hello."}]
FEATURES = [
    {"messages": [SYSTEM, user(PARTS), assistant("Hi.") | {"name": "Bo"}, user("Go on.")]},
    {"messages": [user("Look."), *tool_step(1, "Found.")]},
    {"temperature": 1.5, "top_p": 0.5, "top_k": 5, "seed": 1, "n": 2},
    {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2},
    {"logit_bias": {"7": 100}, "logprobs": True, "top_logprobs": 2},
    {"stop": ["a", "."], "ignore_eos": True, "prediction": {"type": "content", "content": PARTS}},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}},
    {"user": "ana", "cache_salt": "salt", "prompt_cache_key": "key"},
    {"clm": {"session": "fuzz", "history": "window", "suffix": "splice", "priority": "batch"}},
]


def test_a_chat_request_is_answered_or_refused(rounds, server):
    with server.http() as http:
        for chance in rounds(25):
            first, second = chance.sample(FEATURES, 2)
            changed = altered(chance, first)
            body = {"messages": [user("Hello.")], "max_tokens": 2, "cache_salt": "fuzz", **second}
            response = http.post(
                "/v1/chat/completions",
                json=body | changed if isinstance(changed, dict) else changed,
            )
            assert response.status_code in (200, 400), (body, changed)
            assert 'data: {"error"' not in response.text, (body, changed)
            http.delete("/v1/sessions/fuzz")
