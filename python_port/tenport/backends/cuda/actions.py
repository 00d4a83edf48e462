"""A plan's steps, ready to be put on the stream. Each takes the words of a call."""

import abc
import functools
import struct
from collections.abc import Callable, Sequence
from operator import add
from typing import TYPE_CHECKING

from tenport.backends.cuda.render import Source
from tenport.backends.execution.planned import picker
from tenport.compiler.plan import Place

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context
    from tenport.backends.cuda.driver import Handle, Launch, Recording

Words = list[int]
# A kernel, and where each of its pointers points.
Call = tuple[Source, list[Place]]

# Sets the conditions of a region's nodes from its flag. A failed check or a cancel ends a loop.
DECIDE = """
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64, u32);
extern "C" __global__
void kernel(const u8* flag, volatile s64* record, u64 sites, u64 yes, u64 no, bool independent) {
  await_predecessor(independent);
  bool halts = false;
  for (u64 site = threadIdx.x; site < sites; site += 32) halts |= record[2 * site] != 0;
  bool is_set = *flag;
  halts = __any_sync(~0u, halts);
  if (threadIdx.x) return;
  cudaGraphSetConditional(yes, is_set && !halts);
  if (no != yes) cudaGraphSetConditional(no, !is_set);
}
"""
IDLE = """
extern "C" __global__ void kernel(s64 cycles, bool independent) {
  await_predecessor(independent);
  for (s64 start = clock64(); clock64() - start < cycles;) {}
}
"""


class Launcher(abc.ABC):
    """A step that is not one kernel of ours. It works on the stream that it was built for."""

    scratch_bytes = 0

    @abc.abstractmethod
    def __call__(self, addresses: Sequence[int], scratch: int, /) -> None:
        """Takes the address of each input and result, and that of its scratch memory."""


class Generated:
    capturable = True

    def __init__(
        self,
        context: "Context",
        source: Source,
        places: list[Place],
        order: int = 0,
        stream: "Handle" = None,
    ) -> None:
        self.places, fixed = places, [*source.sizes, order]
        self.launch: Launch = context.launch(source, len(places) + len(fixed), stream)
        self.launch.values[len(places) :] = fixed
        self._read, self._offsets = picker([w for w, _ in places]), [at for _, at in places]
        addresses = struct.Struct(f"{len(places)}Q")
        self._set = functools.partial(addresses.pack_into, self.launch.values, 0)

    def __call__(self, words: Words) -> None:
        self._set(*map(add, self._read(words), self._offsets))
        self.launch.start()

    def update(self, words: Words, recording: "Recording", node: "Handle") -> None:
        self._set(*map(add, self._read(words), self._offsets))
        self.launch.update(recording, node)


class Kernels(Launcher):
    """Kernels in a row. Their words are the step's addresses, and then its scratch memory's."""

    def __init__(
        self, context: "Context", stream: "Handle", calls: Sequence[Call], scratch_bytes: int = 0
    ) -> None:
        for source, _ in calls:
            context.prepare(source.text)
        self._kernels = [Generated(context, *call, stream=stream) for call in calls]
        self.scratch_bytes = scratch_bytes

    def __call__(self, addresses: Sequence[int], scratch: int) -> None:
        words = [*addresses, scratch]
        for kernel in self._kernels:
            kernel(words)


class Library:
    def __init__(
        self,
        routine: Launcher,
        capturable: bool,
        places: list[Place],
        wait: Callable[[Words], None] | None,
    ) -> None:
        """The last place is that of the scratch memory. `wait` comes first, if there is one."""
        self.routine, self.places, self._wait = routine, places, wait
        self.capturable = capturable

    def __call__(self, words: Words) -> None:
        if self._wait:
            self._wait(words)
        *addresses, scratch = [words[w] + at for w, at in self.places]
        self.routine(addresses, scratch)


class Region:
    """A loop or a branch. It runs as conditional nodes, unless a step in it needs the host."""

    def __init__(
        self,
        context: "Context",
        flag: Place,
        bodies: list[list["Action"]],
        record: Place,
        sites: int,
    ) -> None:
        """A loop has one body, and ends early if one of the record's first `sites` is set."""
        self.flag, self.bodies, self.is_loop = flag, bodies, len(bodies) == 1
        self.capturable: bool = all(action.capturable for body in bodies for action in body)
        self._decide = Generated(context, Source(DECIDE, 1, 32, (sites, 0, 0)), [flag, record])
        self.places: list[Place] = [flag, *[record] * bool(sites)]
        self.places += (place for body in bodies for action in body for place in action.places)

    def capture(self, recording: "Recording", words: Words) -> None:
        conditions = [recording.condition() for _ in self.bodies]

        def decide() -> None:
            self._decide.launch.values[3:5] = conditions[0], conditions[-1]
            self._decide(words)

        decide()
        for condition, body in zip(conditions, self.bodies):

            def work(recording: "Recording", body: list[Action] = body) -> None:
                for action in body:
                    capture(action, recording, words)
                if self.is_loop:
                    decide()

            recording.conditional(condition, self.is_loop, work)


Action = Generated | Library | Region


def capture(action: Action, recording: "Recording", words: Words) -> None:
    if isinstance(action, Region):
        action.capture(recording, words)
    else:
        action(words)
