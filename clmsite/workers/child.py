"""The process that holds the engine. Its argument is the descriptor of a socket pair's end."""

import gc
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue

from clm_engine.errors import ModelError
from clmsite.workers import wire


def main() -> None:
    # A signal may reach the whole process group, and the parent lets running replies finish first.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    inbox: SimpleQueue[wire.Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    try:
        _serve(channel, inbox)
    except ConnectionError:
        os._exit(0)
    except ModelError as error:
        reason = str(error)
    except Exception as error:
        # That includes a lost device. After any fault in a step, the pool cannot be trusted.
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}"
    with suppress(ConnectionError):
        channel.sendall(wire.frame(wire.Failed(reason)))
    os._exit(1)


def _serve(channel: socket.socket, inbox: SimpleQueue[wire.Command]) -> None:
    # These take seconds to import, and the listener must already be watching for the server's end.
    from clm_engine.engine import Engine
    from clm_engine.model.files import resolve_model
    from clm_engine.text.chat_format import load_chat_format
    from clmsite.workers.engine_loop import drive

    def send(event: wire.Event) -> None:
        channel.sendall(wire.frame(event))

    load = inbox.get()
    assert isinstance(load, wire.Load)
    engine = Engine(load.config)
    chat_format = load_chat_format(resolve_model(load.config.model))
    # A full collection would otherwise walk all of torch's objects between two tokens.
    gc.collect()
    gc.freeze()
    send(wire.Ready(engine.info, engine.stats(), chat_format))
    drive(engine, inbox, send, engine.journal_prefixes() if load.reports_prefixes else None)


def _listen(channel: socket.socket, inbox: SimpleQueue[wire.Command]) -> None:
    """Queue commands until the server is gone, however it went. Then end this process too."""
    try:
        with suppress(ConnectionError), channel.makefile("rb") as stream:
            while header := stream.read(wire.LENGTH.size):
                [size] = wire.LENGTH.unpack(header)
                inbox.put(wire.commands.decode(stream.read(size)))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
