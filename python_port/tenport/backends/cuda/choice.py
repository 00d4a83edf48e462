"""Picks the provider of a step, from those of the table that suit it."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tenport.backends.cuda.actions import Kernels, Launcher
from tenport.backends.cuda.executable import Provided
from tenport.backends.cuda.render import Source
from tenport.backends.providers import Declined, Provider, Providers
from tenport.compiler.buffer_assignment import ALIGNMENT, aligned
from tenport.compiler.plan import Kernel, LibraryStep, Place, Step
from tenport.graph import signature
from tenport.lru import Lru

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context
    from tenport.backends.cuda.providers import Build
    from tenport.backends.cuda.workbench import Workbench


class Chooser:
    def __init__(
        self,
        context: "Context",
        bench: "Workbench",
        table: "Providers[Build]",
        render: Callable[[Kernel], Source],
    ) -> None:
        self._context, self._bench, self._table, self._render = context, bench, table, render
        # For a step with an epilogue: its row and its kernel, or nothing if no row will do.
        self._joined: Lru[tuple[tuple[Provider[Build], Source], ...]] = Lru(1024)

    def prepare(self, steps: Iterable[Step]) -> None:
        """Starts compiling our products, so that their trials do not wait for them one by one."""
        plain = {_problem(s): s for s in steps if isinstance(s, LibraryStep) and not s.epilogue}
        for step in plain.values():
            for row in self._table.candidates(step):
                if row.epilogues and not row.fallback:
                    with contextlib.suppress(Declined):
                        self._context.prepare(self._source(row, step).text)

    def _source(self, row: "Provider[Build]", step: LibraryStep) -> Source:
        source = row.build(step, self._context.stream)
        assert isinstance(source, Source)
        return source

    def provide(self, step: LibraryStep) -> Provided:
        """If it raises `Declined`, the next plan has the node's definition in its place."""
        if step.epilogue:
            return Provided(self._join(step)[0][1])
        for row in self._ranked(step):
            with contextlib.suppress(Declined):
                launcher = row.build(step, self._context.stream)
                if isinstance(launcher, Source):
                    self._context.prepare(launcher.text)
                return Provided(launcher, row.capturable)
        self._table.decline(step.node)
        raise Declined

    def _ranked(self, step: LibraryStep) -> "list[Provider[Build]]":
        rows = self._table.candidates(step)
        rivals = {row.name: row for row in rows if row.capturable and not row.fallback}
        if len(rivals) > 1 and not rows[0].preferred(step.node):
            with contextlib.suppress(Declined):
                trials = {n: functools.partial(self._trial, r, step) for n, r in rivals.items()}
                rows.insert(0, rivals[self._bench.choose(_problem(step), step, trials)])
        return rows

    def anchors(self, offers: Sequence[LibraryStep]) -> list[LibraryStep]:
        """All the kernels start compiling before the first is timed."""
        joined = [(step, *found) for step in offers for found in self._join(step)]
        return [s for s, row, source in joined if row.preferred(s.node) or self._pays(s, source)]

    def _join(self, step: LibraryStep) -> "tuple[tuple[Provider[Build], Source], ...]":
        assert step.epilogue

        def first() -> "tuple[tuple[Provider[Build], Source], ...]":
            for row in self._table.candidates(step):
                with contextlib.suppress(Declined):
                    return ((row, self._source(row, step)),)
            return ()

        key = _problem(step), step.epilogue.kernel, step.epilogue.inputs.index(step.node)
        found = self._joined.fetch(key, first)
        for _, source in found:
            self._context.prepare(source.text)
        return found

    def _pays(self, step: LibraryStep, source: Source) -> bool:
        trials = {
            "joined": functools.partial(self._as_routine, source, step),
            "apart": functools.partial(self._apart, step),
        }
        return self._bench.choose((_problem(step), source), step, trials) == "joined"

    def _apart(self, step: LibraryStep) -> Launcher:
        assert step.epilogue
        alone, count = replace(step, results=(step.node,), epilogue=None), len(step.views)
        nodes = (*step.later_inputs, *step.outputs)
        places = {step.node: Place(count + len(nodes), 0)}
        places |= {node: Place(word, 0) for word, node in enumerate(nodes, count)}
        call = [places[node] for node in (*step.epilogue.inputs, *step.epilogue.outputs)]
        source = self._render(step.epilogue.kernel)
        then = Kernels(self._context, self._bench.stream, [(source, call)])
        first = self._trial(
            next(r for r in self._table.candidates(alone) if not r.epilogues), alone
        )
        return _InTurn(first, then, count, places[step.node].word, aligned(step.node))

    def _trial(self, row: "Provider[Build]", step: LibraryStep) -> Launcher:
        launcher = row.build(step, self._bench.stream)
        return launcher if isinstance(launcher, Launcher) else self._as_routine(launcher, step)

    def _as_routine(self, source: Source, step: LibraryStep) -> Launcher:
        places = [Place(word, 0) for word in range(len(step.inputs) + len(step.outputs))]
        return Kernels(self._context, self._bench.stream, [(source, places)])


class _InTurn(Launcher):
    """A step and then its epilogue. The scratch memory starts with room for what passes between."""

    def __init__(self, first: Launcher, then: Launcher, count: int, word: int, room: int) -> None:
        self._first, self._then, self._count, self._word, self._room = (
            first,
            then,
            count,
            word,
            room,
        )
        self.scratch_bytes = room + first.scratch_bytes

    def __call__(self, addresses: Sequence[int], scratch: int) -> None:
        result = (*addresses, scratch)[self._word]
        self._first([*addresses[: self._count], result], scratch + self._room)
        self._then(addresses, scratch)


def _problem(step: LibraryStep) -> Hashable:
    layouts = tuple((view.strides, view.offset % ALIGNMENT) for view in step.views)
    return signature(step.node), layouts, tuple(result is None for result in step.results)
