"""What the layers did for a request, laid out for its page."""

from typing import Any

from clmsite.layers.visit import TITLES
from clmsite.monitoring.models import RequestRecord

_REASONS = {
    "off": "Switched off by the policy.",
    "budget": "It passed its time budget.",
}


def outcomes(record: RequestRecord) -> list[dict[str, Any]]:
    return [
        {"name": name, "title": title, "saved_ms": None, "remark": _remark(noted), **noted}
        for name, title in TITLES.items()
        if (noted := record.layers.get(name))
    ]


def _remark(noted: dict[str, Any]) -> str:
    return _REASONS.get(noted.get("reason", ""), "")
