"""Stable sorts of integer keys along the last axis. They give each key's old position, or value."""

import itertools
from typing import TYPE_CHECKING

from tenport.backends.cuda import scan
from tenport.backends.cuda.actions import Call, Kernels
from tenport.backends.cuda.render import Source, template
from tenport.compiler.buffer_assignment import ALIGNMENT
from tenport.compiler.plan import LibraryStep, Place
from tenport.dtypes import DType, s32, u32
from tenport.graph import Node

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context
    from tenport.backends.cuda.driver import Handle

# The longest row that a block's shared memory holds, and how much of it each thread has.
_BLOCK_ROW, _ITEMS = 4096, 8
# With fewer keys than this, a radix sort's time is all in starting its many kernels.
_MANY_KEYS = 1 << 20
_DIGITS, _TILE_BYTES = 256, 16 << 10


def is_too_long(node: Node) -> bool:
    """Positions are held in 32 bits."""
    return node.dtype is not s32


def suits_bitonic(node: Node) -> bool:
    return node.shape[-1] <= _BLOCK_ROW


def suits_radix(node: Node) -> bool:
    shortest = _BLOCK_ROW // 2 if node.size >= _MANY_KEYS else _BLOCK_ROW
    fits = node.dtype is s32 if node.op == "argsort" else node.dtype.size == 4
    return fits and shortest < node.shape[-1] < 1 << 31


def _key_names(dtype: DType) -> dict[str, object]:
    """With its sign flipped, a signed key is in order as an unsigned one."""
    sign = f"((KEY){int(dtype.is_signed)} << {dtype.bits - 1})"
    return {"KEY": f"u{dtype.bits}", "KEY_BYTES": dtype.size, "SIGN": sign}


def bitonic(step: LibraryStep, _stream: "Handle") -> Source:
    (keys,), size = step.node.inputs, step.node.shape[-1]
    rows, padded = keys.size // size, max(_ITEMS, 1 << (size - 1).bit_length())
    threads = max(128, padded // _ITEMS)
    text = template({**_key_names(keys.dtype), "THREADS": threads}, "rows.cuh", "bitonic_sort.cuh")
    return Source(text, -(-rows * padded // (threads * _ITEMS)), threads, (rows, size, padded))


def radix(context: "Context", step: LibraryStep, stream: "Handle") -> Kernels:
    """One pass for each byte of the keys, lowest first, back and forth between two buffers."""
    (given, *values), size = step.node.inputs, step.node.shape[-1]
    result = Place(1 + len(values), 0)
    rows, tile = given.size // size, _TILE_BYTES // given.dtype.size
    tiles = -(-size // tile)
    sizes = [given.nbytes, given.nbytes, step.node.nbytes, *[4 * rows * _DIGITS * tiles] * 2]
    starts = itertools.accumulate((-(-n // ALIGNMENT) * ALIGNMENT for n in sizes), initial=0)
    odd_keys, even_keys, odd_order, counts, sums, rest = (
        Place(result.word + 1, start) for start in starts
    )
    summing, more = scan.calls(u32, rows, _DIGITS * tiles, counts, sums, rest)
    names = _key_names(given.dtype) | {"TILE": tile, "HAS_VALUES": len(values)}
    count, move = (template(names | {"COUNTS": flag}, "radix_sort.cuh") for flag in (1, 0))

    calls: list[Call] = []
    keys, order = Place(0, 0), Place(1, 0)
    targets = itertools.cycle([(odd_keys, odd_order), (even_keys, result)])
    for shift, target in zip(range(0, given.dtype.bits, 8), targets):
        launch = rows * tiles, _DIGITS, (size, tiles, shift)
        calls += [(Source(count, *launch), [keys, counts]), *summing]
        calls.append((Source(move, *launch), [keys, order, sums, *target]))
        keys, order = target
    return Kernels(context, stream, calls, rest.offset + more)
