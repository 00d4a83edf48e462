"""Weights on disk. The server reads and writes them, so their bytes never cross the port."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tenport import limits, safetensors
from tenport.backends.base import Backend
from tenport.errors import TenportError, invalid, show, too_large
from tenport.handlers.registry import Map, request
from tenport.handlers.session import Session
from tenport.runtime.values import Tensor, tensor_type


@contextmanager
def _naming(path: str) -> Iterator[None]:
    if "\0" in path:
        raise invalid(f"the path {show(path)} holds a NUL")
    try:
        yield
    except OSError as error:
        raise TenportError("file_error", f"{path}: {error.strerror}") from None
    except TenportError as error:
        raise TenportError(error.code, f"{path}: {error.message}") from None


@request
def load(session: Session, first: int, path: str, device: str) -> Any:
    backend = session.devices.get(device)
    with _naming(path), open(path, "rb") as file:
        entries = safetensors.read_header(file)
        if len(entries) > limits.CALL_RESULTS:
            raise too_large(f"it has more than {limits.CALL_RESULTS} tensors")
        backend.budget.admit(sum(math.prod(e.shape) * e.dtype.size for e in entries.values()))
        tensors = [_read(file, entry, backend) for entry in entries.values()]
    return [list(entries), session.give(first, tensors)]


def _read(file: BinaryIO, entry: safetensors.Entry, backend: Backend) -> Tensor:
    type_ = tensor_type(entry.shape, entry.dtype, backend)
    data = backend.allocate(entry.shape, entry.dtype)
    file.seek(entry.offset)
    for at in range(0, type_.nbytes, limits.CHUNK_BYTES):
        wanted = min(limits.CHUNK_BYTES, type_.nbytes - at)
        if len(piece := file.read(wanted)) != wanted:
            raise invalid("it was truncated while being read")
        backend.write(data, at, memoryview(piece))
    return Tensor(type_, data)


@request
def save(session: Session, path: str, tensors: Map) -> None:
    if not all(type(name) is str for name in tensors):
        raise invalid(f"names must be strings, got {show(list(tensors))}")
    found = {name: session.concrete(handle) for name, handle in tensors.items()}
    contents = {
        name: (*x.type[:2], x.type.backend.read(x.data, x.nbytes, limits.CHUNK_BYTES))
        for name, x in found.items()
    }
    with _naming(path):
        safetensors.write(Path(path), contents)
