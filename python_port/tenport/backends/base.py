"""What the runtime needs from a device."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tenport.backends.budget import Budget
from tenport.dtypes import DType
from tenport.graph import Graph, Shape

# A tensor's elements on a device, dense and in row-major order. Only its backend looks inside.
Data = Any


class StepReport(NamedTuple):
    name: str
    results: list[str]
    bytes: int


# A step, and its seconds on the device.
Timed = tuple[StepReport, float]


class Completion(Protocol):
    """Work that has been queued on a device."""

    def is_done(self) -> bool: ...

    def verify(self) -> None:
        """Waits for the work, and raises if one of its checks failed. Call it exactly once."""


class Executable(Protocol):
    # Bytes that a run takes: for its results, for the values in between, and for those together
    # with its libraries' scratch memory.
    result_bytes: int
    arena_bytes: int
    working_bytes: int

    def run(self, arguments: Sequence[Any]) -> list[Data]:
        """Takes data or a number for each input of the graph. May return before the device ends.

        If it raises anything but `Spoiled`, its donated inputs are as they were.
        """
        results, completion = self.start(arguments)
        if completion:
            completion.verify()
        return results

    def start(self, arguments: Sequence[Any]) -> tuple[list[Data], Completion | None]:
        """As `run`, but it may leave the checks to a completion, if it overwrites no input."""

    def steps(self) -> list[StepReport]: ...

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        """Runs once. A loop or a branch may give its own steps, each for all of its turns."""


class Backend(Protocol):
    name: str
    budget: Budget

    def __hash__(self) -> int: ...

    def info(self) -> dict[str, Any]: ...

    def pack_weights(self, graph: Graph) -> Graph:
        """May put captured weights in its kernels' own layout, before constants are folded."""

    def compile(self, graph: Graph, donated: frozenset[int]) -> Executable:
        """`graph` has been simplified. A run may overwrite the inputs that `donated` numbers."""

    def allocate(self, shape: Shape, dtype: DType) -> Data: ...

    def write(self, data: Data, offset: int, payload: memoryview) -> None:
        """Fills part of newly allocated data."""

    def pending(self, data: Data) -> Completion | None:
        """What a read of the data would wait for, if that may take long. None stands for all."""

    def read(self, data: Data, size: int, chunk: int) -> Iterator[memoryview]:
        """The first `size` bytes in pieces, at least one. Each is valid until the next."""

    def copy(self, data: Data, size: int) -> Data: ...

    def export(self, data: Data, shape: Shape, dtype: DType) -> Any:
        """The data as its library's array, with no copy, for a plugin."""

    def adopt(self, array: object) -> tuple[Data, Shape, DType] | None:
        """A copy of an array that a plugin returned, or None if it is not on this device."""

    def synchronize(self) -> None: ...
