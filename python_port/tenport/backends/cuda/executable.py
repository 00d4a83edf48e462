"""Runs a plan on the GPU: step by step at first, and from then on as replayed CUDA Graphs."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tenport import background
from tenport.backends.base import Completion, Executable, StepReport, Timed
from tenport.backends.cuda import overlap, recording
from tenport.backends.cuda.actions import (
    DECIDE,
    IDLE,
    Action,
    Generated,
    Kernels,
    Launcher,
    Library,
    Region,
    Words,
)
from tenport.backends.cuda.checks import Checks
from tenport.backends.cuda.recording import Motion, Program, Recorder
from tenport.backends.cuda.render import Source
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import (
    Binding,
    Faults,
    multiplications,
    picker,
    report,
    result_bytes,
)
from tenport.backends.execution.profiling import Stopwatch
from tenport.compiler.buffer_assignment import ALIGNMENT
from tenport.compiler.plan import (
    Body,
    Kernel,
    KernelStep,
    LibraryStep,
    Place,
    Plan,
    RegionStep,
    Step,
    all_steps,
)
from tenport.errors import Spoiled, TenportError
from tenport.graph import Graph
from tenport.ops.primitives import can_fail

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context

# In multiplications, on a large GPU: some tens of microseconds, and some tens of milliseconds.
HEAVY_WORK, LONG_WORK = 1 << 31, 1 << 40
# The largest tensor that is copied to spare a direct launch, and to spare a new recording.
_STAGED_FOR_LIBRARY, _STAGED_FOR_REGION = 16 << 20, 64 << 20
# The host hears of checks ahead of this much work, which takes about ten microseconds.
_OVERLAPPED_WORK = 1 << 28
# With this many results, as in a training step that donates nothing, most addresses change on each
# call. The device is then set to work first, and the host follows in runs of this many steps.
_MANY_RESULTS, _RUN = 32, 48
# A recording whose addresses have changed takes the host about a microsecond a step to launch. In a
# heavy plan of this many steps, a sixteenth goes first, to keep the device busy meanwhile.
_MANY_STEPS, _HEAD = 32, 16
_IDLE_CYCLES_A_STEP = 80_000
# What a recording has for a result that is yet to be allocated. It is updated before it runs.
_UNSET = ALIGNMENT
_address = operator.attrgetter("ptr")


class Provided(NamedTuple):
    """What runs a step. It is ready: no library has any more to load or to tune."""

    launcher: Source | Launcher
    capturable: bool = True


class CudaExecutable(Executable):
    def __init__(
        self,
        context: "Context",
        graph: Graph,
        plan: Plan,
        render: Callable[[Kernel], Source],
        provide: Callable[[LibraryStep], Provided],
    ) -> None:
        self.result_bytes, self.arena_bytes = result_bytes(plan), plan.arena_bytes
        self._context, self._plan = context, plan
        self._binding, self._faults = Binding(graph, plan), Faults(plan)
        self._results, constants = picker(plan.results), self._binding.constants
        # A run's memory and words past its inputs', as far as they are the same for every run.
        unknown = len(plan.scalars) + len(plan.fresh)
        self._other_memory = [*constants, *[None] * unknown]
        self._other_words = [*map(_address, constants), *[_UNSET] * unknown, 0, 0]
        self._scalar_words = slice(len(plan.tensors), len(plan.tensors) + len(plan.scalars))
        steps = [*all_steps(plan.steps), *plan.undo.values()]
        regions = [step for step in steps if isinstance(step, RegionStep)]
        self._may_stop = any(not step.node.attrs.get("ends", True) for step in regions)
        self._checks = Checks(context, self._faults, self._may_stop)
        self._has_regions, work = bool(regions), multiplications(plan)
        self._is_heavy, self._is_long = work > HEAVY_WORK, work > LONG_WORK and not regions
        self._overwrites = bool(plan.undo) or plan.commit < len(plan.steps)

        # Kernels compile on other threads while the providers are built.
        sources: dict[Step, Source] = {
            s: render(s.kernel) for s in steps if isinstance(s, KernelStep)
        }
        for text in (*(found.text for found in sources.values()), *[DECIDE] * bool(regions)):
            context.prepare(text)
        provided = {s: provide(s) for s in steps if isinstance(s, LibraryStep)}
        self._actions = self._actions_of(plan, sources, provided)
        undoing = Body(tuple(plan.undo.values()), plan.places)
        self._undo = {
            s: Generated(context, sources[s], self._places(s, undoing)) for s in undoing.steps
        }
        # The arena is followed by the libraries' scratch memory, and then by staged tensors.
        routines = [found for found, _ in provided.values() if isinstance(found, Launcher)]
        scratch = max((routine.scratch_bytes for routine in routines), default=0)
        self.working_bytes = self._staging_at = _aligned(plan.arena_bytes + scratch)

        # For each word that recordings bake in, the largest tensor that is staged there.
        self._baked = {
            place.word: limit
            for kind, limit in ((Library, _STAGED_FOR_LIBRARY), (Region, _STAGED_FOR_REGION))
            for action in self._actions
            if isinstance(action, kind)
            for place in action.places
        }
        nodes = (*plan.tensors, *plan.scalars, *plan.fresh)
        self._bytes = {word: nodes[word].nbytes for word in self._baked if word < len(nodes)}
        self._is_recorded = bool(regions) or len(plan.steps) >= recording.WORTH_RECORDING
        if self._bytes and self._is_recorded:
            context.prepare(recording.COPY)
        self._motion, self._moving = Motion(self._bytes), frozenset[int]()
        # For each staged word, where it lies in the arena.
        self._staged: dict[int, int] = {}
        self._pauses = self._pauses_of(plan)
        self._cuts = self._cuts_of(plan)
        # The size of each result by its word: those that are allocated first, and those that wait
        # until `_halfway` steps have started.
        self._early = dict(enumerate((x.nbytes for x in plan.fresh), self._scalar_words.stop))
        self._halfway, late = self._late_results(plan)
        self._late = {word: self._early.pop(word) for word in late}
        self._unrecorded: Program = []
        for done, action in enumerate(() if regions else self._actions, 1):
            assert not isinstance(action, Region)
            self._unrecorded += [(w, done) for w in (action, self._pauses.get(done)) if w]
        self._is_warm = False
        # The recorded program, which holds while these words keep these values.
        self._program: Program | None = None
        self._read_baked: Callable[[Words], object] = len
        self._recorded: object = None

    def _actions_of(
        self, body: Body, sources: Mapping[Step, Source], provided: Mapping[LibraryStep, Provided]
    ) -> list[Action]:
        context, plan = self._context, self._plan
        kernels = {
            *sources,
            *(s for s, (found, _) in provided.items() if isinstance(found, Source)),
        }
        series = {s for s, (found, _) in provided.items() if isinstance(found, Kernels)}
        orders = overlap.orders(body, kernels, series)

        def action_of(step: Step) -> Action:
            if isinstance(step, RegionStep):
                bodies = [self._actions_of(inner, sources, provided) for inner in step.bodies]
                watches = step.is_loop and can_fail(step.node) and self._checks.is_needed
                sites = (1 + len(self._faults.messages)) * watches
                record = Place(plan.arena_word + 1, -Faults.BYTES * watches)
                return Region(context, body.places[step.flag], bodies, record, sites)
            places = self._places(step, body)
            if isinstance(step, KernelStep):
                return Generated(context, sources[step], places, orders.get(step, 0))
            launcher, capturable = provided[step]
            if isinstance(launcher, Source):
                return Generated(context, launcher, places, orders.get(step, 0))
            # It must not act on a failed check's safe value, nor wait for an endless loop.
            waits = can_fail(step.node) or (self._may_stop and not capturable)
            places.append(Place(plan.arena_word, plan.arena_bytes))
            return Library(launcher, capturable, places, self._checks.wait if waits else None)

        return list(map(action_of, body.steps))

    def _places(self, step: Step, body: Body) -> list[Place]:
        places = body.places
        if isinstance(step, LibraryStep):
            inputs = [
                Place(places[v.base].word, places[v.base].offset + v.offset * v.base.dtype.size)
                for v in step.views
            ]
            return inputs + [places[node] for node in (*step.later_inputs, *step.outputs)]
        found = [places[node] for node in (*step.inputs, *step.outputs)]
        if isinstance(step, KernelStep) and step.checks:
            found.append(Place(self._plan.arena_word + 1, self._faults.offset(step)))
        return found

    def _pauses_of(self, plan: Plan) -> dict[int, recording.Work]:
        """A run waits for its checks at the commit, if it has one. Otherwise it only marks them."""
        if not self._checks.is_needed:
            return {}
        if self._overwrites or self._has_regions:
            return {plan.commit: self._checks.wait}
        checking = [
            i for i, s in enumerate(plan.steps, 1) if isinstance(s, KernelStep) and s.checks
        ]
        rest = Body(plan.steps[checking[-1] :], plan.places)
        is_early = multiplications(rest) > _OVERLAPPED_WORK
        return {checking[-1] if is_early else len(plan.steps): self._checks.mark}

    def _cuts_of(self, plan: Plan) -> Sequence[int]:
        """After how many steps a new recording begins."""
        count = len(plan.steps)
        if len(plan.fresh) >= _MANY_RESULTS:
            return range(_RUN, count, _RUN)
        return [count // _HEAD] if self._is_heavy and count >= _MANY_STEPS else []

    def _late_results(self, plan: Plan) -> tuple[int, list[int]]:
        """A run that may have written to its inputs cannot afford to run out of memory."""
        half = len(plan.steps) // 2 // _RUN * _RUN
        if self._overwrites or self._has_regions or half not in self._cuts:
            return 0, []
        used = {place.word for action in self._actions[:half] for place in action.places}
        return half, [word for word in self._early if word not in used and word not in self._baked]

    def start(self, arguments: Sequence[Any]) -> tuple[list[Any], Completion | None]:
        context, done, late = self._context, 0, self._late
        context.enter()
        if self._is_heavy:
            context.heavy_runs += 1
            context.pool.end_epoch()
        memory, words = self._bind(arguments)
        record = self._checks.take() if self._checks.is_needed else None
        try:
            words[-1] = record.address if record else 0
            program, words = self._program_for(words)
            # What is queued on a GPU cannot be taken back, so long work is queued step by step.
            is_paced = self._is_long and program is self._unrecorded and interrupt.is_paced
            for work, started in program:
                if is_paced:
                    context.synchronize()
                    interrupt.check()
                if late and started > self._halfway:
                    self._allocate(late, memory, words)
                    late = {}
                work(words)
                done = started
        except Exception as error:
            self._abandon(error, done, words)
            if record:
                record.release()
            raise
        self._is_warm = True
        results = [*self._results(memory)]
        context.pool.rewritten(results)
        if self._is_heavy:
            context.pool.end_epoch(is_heavy=True)
        if record and (self._overwrites or self._has_regions):
            record.release()
            return results, None
        return results, record

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Any], Words]:
        """The last two words, for the arena and the fault record, are left to be filled in."""
        inputs = self._binding.inputs(arguments)
        memory, words = [*inputs, *self._other_memory], [*map(_address, inputs), *self._other_words]
        if self._plan.scalars:
            words[self._scalar_words] = self._binding.scalars(arguments)
        self._allocate(self._early, memory, words)
        return memory, words

    def _allocate(self, sizes: Mapping[int, int], memory: list[Any], words: Words) -> None:
        allocate = self._context.pool.allocate
        for word, size in sizes.items():
            block = memory[word] = allocate(size)
            words[word] = block.ptr

    def _abandon(self, error: Exception, done: int, words: Words) -> None:
        """Leaves no trace of a failed run, in the inputs or the recordings."""
        if not isinstance(error, TenportError):
            # A recording may have been given only some of its new addresses.
            self._program = None
        if self._overwrites and done > self._plan.commit:
            raise Spoiled(error) from error
        for step in self._plan.rollback(done):
            self._undo[step](words)
        self._context.synchronize()

    def _program_for(self, words: Words) -> tuple[Program, Words]:
        """Does all that can fail for want of memory, before any step has started."""
        if self._bytes and self._is_recorded:
            self._motion.note(words)
            if self._motion.moving is not self._moving:
                self._stage(self._motion.moving)
        if self.working_bytes:
            words[-2] = self._context.pool.arena(self.working_bytes)
        is_paced = self._is_long and interrupt.is_paced
        if not self._has_regions and (is_paced or not (self._is_warm and self._is_recorded)):
            return self._unrecorded, words
        own_words = words
        if self._staged:
            # The tensors' own addresses follow the arena's, so that the record's is still the last.
            own = [words[word] for word in self._staged]
            words = [*words, *own, words[-1]]
            for word, offset in self._staged.items():
                words[word] = words[self._plan.arena_word] + offset
        if self._program is None or self._read_baked(words) != self._recorded:
            # A plugin may use the stream, or wait for the device, and a capture allows neither.
            if background.is_plugin_running() and not self._has_regions:
                return self._unrecorded, own_words
            background.wait_for_plugins()
            self._program = None
            self._program = self._record(words)
        return self._program, words

    def _stage(self, moving: frozenset[int]) -> None:
        if moving != self._moving:
            staged, end = {}, self._staging_at
            for word in sorted(w for w in moving if 0 < self._bytes[w] <= self._baked[w]):
                staged[word], end = end, end + _aligned(self._bytes[word])
            if not self._context.pool.budget.has_room(end):
                staged, end = {}, self._staging_at
            self._staged, self.working_bytes, self._program = staged, end, None
        self._moving = moving

    def _record(self, words: Words) -> Program:
        plan, context = self._plan, self._context
        in_regions = {p.word for a in self._actions if isinstance(a, Region) for p in a.places}
        direct = self._moving - self._staged.keys() - in_regions
        self._read_baked = operator.itemgetter(plan.arena_word, *self._baked.keys() - direct)
        self._recorded = self._read_baked(words)

        own = {word: i for i, word in enumerate(self._staged, plan.arena_word + 2)}
        written = {plan.places[x].word for step in plan.steps for x in step.outputs}
        inward = [(own[w], w, self._bytes[w]) for w in own if w < len(plan.tensors)]
        outward = [(w, own[w], self._bytes[w]) for w in own if w in written]
        before, after = (
            [recording.copy(context, *move, independent=i > 0) for i, move in enumerate(moves)]
            for moves in (inward, outward)
        )
        pauses = {done + len(before): work for done, work in self._pauses.items()}
        actions = [*before, *self._actions, *after]
        recorder = Recorder(context, words, direct, self._checks.wait)
        program = recorder.program(actions, pauses, {done + len(before) for done in self._cuts})
        return [(work, max(done - len(before), 0)) for work, done in program]

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        context = self._context
        context.enter()
        (memory, words), record = self._bind(arguments), self._checks.take()
        self._allocate(self._late, memory, words)
        words[-2:] = context.pool.arena(self.working_bytes), record.address
        recorder = Recorder(context, words, (), self._checks.wait)

        def seconds(actions: Sequence[Action]) -> list[float]:
            programs = [recorder.program([action], {}) for action in actions]
            events = [context.event(timed=True) for _ in range(len(programs) + 1)]
            # The GPU idles first while the steps queue up, so that the times leave Python out.
            Generated(context, Source(IDLE, 1, 1, (_IDLE_CYCLES_A_STEP * len(events),)), [])(words)
            events[0].record(context.stream)
            try:
                for program, event in zip(programs, events[1:]):
                    for work, _ in program:
                        work(words)
                    event.record(context.stream)
                self._checks.wait(words)
            finally:
                context.synchronize()
            return [end.seconds_since(start) for start, end in itertools.pairwise(events)]

        def is_set(region: Region) -> bool:
            return context.read_flag(words[region.flag.word] + region.flag.offset)

        try:
            return Stopwatch(seconds, is_set).time(self._plan.steps, self._actions)
        finally:
            record.release()


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
