import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chats import SYSTEM, assistant, small_talk, user
from tests.serving import eventually


@pytest.fixture
def name():
    return f"auth0|{uuid.uuid4().hex}"


def said(response):
    return assistant(response.json()["choices"][0]["message"]["content"])


def stored(http, name):
    return http.get(f"/v1/sessions/{name}").json()["messages"]


def test_a_session_is_answered_as_its_whole_history_is(send, http, name):
    first = send([SYSTEM, user("I am Ana.\0")], session=name)
    second = send([SYSTEM, user("Who am I?")], session=name)
    whole = [SYSTEM, user("I am Ana.\0"), said(first), user("Who am I?")]
    assert second.json()["clm"]["session"] == {"earlier_turns": 1}
    assert second.json()["usage"]["prompt_tokens"] == send(whole).json()["usage"]["prompt_tokens"]
    assert stored(http, name) == [*whole, said(second)]


def test_a_streamed_turn_is_kept_before_its_stream_ends(send, http, name):
    events = send("Name a fruit.", fields={"stream": True}, session=name).text.split("data: ")
    chunks = [json.loads(event.split("\n")[0]) for event in events[1:-1]]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"]
    assert chunks[-1]["clm"]["session"] == {"earlier_turns": 0}
    assert stored(http, name)[-1] == assistant(text)


def test_a_session_keeps_the_calls_of_a_reply(send, http, name):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "clock", "parameters": parameters}}]
    forced = {"type": "function", "function": {"name": "clock"}}
    fields = {"tools": tools, "tool_choice": forced, "max_tokens": 50}
    reply = send("What time is it?", fields=fields, session=name).json()
    [call] = reply["choices"][0]["message"]["tool_calls"]
    result = {"role": "tool", "content": "Noon.", "tool_call_id": call["id"]}
    assert send([result], fields={"tools": tools}, session=name).is_success
    assert [stored(http, name)[1]["tool_calls"], stored(http, name)[2]] == [[call], result]


def test_simultaneous_turns_follow_one_another(send, http, name):
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda text: send(text, session=name), ["A", "B", "C"]))
    assert sorted(reply.json()["clm"]["session"]["earlier_turns"] for reply in replies) == [0, 1, 2]
    assert [message["role"] for message in stored(http, name)] == ["user", "assistant"] * 3


def test_refused_and_abandoned_turns_are_not_kept(small, send, http, name):
    send("Hello.", session=name)
    assert send(" word" * 400, session=name).status_code == 400
    assert send(small_talk(200), session=name).json()["error"]["code"] == "session_full"
    body = {"messages": [user("Count.")], "stream": True, "ignore_eos": True}
    with small.open_chat(**body, clm={"session": name}) as connection:
        connection.recv(1)
    assert send("Again.", session=name).json()["clm"]["session"] == {"earlier_turns": 1}


def test_a_turn_does_not_bring_back_a_session_deleted_meanwhile(small, send, http, name):
    send("Hello.", session=name)
    body = {"messages": [user("Count.")], "stream": True, "ignore_eos": True, "max_tokens": 60}
    with http.stream("POST", "/v1/chat/completions", json=body | {"clm": {"session": name}}) as got:
        with small.worker_paused():
            assert http.delete(f"/v1/sessions/{name}").json()["deleted"]
        assert b"session_conflict" in got.read()
    assert http.get(f"/v1/sessions/{name}").status_code == 404


def test_a_session_outlives_the_process_that_took_it(small, send, name):
    send("Hello.", session=name)
    read = "from clmsite.history.selectors import stored_session as s; print(s(1, %r).messages)"
    assert json.loads(small.python(read % name))[0] == user("Hello.")


def test_a_session_belongs_to_its_tenant_and_goes_with_its_text(small, send, console, new_tenant):
    slug, key = new_tenant()
    send("Hello.", key=key, session="mine")
    with small.http(key) as owner, small.http() as other:
        assert other.get("/v1/sessions/mine").status_code == 404
        assert other.delete("/v1/sessions/mine").status_code == 404
        assert len(stored(owner, "mine")) == 2
        console.patch(f"/api/tenants/{slug}/", json={"store_text": False})
        eventually(lambda: owner.get("/v1/sessions/mine").status_code == 404)
    assert send("Hello.", key=key, session="mine").json()["error"]["code"] == "text_storage_off"


@pytest.mark.parametrize(("session", "n"), [("a/b", 1), ("..", 1), ("x" * 129, 1), ("fine", 2)])
def test_a_session_that_cannot_work_is_refused(send, session, n):
    assert send("Hello.", fields={"n": n}, session=session).status_code == 400
