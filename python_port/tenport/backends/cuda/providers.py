"""Which kernel runs each library node. Where several rows suit a step, they are timed."""

import functools
from collections.abc import Callable

from tenport.backends.cuda import (
    attention,
    cublas,
    cudnn_graphs,
    elimination,
    exchange,
    products,
    quantized,
    routines,
    scan,
    scatter,
    sort,
    user_kernel,
)
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.driver import Handle
from tenport.backends.cuda.render import Source
from tenport.backends.cuda.workbench import Workbench
from tenport.backends.providers import Provider
from tenport.compiler.plan import LibraryStep, View
from tenport.graph import Node

# Gives one kernel that takes the step's addresses, or a routine that works on the given stream.
Build = Callable[[LibraryStep, Handle], Source | Launcher]


def _aligned(_node: Node, _position: int, view: View) -> bool:
    return view.is_contiguous and view.offset * view.base.dtype.size % 256 == 0


def _matrices(node: Node, position: int, view: View) -> bool:
    return cublas.matrix_of(view) is not None if position < 2 else _aligned(node, position, view)


def _always(_node: Node) -> bool:
    return True


def table(context: Context, bench: Workbench, device: str) -> list[Provider[Build]]:
    capability = context.capability
    row: Callable[..., Provider[Build]] = functools.partial(Provider, reads=_aligned)
    library, through_cupy = cublas.Cublas(bench), routines.Cupy(bench).build
    processors = context.processors
    own = functools.partial(row, reads=_matrices, epilogues=True)
    shared_bytes = context.shared_bytes

    def attends(name: str, build: Build, suits: Callable[[Node], bool]) -> Provider[Build]:
        return row(name, ["attention"], build, suits, reads=cudnn_graphs.reads, preferred=_always)

    return [
        own(
            "thin product",
            ["matmul"],
            lambda step, _: products.thin(step, processors),
            lambda node: products.suits_thin(node, capability),
            preferred=lambda node: not products.outgrows_cache(node),
        ),
        own(
            "short product",
            ["matmul"],
            lambda step, _: products.wide(step, processors),
            lambda node: products.rivals_library(node, capability),
        ),
        row("cuBLASLt", ["matmul"], library.build, cublas.suits, reads=_matrices),
        row(
            "cuBLASLt in FP8",
            ["scaled_matmul"],
            library.build,
            lambda node: cublas.suits_scaled(node, capability),
        ),
        # Otherwise, with no epilogue it would not pay for its compiling.
        own(
            "wide product",
            ["matmul"],
            lambda step, _: products.wide(step, processors),
            lambda node: products.suits_wide(node, capability),
            fallback=True,
        ),
        own(
            "implicit product",
            ["conv"],
            lambda step, _: products.wide(step, processors),
            lambda node: products.suits_convolution(node, capability),
            reads=products.reads_convolution,
            preferred=_always,
        ),
        row(
            "tall packed product",
            ["quantized_matmul"],
            lambda step, _: quantized.render_tall(step, processors),
            lambda node: quantized.suits_tall(node, capability),
            preferred=_always,
        ),
        row(
            "packed product",
            ["quantized_matmul"],
            lambda step, _: quantized.render(step.node, capability),
            lambda node: quantized.suits(node, capability),
        ),
        row(
            "block product",
            ["block_matmul"],
            lambda step, _: quantized.render_blocks(step.node, processors),
            lambda node: quantized.suits_blocks(node, capability),
        ),
        row(
            "wide packed product",
            ["quantized_matmul"],
            lambda step, _: quantized.render(step.node, capability, quantized.SIDES),
            lambda node: quantized.suits_wide(node, capability),
        ),
        row(
            "wide block product",
            ["block_matmul"],
            lambda step, _: quantized.render_blocks(step.node, processors, quantized.SIDES),
            lambda node: quantized.suits_wide(node, capability),
        ),
        attends(
            "decoding attention",
            functools.partial(attention.decoding, context),
            lambda node: attention.suits_decoding(node, capability),
        ),
        row(
            "paged attention",
            ["paged_attention"],
            functools.partial(attention.paged, context),
            lambda node: attention.suits_paged(node, capability),
        ),
        attends("short attention", attention.short, lambda n: attention.suits_short(n, capability)),
        attends("flash attention", attention.flash, lambda n: attention.suits_flash(n, capability)),
        attends("f32 attention", attention.full, lambda n: attention.suits_full(n, shared_bytes)),
        row(
            "short attention's gradient",
            ["attention_gradient"],
            attention.short_gradient,
            lambda node: attention.suits_short_gradient(node, capability, shared_bytes),
            reads=cudnn_graphs.reads,
            preferred=_always,
        ),
        # It takes about a second to build one attention, which a first call would have to wait for.
        row(
            "cuDNN",
            cudnn_graphs.OPS,
            cudnn_graphs.Cudnn(context, bench).build,
            lambda node: cudnn_graphs.suits(node, capability),
            reads=cudnn_graphs.reads,
            fallback=True,
        ),
        row("scatter", ["scatter"], functools.partial(scatter.Scatter, context)),
        row("scan in warps", ["cumsum"], scan.in_warps, scan.suits_warps),
        row("scan in blocks", ["cumsum"], scan.in_blocks, scan.suits_blocks),
        row(
            "scan in chunks",
            ["cumsum"],
            functools.partial(scan.in_chunks, context),
            scan.suits_chunks,
        ),
        row("bitonic sort", ["argsort"], sort.bitonic, sort.suits_bitonic),
        row(
            "radix sort",
            ["argsort", "sort_by_key"],
            functools.partial(sort.radix, context),
            sort.suits_radix,
        ),
        row(
            "CuPy's sort",
            ["argsort"],
            lambda step, _: routines.ThroughCupy(step),
            sort.is_too_long,
            capturable=False,
            allocates=True,
        ),
        row("elimination", ["eliminate"], elimination.render),
        row("CuPy's routines", ["routine"], through_cupy, capturable=False, allocates=True),
        row("user's kernel", ["custom"], user_kernel.UserKernels(context).build, user_kernel.suits),
        row(
            "user's plugin",
            ["custom"],
            lambda step, _: exchange.PluginOp(context, step, device),
            lambda node: not user_kernel.suits(node),
            capturable=False,
        ),
    ]
