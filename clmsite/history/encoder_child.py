"""The encoder's process. Its arguments are the descriptor of its pipe and the model's name."""

import json
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from clm_engine.errors import ModelError

NICENESS = 10


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(NICENESS)
    threading.Thread(target=_end_with_server, args=(os.getppid(),), daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    try:
        _serve(pipe, sys.argv[2])
    except (EOFError, ConnectionError):
        os._exit(0)
    except ModelError as error:
        pipe.send_bytes(str(error).encode())


def _serve(pipe: Connection, name: str) -> None:
    """First an empty message for "loaded". Then float32 rows for each JSON list of texts."""
    import torch
    from transformers.utils import logging

    from clm_engine.model.encoder import SentenceEncoder

    torch.set_num_threads(1)
    logging.disable_progress_bar()
    encoder = SentenceEncoder(name)
    encoder.encode(["The first call is slow."])
    pipe.send_bytes(b"")
    while True:
        pipe.send_bytes(encoder.encode(json.loads(pipe.recv_bytes())).tobytes())


def _end_with_server(server: int) -> None:
    """A long download never reads the pipe, so it would not see it close."""
    while os.getppid() == server:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    main()
