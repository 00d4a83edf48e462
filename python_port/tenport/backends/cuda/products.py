"""Products and convolutions on Hopper's tensor cores, with any elementwise epilogue."""

import math

from tenport.backends.codegen.tiling import TILE_ROWS
from tenport.backends.cuda.epilogue import Epilogue
from tenport.backends.cuda.render import Source, template
from tenport.backends.cuda.tensor_maps import Boxes, Pixels, boxes_of
from tenport.backends.providers import Declined
from tenport.compiler.plan import LibraryStep, View
from tenport.dtypes import DType
from tenport.graph import Node

_DEPTH, _HEIGHT, _THIN_HEIGHT = 64, TILE_ROWS, 64
# For each width of a tile: how many stages of operands and how many results fit in shared memory,
# and for how many warps of the epilogue the sums leave registers.
_ROOM = {256: (3, 1, 3), 192: (4, 1, 7), 128: (5, 2, 8), 64: (8, 2, 8)}
_BARRIER_BYTES = 256
# Three thin blocks fit in one multiprocessor, so that the next kernel's can wait beside two.
_THIN_BYTES = 74 << 10
# Below these, a product is over too soon for an epilogue to pay for its compiling.
_LEAST_WORK, _LEAST_WEIGHTS = 1 << 28, 1 << 17
_CACHE_BYTES = 64 << 20
_LIGHT_EPILOGUE, _SHORT_INNER = 16, 2048
_LONG_BLOCK, _FINE_WAVES = 16, 4


def _fits(node: Node, capability: int) -> bool:
    largest = max(x.size for x in (node, *node.inputs))
    return capability == 90 and node.dtype.is_half and node.shape[-1] % 8 == 0 and largest < 1 << 31


def suits_thin(node: Node, capability: int) -> bool:
    is_thin = node.rank == 2 and node.shape[0] <= _THIN_HEIGHT
    is_large = node.inputs[1].size > _LEAST_WEIGHTS
    return _fits(node, capability) and is_thin and is_large


def outgrows_cache(node: Node) -> bool:
    """Then a trial is fair. Decoding has none, since ours overlaps the kernels around it."""
    weights = node.inputs[1]
    return weights.nbytes >= _CACHE_BYTES and (node.shape[0] > 8 or weights.op != "transpose")


def suits_wide(node: Node, capability: int) -> bool:
    is_wide = node.rank == 2 and node.shape[0] > _THIN_HEIGHT
    return (
        _fits(node, capability) and is_wide and node.size * node.inputs[1].shape[0] >= _LEAST_WORK
    )


def rivals_library(node: Node, capability: int) -> bool:
    """With a bias and a short inner axis, much of the time is the epilogue's, which ours hides."""
    (inner, _), adds = node.inputs[1].shape[-2:], len(node.inputs) > 2
    is_short = inner <= _SHORT_INNER and node.size * inner >= 4 * _LEAST_WORK
    return adds and is_short and suits_wide(node, capability)


def suits_convolution(node: Node, capability: int) -> bool:
    """The bounds are those of the copy engine's fields."""
    attrs, (x, kernel) = node.attrs, node.inputs[:2]
    reaches = [(taps - 1) * gap for taps, gap in zip(kernel.shape[1:-1], attrs["dilation"])]
    is_plain = "channels_last" in attrs and attrs["groups"] == 1 and x.shape[-1] % 8 == 0
    is_near = max(*reaches, *attrs["padding"]) < 128 and max(attrs["strides"]) <= 8
    return _fits(node, capability) and node.rank <= 4 and is_plain and is_near


def reads_convolution(_node: Node, position: int, view: View) -> bool:
    return _filters(view) is not None if position else view.is_contiguous and view.offset % 8 == 0


def _weights(
    view: View, inner: tuple[int, int], taps: tuple[int, int], columns: tuple[int, int]
) -> Boxes | None:
    if columns[1] == 1:
        axes, box = (columns, inner, taps), (64, _DEPTH, 1)
    else:
        axes, box = (inner, taps, columns), (_DEPTH, 1, 64)
    return boxes_of(view, axes, box)


def _filters(view: View) -> Boxes | None:
    columns, *taps, inner = zip(view.shape, view.strides)
    taps = [axis for axis in taps if axis[0] > 1] or [(1, 0)]
    if taps[0][0] * taps[0][1] != math.prod(size for size, _ in taps) * taps[-1][1]:
        return None
    return _weights(view, inner, (math.prod(size for size, _ in taps), taps[-1][1]), columns)


def _matrices(step: LibraryStep, height: int) -> tuple[Boxes, Boxes]:
    a, b = step.views[:2]
    inner, columns = zip(b.shape, b.strides)
    rows = boxes_of(a, tuple(zip(a.shape, a.strides))[::-1], (_DEPTH, height))
    weights = _weights(b, inner, (1, 0), columns)
    if rows is None or weights is None:
        raise Declined
    return rows, weights


def wgmma(
    dtype: DType, size: int, transposed: str, in_registers: bool = False
) -> dict[str, object]:
    """For hopper.cuh. `size` is the result's width, and `transposed` the last operands.

    The left operand is a descriptor, or else four registers.
    """
    count = size // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    product = f"wgmma.mma_async.sync.aligned.m64n{size}k16.f32.{dtype}.{dtype}"
    written = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    left, read = f"%{count + 2}", '"l"(a)'
    if in_registers:
        left = f"{{{', '.join(f'%{count + 2 + i}' for i in range(4))}}}"
        read = ", ".join(f'"r"(a[{i}])' for i in range(4))
    return dict.fromkeys(["IN_REGISTERS"] * in_registers, 1) | {
        "WGMMA(sums, a, b, adds)": (
            f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; {product} {{{sums}}},'
            f' {left}, %{count}, p, 1, 1, {transposed}; }}"'
            f' : {written} : "l"(b), "r"(adds), {read})'
        )
    }


def _names(step: LibraryStep, weights: Boxes, size: int, transposed: str) -> dict[str, object]:
    node = step.node
    return wgmma(node.dtype, size, transposed) | {
        "HALF": f'"{node.dtype}"',
        "WIDEN": f"from_{node.dtype}",
        "INNER": f"{step.views[0].shape[-1]}u",
        "COLUMNS": f"{node.shape[-1]}u",
        "ACROSS": _lies_across(weights),
    }


def _lies_across(weights: Boxes) -> int:
    """Whether neighbours in memory are neighbouring columns."""
    return int(weights.box[2] == 1)


def thin(step: LibraryStep, processors: int) -> Source:
    (rows, columns), epilogue = step.node.shape, Epilogue(step)
    height = max(8, 1 << (rows - 1).bit_length())
    a, b = _matrices(step, height)
    if not epilogue.stays_within(64):
        raise Declined
    tiles, steps, split = -(-columns // 64), -(-a.sizes[0] // _DEPTH), 1
    # Long blocks are cut finer still. Dependent launch places them unevenly, which short ones mend.
    # With more rows, adding up the blocks' sums would cost more than that saves.
    waves = _FINE_WAVES if rows == 1 else 1
    while split < 8 and steps >= 4 * split:
        if tiles * split > processors * (waves if steps > _LONG_BLOCK * split else 1):
            break
        split *= 2
    stage, rest = 128 * (64 + height), 288 * height + _BARRIER_BYTES
    stages = min((_THIN_BYTES - rest) // stage, -(-steps // split))
    names = _names(step, b, height, f"{_lies_across(b)}, 0")
    names |= {"HEIGHT": f"{height}u", "SPLIT": split, "STAGES": stages}
    text = template(names, "hopper.cuh") + epilogue.text(12, 1, is_rounded=False)
    text += template({}, "thin_product.cuh")
    return Source(text, tiles * split, 256, (rows,), stages * stage + rest, (a, b))


def wide(step: LibraryStep, processors: int) -> Source:
    node, epilogue = step.node, Epilogue(step)
    rows, columns = node.size // node.shape[-1], node.shape[-1]
    a: Boxes | Pixels
    if node.op == "matmul":
        (a, b), geometry = _matrices(step, _HEIGHT), {"CONVOLVES": 0, "TAPS": 1}
    else:
        a, b, geometry = _convolution(step)
    widths = [width for width in _ROOM if epilogue.stays_within(width)]
    if not widths:
        raise Declined
    steps = geometry["TAPS"] * -(-a.sizes[0] // _DEPTH)
    width = fastest(widths, rows, columns, steps, epilogue.operations, processors)

    stages, results, finishers = _ROOM[width]
    names = _names(step, b, width, f"0, {_lies_across(b)}") | geometry
    names |= {"WIDTH": width, "STAGES": stages, "RESULTS": results, "FINISHERS": finishers}
    # More rows at a time keep more loads in flight.
    unroll = 4 if width == 256 or epilogue.operations <= _LIGHT_EPILOGUE else 2
    text = template(names, "tensor_cores.cuh", "hopper.cuh")
    text += epilogue.text(256 * finishers // width, unroll, is_rounded=True)
    text += template({}, "wide_product.cuh")
    size = 128 * stages * (_HEIGHT + width) + 2 * results * _HEIGHT * width + _BARRIER_BYTES
    blocks = min(_tiles(rows, columns, width), processors)
    return Source(text, blocks, 32 * (9 + finishers), (rows,), size, (a, b))


def _tiles(rows: int, columns: int, width: int) -> int:
    return -(-rows // _HEIGHT) * -(-columns // width)


def fastest(
    widths: list[int], rows: int, columns: int, steps: int, operations: int, processors: int
) -> int:
    """By an estimate in cycles, fitted to an H200, which spares compiling them all."""

    def cycles(width: int) -> float:
        multiplying = max(4 * width + 56, 420) * (steps + 0.5)
        finishing = width * operations * (2.6 if width == 256 else 1.4) + 400
        waves = -(-_tiles(rows, columns, width) // processors)
        return waves * max(multiplying, finishing) + min(multiplying, finishing)

    return min(widths, key=cycles)


def _convolution(step: LibraryStep) -> tuple[Pixels, Boxes, dict[str, int]]:
    """A line counts as an image with a height of one."""
    node, (x, kernel) = step.node, step.views
    line = node.rank == 3
    sizes, taps, out = ((1,) * line + v.shape[1:-1] for v in (x, kernel, node))
    strides, gaps = ((1,) * line + tuple(node.attrs[name]) for name in ("strides", "dilation"))
    pads = (0,) * line + tuple(node.attrs["padding"])
    first = tuple(-pad for pad in pads)
    last = tuple(pad - (n - 1) * gap for pad, n, gap in zip(pads, taps, gaps))
    shape = (x.shape[-1], *sizes[::-1], x.shape[0])
    pixels = Pixels(shape, first[::-1], last[::-1], strides[::-1], _DEPTH, _HEIGHT)
    names = {"CONVOLVES": 1, "TAPS": math.prod(taps), "TAPS_X": taps[1]}
    names |= {"OUT_HEIGHT": out[0], "OUT_WIDTH": out[1]}
    for name, pair in (("STRIDE", strides), ("PAD", pads), ("GAP", gaps)):
        names |= {f"{name}_Y": pair[0], f"{name}_X": pair[1]}
    filters = _filters(kernel)
    assert filters is not None
    return pixels, filters, names
