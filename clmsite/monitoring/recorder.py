"""Writes request records in batches, so that no reply waits for the database."""

import atexit
import logging
import threading
import time
from collections import deque

from django.db import DataError, IntegrityError, connection, transaction
from django.db import Error as DatabaseFailure

from clmsite.database.nul import without_nul
from clmsite.monitoring.models import RequestRecord
from clmsite.tenants.models import Tenant

logger = logging.getLogger(__name__)

BATCH_SIZE = 200
GATHER_SECONDS = 0.1
RETRY_SECONDS = 2.0
MAX_PENDING = 50_000
MAX_PENDING_WITH_TEXT = 2_000
# What one record can cause, such as a NUL in PostgreSQL. Trying it again as it is would not help.
_RECORD_FAULTS = (DataError, IntegrityError, OverflowError, TypeError, ValueError)


class Recorder:
    """Holds records while the database is away: first with their text, then without, then not."""

    def __init__(self) -> None:
        self._pending: deque[RequestRecord] = deque()
        self._dropped = 0
        self._wake = threading.Event()
        self._writing = threading.Lock()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def record(self, record: RequestRecord) -> None:
        """Queue an unsaved record. Never blocks."""
        if len(self._pending) >= MAX_PENDING:
            self._dropped += 1
            return
        if len(self._pending) >= MAX_PENDING_WITH_TEXT:
            record.drop_text()
        self._pending.append(record)
        self._ensure_thread()
        self._wake.set()

    def flush(self) -> bool:
        """Write what is queued, in the calling thread. False if the database is away."""
        with self._writing:
            while count := min(len(self._pending), BATCH_SIZE):
                try:
                    _write([self._pending[index] for index in range(count)])
                except DatabaseFailure as error:
                    logger.warning("Holding %d request records: %s", len(self._pending), error)
                    connection.close()
                    return False
                for _ in range(count):
                    self._pending.popleft()
            if self._dropped:
                logger.error("Lost %d request records while the database was away", self._dropped)
                self._dropped = 0
        return True

    def _ensure_thread(self) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
                self._thread.start()
                atexit.register(self.flush)

    def _run(self) -> None:
        while self._wake.wait():
            time.sleep(GATHER_SECONDS)
            self._wake.clear()
            while not self.flush():
                time.sleep(RETRY_SECONDS)


def _write(batch: list[RequestRecord]) -> None:
    if _insert(batch):
        return
    for record in batch:
        for field in ("error", "messages", "replies"):
            setattr(record, field, without_nul(getattr(record, field)))
        if not _insert([record]):
            record.drop_text()
            if not _insert([record]):
                logger.error("The database refuses the record of %s", record.request_id)


def _insert(batch: list[RequestRecord]) -> bool:
    """False if the database refuses one of the records."""
    try:
        with transaction.atomic():
            # Since the request began, its tenant may have gone or switched storage off.
            tenants = Tenant.objects.filter(pk__in={record.tenant_id for record in batch})
            stores_text = dict(tenants.select_for_update().values_list("pk", "store_text"))
            kept = [record for record in batch if record.tenant_id in stores_text]
            for record in kept:
                if record.messages is None or not stores_text[record.tenant_id]:
                    record.drop_text()
            # A batch that is tried again may already be partly written.
            RequestRecord.objects.bulk_create(kept, ignore_conflicts=True)
    except _RECORD_FAULTS:
        return False
    return True


_recorder = Recorder()
record = _recorder.record
flush = _recorder.flush
