"""This process's copy of the live experiments, so that a chat needs no query."""

import threading

from clmsite.experiments.models import LIVE, Experiment

_stamps: list[tuple[str, int]] = []
_experiments: dict[str, Experiment] = {}
_loading = threading.Lock()


def of_tenant(cache_identity: str) -> Experiment | None:
    """With its arms, as of the last `refresh`. Threads share it, so nothing may change it."""
    return _experiments.get(cache_identity)


def refresh() -> dict[str, Experiment]:
    """By their tenants' cache identities. One small query, unless something has changed."""
    global _stamps, _experiments
    with _loading:
        live = Experiment.objects.filter(state__in=LIVE)
        stamps = list(live.values_list("seed", "revision"))
        if stamps != _stamps:
            loaded = live.select_related("tenant").prefetch_related("arms")
            _stamps, _experiments = stamps, {each.tenant.cache_identity: each for each in loaded}
        return _experiments
