from typing import Any

from django.db import migrations

RULES = [
    {"kind": "compression", "warning": 5, "critical": 15},
    {"kind": "hit_rate", "warning": 5, "critical": 25},
    {"kind": "first_token", "warning": 0, "critical": 100},
    {"kind": "total", "warning": 0, "critical": 100},
    {"kind": "acceptance", "warning": 20, "critical": 50, "min_samples": 1000},
    {"kind": "verifier", "warning": 5, "critical": 20},
    {"kind": "penetration", "warning": 15, "critical": 40},
    {"kind": "phrases", "pending_minutes": 0},
    {"kind": "worker", "pending_minutes": 1},
]


def add_rules(apps: Any, schema_editor: Any) -> None:
    rule = apps.get_model("alerts", "Rule")
    rule.objects.bulk_create(rule(**settings) for settings in RULES)


class Migration(migrations.Migration):
    dependencies = [("alerts", "0001_initial")]
    operations = [migrations.RunPython(add_rules, migrations.RunPython.noop)]
