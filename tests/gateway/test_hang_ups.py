import uuid

import pytest

from tests.serving import eventually, metric

pytestmark = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def operator(server):
    with server.http(server.metrics_token) as http:
        eventually(lambda: metric(http, "clm_active_requests") == 0)
        yield http


def endless(stream, filler=""):
    marker = uuid.uuid4().hex
    messages = [{"role": "user", "content": marker + filler}]
    return marker, {"messages": messages, "stream": stream, "ignore_eos": True}


def cancelled_record(server, operator, marker):
    [record] = eventually(lambda: server.records("messages LIKE ?", f"%{marker}%"))
    assert (record["status"], record["finish_reason"]) == ("cancelled", "cancelled")
    assert metric(operator, "clm_active_requests") == 0
    eventually(lambda: metric(operator, "clm_worker_used_tokens") == 0)
    return record


def test_a_hang_up_in_the_queue_generates_nothing(server, operator, stream):
    marker, body = endless(stream, " word" * 600)
    with server.worker_paused():
        with server.open_chat(**body):
            eventually(lambda: metric(operator, "clm_active_requests") == 1)
        operator.get("/health")
    [record] = eventually(lambda: server.records("messages LIKE ?", f"%{marker}%"))
    assert (record["status"], record["completion_tokens"]) == ("cancelled", 0)


def test_a_hang_up_in_prefill_stops_it_and_keeps_what_was_computed(server, operator, stream):
    marker, body = endless(stream, " word" * 7000)
    body["cache_salt"] = marker
    with server.open_chat(**body):
        eventually(lambda: metric(operator, "clm_worker_used_tokens"))
    assert cancelled_record(server, operator, marker)["completion_tokens"] == 0

    body |= {"messages": [{"role": "user", "content": marker}], "max_tokens": 1, "stream": False}
    with server.http() as http:
        usage = http.post("/v1/chat/completions", json=body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 30


def test_a_hang_up_in_decode_stops_it(server, operator, stream):
    marker, body = endless(stream)
    with server.open_chat(**body):
        # The request takes more of the pool only as its reply grows.
        prompt_slots = eventually(lambda: metric(operator, "clm_worker_used_tokens"))
        eventually(lambda: metric(operator, "clm_worker_used_tokens") > prompt_slots)
    assert cancelled_record(server, operator, marker)["completion_tokens"] > 0
