"""Embeds each text once, in a process that starts when a conversation is first cut."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe

import numpy as np
from django.conf import settings

from clm_engine.context.memo import Memo
from clm_engine.context.truncator import Vectors
from clm_engine.errors import ModelError
from clm_engine.shelves import tenant_of

logger = logging.getLogger(__name__)

CACHE_BYTES = 256 << 20
MAX_BACKLOG = 50_000
BATCH = 4
"""Small, because a question waits for the batch that is under way."""
ENOUGH_EMBEDDED = 0.9
RETRY_SECONDS = 300

_Key = tuple[Hashable, str]


class Embedder:
    """Questions go first. Other texts are embedded in the background, newest first."""

    def __init__(self, model: str) -> None:
        self.ready = False
        self._model = model
        self._vectors: Memo[bytes] = Memo(CACHE_BYTES)
        self._questions: deque[tuple[_Key, Future[None]]] = deque()
        self._backlog: dict[_Key, None] = {}
        self._forgotten: set[str] = set()
        """Tenants, since the batch that is under way was taken."""
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_running, name="encoder", daemon=True).start()

    async def embed_now(self, scope: Hashable, question: str, seconds: float) -> None:
        """Returns at the deadline at the latest, and at once if the encoder is not loaded."""
        if not self.ready or self._vectors.get(scope, question):
            return
        done: Future[None] = Future()
        with self._changed:
            self._questions.append(((scope, question), done))
            self._changed.notify()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(done), seconds)

    def embed_later(self, scope: Hashable, texts: Iterable[str]) -> None:
        missing = [(scope, text) for text in texts if not self._vectors.get(scope, text)]
        with self._changed:
            self._backlog.update(dict.fromkeys(missing[: MAX_BACKLOG - len(self._backlog)]))
            self._changed.notify()

    def vectors(self, scope: Hashable, texts: Sequence[str], question: str) -> Vectors | None:
        """A row for each text and one for the question, or None while too many are missing.

        The rows of missing texts are zero, and those texts join the backlog.
        """
        rows = [self._vectors.get(scope, text) for text in texts]
        if missing := rows.count(None):
            self.embed_later(scope, texts)
        asked = self._vectors.get(scope, question)
        if asked is None or len(rows) - missing < len(rows) * ENOUGH_EMBEDDED:
            return None
        zeros = bytes(len(asked))
        joined = b"".join([*(row or zeros for row in rows), asked])
        return np.frombuffer(joined, np.float32).reshape(len(rows) + 1, -1)

    def forget(self, tenant: str) -> None:
        with self._changed:
            self._forgotten.add(tenant)
            self._backlog = {key: None for key in self._backlog if tenant_of(key[0]) != tenant}
        self._vectors.forget(tenant)

    def _keep_running(self) -> None:
        while True:
            started = time.monotonic()
            try:
                self._run_process()
            except (ModelError, EOFError, OSError) as error:
                cause = str(error) or "Its process ended."
                logger.warning("Recall uses BM25 alone until the encoder is back. %s", cause)
            self.ready = False
            time.sleep(max(RETRY_SECONDS - (time.monotonic() - started), 0))

    def _run_process(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            module = "clmsite.history.encoder_child"
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno()), self._model]
            process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
            )
        with process, ours:
            if refusal := ours.recv_bytes():
                raise ModelError(refusal.decode())
            self.ready = True
            while True:
                keys, waiting = self._next_batch()
                try:
                    self._embed(ours, keys)
                finally:
                    for done in waiting:
                        done.set_result(None)

    def _next_batch(self) -> tuple[list[_Key], list[Future[None]]]:
        with self._changed:
            self._changed.wait_for(lambda: self._questions or self._backlog)
            self._forgotten.clear()
            if not self._questions:
                return [
                    self._backlog.popitem()[0] for _ in range(min(BATCH, len(self._backlog)))
                ], []
            taken = [self._questions.popleft() for _ in range(min(BATCH, len(self._questions)))]
        # A question past its deadline is of no use any more.
        wanted = [(key, done) for key, done in taken if done.set_running_or_notify_cancel()]
        return [key for key, _ in wanted], [done for _, done in wanted]

    def _embed(self, pipe: Connection, keys: list[_Key]) -> None:
        keys = [key for key in dict.fromkeys(keys) if not self._vectors.get(*key)]
        if not keys:
            return
        pipe.send_bytes(json.dumps([text for _, text in keys]).encode())
        rows = np.frombuffer(pipe.recv_bytes(), np.float32).reshape(len(keys), -1)
        with self._changed:
            for (scope, text), row in zip(keys, rows, strict=True):
                if tenant_of(scope) not in self._forgotten:
                    self._vectors.put(scope, text, row.tobytes(), row.nbytes)


@cache
def embedder() -> Embedder | None:
    """This process's, started by the first call. None if the operator has switched it off."""
    return None if settings.CLM.encoder == "none" else Embedder(settings.CLM.encoder)


def forget_embeddings(tenant: str) -> None:
    """It does not start the encoder."""
    if embedder.cache_info().currsize and (encoder := embedder()):
        encoder.forget(tenant)
