"""What one client has on the server: its handles, and the caches that serve them."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from tenport import background
from tenport.backends import Devices
from tenport.backends.base import Backend, Completion, Data
from tenport.backends.budget import Budget
from tenport.background import Lane
from tenport.errors import TenportError, invalid, show
from tenport.lru import Lru
from tenport.runtime.function import Function
from tenport.runtime.history import History
from tenport.runtime.ownership import share
from tenport.runtime.values import Operand, Tensor, TensorType

T = TypeVar("T")

_MOST_UNCHECKED = 16


class Failed(NamedTuple):
    """Stands for a result that a request with no reply could not make."""

    code: str
    message: str


@dataclass(slots=True)
class Unchecked:
    """A result of a request with no reply, whose checks the device has yet to make."""

    tensor: Tensor
    completion: Completion


class Buffer:
    """A mutable slot. Writing replaces the data, so a tensor that shares the old data keeps it."""

    def __init__(self, handle: int, tensor: Tensor) -> None:
        # It stands for the buffer in the order of requests, also once it has been released.
        self.handle = handle
        self.type: TensorType = tensor.type
        self.data = tensor.data

    @property
    def data(self) -> Data | None:
        return self._data

    @data.setter
    def data(self, data: Data | None) -> None:
        self._data, self._share = data, share(data)


class Stream(NamedTuple):
    """A reply that is raw bytes, in pieces."""

    size: int
    pieces: Iterator[memoryview]


class Later:
    """A reply that is sent when `subscribe`'s callback is called, with an error or None."""

    def __init__(self, subscribe: Callable[[Callable[[TenportError | None], None]], None]) -> None:
        self.subscribe = subscribe


class _Devices(Devices):
    """Opening a GPU takes seconds, so it is background work."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._opening = threading.Lock()

    def get(self, name: object) -> Backend:
        if type(name) is not str or name == "cpu":
            return super().get(name)
        return self._spellings.get(name) or background.result(
            functools.partial(self.get_now, name), ("device", name), Lane.DEVICES
        )

    def get_now(self, name: str) -> Backend:
        if name == "cpu" or name in self._spellings:
            return super().get(name)
        with self._opening:
            return super().get(name)


class Session:
    # Puts a command at the end of the server's queue.
    schedule: Callable[[Any], None]
    # Sends the client an event.
    notify: Callable[..., None]
    # Calls a function. If that runs out of memory, it makes room and calls it once more.
    retrying: Callable[..., Any]
    # Whether the current request gets a reply.
    is_answered: Callable[[], bool]
    # Tells the current request's caller that its turn has come.
    tell_begun: Callable[[], None]
    # Tell the scheduler that tags now name callers, that some have gone, and of a `cancel`.
    name_callers: Callable[[], None]
    abandon: Callable[[Collection[int]], None]
    on_cancel: Callable[[], None]

    def __init__(self, memory_limit: int | None = None) -> None:
        self.budget = Budget(memory_limit)
        self.devices = _Devices(self.budget)
        self.history = History()
        self.plugins: Mapping[str, ModuleType] = {}
        # Eager ops and pipeline stages, by their name, options and operand types.
        self.functions: Lru[Function] = Lru(512)
        self.handles: dict[int, Any] = {}
        self.client_collects = False
        # The runs whose results are `Unchecked`, oldest first, each with its handles.
        self.unchecked: deque[tuple[Completion, range]] = deque()

    def get(self, handle: object, kind: type[T]) -> T:
        if type(handle) is int and type(value := self.handles.get(handle)) is kind:
            return value
        if not isinstance(handle, int) or isinstance(handle, bool):
            raise invalid(f"a handle must be an integer, got {show(handle)}")
        value = self.handles.get(handle)
        if value is None:
            raise TenportError("freed", f"handle {handle} was freed, or never existed")
        if isinstance(value, Failed):
            raise Inherited(value.code, value.message)
        if isinstance(value, kind):
            return value
        have, want = (k.__name__.lower() for k in (type(value), kind))
        raise invalid(f"handle {handle} is a {have}, where a {want} is needed")

    def concrete(self, handle: object) -> Tensor:
        """A tensor with data. A traced one has data if it depends on no argument."""
        if isinstance(handle, int) and isinstance(buffer := self.handles.get(handle), Buffer):
            return Tensor(buffer.type, buffer.data)
        tensor = self.get(handle, Tensor)
        if tensor.data is None and tensor.node is not None:
            return self.history.evaluate([tensor.node], tensor.type.backend)[0]
        return tensor

    def operand(self, item: object) -> Operand:
        """A handle, or a number wrapped in an array."""
        if type(item) is tuple and len(item) == 1 and type(item[0]) in (int, float):
            number: float = item[0]
            return number
        if type(item) is not int:
            raise invalid(f"an operand must be a handle or [number], got {show(item)}")
        return self.get(item, Tensor)

    def put(self, first: int, values: Sequence[Any]) -> None:
        handles = self.handles
        if len(values) == 1 and first >= 0 and first not in handles:
            handles[first] = values[0]
            return
        ids = range(first, first + len(values))
        if first < 0 or not handles.keys().isdisjoint(ids):
            raise invalid(f"handles from {first} are in use, or negative")
        handles.update(zip(ids, values))

    def give(self, first: int, tensors: Sequence[Tensor]) -> list[list[Any]]:
        """Stores new tensors, and describes them for the reply."""
        self.put(first, tensors)
        return [tensor.type.on_wire() for tensor in tensors]

    def put_unchecked(self, first: int, results: Sequence[Tensor], completion: Completion) -> None:
        """The handles must be free."""
        ids = range(first, first + len(results))
        for handle, tensor in zip(ids, results):
            self.handles[handle] = Unchecked(tensor, completion)
        self.unchecked.append((completion, ids))
        if len(self.unchecked) > _MOST_UNCHECKED:
            self.settle(_MOST_UNCHECKED // 2)

    def settle(self, left: int = 0) -> None:
        """Waits for the checks of all runs but the last `left`. A failed one's results hold why."""
        runs = [self.unchecked.popleft() for _ in range(len(self.unchecked) - left)]
        # The wait for the latest serves the others too.
        for completion, ids in reversed(runs):
            failure = None
            try:
                completion.verify()
            except TenportError as error:
                failure = Failed(error.code, error.within("run").message)
            for handle in ids:
                if type(x := self.handles.get(handle)) is Unchecked and x.completion is completion:
                    self.handles[handle] = failure or x.tensor

    def drop(self, handles: Iterable[int]) -> None:
        pop = self.handles.pop
        for handle in handles:
            pop(handle, None)


class Inherited(TenportError):
    """An earlier request's failure, which keeps that request's name."""

    def within(self, name: str) -> TenportError:
        return self


def one_device(types: Iterable[TensorType]) -> Backend | None:
    first = None
    for type_ in types:
        first = first or type_
        if type_.backend is not first.backend:
            message = f"{first} and {type_} are on different devices; move one with to/2"
            raise TenportError("device_mismatch", message)
    return first.backend if first else None
