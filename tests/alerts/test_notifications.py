from datetime import timedelta

import pytest

from clmsite.alerts import checking, outbox, services
from clmsite.alerts.models import Alert, Channel, Delivery, Rule, Severity, Silence

SLOW, CRAWLING, FAST = ({"each": 20, "first_token_ms": ms} for ms in (3000, 9000, 10))


@pytest.fixture
def rule(watch):
    return watch("first_token", window_minutes=1, pending_minutes=0)


@pytest.fixture
def channel(webhook, db, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return services.save_channel(Channel(), name="hook", url=webhook.url)


@pytest.fixture
def heard(webhook, channel, clock):
    def heard():
        outbox.deliver(clock.now + checking.SETTLING)
        return [message["title"].partition(":")[0] for message in webhook.received]

    return heard


def test_firing_worsening_and_resolving_are_each_told_once(rule, clock, heard, webhook, configure):
    configure(public_url="https://clm.example")
    for traffic in (SLOW, CRAWLING, SLOW, FAST):
        clock.run(2, **traffic)
    assert heard() == ["CLM warning", "CLM critical", "CLM resolved"]
    alert = Alert.objects.get()
    assert f"https://clm.example{alert.evidence}" in webhook.received[0]["message"]
    assert "against an objective of 2.00 s" in webhook.received[0]["message"]
    assert [event.step for event in alert.events.all()] == ["firing", "worse", "resolved"]


def test_two_gateways_make_one_alert_and_one_message(rule, clock, heard):
    clock.run(1, **SLOW)
    checking.check_rules(clock.now + checking.SETTLING)
    assert heard() == heard() == ["CLM warning"]


def test_a_failed_delivery_is_retried_in_order_and_at_last_given_up(rule, clock, heard, webhook):
    webhook.status = 500
    clock.run(1, **SLOW)
    clock.run(1, **FAST)
    assert heard() == heard() == []
    resolution, failed = Delivery.objects.all()
    assert (failed.attempts, resolution.attempts, "500" in failed.error) == (1, 0, True)
    webhook.status, clock.now = 200, failed.due
    assert heard() == ["CLM warning", "CLM resolved"]

    webhook.status = 500
    clock.now += timedelta(seconds=30)
    clock.run(1, **SLOW)
    Delivery.objects.filter(sent=None).update(attempts=outbox.MOST_ATTEMPTS - 1)
    heard()
    assert Delivery.objects.get(sent=None).due is None


def test_reminders_come_daily_until_acknowledged(watch, clock, heard):
    watch("worker", pending_minutes=0)
    for hours, messages in [(0, 1), (23, 1), (2, 2)]:
        clock.skip(hours=hours)
        assert len(heard()) == messages
    services.acknowledge(Alert.objects.get(), "ada")
    clock.skip(hours=25)
    assert len(heard()) == 2


def test_a_silence_holds_messages_back_until_it_ends(rule, clock, heard, admin):
    given = {"rule": rule.pk, "subject": "acme / interactive", "hours": 1}
    silence = admin.post("/api/silences/", given, "application/json").json()
    clock.run(1, **SLOW)
    clock.run(1, **FAST)
    clock.run(1, **SLOW)
    assert heard() == []
    admin.delete(f"/api/silences/{silence['id']}/")
    services.silence("ada", 1, subject="another")
    clock.run(1, **SLOW)
    assert heard() == ["CLM warning"]


def test_a_channel_gets_only_its_severities(rule, clock, heard, channel):
    services.save_channel(channel, least_severity=Severity.CRITICAL)
    for traffic in (SLOW, FAST, CRAWLING, FAST):
        clock.run(1, **traffic)
    assert heard() == ["CLM critical", "CLM resolved"]


def test_disabling_a_rule_closes_its_alerts(rule, clock, heard, admin):
    clock.run(1, **SLOW)
    admin.patch(f"/api/alert-rules/{rule.pk}/", {"enabled": False}, "application/json")
    clock.run(1, **SLOW)
    assert Alert.objects.get().events.last().author == "admin"


def test_the_test_button_reports_and_the_url_stays_secret(admin, channel, webhook):
    path = f"/alerts/channels/{channel.pk}/"
    assert "was delivered" in admin.post(f"{path}test/", follow=True).text
    webhook.status = 403
    assert admin.post(f"/api/channels/{channel.pk}/test/").json()["sent"] is None
    admin.post(path, {"name": "renamed", "url": "", "least_severity": 1, "enabled": "on"})
    assert Channel.objects.get(name="renamed").url == webhook.url
    for page in (path, "/alerts/channels/", "/api/channels/", "/api/deliveries/"):
        assert "secret-path" not in admin.get(page).text


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("channels", {"name": "x", "url": "not a url"}, "url"),
        ("alert-rules", {"kind": "hit_rate", "warning": 30}, "critical"),
        ("alert-rules", {"kind": "hit_rate", "baseline": 800}, "baseline"),
        ("alert-rules", {"kind": "compression", "baseline": 0}, "baseline"),
        ("alert-rules", {"kind": "compression", "warning": "nan"}, "warning"),
        ("alert-rules", {"kind": "worker", "layer": "L1"}, "layer"),
        ("alert-rules", {"kind": "worker", "warn": 1}, "warn"),
        ("silences", {"hours": 1e9}, "hours"),
    ],
)
def test_a_bad_setting_is_named(admin, watch, path, body, field):
    refusal = admin.post(f"/api/{path}/", body, "application/json")
    assert (refusal.status_code, list(refusal.json())) == (400, [field])
    assert not any(model.objects.exists() for model in (Rule, Channel, Silence))
