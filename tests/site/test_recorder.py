import sqlite3
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from clmsite.monitoring import recorder, retention
from clmsite.monitoring.models import RequestRecord
from clmsite.tenants import services
from tests.serving import eventually


@pytest.fixture
def by_hand(monkeypatch):
    """A recorder that writes only when flushed."""
    monkeypatch.setattr(recorder.Recorder, "_ensure_thread", lambda self: None)
    return recorder.Recorder()


@contextmanager
def locked_database():
    connection.cursor().execute("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


def kept_text():
    return dict(RequestRecord.objects.values_list("request_id", "replies"))


@pytest.mark.django_db(transaction=True)
def test_records_are_written_in_the_background(new_record):
    for _ in range(recorder.BATCH_SIZE + 1):
        recorder.record(new_record())
    eventually(lambda: RequestRecord.objects.count() == recorder.BATCH_SIZE + 1)
    assert RequestRecord.objects.first().replies == ["On its way."]


@pytest.mark.django_db(transaction=True)
def test_records_wait_for_the_database_within_bounds(by_hand, new_record, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MAX_PENDING_WITH_TEXT", 1)
    monkeypatch.setattr(recorder, "MAX_PENDING", 2)
    with locked_database():
        for _ in range(3):
            by_hand.record(new_record())
        assert not by_hand.flush()
    assert by_hand.flush()
    assert kept_text() == {"chatcmpl-1": ["On its way."], "chatcmpl-2": None}
    assert "Lost 1 request records" in caplog.text


def test_a_record_that_cannot_be_stored_does_not_take_its_batch_along(by_hand, new_record):
    by_hand.record(new_record(replies=["half a pair: \ud800"]))
    by_hand.record(new_record(prompt_tokens=2**70))
    by_hand.record(new_record())
    assert by_hand.flush()
    assert kept_text() == {"chatcmpl-1": None, "chatcmpl-3": ["On its way."]}


def test_a_request_in_flight_follows_what_happened_to_its_tenant(by_hand, new_record, tenant):
    deleted = services.create_tenant("deleted")
    by_hand.record(new_record())
    by_hand.record(RequestRecord(request_id="orphan", tenant_id=deleted.pk))
    services.update_tenant(tenant, store_text=False)
    services.delete_tenant(deleted)
    assert by_hand.flush()
    assert kept_text() == {"chatcmpl-1": None}


def test_text_expires_by_each_tenants_own_period(log, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_SIZE", 1)
    patient = services.create_tenant("patient", store_text=True, retention_days=90)
    old = timezone.now() - timedelta(days=31)
    log(created=old)
    log(created=old)
    log(created=old + timedelta(days=2))
    log(created=old, tenant=patient)

    assert retention.purge_expired_text() == 2
    assert {name for name, text in kept_text().items() if text} == {"chatcmpl-3", "chatcmpl-4"}
    assert RequestRecord.objects.get(request_id="chatcmpl-1").prompt_tokens == 100
    assert retention.purge_expired_text() == 0
