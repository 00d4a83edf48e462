"""Rewrites that pay off over many calls. Each keeps the result on every input, up to rounding."""

from tenport.compiler.patterns import apply
from tenport.compiler.rewrites import (
    activations,
    attention,
    convolutions,
    intervals,
    repeats,
    transposes,
)
from tenport.compiler.rewrites.attention_gradient import fuse_gradients
from tenport.compiler.rewrites.backward import round_cotangents
from tenport.compiler.rewrites.siblings import merge_siblings
from tenport.compiler.rewrites.slices import push_slices
from tenport.compiler.simplify import simplify
from tenport.graph import Graph
from tenport.regions import everywhere


def recognize(graph: Graph) -> Graph:
    """Finds attention and GELU where they are written out. Gives the same graph if nowhere."""
    return everywhere(lambda region: apply([*attention.TABLE, *activations.GELU], region))(graph)


def _others(region: Graph) -> Graph:
    region = apply(
        [*activations.RELU, *activations.NORMS, *activations.GELU_GRADIENT],
        convolutions.fold_scales(region),
    )
    return apply(convolutions.AS_PRODUCTS, region)


def backward_in_bf16(graph: Graph) -> Graph:
    """For a device on which bf16 products take much less time than f32's."""

    def in_region(region: Graph) -> Graph:
        rounded = round_cotangents(fused := fuse_gradients(region))
        return fused if rounded is fused else simplify(rounded)

    rounded = everywhere(in_region)(graph)
    # Any sooner, merged products would not have been known by their gradients.
    return graph if rounded is graph else simplify(merge_siblings(rounded, casts=True))


def optimize(graph: Graph) -> Graph:
    """Takes a graph that has been simplified, and gives one."""
    for stage in (
        everywhere(lambda region: apply(intervals.TABLE, region)),
        everywhere(lambda region: apply(repeats.TABLE, push_slices(region))),
        lambda whole: recognize(everywhere(_others)(whole)),
        everywhere(lambda region: apply(transposes.TABLE, region)),
        merge_siblings,
    ):
        if (changed := stage(graph)) is not graph:
            graph = simplify(changed)
    return graph
