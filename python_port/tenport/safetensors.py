"""The safetensors format: an 8-byte length, a JSON header, then each tensor's bytes."""

import json
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tenport import dtypes
from tenport.dtypes import DType
from tenport.errors import invalid, show, too_large, unsupported
from tenport.graph import Shape, check_shape

_NAMES = {dtype: dtype.name.upper().replace("S", "I") for dtype in dtypes.BY_NAME.values()}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()} | {"BOOL": dtypes.u8}
_MAX_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"


class Entry(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int


def read_header(file: BinaryIO) -> dict[str, Entry]:
    size, start = os.fstat(file.fileno()).st_size, file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise invalid("it is a Git LFS pointer, not the weights; run `git lfs pull`")
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        raise invalid(f"it is not a safetensors file: it has {size} bytes, from {show(start[:16])}")
    if length > _MAX_HEADER_BYTES:
        raise too_large(f"its header of {length} bytes is past the limit of {_MAX_HEADER_BYTES}")
    if 8 + length > size:
        raise invalid(f"it is truncated: the header needs {8 + length} bytes, and there are {size}")
    file.seek(8)
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise invalid(f"its header is not JSON: {error}") from None
    header.pop(_METADATA, None)
    entries = {name: _entry(name, fields, 8 + length, size) for name, fields in header.items()}
    # Entries that overlap could ask for far more memory than the file has bytes.
    if sum(math.prod(e.shape) * e.dtype.size for e in entries.values()) > size - 8 - length:
        raise invalid("its tensors overlap")
    return entries


def _entry(name: str, fields: Any, start: int, size: int) -> Entry:
    match fields:
        case {"dtype": str() as kind, "shape": [*shape], "data_offsets": [int() as a, int() as b]}:
            pass
        case _:
            raise invalid(f"tensor {show(name)} has a malformed entry: {show(fields)}")
    if kind not in _DTYPES:
        raise unsupported(f"tensor {show(name)} has dtype {show(kind)}, which Tenport lacks")
    if not all(type(n) is int for n in shape):
        raise invalid(f"tensor {show(name)} has the shape {show(shape)}")
    needed = math.prod(check_shape(tuple(shape))) * _DTYPES[kind].size
    if a < 0 or b - a != needed:
        raise invalid(f"tensor {show(name)} needs {needed} bytes, but has bytes {a} to {b}")
    if start + b > size:
        raise invalid(
            f"it is truncated: {show(name)} ends at byte {start + b}, and there are {size}"
        )
    return Entry(tuple(shape), _DTYPES[kind], start + a)


def write(path: Path, tensors: Mapping[str, tuple[Shape, DType, Iterable[memoryview]]]) -> None:
    """The file appears whole or not at all, so a failed save leaves the old one."""
    if _METADATA in tensors:
        raise invalid(f"the format reserves the name {_METADATA}")
    # Widest first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name][1].size, name))
    header, end = {}, 0
    for name in names:
        shape, dtype, _ = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.size
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.writelines(tensors[name][2])
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
