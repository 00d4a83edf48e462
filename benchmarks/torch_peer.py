"""PyTorch: eager, compiled, and in higher precision as the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from models import Tensors, Workload

# f32 means f32 for everyone.
torch.backends.cudnn.allow_tf32 = False


class Library:
    tanh, sigmoid, relu = map(staticmethod, (torch.tanh, torch.sigmoid, torch.relu))
    gelu, silu = map(staticmethod, (functional.gelu, functional.silu))

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)

    def log_softmax(self, x: Any) -> Any:
        return x.log_softmax(-1)

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    def rms_norm(self, x: Any, weight: Any) -> Any:
        return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return functional.linear(x, weight.T, bias)

    def thirds(self, x: Any) -> Any:
        return x.chunk(3, -1)

    def join(self, parts: list[Any]) -> Any:
        return torch.cat(parts, -1)

    def attention(self, q: Any, k: Any, v: Any, causal: bool) -> Any:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        grouped = q.shape[1] != k.shape[1]
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
        return y.transpose(1, 2)

    def conv(self, x: Any, kernel: Any, bias: Any) -> Any:
        return functional.conv2d(x, kernel, bias, padding=1)

    def max_pool(self, x: Any) -> Any:
        return functional.max_pool2d(x, 2)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.to(dtype)

    def widen(self, x: Any) -> Any:
        return x.to(torch.promote_types(x.dtype, torch.float32))


def reference(workload: Workload, inputs: Tensors, device: str) -> Tensors:
    """Half types are redone in f32, and f32 in f64."""
    half = any(x.dtype == torch.bfloat16 for x in inputs.values())
    wide = {n: x.to(device, torch.float32 if half else torch.float64) for n, x in inputs.items()}
    if workload.kind == "forward":
        return {"y": workload.model(Library(), wide)}
    if workload.kind == "sgd":
        return {"loss": workload.model(Library(), wide)}
    probe = wide["0.up_b"].requires_grad_()
    loss = workload.model(Library(), wide)
    return {"loss": loss.detach(), "mean": torch.autograd.grad(loss, probe)[0]}


def prepare(
    workload: Workload, inputs: Tensors, device: str, mode: str | None
) -> Callable[[], Tensors]:
    """One call, waited for. `mode` is torch.compile's, or None for eager."""
    lib, t = Library(), {name: x.to(device, copy=True) for name, x in inputs.items()}
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    for x in t.values():
        # Without this, each call would copy every input into the CUDA Graph's memory.
        torch._dynamo.mark_static_address(x)

    def build(function: Callable[[], Any]) -> Any:
        return torch.compile(function, mode=mode, dynamic=False) if mode else function

    def sgd() -> Any:
        grad, loss = torch.func.grad_and_value(lambda w: workload.model(lib, t | {"w": w}))(t["w"])
        t["w"].sub_(0.1 * grad)
        return loss

    model = build(sgd if workload.kind == "sgd" else lambda: workload.model(lib, t))
    if workload.kind == "adamw":
        weights = [x.requires_grad_() for name, x in t.items() if name != "x"]
        optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    def call() -> Tensors:
        torch.compiler.cudagraph_mark_step_begin()
        if workload.kind == "sgd":
            return {"loss": model().item()}
        if workload.kind == "forward":
            results = {"y": model()}
        else:
            optimizer.zero_grad()
            loss = model()
            loss.backward()
            optimizer.step()
            results = {"loss": loss.detach(), "mean": t["0.up_b"].grad}
        wait()
        return results

    return call
