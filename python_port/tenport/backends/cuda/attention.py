"""Our own attention kernels: for few keys, for few queries, for Hopper, and for f32."""

from typing import TYPE_CHECKING

from tenport.backends.cuda.actions import Kernels
from tenport.backends.cuda.products import wgmma
from tenport.backends.cuda.render import Source, template
from tenport.backends.cuda.scalar_ops import number
from tenport.backends.cuda.tensor_maps import boxes_of
from tenport.backends.providers import Declined
from tenport.compiler.plan import LibraryStep, Place
from tenport.dtypes import f32
from tenport.graph import Node, Shape

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context
    from tenport.backends.cuda.driver import Handle

_STATIC_SHARED_BYTES = 48 << 10
# A block of a decoding kernel takes at least this many turns before a second kernel pays.
_TURNS = 2
_SHORT_HEADS, _DECODING_HEADS = (16, 32, 48, 64), (32, 64, 96, 128, 256)
# Two blocks with this many stages of keys and values fit in one multiprocessor.
_STAGES, _STAGE_BYTES = 6, 16 << 10
# From this many keys, cuDNN is faster if none is hidden.
_MANY_KEYS = 2048


def _has_heads(node: Node, sizes: tuple[int, ...]) -> bool:
    if node.op != "attention":
        return False
    q, _, v = node.inputs[:3]
    return q.shape[3] == v.shape[3] and q.shape[3] in sizes and q.size < 1 << 31


def _is_half(node: Node, capability: int) -> bool:
    return capability >= 80 and node.inputs[0].dtype.is_half


def suits_short(node: Node, capability: int) -> bool:
    """Over at most 128 keys, a general kernel's set-up costs more than the work."""
    is_narrow = _has_heads(node, _SHORT_HEADS)
    return is_narrow and _is_half(node, capability) and node.inputs[1].shape[1] <= 128


def suits_short_gradient(node: Node, capability: int, shared_bytes: int) -> bool:
    if node.op != "attention_gradient":
        return False
    q, k, v = node.inputs[3:6]
    is_plain = q.shape[2:] == k.shape[2:] == v.shape[2:] and 3 * max(q.size, k.size) < 1 << 31
    is_small = max(q.shape[1], k.shape[1]) <= 128 and q.shape[3] in _SHORT_HEADS
    fits = _gradient_sizes(q.shape, k.shape[1])[1] <= shared_bytes
    return is_plain and is_small and fits and _is_half(node, capability)


def is_ours(node: Node, capability: int, shared_bytes: int) -> bool:
    """Whether one of the kernels for half types here comes ahead of cuDNN."""
    forward = (suits(node, capability) for suits in (suits_short, suits_decoding, suits_flash))
    return any(forward) or suits_short_gradient(node, capability, shared_bytes)


def suits_decoding(node: Node, capability: int) -> bool:
    is_whole = _has_heads(node, _DECODING_HEADS)
    return is_whole and _is_half(node, capability) and _rows(node) <= 16


def suits_paged(node: Node, capability: int) -> bool:
    """A warp's turn must lie within one page."""
    q, k, _, tables, _ = node.inputs
    fits = q.shape[3] in _DECODING_HEADS and max(q.size, tables.size) < 1 << 31
    is_even = k.shape[1] % 16 == 0 and q.shape[2] <= 16 * k.shape[2] and q.dtype is k.dtype
    return fits and is_even and _is_half(node, capability)


def suits_flash(node: Node, capability: int) -> bool:
    is_tall = _has_heads(node, (64,)) and node.inputs[0].shape[1] > 64
    is_plain = len(node.inputs) == 3 and not node.attrs["causal"]
    is_long = is_plain and node.inputs[1].shape[1] >= _MANY_KEYS
    return is_tall and not is_long and capability == 90 and _is_half(node, capability)


def suits_full(node: Node, shared_bytes: int) -> bool:
    """With few queries or few blocks, the definition's products fill the device better."""
    if not _has_heads(node, (32, 64, 96, 128)) or node.inputs[0].dtype is not f32:
        return False
    batch, tokens, heads, dim = node.inputs[0].shape
    return tokens > 64 and batch * heads * tokens >= 1 << 12 and _full_bytes(dim) <= shared_bytes


def _rows(node: Node) -> int:
    q, k = node.inputs[:2]
    return q.shape[1] * q.shape[2] // k.shape[2]


def _full_bytes(dim: int) -> int:
    return 4 * (256 * (dim + 4) + 128 * 72)


def _gradient_sizes(queries: Shape, keys: int) -> tuple[int, int]:
    """The warps of a block, and its shared memory."""
    warps = -(-max(queries[1], keys) // 16)
    return warps, 32 * warps * (4 * (queries[3] + 8) + 16 * warps + 8)


def _names(step: LibraryStep) -> dict[str, object]:
    is_forward = step.node.op == "attention"
    if is_forward and step.results[0] is None:
        raise Declined
    views = dict(zip("QKVB", step.views) if is_forward else zip("GQKVB", step.views[2:]))
    node, q, k, last = step.node, views["Q"], views["K"], step.views[-1].base.dtype
    _, tokens, heads, dim = q.shape
    names: dict[str, object] = {
        **{"TOKENS": tokens, "KEYS": k.shape[1], "HEADS": heads, "DIM": dim},
        "SHARING": heads // k.shape[2],
        "HALF": f'"{q.base.dtype}"',
        "SCALE": number(node.attrs["scale"], f32),
        "CAUSAL": int(node.attrs["causal"]),
        "BIAS": int("B" in views),
        "BIAS_TYPE": last,
        "FROM_BIAS": f"from_{last}" if last.is_half else "",
        "LOGS": int(is_forward and step.results[1] is not None),
    }
    for letter, view in views.items():
        suffix = "ULL" if view.base.size >> 32 else "U"
        for axis, (size, stride) in enumerate(zip(view.shape[:3], view.strides)):
            names[f"{letter}{axis}"] = f"{stride * (size > 1)}{suffix}"
    return names


def _short_text(names: dict[str, object], kernel: str) -> str:
    return template(names, "tensor_cores.cuh", "staging.cuh", "short_attention.cuh", kernel)


def short(step: LibraryStep, _stream: "Handle") -> Source:
    (batch, tokens, heads, dim), keys = step.views[0].shape, step.views[1].shape[1]
    warps = max(2, min(4, -(-tokens // 16)))
    names = _names(step) | {"WARPS": warps, "WIDTH": heads * dim, "PADDED": -(-keys // 16) * 16}
    text = _short_text(names, "short_attention_forward.cuh")
    return Source(text, batch * heads * -(-tokens // (16 * warps)), 32 * warps, ())


def short_gradient(step: LibraryStep, _stream: "Handle") -> Source:
    q, k = step.views[3:5]
    warps, size = _gradient_sizes(q.shape, k.shape[1])
    is_joined, width = "joined" in step.node.attrs, q.shape[2] * q.shape[3]
    results = zip(("dq", "dk", "dv"), step.results * 3)
    used = [name for name, y in results if y]
    names = _names(step) | {f"HAS_{name.upper()}": 1 for name in used}
    if is_joined:
        names |= {"dk": f"(dq + {width})", "dv": f"(dq + {2 * width})", "RESULTS": "u16* dq,"}
    else:
        names |= {"RESULTS": "".join(f"u16* {name}, " for name in used)}
    names |= {"WIDTH": width * (3 if is_joined else 1)}
    names |= {"WARPS": warps, "PADDED": 16 * warps, "WIDEN": f"from_{q.base.dtype}"}
    text = _short_text(names, "short_attention_gradient.cuh")
    return Source(text, q.shape[0] * q.shape[2], 32 * warps, (), size)


def flash(step: LibraryStep, _stream: "Handle") -> Source:
    (batch, tokens, heads, dim), keys = step.views[0].shape, step.views[1].shape[1]
    found = (
        boxes_of(v, (*zip(v.shape, v.strides),)[::-1], (dim, 1, 64, 1)) for v in step.views[:3]
    )
    maps, stages = tuple(filter(None, found)), min(_STAGES, -(-keys // 64))
    assert len(maps) == 3
    names = _names(step) | wgmma(step.views[0].base.dtype, 64, "0, 0") | {"STAGES": stages}
    text = template(names, "tensor_cores.cuh", "hopper.cuh", "flash_attention.cuh")
    size = (1 + stages) * _STAGE_BYTES + 128
    return Source(text, batch * heads * -(-tokens // 128), 256, (), size, maps)


def full(step: LibraryStep, _stream: "Handle") -> Source:
    batch, tokens, heads, dim = step.views[0].shape
    text = template(_names(step), "staging.cuh", "full_attention.cuh")
    return Source(text, batch * heads * -(-tokens // 128), 128, (), _full_bytes(dim))


def decoding(context: "Context", step: LibraryStep, stream: "Handle") -> Source | Kernels:
    batch, keys, groups, dim = step.views[1].shape
    names = _names(step) | {"PAGE": 0, "WINDOW": 0}
    return _over_keys(context, step, stream, names, (batch * groups, _rows(step.node), keys, dim))


def paged(context: "Context", step: LibraryStep, stream: "Handle") -> Source | Kernels:
    node, (q, k, _, tables, _) = step.node, step.views
    (batch, tokens, heads, dim), (_, page, groups, _) = q.shape, k.shape
    sharing, keys = heads // groups, tables.shape[1] * page
    chunk = max(n for n in range(1, 16 // sharing + 1) if tokens % n == 0)
    names: dict[str, object] = {
        **{"TOKENS": chunk, "CHUNKS": tokens // chunk, "KEYS": keys, "PAGE": page},
        **{"HEADS": heads, "DIM": dim, "SHARING": sharing, "WINDOW": node.attrs["window"]},
        **{"CAUSAL": 1, "BIAS": 0, "LOGS": 0, "HALF": f'"{node.dtype}"'},
        "SCALE": number(node.attrs["scale"], f32),
    }
    for letter, length, count in (("Q", chunk, heads), ("K", page, groups), ("V", page, groups)):
        strides = length * count * dim, count * dim, dim
        names |= {f"{letter}{axis}": f"{stride}U" for axis, stride in enumerate(strides)}
    sizes = batch * tokens // chunk * groups, chunk * sharing, keys, dim
    return _over_keys(context, step, stream, names, sizes, page)


def _over_keys(
    context: "Context",
    step: LibraryStep,
    stream: "Handle",
    names: dict[str, object],
    sizes: tuple[int, int, int, int],
    page: int = 0,
) -> Source | Kernels:
    blocks, rows, keys, dim = sizes
    turn, part_bytes = 32 if dim <= 64 and page % 32 == 0 else 16, 4 * rows * (dim + 2)
    is_sparse = blocks < context.processors
    most = 12 if is_sparse and dim <= 128 else 8 if blocks <= 2 * context.processors else 4
    warps = min(most, -(-keys // turn), _STATIC_SHARED_BYTES // part_bytes)
    parts = max(1, min(context.processors // blocks, keys // (_TURNS * warps * turn)))
    names = names | {"WARPS": warps, "TURN": turn, "PARTS": parts}
    first, second = (
        template(names | {"MERGES": flag}, "tensor_cores.cuh", "decode_attention.cuh")
        for flag in (0, 1)
    )
    source = Source(first, blocks * parts, 32 * warps, ())
    if parts == 1:
        return source
    *places, scratch = (Place(word, 0) for word in range(len(step.views) + len(step.outputs) + 1))
    outputs = places[len(step.views) :]
    lengths = places[4:5] if page else []
    calls = [
        (source, [*places, scratch]),
        (Source(second, blocks * rows, dim, ()), [scratch, *lengths, *outputs]),
    ]
    return Kernels(context, stream, calls, source.blocks * part_bytes)
