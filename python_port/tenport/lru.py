"""A bounded map that forgets what has not been used lately."""

from collections.abc import Callable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    """Two generations, so that a hit is one lookup. It holds `capacity` to twice that many."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.recent: dict[object, V] = {}
        self._older: dict[object, V] = {}

    def get(self, key: object) -> V | None:
        value = self.recent.get(key)
        if value is None and (value := self._older.pop(key, None)) is not None:
            self.put(key, value)
        return value

    def put(self, key: object, value: V) -> V:
        if len(self.recent) >= self._capacity:
            self._older, self.recent = self.recent, {}
        self.recent[key] = value
        return value

    def fetch(self, key: object, make: Callable[[], V]) -> V:
        value = self.get(key)
        return self.put(key, make()) if value is None else value
