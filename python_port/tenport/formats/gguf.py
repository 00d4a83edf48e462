"""The GGUF format: typed metadata, a list of tensors, then their bytes.

Its block types are laid out anew as they are read, bit for bit, as `ops/block_quantized.py` says.
"""

import functools
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tenport import cores, dtypes, limits
from tenport.dtypes import Array
from tenport.errors import invalid, show, unsupported
from tenport.formats.contents import Contents, Stored, by_name, opened, span, stranger
from tenport.graph import Shape, check_shape
from tenport.ops.block_quantized import FORMATS, STRIP

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY, _DEPTH = 8, 9, 4
_MOST_WORKERS = 8
_BY_NUMBER = (
    "f32 f16 q4_0 q4_1 q4_2 q4_3 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs"
    " iq2_xs iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs s8 s16 s32 s64 f64 iq1_m bf16"
)
_TYPES = dict(enumerate(_BY_NUMBER.split())) | {34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4"}
# How many values a block has, in how many bytes.
_BLOCKS = {
    **{"q8_0": (32, 34), "q4_0": (32, 18), "q5_0": (32, 22)},
    **{"q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
}


class Entry(NamedTuple):
    shape: Shape
    kind: str
    start: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


class _Reader:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self.left = file, size - file.tell()

    def _bytes(self, count: int) -> bytes:
        if count > self.left:
            raise invalid(f"it is truncated: its header needs {count - self.left} more bytes")
        self.left -= count
        return self._file.read(count)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if count > self.left // 8:
            raise invalid(f"it is truncated: its header has no room for {count} values")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind != _ARRAY or depth > _DEPTH:
            raise invalid(f"it is damaged: its header has a value of type {kind}")
        return [self.values(self.number("I"), self.number("Q"), depth + 1) for _ in range(count)]

    def entry(self) -> Entry:
        shape, kind = self.numbers("Q", self.number("I"))[::-1], self.number("I")
        return Entry(shape, _TYPES.get(kind, f"number {kind}"), self.number("Q"))


def _header(file: IO[bytes], size: int) -> Header:
    if file.read(4) != b"GGUF":
        raise stranger(file, size, "a GGUF file")
    reader = _Reader(file, size)
    if (version := reader.number("I")) not in (2, 3):
        raise unsupported(f"it has GGUF version {version}; little-endian 2 and 3 can be read")
    count, keys = reader.numbers("Q", 2)
    if count + keys > reader.left // 12:
        raise invalid(f"it is truncated: it has no room for {count} tensors and {keys} keys")
    pairs = [(reader.string(), reader.values(reader.number("I"), 1)[0]) for _ in range(keys)]
    metadata, entries = by_name(pairs), [(reader.string(), reader.entry()) for _ in range(count)]
    if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
        raise invalid(f"it is damaged: its alignment is {show(alignment)}")
    if metadata.get("split.count", 1) not in (0, 1):
        raise unsupported(
            "it is one part of a split model; join them with llama-gguf-split --merge"
        )
    base = -(-file.tell() // alignment) * alignment
    tensors = by_name([(name, x._replace(start=base + x.start)) for name, x in entries])
    return Header(metadata, tensors)


def header(path: Path) -> Header:
    with opened(path) as (file, size):
        return _header(file, size)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with opened(path) as (file, size):
        entries = _header(file, size).tensors.items()
        yield Contents({name: functools.partial(_stored, file, size, x) for name, x in entries}, {})


def _stored(file: IO[bytes], size: int, entry: Entry) -> Stored:
    shape, kind = check_shape(entry.shape), entry.kind
    if kind not in _BLOCKS and kind not in dtypes.BY_NAME:
        known = ", ".join(name.upper() for name in ("f32", "f16", "bf16", *_BLOCKS))
        raise unsupported(f"it has the type {kind.upper()}; these can be read: {known}")
    values, length = _BLOCKS.get(kind) or (1, dtypes.BY_NAME[kind].size)
    if (end := entry.start + math.prod(shape) // values * length) > size:
        raise invalid(f"it is truncated: it ends at byte {end}, and there are {size}")
    if kind not in _BLOCKS:
        return Stored(shape, dtypes.BY_NAME[kind], span(file, entry.start, end - entry.start))
    if len(shape) != 2 or 0 in shape or shape[1] % values:
        raise unsupported(f"{kind.upper()} {list(shape)} is not a matrix of whole blocks")
    form = FORMATS[kind]
    packed = (-(-shape[0] // STRIP), -(-shape[1] // form.unit), form.words, STRIP)
    return Stored(packed, dtypes.u32, _strips(file, entry, packed[1] * form.unit // values))


def _strips(file: IO[bytes], entry: Entry, padded: int) -> Iterator[bytes]:
    """`padded` is how many blocks the units of a row hold."""
    (outputs, inputs), (values, length) = entry.shape, _BLOCKS[entry.kind]
    blocks, step = inputs // values, max(limits.CHUNK_BYTES // inputs // STRIP, 1) * STRIP
    workers = min(cores.usable(), _MOST_WORKERS)

    def read(first: int) -> Array:
        count = min(step, outputs - first)
        data = b"".join(span(file, entry.start + first * blocks * length, count * blocks * length))
        return np.frombuffer(data, np.uint8).reshape(count, blocks, length)

    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, outputs, workers * step):
            pieces = map(read, range(start, outputs, step)[:workers])
            yield from pool.map(functools.partial(_laid_out, entry.kind, padded), pieces)


def _laid_out(kind: str, padded: int, raw: Array) -> bytes:
    """`raw` is `[outputs, blocks, bytes]`."""
    (count, blocks, length), form = raw.shape, FORMATS[kind]
    raw = np.pad(raw, ((0, -count % STRIP), (0, padded - blocks), (0, 0)))
    codes, *rest = _taken_apart(kind, raw.reshape(-1, length))
    planes, units = [_paired(codes, form.low)], codes.size // form.unit
    planes += [_paired(codes.view("<u8") >> form.low, form.high)] if form.high else []
    words = np.concatenate([x.reshape(units, -1) for x in (*planes, *map(_copied, rest))], axis=1)
    return words.view("<u4").reshape(len(raw) // STRIP, STRIP, -1).transpose(0, 2, 1).tobytes()


def _paired(fields: Array, bits: int) -> Array:
    """The bytes of words whose low halves hold the even fields, and high halves the odd.

    Here and in `_spread`, eight bytes go at a time, since NumPy is slow along a short axis.
    """
    eights: Array = fields.reshape(-1).view("<u8")
    if bits == 8:
        middles: Array = (eights ^ eights >> 8) & 0x0000FF00_0000FF00
        middles ^= eights ^ middles << 8
        return middles.view(np.uint8)
    # This product lines up every other field of eight, from bit 48.
    mask = 0x0001_0001_0001_0001 * ((1 << bits) - 1)
    factor = sum(1 << 48 + (bits - 16) * i for i in range(4))
    even, odd = ((x & mask) * factor >> 48 for x in (eights, eights >> 8))
    pieces, each = (even | odd << 16).astype("<u4"), 4 // bits
    shifted = (pieces[i::each] << 4 * bits * i for i in range(each))
    words: Array = functools.reduce(np.bitwise_or, shifted)
    return words.view(np.uint8)


def _spread(data: Array, run: int, bits: int) -> Array:
    """The lowest field of each of `run` bytes, then the next field of each, and so on."""
    eights, mask = _copied(data).view("<u8"), 0x01010101_01010101 * ((1 << bits) - 1)
    runs = [(eights >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=-1).view(np.uint8).reshape(len(data), -1)


def _copied(rows: Array) -> Array:
    """Contiguous. Each row moves as one item."""
    return rows.view(f"V{rows.shape[1]}").copy().view(np.uint8)


def _taken_apart(kind: str, raw: Array) -> list[Array]:
    """For each block: its codes in order, and then the bytes that follow them in a unit."""
    if kind == "q8_0":
        return [_copied(raw[:, 2:]) ^ 0x80, raw[:, :2]]
    if kind == "q4_0":
        return [_spread(raw[:, 2:], 16, 4), raw[:, :2]]
    if kind == "q5_0":
        high = np.unpackbits(_copied(raw[:, 2:6]), bitorder="little").reshape(len(raw), -1)
        return [_spread(raw[:, 6:], 16, 4) | high * 16, raw[:, :2]]
    if kind == "q6_k":
        codes = _spread(raw[:, :128], 64, 4) | _spread(raw[:, 128:192], 32, 2) * 16
        return [codes, raw[:, 192:], np.zeros_like(raw[:, :2])]
    codes = _spread(raw[:, -128:], 32, 4)
    if kind == "q5_k":
        codes |= _spread(raw[:, 16:48], 32, 1) * 16
    # Eight scales and eight minima of six bits each. The last four of each are split in two.
    scales, minima, shared = raw[:, 4:8], raw[:, 8:12], raw[:, 12:16]
    later = (shared & 15) | scales >> 6 << 4, shared >> 4 | minima >> 6 << 4
    return [codes, scales & 63, later[0], minima & 63, later[1], raw[:, :4]]
