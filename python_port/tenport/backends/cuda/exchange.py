"""Device arrays on their way to a plugin, and back."""

from collections.abc import Sequence
from typing import Any

import cupy
from cuda.bindings import driver as api

from tenport.backends.cuda import driver
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.allocator import Epoch
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.routines import array_at
from tenport.backends.exchange import dlpack, plugin_code
from tenport.compiler.plan import LibraryStep
from tenport.ops.custom import Custom, with_empties


class Borrowed:
    """Another library's memory. As with a NumPy view, its `base` keeps it from being donated."""

    def __init__(self, array: Any, context: Context) -> None:
        self.base, self.ptr, self._context = array, array.data.ptr, context
        self.epoch = Epoch()
        context.pool.budget.live += array.nbytes

    def __del__(self) -> None:
        self._context.pool.budget.live -= self.base.nbytes
        # Its owner may reuse it at once, and knows nothing of this stream. Any thread may be here.
        with driver.capturing:
            driver.call(api.cuStreamSynchronize, self._context.stream)


def receive(value: Any, index: int) -> Any | None:
    """A plugin's value as a CuPy array, with no copy, if it is on this GPU."""
    if isinstance(value, cupy.ndarray):
        return value if value.device.id == index else None
    if dlpack.device_of(value) != (dlpack.CUDA, index):
        return None
    return dlpack.borrow(value, cupy.from_dlpack)


class PluginOp(Launcher):
    """Other libraries have streams of their own, so the device is idle before it and after."""

    def __init__(self, context: Context, step: LibraryStep, device: str) -> None:
        self._context, self._step, self._device = context, step, device

    def __call__(self, addresses: Sequence[int], _scratch: int) -> None:
        context, step = self._context, self._step
        custom: Custom = step.node.attrs["custom"]
        count = len(step.node.inputs)
        arrays = list(map(array_at, addresses, (*step.node.inputs, *step.outputs)))
        operands = with_empties(
            custom.operands, arrays[:count], lambda shape, dtype: cupy.empty(shape, dtype.numpy)
        )
        context.synchronize()
        try:
            found = plugin_code.run_op(
                custom, operands, lambda value: receive(value, context.index), self._device
            )
        finally:
            context.take_back()
        step.deliver(found, arrays[count:])
        context.synchronize()
