from collections import Counter

import numpy as np
import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError, call_command

from clm_engine.mining.logs import Conversation, Message
from clmsite.loadtest import probe, report, workload
from clmsite.loadtest.client import Sample
from clmsite.loadtest.models import LoadTest
from clmsite.loadtest.phases import Measurements
from clmsite.loadtest.results import summarise


def test_prefixes_follow_zipf_and_arrivals_poisson():
    plan = LoadTest(requests=4000, rate=20, prefixes=4, zipf=1, prefix_words=32)
    times, prompts = zip(
        *((at, next(turns)) for at, turns in workload.zipf_traffic(plan)), strict=True
    )
    gaps = np.diff(times)
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.1)
    counts = [count for _, count in Counter(p[0]["content"] for p in prompts).most_common()]
    assert counts == pytest.approx([1920, 960, 640, 480], rel=0.1)
    assert len({prompt[1]["content"] for prompt in prompts}) == 4000


def test_a_replay_sends_each_turn_with_its_recorded_history_up_to_the_count():
    roles = ["system", "user", "assistant", "tool", "assistant"]
    log = [Conversation(name, [Message(role, name) for role in roles]) for name in "abc"]
    sent = [list(turns) for _, turns in workload.replayed_traffic(LoadTest(requests=3), log)]
    assert [[len(messages) for messages in turns] for turns in sent] == [[2, 4], [2]]


def test_pauses_straddle_a_ttl_that_fits_the_time_limit():
    assert workload.pauses(LoadTest(), 100)[-3:] == [80, 120, 150]
    assert max(workload.pauses(LoadTest(), 7200)) == 20


def test_failures_are_counted_and_kept_out_of_percentiles():
    good = Sample(first_token_ms=5, prompt_tokens=10, cached_tokens=9)
    traffic = [(0, good), (1, Sample(error="429: <b>Full</b>"))]
    results = summarise(Measurements(traffic=traffic, traffic_seconds=2), ttl=None)
    assert (results["failed"], results["latency"]["uncached"]["requests"]) == (1, 0)
    assert results["latency"]["cached"]["first_token_ms"]["p99"] == 5
    assert "1 × 429: &lt;b&gt;Full" in report.as_html(LoadTest(pk=1, results=results))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--requests 100001", "--requests: .* 100000"),
        ("--rate nan", "--rate: Enter a number"),
        ("--pauses 400", "--pauses: .* time limit"),
        ("--tenant nobody", "no tenant nobody"),
        ("--replay /none.jsonl", "Cannot read"),
        ("--probe /none.txt", "Cannot read"),
        ("--report /none/report.html", "no folder"),
        ("--url 127.0.0.1:1 --api-key k", "must be like"),
    ],
)
def test_a_bad_plan_is_refused_before_any_server_starts(db, flags, problem):
    with pytest.raises(CommandError, match=problem):
        call_command("loadtest", *flags.split())


def test_only_one_test_runs_at_a_time(admin):
    first, second = (admin.post("/api/loadtests/", {}, "application/json") for _ in range(2))
    assert (first.status_code, second.status_code) == (201, 400)


def test_a_probe_takes_text_messages_or_a_request():
    messages = [{"role": "user", "content": "[a] {b}"}]
    for given in ("[a] {b}\n", '[{"role": "user", "content": "[a] {b}"}]'):
        assert probe.body_of(given) == {"messages": messages}
    with pytest.raises(ValidationError, match="starts like JSON"):
        probe.body_of('{\n "messages": [')
