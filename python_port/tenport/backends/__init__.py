"""Devices by name. A backend is imported and opened when it is first asked for."""

import importlib.util
import re

from tenport.backends.base import Backend
from tenport.backends.budget import Budget
from tenport.errors import TenportError, invalid, show

_NAME = re.compile(r"cpu|webgpu|cuda(?::(\d{1,4}))?")


class Devices:
    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget(None, int)
        self._open: dict[str, Backend] = {}

    def get(self, name: object) -> Backend:
        if isinstance(name, str) and name in self._open:
            return self._open[name]
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise invalid(f'unknown device {show(name)}; use "cpu", "cuda" or "cuda:N"')
        index = int(match[1] or 0)
        canonical = f"cuda:{index}" if index else match[0].partition(":")[0]
        if canonical not in self._open:
            self._open[canonical] = _open(canonical, index, self._budget)
        return self._open[canonical]

    def fault(self) -> str | None:
        """Why a device can do no more work in this process, if one cannot."""
        for backend in self.opened():
            try:
                backend.synchronize()
            except RuntimeError as error:
                return f'device "{backend.name}" failed: {error}'
        return None

    def opened(self) -> list[Backend]:
        return list(self._open.values())

    def names(self) -> list[str]:
        """The devices that are likely to open, found without opening them."""
        from tenport.backends.cuda.driver import CudaError, count_devices

        try:
            count = count_devices() if importlib.util.find_spec("cupy") else 0
        except (OSError, CudaError):
            count = 0
        return ["cpu", *(f"cuda:{i}" if i else "cuda" for i in range(count))]

    def available(self) -> list[Backend]:
        return [self.get(name) for name in self.names()]


def unavailable(name: str, reason: str) -> TenportError:
    return TenportError("device_unavailable", f'device "{name}" is not available: {reason}')


def _open(name: str, index: int, budget: Budget) -> Backend:
    if name == "cpu":
        from tenport.backends.cpu.backend import CpuBackend

        return CpuBackend(budget)
    if name == "webgpu":
        raise unavailable(name, "this version of Tenport has no WebGPU backend")
    from tenport.backends.cuda.driver import CudaError, count_devices

    try:
        if index >= (count := count_devices()):
            raise unavailable(name, f"the driver reports {count} CUDA devices")
        from tenport.backends.cuda.backend import CudaBackend

        return CudaBackend(name, index, budget)
    except ImportError as error:
        advice = "install Tenport's cuda12 or cuda13 extra (in Elixir, set `device:` or `extras:`)"
        raise unavailable(name, f"{error}; {advice}") from error
    except (OSError, CudaError) as error:
        raise unavailable(name, f"no working NVIDIA driver was found ({error})") from error
