"""A cap on the memory that a server's tensors take, on all of its devices together."""

from collections.abc import Callable

from tenport.errors import TenportError


class Budget:
    def __init__(self, limit: int | None, used: Callable[[], int]) -> None:
        self.limit, self._used = limit, used

    def admit(self, size: int) -> None:
        if self.limit is not None and size > (free := self.limit - self._used()):
            raise out_of_memory(size, max(free, 0), f"the memory limit of {self.limit}")


def out_of_memory(size: int, free: int, whole: str) -> TenportError:
    return TenportError(
        "out_of_memory", f"{size} bytes were asked for, and {free} are free of {whole}"
    )
