"""Puts a plan's actions into CUDA Graphs, and keeps those right when addresses change.

Every call writes its results to new memory, and reads its inputs where they lie. A generated
kernel's node is given its new parameters. A library's nodes cannot be, nor those in a region, so
their addresses are baked in. While such a tensor keeps moving, it is copied to a fixed place if it
is small, and otherwise its library call is launched directly. Once it rests, it is baked in again.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenport.backends.cuda.actions import Action, Generated, Library, Region, Words, capture
from tenport.backends.cuda.render import Source
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import picker
from tenport.compiler.plan import Place

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context
    from tenport.backends.cuda.driver import Recording

# Fewer steps than this are launched faster than a graph is.
WORTH_RECORDING = 3
# A word that has kept its value for this many calls is at rest. It doubles each time one was not.
_PATIENCE = 8
COPY = """
extern "C" __global__ void kernel(const u8* from, u8* to, u64 size, bool independent) {
  await_predecessor(independent);
  u64 at = ((u64)blockIdx.x * 256 + threadIdx.x) * 16;
  if (at + 16 <= size) *(Lanes<u32, 4>*)(to + at) = *(const Lanes<u32, 4>*)(from + at);
  else for (; at < size; at++) to[at] = from[at];
  finish_in_order(independent);
}
"""

Work = Callable[[Words], None]
# Something to call, and how many of the actions have been started once it has returned.
Program = list[tuple[Work, int]]


def copy(context: "Context", source: int, target: int, size: int, independent: bool) -> Generated:
    places = [Place(source, 0), Place(target, 0)]
    return Generated(context, Source(COPY, -(-size // 4096), 256, (size,)), places, independent)


class Replay:
    """A recorded run of actions."""

    def __init__(self, context: "Context", actions: Sequence[Action], words: Words) -> None:
        # Each kernel, with its node and the words that it takes.
        self._kernels: list[tuple[Generated, Any, set[int]]] = []

        def work(recording: "Recording") -> None:
            for action in actions:
                capture(action, recording, words)
                if isinstance(action, Generated):
                    own = {place.word for place in action.places}
                    self._kernels.append((action, recording.last_node(), own))

        self._recording = context.record(work)
        self._used = list({word for _, _, own in self._kernels for word in own})
        self._read = picker(self._used)
        self._given = self._read(words)
        # Which of the used words changed last time, and their kernels. It is mostly the same ones.
        self._changed: list[bool] = []
        self._stale: list[tuple[Generated, Any, set[int]]] = []

    def __call__(self, words: Words) -> None:
        if (values := self._read(words)) != self._given:
            if (changed := [*map(operator.ne, values, self._given)]) != self._changed:
                self._changed, self._stale = changed, self._users(changed)
            for action, node, _ in self._stale:
                action.update(words, self._recording, node)
            self._given = values
        self._recording.replay()

    def _users(self, changed: list[bool]) -> list[tuple[Generated, Any, set[int]]]:
        moved = {*itertools.compress(self._used, changed)}
        return [kernel for kernel in self._kernels if not moved.isdisjoint(kernel[2])]


class Recorder:
    """Makes programs for one set of words."""

    def __init__(
        self, context: "Context", words: Words, direct: Collection[int], wait: Work
    ) -> None:
        """Library calls that use the words in `direct` are left out of recordings."""
        self._context, self._words, self._direct, self._wait = context, words, direct, wait

    def program(
        self, actions: Sequence[Action], pauses: Mapping[int, Work], cuts: Container[int] = ()
    ) -> Program:
        """`pauses` has what the host does once so many actions have been started.

        A new recording also begins at each of `cuts`, and is updated while the device works.
        """
        program: Program = []
        run: list[Action] = []

        def close(end: int) -> None:
            plain = [action for action in run if not isinstance(action, Region)]
            if len(run) >= WORTH_RECORDING or len(plain) < len(run):
                program.append((Replay(self._context, run, self._words), end))
            else:
                program.extend(zip(plain, range(end - len(run) + 1, end + 1)))
            run.clear()
            if end in pauses:
                program.append((pauses[end], end))

        for when, action in enumerate(actions):
            alone = self._alone(action)
            if when in pauses or alone or when in cuts:
                close(when)
            if alone:
                program.append((alone, when + 1))
            else:
                run.append(action)
        close(len(actions))
        return program

    def _alone(self, action: Action) -> Work | None:
        if isinstance(action, Region):
            return None if action.capturable else self._on_host(action)
        moves = isinstance(action, Library) and any(p.word in self._direct for p in action.places)
        return action if moves or not action.capturable else None

    def _on_host(self, region: Region) -> Work:
        context, wait, (word, offset) = self._context, self._wait, region.flag
        bodies = [self.program(body, {}) for body in region.bodies]

        def is_set(words: Words) -> bool:
            wait(words)
            interrupt.check()
            return context.read_flag(words[word] + offset)

        def run(program: Program, words: Words) -> None:
            for work, _ in program:
                work(words)

        def loop(words: Words) -> None:
            while is_set(words):
                run(bodies[0], words)

        return loop if region.is_loop else lambda words: run(bodies[not is_set(words)], words)


class Motion:
    """Knows which of some words have lately changed from one call to the next."""

    def __init__(self, watched: Collection[int]) -> None:
        self._watched, self._read = list(watched), operator.itemgetter(*watched, -2)
        self._last: Any = None
        self._calls, self._patience = 0, _PATIENCE
        self._moved_at: dict[int, int] = {}
        self._rested: set[int] = set()
        self.moving: frozenset[int] = frozenset()

    def note(self, words: Words) -> None:
        self._calls += 1
        if (values := self._read(words)) != self._last:
            if self._watched and self._last:
                moved = [w for w, a, b in zip(self._watched, values, self._last) if a != b]
                self._moved_at |= dict.fromkeys(moved, self._calls)
                if not self.moving.issuperset(moved):
                    self._patience *= 1 if self._rested.isdisjoint(moved) else 2
                    self._rested.clear()
                    self.moving = self.moving.union(moved)
            self._last = values
        if self.moving and self._calls % self._patience == 0:
            since = self._calls - self._patience
            self._rested |= {word for word in self.moving if self._moved_at[word] <= since}
            self.moving -= self._rested
