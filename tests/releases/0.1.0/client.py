"""A client of CLM 0.1.0, which uses public names only. Every later version must pass it unchanged.

With CLM_ENCODER=none, restore data.zip and run `clm serve` with `SERVE`. Then: python client.py URL
"""

import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import httpx
import openai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = [
    *("--model", MODEL, "--host", "127.0.0.1", "--port", "0", "--dtype", "float32"),
    *("--window", "384", "--pool-tokens", "4096"),
]
FACTS = json.loads((Path(__file__).parent / "facts.json").read_text())
REPORT = {
    *("worker", "forward_passes", "miss_reason", "submitted_tokens", "dropped_messages"),
    *("layers", "timings_ms", "arm"),
}
PAGES = (
    "/ /alerts/ /alerts/1/ /costs/ /misses/ /contexts/ /patterns/default/ /patterns/default/sea/ "
    "/templates/default/shop/ /experiments/1/ /loadtests/1/ /erasures/ /heads/default/truncator/1/"
)
LISTS = (
    "tenants keys requests contexts workers alerts alert-rules channels deliveries experiments "
    "loadtests jobs runs objectives erasures tenants/default/patterns tenants/default/templates "
    "tenants/default/whitelist/versions tenants/default/equivalence-sets"
)


def routes(url):
    def checked(answer):
        assert not answer.is_error, (answer.url, answer.read())

    options = {"base_url": url, "timeout": 120, "trust_env": False}
    bearer = {"Authorization": f"Bearer {FACTS['key']}"}
    with (
        httpx.Client(**options, event_hooks={"response": [checked]}, headers=bearer) as http,
        httpx.Client(
            **options, event_hooks={"response": [checked]}, follow_redirects=True
        ) as console,
        openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=FACTS["key"],
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):
        console.headers["X-CSRFToken"] = console.get("/login/").cookies["clm_csrf"]
        console.post("/login/", data={"username": "admin", "password": FACTS["password"]})
        console.headers["X-CSRFToken"] = console.cookies["clm_csrf"]
        _console(console)
        _chat(client, http, console)
        assert http.get("/health").json() == {"status": "ok"}
        assert "clm_active_requests" in http.get("/metrics").text


def _console(console):
    for page in PAGES.split():
        assert console.get(page).url.path != "/login/", page
    for name in LISTS.split():
        listed = console.get(f"/api/{name}/").json()
        assert listed if isinstance(listed, list) else listed["results"], name
    assert console.get("/api/costs/prices/").json()["currency"] == "CNY"
    [control, *_] = console.get("/api/experiments/1/results/").json()["arms"]
    assert "completion" in control["metrics"]
    whom = {"tenant": "default", "kind": "user", "identifier": "ann"}
    counts = console.post("/api/erasures/preview/", json=whom).json()["counts"]
    assert (counts["requests"], counts["sessions"]) == (1, 1)


def _chat(client, http, console):
    def ask(text, via=client, max_tokens=1, clm=None, **options):
        messages = [{"role": "user", "content": text}]
        return via.chat.completions.create(
            model=MODEL,
            messages=messages,
            temperature=0,
            max_tokens=max_tokens,
            extra_body={"clm": clm},
            **options,
        )

    def logged(reply):
        # Feedback returns once the reply's record is written.
        http.post("/v1/feedback", json={"id": reply.id, "completed": True})
        return console.get(f"/api/requests/{reply.id}/").json()

    assert [model.id for model in client.models.list()] == [MODEL]
    sea = "Write two sentences about the sea."
    reply = ask(sea, max_tokens=8, clm={"suffix": "verify", "priority": "interactive"})
    assert reply.clm.keys() >= REPORT
    assert "sea" in logged(reply)["reuse"]["patterns"]
    plain = {"suffix": "off", "history": "full", "prefix_cache": True, "similar_replies": False}
    *chunks, last = ask(
        sea, max_tokens=8, clm=plain, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == reply.choices[0].message.content
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1

    assert [each["name"] for each in http.get("/v1/contexts").json()["data"]] == [
        "manual.md",
        "Terms",
    ]
    with_terms = ask("Can I return it?", clm={"context": FACTS["context"]})
    assert with_terms.usage.prompt_tokens_details.cached_tokens >= 64
    filled = ask("Where?", clm={"template": "shop", "variables": {"city": "Peking"}})
    assert logged(filled)["messages"][0]["content"] == "Be brief.\nThe shop is in 北京."
    assert ask("Who am I?", clm={"session": "of-ann"}).clm["session"] == {"earlier_turns": 1}
    assert http.get("/v1/sessions/of-ann").json()["messages"][0]["content"] == "我叫小安。"

    turns = [{"role": role, "content": sea} for role in ("user", "assistant") * 20]
    long = client.chat.completions.create(model=MODEL, messages=turns[:-1], max_tokens=1)
    assert (long.clm["dropped_messages"] > 0, long.clm["history"]["truncator"]) == (True, 1)

    trial = client.with_options(api_key=FACTS["experiment"]["key"])
    for user, arm in FACTS["experiment"]["arms"].items():
        assert ask("Hello.", via=trial, user=user).clm["arm"] == arm


def clm(*arguments):
    """What the program prints. It runs in this process, to spare each command its start."""
    [program] = entry_points(group="console_scripts", name="clm")
    sys.argv = ["clm", *map(str, arguments)]
    with redirect_stdout(io.StringIO()) as printed:
        try:
            program.load()()
        except SystemExit as end:
            if end.code:
                raise
    return printed.getvalue()


def commands():
    def report(*arguments):
        return json.loads(clm(*arguments, "--json"))

    with tempfile.TemporaryDirectory() as folder:

        def lines(name, rows):
            Path(folder, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
            return Path(folder, name)

        said = "Thank you for waiting, your bicycle is ready to be collected from the shop."
        log = lines("log", ({"session_id": n, "user": f"Order {n}?", "bot": said} for n in "abcde"))
        report("patterns", "mine", log, "--approve-top", 1, "--model", MODEL)
        replayed = report("patterns", "evaluate", log, "--model", MODEL)
        assert min(replayed["tokens_per_pass"], replayed["mean_draft_tokens"]) > 1
        report("patterns", "export", exported := Path(folder, "patterns.yaml"))
        assert "id: sea" in exported.read_text()
        report("patterns", "import", exported, "--tenant", "trial")

        trace = lines("trace", ({"timestamp": at, "hash_ids": [1, 2]} for at in range(4)))
        assert report("trace", "replay", trace, "--blocks", 8)["hit_rate"] == 0.75
        turns = [{"id": at, "text": text} for at, text in enumerate(["I ride a bicycle.", "Hi."])]
        chat = {"turns": turns, "questions": [{"question": "What bicycle?", "evidence": [0]}]}
        assert (
            report("history", "evaluate", lines("chat", [chat]), "--keep", 1)["evidence_recall"]
            == 1
        )

        assert report("keys", "create", "--tenant", "trial", "--name", "New")["token"]
        assert [head["active"] for head in report("heads", "list")["heads"]] == [True]
        assert "reader" in clm("users", "list")
        assert report("erase", "ann", "--kind", "user")["counts"]["sessions"] == 1
        assert "clm.sqlite3" in report("backup", Path(folder, "backup.zip"))["files"]
    assert "--name" in clm("worker", "--help")
    assert {"loadtest", "demo"} <= set(clm("--help").split())


def library():
    from clm_engine.engine import Engine
    from clm_engine.protocol import EngineConfig, Request, SamplingParams

    engine = Engine(EngineConfig(model=MODEL, dtype="float32", pool_tokens=256))
    prompt, sampling = [504, 3575, 282, 4649, 314], SamplingParams(max_tokens=2, temperature=0)
    [output] = engine.generate([Request(id="1", prompt=prompt, sampling=sampling)])
    assert "Paris" in output.text
    engine.add(Request(id="2", prompt=prompt, sampling=sampling))
    parts = []
    while engine.has_work:
        parts += engine.step()
    assert "".join(part.text for part in parts) == output.text
    assert parts[-1].finish.cached_tokens == 4


if __name__ == "__main__":
    routes(sys.argv[1])
    commands()
    library()
