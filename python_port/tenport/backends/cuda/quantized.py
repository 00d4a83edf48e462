"""Products with a packed weight. Where none suits, the weight is unpacked for cuBLAS."""

from tenport.backends.cuda.products import wgmma
from tenport.backends.cuda.render import Source, template
from tenport.backends.cuda.tensor_maps import Boxes
from tenport.compiler.plan import LibraryStep
from tenport.dtypes import bf16, f16, f64
from tenport.graph import Node
from tenport.ops.block_quantized import FORMATS, STRIP
from tenport.ops.quantized import STEP

# A wide block's strips, and its warps, whose sums fill the shared memory that it may declare.
SIDES, _WIDE_WARPS = 4, 12
# What the stages of a tall kernel may take of a multiprocessor's shared memory.
_STAGES_BYTES = 216 << 10


def _on_tensor_cores(node: Node, capability: int) -> bool:
    return node.dtype.is_half and capability >= 80


def suits(node: Node, capability: int) -> bool:
    x = node.inputs[0]
    most = 128 if _on_tensor_cores(node, capability) else 32
    fits = x.shape[0] <= most and max(x.size, node.size) < 1 << 31
    return fits and node.dtype is not f64 and not node.attrs["transposed"]


def suits_wide(node: Node, capability: int) -> bool:
    """Narrow blocks each read all of x, which for many rows is more than their weights."""
    rows, columns = node.shape
    fits = suits_blocks(node, capability) if node.op == "block_matmul" else suits(node, capability)
    is_large = rows > 16 and columns >= 2048 and columns % (STRIP * SIDES) == 0
    return fits and is_large and _on_tensor_cores(node, capability)


def render(node: Node, capability: int, sides: int = 1) -> Source:
    (rows, size), columns, bits = node.inputs[0].shape, node.shape[1], node.attrs["bits"]
    group, cores = size // node.inputs[2].shape[0], _on_tensor_cores(node, capability)
    tiles = (8, 16, 32) if cores else (1, 2, 4, 8)
    tile = next((n for n in tiles if n >= rows), tiles[-1])
    run = next(n for n in (16 // bits if cores or tile < 4 else 2, 2, 1) if group // STEP % n == 0)
    # The smallest tile waits on memory, and needs many loads in flight: from each warp where its
    # runs are long, and otherwise from more warps.
    is_deep = cores and tile == tiles[0] and run * bits == 16
    warps = min(16 if tile == tiles[0] and not is_deep else 8, size // STEP // run)
    warps, unroll = _WIDE_WARPS if sides > 1 else warps, 4 if is_deep else 1
    names = {
        **{"BITS": bits, "SIZE": size, "COLUMNS": columns, "GROUP": group, "TILE": tile},
        "RUN": run,
        "WARPS": warps,
        "SIDES": sides,
        "UNROLL": unroll,
        "TENSOR_CORES": int(cores),
        "T": node.dtype,
        "HALF": f'"{node.dtype}"',
        "IS_F16": int(node.dtype is f16),
        "WIDEN(x)": f"from_{node.dtype}(x)" if node.dtype.is_half else "x",
        "NARROW(x)": {f16: "to_f16(x)", bf16: "to_bf16(round_bf16(x))"}.get(node.dtype, "x"),
    }
    blocks = -(-columns // (32 * sides)) * -(-rows // tile)
    return Source(template(names, "quantized.cuh"), blocks, 32 * warps, (rows,))


def suits_tall(node: Node, capability: int) -> bool:
    (rows, columns), largest = node.shape, max(x.size for x in (node, *node.inputs))
    is_plain = node.dtype.is_half and not node.attrs["transposed"] and columns % 32 == 0
    return capability == 90 and is_plain and rows > 16 and largest < 1 << 31


def tall_tiles(rows: int, size: int, columns: int, processors: int) -> tuple[int, int]:
    """The rows of a tile, and how many blocks share one."""
    height, across, split = min(256, 1 << (rows - 1).bit_length()), -(-columns // 128), 1
    if height == 256 and 4 * -(-rows // 256) * across < 3 * processors:
        height = 128
    tiles = -(-rows // height) * across
    # A cluster of four must lie within one group of multiprocessors, which leaves some of them out.
    for more, room in ((2, processors), (4, processors * 7 // 8)):
        split = more if tiles * more <= room and size >= 512 * more else split
    return height, split


def render_tall(step: LibraryStep, processors: int) -> Source:
    node, (x, words, scales), bits = step.node, step.node.inputs, step.node.attrs["bits"]
    (rows, size), columns = x.shape, node.shape[1]
    height, split = tall_tiles(rows, size, columns, processors)
    phases, stage = 2 if height <= 64 else 1, 128 * height + 1024 * (bits + 1)
    stages = min(16, _STAGES_BYTES // stage) // phases * phases
    names = wgmma(node.dtype, height, "0", in_registers=True) | {
        **{"BITS": bits, "INNER": f"{size}u", "COLUMNS": f"{columns}u", "HALF": f'"{node.dtype}"'},
        **{"HEIGHT": height, "SPLIT": split, "STAGES": stages, "PHASES": phases},
        "GROUP": f"{size // scales.shape[0]}u",
    }
    # The copy engine takes a word for two halves, and so 32 columns for a row of a tile.
    maps = (
        Boxes((size, rows), (2 * size,), (64, height)),
        Boxes((64, words.shape[0], columns // 32), (4 * columns, 128), (64, 2 * bits, 4)),
    )
    text = template(names, "tensor_cores.cuh", "hopper.cuh", "packed_product.cuh")
    blocks = -(-rows // height) * -(-columns // 128) * split
    return Source(text, blocks, 256 * phases + 128, (rows,), stages * (stage + 16), maps)


def suits_blocks(node: Node, capability: int) -> bool:
    x, blocks = node.inputs
    fits = x.shape[0] <= 128 and max(x.size, node.size) < 1 << 31 and blocks.shape[3] == STRIP
    return fits and _on_tensor_cores(node, capability)


def render_blocks(node: Node, processors: int, sides: int = 1) -> Source:
    (rows, size), columns, form = node.inputs[0].shape, node.shape[1], FORMATS[node.attrs["type"]]
    tile = next((n for n in (8, 16) if n >= rows), 32)
    count = columns // (STRIP * sides) * -(-rows // tile)
    # Sixteen warps to a multiprocessor, in blocks so small that all run at once if they can. Each
    # has as many runs in flight as there are registers for.
    together = next((n for n in (1, 2) if count <= n * processors), 4) if tile == 8 else 2
    warps = min(16 // together, size // (128 if form.is_nested else 64))
    is_light = tile == 8 and form.low + form.high == 4 and not form.is_nested
    depth = 4 if is_light and together > 1 else 2
    if form.is_nested and (tile > 8 or form.high):
        depth = 1
    if sides > 1:
        warps, together = _WIDE_WARPS, 1
    parts = ("unit", "low", "high", "offset", "group", "has_minimum", "words")
    places = ("high_at", "scales_at", "minima_at")
    names = {
        **{name.upper(): int(getattr(form, name)) for name in (*parts, *places)},
        **{"NESTED": int(form.is_nested), "SIZE": size, "COLUMNS": columns, "TILE": tile},
        **{"WARPS": warps, "DEPTH": depth, "SIDES": sides, "BLOCKS": together},
        **{"EARLY": int(tile == 8), "HALF": f'"{node.dtype}"', "IS_F16": int(node.dtype is f16)},
    }
    text = template(names, "tensor_cores.cuh", "block_product.cuh")
    return Source(text, count, 32 * warps, (rows,))
