"""Running sums and sorting, which other devices take from a library. Both work in rounds."""

from tenport.backends.webgpu import scalar_ops
from tenport.backends.webgpu.shader import Bindings, Dispatch, Shader
from tenport.compiler.plan import LibraryStep
from tenport.dtypes import s32
from tenport.graph import Node
from tenport.ops.build import add, compare, count_along, fold, reshape_to, where
from tenport.ops.indexing import pick
from tenport.ops.layout import cut_axis, new_axis, padded

# Short runs are summed, or ranked, by comparing every pair in them.
_SUMMED, _RANKED = 16, 64


def merge_sort(keys: Node) -> Node:
    order, run = Node("argsort", (keys,), keys.shape, s32, {"first": True}), _RANKED
    while run < keys.shape[-1]:
        order = Node("argsort", (keys, order), keys.shape, s32, {"run": run})
        run *= 2
    return order


def sort_by_key(keys: Node, x: Node) -> Node:
    return pick(x, merge_sort(keys), x.rank - 1)


def is_round(node: Node) -> bool:
    """A whole sort has no attributes, and no shader."""
    return bool(node.attrs)


def running_sum(x: Node) -> Node:
    *lead, size = x.shape
    if size <= _SUMMED:
        earlier = compare("less_equal", *(count_along((size, size), axis) for axis in (1, 0)))
        return fold("sum", where(earlier, new_axis(x, -2), 0), (x.rank,))
    runs, unchanged = -(-size // _SUMMED), [(0, 0, 0)] * len(lead)
    whole = padded(x, 0, [*unchanged, (0, runs * _SUMMED - size, 0)])
    within = running_sum(reshape_to(whole, (*lead, runs, _SUMMED)))
    totals = reshape_to(cut_axis(within, -1, _SUMMED - 1, 1), (*lead, runs))
    before = padded(running_sum(totals), 0, [*unchanged, (1, -1, 0)])
    return cut_axis(reshape_to(add(within, new_axis(before, -1)), whole.shape), -1, 0, size)


def render(step: LibraryStep, bindings: Bindings) -> list[Dispatch]:
    """One round of a stable merge sort. Each thread finds where its own element goes."""
    node, dtype = step.node, step.node.inputs[0].dtype
    shader = Shader(bindings, [x.dtype for x in (*step.inputs, node)])
    lines, merges = shader.lines, "run" in node.attrs
    shader.name_parameters(size=node.shape[-1], run=node.attrs.get("run", _RANKED))
    lines += ["let mine = item % size;", "let row = item - mine;", "let first = mine - mine % run;"]

    def look_up(name: str, at: str) -> None:
        position = shader.read(1, f"row + {at}")[0] if merges else at
        lines.append(f"let {name}_position = u32({position});")
        lines.append(f"let {name} = {shader.read(0, f'row + {name}_position')[0]};")

    less, equal = (scalar_ops.apply(op, dtype, ["other", "key"]) for op in ("less", "equal"))
    ahead = f"({less} | ({equal} & u32(other_position < key_position)))"
    look_up("key", "mine")
    if merges:
        lines += [
            "let beside = min(first ^ run, size);",
            "var low = beside;",
            "var high = min(beside + run, size);",
            "while (low < high) { let middle = (low + high) / 2u;",
        ]
        look_up("other", "middle")
        lines += [
            f"if ({ahead} != 0u) {{ low = middle + 1u; }} else {{ high = middle; }} }}",
            "let rank = (first & ~run) + mine - first + low - beside;",
        ]
    else:
        lines += ["var rank = first;", "for (var i = first; i < min(first + run, size); i++) {"]
        look_up("other", "i")
        lines.append(f"rank += {ahead}; }}")
    lines.append(shader.write(len(step.inputs), "row + rank", ["key_position"]))
    return [shader.dispatch_each(node.size)]
