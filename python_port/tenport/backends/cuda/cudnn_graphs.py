"""Attention and convolution through cuDNN, which reads strided operands in place."""

import functools
import importlib.util
import logging
import subprocess
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenport import background
from tenport.backends.cuda import cudnn_frontend, cudnn_plans, driver, libraries
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.cudnn_plans import Described, Problem
from tenport.backends.cuda.driver import Handle
from tenport.backends.cuda.workbench import Workbench
from tenport.backends.providers import Declined
from tenport.compiler.buffer_assignment import aligned
from tenport.compiler.plan import LibraryStep, View
from tenport.compiler.roots import dense_view
from tenport.dtypes import bf16, f16, f32, s32
from tenport.graph import Node, Shape, signature
from tenport.lru import Lru
from tenport.ops.attention import operands_of

# The frontend's name for each, and for its operands.
_CONVOLUTIONS = {
    "conv": ("conv_fprop", "image", "weight"),
    "conv_input_gradient": ("conv_dgrad", "loss", "filter"),
    "conv_kernel_gradient": ("conv_wgrad", "loss", "image"),
}
OPS = frozenset({"attention", "attention_gradient", *_CONVOLUTIONS})
_TYPES = {f16: "HALF", bf16: "BFLOAT16", f32: "FLOAT", s32: "INT32"}
_PARTS = ("graph", "heuristic", "engines_runtime_compiled", "engines_precompiled")
# Heads come before tokens in cuDNN's names for the axes, whatever the strides say.
_HEADS_FIRST = (0, 2, 1, 3)

log = logging.getLogger(__name__)


@functools.cache
def _installed() -> bool:
    found = importlib.util.find_spec("cudnn") is not None
    if not found:
        log.warning("nvidia-cudnn-frontend is missing: attention and convolution will be slower")
    return found


def suits(node: Node, capability: int) -> bool:
    # Since 9.11, cuDNN has no kernels for older cards.
    if capability < 75 or max(x.size for x in (node, *node.inputs)) >> 31:
        return False
    if node.op.startswith("conv"):
        return node.dtype in (f16, bf16, f32) and node.rank <= 5 and _installed()
    q, k, v, *bias = operands_of(node)
    tokens, keys = q.shape[1], k.shape[1]
    return (
        capability >= 80
        and q.dtype.is_half
        and all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (q, v))
        and keys > 1
        and not (node.attrs["causal"] and (tokens > keys or (bias and tokens != keys)))
        and not (bias and keys % 8)
        and _installed()
    )


def reads(node: Node, position: int, view: View) -> bool:
    if view.offset * view.base.dtype.size % 16:
        return False
    by_token = {"attention": (0, 1, 2), "attention_gradient": (2, 3, 4, 5)}.get(node.op, ())
    if position not in by_token:
        return view.is_contiguous
    outer = [stride for n, stride in zip(view.shape[:3], view.strides) if n > 1]
    return view.strides[3] == 1 and all(stride and stride % 8 == 0 for stride in outer)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s: attention and convolution will be slower", message)


class Cudnn:
    def __init__(self, context: Context, bench: Workbench) -> None:
        self._context, self._bench = context, bench
        self._graphs: Lru[_Graph] = Lru(256)
        self._handles: dict[int, Any] = {}
        # A handle serves one thread at a time, and graphs are built with the workbench's.
        self._lock = threading.Lock()

    @functools.cached_property
    def _api(self) -> Any:
        libraries.preload(*(f"libcudnn_{part}.so.9" for part in _PARTS))
        return cudnn_plans.frontend()

    def _handle(self, stream: Handle) -> Any:
        if int(stream) not in self._handles:
            handle = self._handles[int(stream)] = self._api.create_handle()
            self._api.set_stream(handle=handle, stream=int(stream))
        return self._handles[int(stream)]

    def build(self, step: LibraryStep, stream: Handle) -> "_Call":
        layouts = [view.strides for view in step.views]
        key = signature(step.node), *layouts, *(result is None for result in step.results)
        with self._lock:
            return _Call(self._graphs.fetch(key, lambda: self._loaded(step)), self._handle(stream))

    def _loaded(self, step: LibraryStep) -> "_Graph":
        if cudnn_frontend.reads_freed_memory(step.node, self._api.backend_version()):
            _warn_once("cuDNN is older than 9.16")
            raise Declined
        self._bench.prepare()
        handle = self._handle(self._bench.stream)
        operands = _Operands(step)
        problem = (_convolution if step.node.op.startswith("conv") else _attention)(step, operands)
        try:
            built = self._from_child(problem, handle) or cudnn_plans.build(
                self._api, problem, handle=handle
            )
        except (self._api.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            if "libcudart" in str(error):
                _warn_once(f"cuDNN is off until one is taken off the loader's path ({error})")
            log.info("cuDNN declined %s of %s: %s", step.node.op, list(step.node.inputs), error)
            raise Declined from error
        graph = _Graph(built, operands.spare, operands.spare_bytes, operands.beside)
        # The only integers are the lengths of sequences.
        self._bench.load(step, _Call(graph, handle), integers=1)
        return graph

    def _from_child(self, problem: Problem, handle: Any) -> Any:
        """None where nobody would be kept waiting, since a child takes a second to start."""
        if not (problem.op.startswith("sdpa") and background.has_other_callers()):
            return None
        api, context = self._api, self._context
        try:
            card = api.create_device_properties(context.index).serialize()
            plan = cudnn_plans.build_in_child(problem, card, context.capability)
            graph = api.pygraph(handle=handle)
            # Outside a capture, the frontend would go on to wait for the whole device.
            driver.Recording(self._bench.stream, lambda _: graph.deserialize(handle, list(plan)))
        except (subprocess.SubprocessError, OSError, RuntimeError) as error:
            log.info("no child built %s: %s", problem.op, getattr(error, "stderr", error))
            return None
        return graph


class _Graph(NamedTuple):
    built: Any
    # Results that cuDNN always writes but nothing reads: where each lies in the scratch memory.
    spare: dict[int, int]
    spare_bytes: int
    # Results that lie further on in the last one's memory, and how far.
    beside: dict[int, int]


class _Call(Launcher):
    """Takes the address of each input, then of each result that is used."""

    def __init__(self, graph: _Graph, handle: Any) -> None:
        self._graph, self._handle = graph, handle
        self.scratch_bytes = graph.spare_bytes + graph.built.get_workspace_size()

    def __call__(self, addresses: Sequence[int], scratch: int) -> None:
        built, spare, spare_bytes, beside = self._graph
        pack = dict(enumerate(addresses, 1)) | {uid: scratch + at for uid, at in spare.items()}
        pack |= {uid: addresses[-1] + at for uid, at in beside.items()}
        built.execute(pack, scratch + spare_bytes, handle=self._handle)


class _Operands:
    """Numbers a step's tensors from 1, in the order of their addresses."""

    def __init__(self, step: LibraryStep) -> None:
        self._count, self.spare_bytes = len(step.views), 0
        self.spare: dict[int, int] = {}
        self.beside: dict[int, int] = {}

    def thirds(self, joined: Node, shape: Shape) -> list[Described | None]:
        """Three results of `shape`, whose tokens lie side by side in the step's only one."""
        uids, width = range(self._count + 1, self._count + 4), joined.shape[1]
        self.beside = {uids[i]: i * width // 3 * joined.dtype.size for i in (1, 2)}
        view = View(joined, 0, shape, (shape[1] * width, width, shape[3], 1))
        return [_described(uid, view, _HEADS_FIRST) for uid in uids]

    def output(self, result: Node, used: bool, order: Sequence[int] | None) -> Described:
        if used:
            uid = self._count = self._count + 1
        else:
            uid = 100 + len(self.spare)
            self.spare[uid] = self.spare_bytes
            self.spare_bytes += aligned(result)
        return _described(uid, dense_view(result, result.shape), order)


def _attention(step: LibraryStep, operands: _Operands) -> Problem:
    node, backward = step.node, step.node.op == "attention_gradient"
    lengths = ["seq_len_q", "seq_len_kv"] * bool(node.attrs.get("lengths"))
    by_token = ["o", "dO", "q", "k", "v"]
    names = ["o", "stats", "dO"] * backward + ["q", "k", "v"]
    names += ["bias"] * (len(step.views) - len(names) - len(lengths)) + lengths
    inputs = {
        name: _described(uid, view, _HEADS_FIRST if name in by_token else None)
        for uid, (name, view) in enumerate(zip(names, step.views), 1)
    }
    square = inputs["q"]["dim"][2] == inputs["k"]["dim"][2]
    causal = "use_causal_mask" if square else "use_causal_mask_bottom_right"
    options = {"attn_scale": node.attrs["scale"], causal: node.attrs["causal"]}
    outputs: list[Described | None] = []
    for i, (type_, result) in enumerate(
        zip(() if "joined" in node.attrs else node.parts, step.results)
    ):
        is_stats, is_used = i == 1 and not backward, result is not None
        y, order = Node("input", (), *type_), None if is_stats else _HEADS_FIRST
        outputs.append(operands.output(y, is_used, order) if is_used or not is_stats else None)
    if "joined" in node.attrs:
        outputs = operands.thirds(step.outputs[0], step.views[0].shape)
    if backward:
        options["use_padding_mask"] = bool(lengths)
    else:
        options["generate_stats"] = bool(step.results[1])
    return Problem("sdpa_backward" if backward else "sdpa", inputs, options, outputs)


def _convolution(step: LibraryStep, operands: _Operands) -> Problem:
    node, (op, *names) = step.node, _CONVOLUTIONS[step.node.op]
    # cuDNN wants two spatial axes at least, so a line gains a height of one.
    line, is_last = node.rank == 3, "channels_last" in node.attrs
    order = (0, node.rank + line - 1, *range(1, node.rank + line - 1)) if is_last else None

    def widened(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: 2 - is_last], *[1] * line, *shape[2 - is_last :])

    inputs = {
        name: _described(uid, dense_view(view.base, widened(view.shape)), order)
        for uid, (name, view) in enumerate(zip(names, step.views), 1)
    }
    options = {
        "padding": [0] * line + list(node.attrs["padding"]),
        "stride": [1] * line + list(node.attrs["strides"]),
        "dilation": [1] * line + list(node.attrs["dilation"]),
    }
    result = operands.output(Node("input", (), widened(node.shape), node.dtype), True, order)
    return Problem(op, inputs, options, [result])


def _described(uid: int, view: View, order: Sequence[int] | None) -> Described:
    """An axis of size 1 has no stride of its own, and cuDNN checks it all the same."""
    strides = list(view.strides)
    for axis in reversed(range(len(strides))):
        if view.shape[axis] == 1:
            inner = axis + 1 < len(strides)
            strides[axis] = strides[axis + 1] * view.shape[axis + 1] if inner else 1
    axes = order or range(len(strides))
    sizes, steps = ([of[a] for a in axes] for of in (view.shape, strides))
    return {"dim": sizes, "stride": steps, "data_type": _TYPES[view.base.dtype], "uid": uid}
