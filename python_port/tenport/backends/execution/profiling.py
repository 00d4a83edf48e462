"""Times a plan's steps, those inside its loops and branches too."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tenport.backends.base import StepReport, Timed
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import report
from tenport.compiler.plan import RegionStep, Step

# So many turns are timed step by step. The rest run at full speed, and share their time likewise.
_SAMPLED_TURNS = 4


class Stopwatch(NamedTuple):
    """It works on a backend's own form of each step. That of a region has `bodies`."""

    # Runs some steps, and gives the seconds of each.
    run: Callable[[Sequence[Any]], list[float]]
    # Reads a region's flag.
    is_set: Callable[[Any], bool]

    def time(self, steps: Sequence[Step], prepared: Sequence[Any]) -> list[Timed]:
        return list(zip(_rows(steps), self._seconds(steps, prepared), strict=True))

    def _seconds(self, steps: Sequence[Step], prepared: Sequence[Any]) -> list[float]:
        seconds: list[float] = []
        pairs = zip(steps, prepared, strict=True)
        for region, group in itertools.groupby(pairs, _region):
            items = [item for _, item in group]
            seconds += self._inside(region, *items) if region else self.run(items)
        return seconds

    def _inside(self, step: RegionStep, region: Any) -> list[float]:
        sides = [[0.0 for _ in _rows(body.steps)] for body in step.bodies]
        if not step.is_loop:
            side = 0 if self.is_set(region) else 1
            sides[side] = self._seconds(step.bodies[side].steps, region.bodies[side])
            return sides[0] + sides[1]
        (totals,) = sides
        for _ in range(_SAMPLED_TURNS):
            interrupt.check()
            if not self.is_set(region):
                return totals
            turn = self._seconds(step.bodies[0].steps, region.bodies[0])
            totals = [a + b for a, b in zip(totals, turn)]
        (rest,) = self.run([region])
        return [x + x * rest / (sum(totals) or 1) for x in totals]


def _region(pair: tuple[Step, object]) -> RegionStep | None:
    return pair[0] if isinstance(pair[0], RegionStep) else None


def _rows(steps: Sequence[Step]) -> Iterator[StepReport]:
    for step in steps:
        if not isinstance(step, RegionStep):
            yield report(step)
            continue
        for kind, body in zip(["while"] if step.is_loop else ["cond", "else"], step.bodies):
            yield from (row._replace(name=f"{kind}: {row.name}") for row in _rows(body.steps))
