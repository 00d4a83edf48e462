"""Joins a product or a convolution to the kernel that first reads it: its epilogue.

That kernel is elementwise, or also folds runs of rows, as the gradient of a bias does.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tenport.compiler.plan import KernelStep, LibraryStep, Step, Target, needs
from tenport.graph import Node


def join_epilogues(steps: Sequence[Step], results: Collection[Node], target: Target) -> list[Step]:
    """The joined step stands where the kernel did. It stores its own result only for others."""
    readers: defaultdict[Node, list[Step]] = defaultdict(list)
    for step in steps:
        for x in set(needs(step)):
            readers[x].append(step)

    offers: dict[Step, tuple[Step, LibraryStep]] = {}
    for step in steps:
        if isinstance(step, LibraryStep) and not step.node.parts and readers[step.node]:
            first, *others = readers[step.node]
            if isinstance(first, KernelStep) and _covers(first, step.node):
                kept = step.node if others or step.node in results else None
                # Of two products that one kernel reads, the later takes it.
                offers[first] = step, replace(step, results=(kept,), epilogue=first)

    accepted = set(target.anchors([joined for _, joined in offers.values()]))
    taken = {kernel: pair for kernel, pair in offers.items() if pair[1] in accepted}
    moved = {anchor for anchor, _ in taken.values()}
    return [taken[step][1] if step in taken else step for step in steps if step not in moved]


def _covers(step: KernelStep, over: Node) -> bool:
    kernel = step.kernel
    keeps_columns = kernel.columns == 1 or (kernel.run,) == over.shape[-1:]
    is_whole = kernel.rows * kernel.columns == over.size
    return keeps_columns and is_whole and not (step.checks or step.overwrites)
