"""An alert's states, and what moves it between them."""

from datetime import timedelta

from clmsite.alerts.judging import Level
from clmsite.alerts.models import State

GIVE_UP_AFTER = timedelta(days=1)
"""Without data. The traffic that it was about has ended."""


def next_state(state: State | None, level: Level, age: timedelta, wait: timedelta) -> State | None:
    """`age` is the time in this state, and `wait` the rule's pending time. None is no alert."""
    breached = level in (Level.WARNING, Level.CRITICAL)
    if state in (None, State.PENDING):
        if not breached:
            return None
        return State.FIRING if age >= wait else State.PENDING
    if level is Level.NO_DATA:
        forgotten = state is State.NO_DATA and age >= GIVE_UP_AFTER
        return State.RESOLVED if forgotten else State.NO_DATA
    return State.RESOLVED if level is Level.CLEAR else State.FIRING
