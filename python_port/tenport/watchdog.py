"""Ends the server when its client is gone, even in the middle of a native call."""

import os
import select
import signal


def start(reader: int, writer: int) -> None:
    """Forks a process that kills this one once nothing reads `writer`.

    A thread could not: native code may hold the interpreter's lock for minutes.
    """
    server = os.getpid()
    ended, alive = os.pipe()
    if os.fork():
        os.close(ended)
        return
    try:
        for descriptor in {reader, alive, 0, 1, 2} - {writer}:
            os.close(descriptor)
        watched = select.poll()
        watched.register(writer, select.POLLHUP)
        watched.register(ended, select.POLLIN)
        if ended not in dict(watched.poll()):
            os.kill(server, signal.SIGKILL)
    finally:
        os._exit(0)
