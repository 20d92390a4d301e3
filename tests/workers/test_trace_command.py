import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command


@pytest.fixture
def replay(tmp_path):
    trace = tmp_path / "trace.jsonl"
    rows = [{"timestamp": at * 1000, "hash_ids": [at % 2] * 4} for at in range(10)]
    trace.write_text("\n".join(map(json.dumps, rows)))

    def replay(*arguments):
        output = StringIO()
        call_command("trace", "replay", str(trace), *arguments, stdout=output)
        return output.getvalue()

    return replay


def test_json_gives_the_hit_rate_of_the_first_capacity(replay):
    result = json.loads(replay("--blocks", "8", "4", "--json"))
    assert (result["hit_rate"], result["plot"]) == (0.8, None)
    assert [(point["blocks"], point["hit_rate"]) for point in result["curve"]] == [(4, 0), (8, 0.8)]
    assert json.loads(replay("--blocks", "8", "--ttl", "1", "--json"))["hit_rate"] == 0


def test_the_chart_spans_the_capacity_and_needs_no_network(replay, tmp_path):
    chart = tmp_path / "chart.html"
    assert "80.0%" in replay("--blocks", "8", "--plot", str(chart))
    html = chart.read_text("utf-8")
    assert html.count('"x":[2,4,8,16,32]') == 3
    assert "<script src" not in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["0"], "above 0"), (["8", "--plot", "trace.jsonl"], "must end in .html")],
)
def test_bad_options_are_named(replay, arguments, message):
    with pytest.raises(CommandError, match=message):
        replay("--blocks", *arguments)
