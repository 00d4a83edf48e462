"""The engine inside another Python process, such as ErlPort's. It takes the protocol's messages.

python:call(Python, 'tenport.bridge', request, [Body]) gives the body of each reply.
"""

import numpy as np

from tenport.dispatcher import Dispatcher
from tenport.handlers.session import Session
from tenport.wire.frames import LENGTH

_replies: list[bytes] = []
_dispatcher = Dispatcher(
    Session(), lambda head, payload: _replies.append(head[LENGTH.size :] + payload)
)


def request(body: bytes) -> list[bytes]:
    """Runs one frame's body to its end. A command has finished by the time that this returns."""
    with np.errstate(all="ignore"):
        _dispatcher.admit(body)
        _dispatcher.drain()
    replies = _replies.copy()
    _replies.clear()
    return replies
