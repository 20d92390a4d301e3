import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import call_command

from clmsite.jobs.models import Run
from clmsite.patterns import learning
from clmsite.tenants.services import create_tenant

ROOT = "/api/tenants/acme"


@pytest.fixture
def api(sign_in, tenant):
    client = sign_in("reviewer", "ann")

    def api(method, path, body=None, status=200):
        send = getattr(client, method)
        response = send(f"{ROOT}/{path}", body, content_type="application/json")
        assert response.status_code == status, response.text
        return response.json()

    api.client = client
    return api


def test_a_pattern_is_added_approved_edited_compared_and_rolled_back(api):
    api("post", "patterns/", {"id": "v1.发货", "text": "Your order {id} has shipped."}, 201)
    decision = {"action": "approve", "patterns": {"v1.发货": 1}}
    assert api("post", "whitelist/decide/", decision)["version"] == 1
    edited = api("patch", "patterns/v1.发货/", {"revision": 2, "text": "It has shipped."})
    assert (edited["revision"], edited["changed_by"], edited["status"]) == (3, "ann", "approved")

    [changed] = api("get", "whitelist/versions/2/diff/")["changed"]
    assert changed["new"]["text"] == "It has shipped."
    api("post", "whitelist/versions/1/rollback/", {"current": 1}, 409)
    assert api("post", "whitelist/versions/1/rollback/", {"current": 2})["number"] == 3
    assert api("get", "patterns/v1.发货/")["text"] == changed["old"]["text"]
    history = api("get", "patterns/v1.发货/history/")
    assert [one["change"]["action"] for one in history] == ["rollback", "edit", "approve", "create"]
    assert history[1]["differences"][0]["new"] == "It has shipped."


def test_a_write_needs_the_revision_that_was_read(api, add, decide):
    add("a")
    decide("reject", "a", author="bob")
    assert "revision" in api("patch", "patterns/a/", {"owner": "Ann"}, 400)
    assert "bob" in api("patch", "patterns/a/", {"owner": "Ann", "revision": 1}, 409)["detail"]
    api("post", "whitelist/decide/", {"action": "approve", "patterns": {"a": 1}}, 409)


def test_what_was_read_can_be_sent_back(api, add):
    add("a", approve=True)
    assert api("patch", "patterns/a/", api("get", "patterns/a/") | {"owner": "Ann"})["owner"]


@pytest.mark.parametrize(
    "values",
    [{"id": "no spaces"}, {"status": "approved"}, {"ownr": "Ann"}, {"variants": ["{"]}],
)
def test_a_bad_field_is_named(api, values):
    assert api("post", "patterns/", {"text": "Some words.", **values}, 400).keys() == values.keys()


def test_a_change_lists_its_patterns_and_is_undone_only_within_its_tenant(api, add, decide):
    add("a")
    path = f"whitelist/changes/{decide('reject', 'a').pk}/"
    create_tenant("other")
    assert api.client.post(f"/api/tenants/other/{path}undo/").status_code == 404
    assert api("get", path)["patterns"] == ["a"]
    api("post", f"{path}undo/")
    assert api("get", "patterns/?status=candidate")["count"] == 1


def test_an_uploaded_log_fills_the_queue_with_examples(api, log_file):
    with log_file.open("rb") as file:
        accepted = api.client.post(f"{ROOT}/whitelist/mine/", {"file": file})
    assert accepted.status_code == 202
    learning.mine_upload(Run.objects.get(pk=accepted.json()["id"]), lambda *_: None)
    [flagged] = api("get", "patterns/?flagged=true")["results"]
    assert api("get", f"patterns/{flagged['id']}/examples/")[0]["phrase"] == flagged["text"]


def test_yaml_goes_in_and_out(api):
    file = SimpleUploadedFile("in.yaml", b"- {id: a, text: Fine.}")
    assert api.client.post(f"{ROOT}/whitelist/import/", {"file": file}).json()["version"] == 1
    exported = api.client.get(f"{ROOT}/whitelist/export/", headers={"Accept": "application/yaml"})
    assert "- id: a\n" in exported.text


def test_the_openapi_schema_is_valid_and_has_these_routes(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema")
    assert "/api/tenants/{tenant}/whitelist/decide/" in (tmp_path / "schema").read_text()
