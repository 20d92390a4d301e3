"""Removes from SQLite's files what is left of deleted rows.

SQLite overwrites a row that it deletes. But its write-ahead log keeps earlier pages, and a row that
once moved between pages can have left a copy in unused space.
"""

from django.core.exceptions import ValidationError
from django.db import DatabaseError, connection

QUICK_BYTES = 256 << 20
"""Rewriting holds up all writers, so a larger database waits for its operator."""


def scrub() -> None:
    """As far as a running server can afford."""
    if connection.vendor == "sqlite":
        if size() <= QUICK_BYTES:
            _ask("VACUUM")
        empty_log()


def compact() -> None:
    if connection.vendor != "sqlite":
        raise ValidationError("This is for SQLite. In PostgreSQL, run VACUUM FULL.")
    try:
        _ask("VACUUM")
    except DatabaseError as error:
        raise ValidationError(f"The database was not rewritten: {error}") from None
    if not empty_log():
        raise ValidationError("The database is busy, and its log was not emptied. Try again.")


def empty_log() -> bool:
    """False if a reader still needs it. Writers wait meanwhile, so it is not waited for long."""
    if connection.vendor != "sqlite":
        return True
    patience = _ask("PRAGMA busy_timeout")
    _ask("PRAGMA busy_timeout = 500")
    try:
        return not _ask("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        _ask(f"PRAGMA busy_timeout = {patience}")


def size() -> int:
    return _ask("PRAGMA page_count") * _ask("PRAGMA page_size")


def _ask(statement: str) -> int:
    with connection.cursor() as cursor:
        rows = cursor.execute(statement).fetchall()
    return int(rows[0][0]) if rows else 0
