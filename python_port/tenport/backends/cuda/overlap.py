"""How far each kernel may run beside the ones ahead of it, through dependent launch."""

from collections.abc import Container, Iterable

from tenport.compiler.plan import Body, Step
from tenport.graph import Node

# As in prelude.cuh. A settled kernel must wait, but not for its second input.
INDEPENDENT, SETTLED = 1, 256
_MOST_BESIDE = 48

_Extents = list[tuple[int, int, int]]


def orders(body: Body, kernels: Container[Step], series: Container[Step]) -> dict[Step, int]:
    """`kernels` are the steps that are one kernel of ours, and `series` several, which all wait.

    Those that must wait are left out. When a kernel starts, all steps have ended that come before
    the last one that waited.
    """
    found: dict[Step, int] = {}
    reads: _Extents = []
    writes: _Extents = []

    def extents(nodes: Iterable[Node]) -> _Extents:
        return [(*body.places[x], body.places[x].offset + x.nbytes) for x in nodes]

    def meet(these: _Extents, those: _Extents) -> bool:
        return any(w == v and a < d and c < b for w, a, b in these for v, c, d in those)

    for step in body.steps:
        read, written = extents(step.inputs), extents(step.outputs)
        follows = step in kernels and 0 < len(writes) < _MOST_BESIDE
        if follows and not meet(written, reads) and not meet(read + written, writes):
            found[step] = INDEPENDENT
            reads, writes = reads + read, writes + written
            continue
        if follows and not meet(read[1:2], writes):
            found[step] = SETTLED
        reads, writes = (read, written) if step in kernels or step in series else ([], [])
    return found
