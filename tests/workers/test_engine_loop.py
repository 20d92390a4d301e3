import pytest

from clm_engine.protocol import Finish, Output, Request
from clmsite.workers import wire
from clmsite.workers.engine_loop import Outbox


@pytest.mark.parametrize(("streamed", "sent"), [(True, [1, 1, 1, 1, 1]), (False, [1, 1, 0, 0, 3])])
def test_only_the_middle_of_a_plain_reply_is_held_back(streamed, sent):
    outbox = Outbox()
    outbox.expect(wire.Submit(Request(id="a", prompt=[1]), streamed))
    outputs = [
        Output(request_id="a", cached_tokens=0),
        *(Output(request_id="a", token_ids=[token]) for token in range(3)),
        Output(request_id="a", finish=Finish(reason="cancelled")),
    ]
    messages = []
    for output in outputs:
        outbox.add([output])
        messages.append(outbox.take(everything=False))
    assert [len(message) for message in messages] == sent
    assert [output for message in messages for output in message] == outputs
