"""Frames: a 4-byte length, then a msgpack array, which raw bytes may follow."""

import struct
from collections.abc import Sequence
from typing import Any

import msgpack

from tenport.errors import invalid, too_large

VERSION = 1
LENGTH = struct.Struct(">I")
# No msgpack value starts with this byte. It says that a header length and a payload follow.
RAW = 0xC1
_RAW_HEAD = struct.Struct(">IBH")
# Once a client has sent `callers`, each of its binary tags starts with a caller's number.
CALLER_BYTES = 8
_TENSOR = 1
_TAGS = (type(None), int, bytes)

# It runs no Python code, so threads may share it.
_pack = msgpack.Packer().pack

Bytes = bytes | bytearray | memoryview


class Oversized(bytes):
    """The first bytes of a frame that was past the limit. The rest was read and dropped."""


class Reference(int):
    """A tensor's handle inside a plugin's arguments or result."""


def _extension(code: int, data: bytes) -> Reference:
    if code != _TENSOR or len(data) != 8:
        raise ValueError(f"unknown extension type {code} of {len(data)} bytes")
    return Reference.from_bytes(data, "big")


def reference(handle: int) -> Any:
    return msgpack.ExtType(_TENSOR, handle.to_bytes(8, "big"))


def encode(message: Sequence[Any]) -> bytes:
    body: bytes = _pack(message)
    return LENGTH.pack(len(body)) + body


def encode_head(message: Sequence[Any], payload_bytes: int) -> bytes:
    """The start of a frame, to which the caller adds the payload."""
    header: bytes = msgpack.packb(message)
    return _RAW_HEAD.pack(3 + len(header) + payload_bytes, RAW, len(header)) + header


def decode(body: Bytes) -> tuple[Any, ...]:
    """A frame's message, with its payload as a last element if it has one."""
    payload = None
    if body and body[0] == RAW:
        view = memoryview(body)
        end = 3 + int.from_bytes(view[1:3], "big")
        body, payload = view[3:end], view[end:]
    try:
        message = msgpack.unpackb(body, use_list=False, strict_map_key=False, ext_hook=_extension)
    except (msgpack.StackError, MemoryError):
        raise too_large("a message is nested too deeply, or holds too much, to decode") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise invalid(f"malformed message: {str(error)[:100] or type(error).__name__}") from None
    if type(message) is not tuple or len(message) < 2 or type(message[1]) is not str:
        raise invalid("malformed message: it must be an array that starts with a tag and a name")
    if type(tag := message[0]) not in _TAGS or (type(tag) is bytes and len(tag) > 255):
        raise invalid("malformed message: a tag is nil, an integer, or up to 255 bytes")
    return message if payload is None else (*message, payload)


def tag_of(body: Bytes) -> object:
    """The tag of a frame that cannot be decoded, if that much of it is whole."""
    unpacker = msgpack.Unpacker(max_array_len=2**31 - 1)
    unpacker.feed(body[3:300] if body and body[0] == RAW else body[:300])
    try:
        tag = unpacker.unpack() if unpacker.read_array_header() else None
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    return tag if type(tag) in (int, bytes) else None
