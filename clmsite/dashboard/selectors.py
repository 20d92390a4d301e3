from clmsite.dashboard.models import Objective, Priority

DEFAULT_OBJECTIVES_MS = {Priority.INTERACTIVE: (2000, 30_000), Priority.BATCH: (60_000, 600_000)}


def objectives() -> dict[str, Objective]:
    """By priority. One that was never edited is an unsaved default."""
    stored = Objective.objects.in_bulk()
    return {
        priority.value: stored.get(priority.value) or Objective(priority.value, first, total)
        for priority, (first, total) in DEFAULT_OBJECTIVES_MS.items()
    }
