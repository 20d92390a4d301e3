"""Changes from outside the server reach its worker."""

import json

from tests.serving import eventually

SAYS = {"role": "user", "content": "Write two sentences about the sea."}


def test_an_import_by_another_process_and_a_watched_file_reach_the_worker(server, tmp_path):
    token = server.new_tenant("live-patterns")

    def chat():
        body = {"messages": [SAYS], "temperature": 0, "max_tokens": 12}
        with server.http(token) as http:
            reply = http.post("/v1/chat/completions", json=body).json()
        return reply["choices"][0]["message"]["content"], reply["id"]

    def used():
        text, request_id = chat()
        assert text == plain
        return set(json.loads(server.record(request_id)["reuse"])["patterns"])

    plain, _ = chat()
    (tmp_path / "in.yaml").write_text(json.dumps([{"id": "imported", "text": plain}]))
    server.clm("patterns", "import", tmp_path / "in.yaml", "--tenant", "live-patterns")
    eventually(lambda: used() == {"imported"})

    entries = [
        {"id": "imported", "text": plain, "status": "retired"},
        {"id": "watched", "text": plain},
    ]
    (server.data_dir / "patterns").mkdir(exist_ok=True)
    (server.data_dir / "patterns/live-patterns.yaml").write_text(json.dumps(entries))
    eventually(lambda: used() == {"watched"})
