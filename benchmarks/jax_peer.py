"""JAX, with each step as one jitted function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from models import Tensors, Workload

# f32 means f32 for everyone.
jax.config.update("jax_default_matmul_precision", "highest")


class Library:
    tanh, sigmoid, relu, silu = map(
        staticmethod, (jnp.tanh, jax.nn.sigmoid, jax.nn.relu, jax.nn.silu)
    )
    softmax, log_softmax = map(staticmethod, (jax.nn.softmax, jax.nn.log_softmax))

    def __init__(self, attention: str) -> None:
        self._attention = attention

    def gelu(self, x: Any) -> Any:
        return jax.nn.gelu(x, approximate=False)

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        y = jax.nn.standardize(self.widen(x), epsilon=1e-5)
        return (y if weight is None else y * weight + bias).astype(x.dtype)

    def rms_norm(self, x: Any, weight: Any) -> Any:
        wide = self.widen(x)
        return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight).astype(
            x.dtype
        )

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return x @ weight + bias

    def thirds(self, x: Any) -> Any:
        return jnp.split(x, 3, -1)

    def join(self, parts: list[Any]) -> Any:
        return jnp.concatenate(parts, -1)

    def attention(self, q: Any, k: Any, v: Any, causal: bool) -> Any:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=causal, implementation=self._attention
        )

    def conv(self, x: Any, kernel: Any, bias: Any) -> Any:
        return jax.lax.conv(x, kernel, (1, 1), [(1, 1), (1, 1)]) + bias[:, None, None]

    def max_pool(self, x: Any) -> Any:
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def widen(self, x: Any) -> Any:
        return x.astype(jnp.float32)


def prepare(
    workload: Workload, inputs: Tensors, device: str, attention: str
) -> Callable[[], Tensors]:
    """One call, waited for. `inputs` are NumPy arrays."""
    kind, _, index = device.partition(":")
    lib, fixed = Library(attention), jax.device_put(inputs, jax.devices(kind)[int(index or 0)])
    if workload.kind == "forward":
        forward = jax.jit(lambda t: workload.model(lib, t))
        return lambda: {"y": forward(fixed).block_until_ready()}

    params = {name: fixed.pop(name) for name in list(fixed) if name not in ("x", "y")}
    loss_and_grad = jax.value_and_grad(lambda params, fixed: workload.model(lib, params | fixed))

    def sgd(params: Tensors, fixed: Tensors) -> tuple[Tensors, Any]:
        loss, grads = loss_and_grad(params, fixed)
        return {"loss": loss}, {"w": params["w"] - 0.1 * grads["w"]}

    def adamw(state: Any, fixed: Tensors) -> tuple[Tensors, Any]:
        params, mean, square, step = state
        loss, grads = loss_and_grad(params, fixed)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, grads)

        def update(w: Any, m: Any, v: Any) -> Any:
            spread = jnp.sqrt(v / (1 - 0.999**step)) + 1e-8
            return w - 1e-4 * (m / (1 - 0.9**step) / spread + 0.01 * w)

        params = jax.tree.map(update, params, mean, square)
        return {"loss": loss, "mean": grads["0.up_b"]}, (params, mean, square, step + 1)

    step = jax.jit(sgd if workload.kind == "sgd" else adamw, donate_argnums=0)
    zeros = [jax.tree.map(jnp.zeros_like, params) for _ in range(2)]
    state: Any = params if workload.kind == "sgd" else (params, *zeros, jnp.float32(1))

    def call() -> Tensors:
        nonlocal state
        results, state = step(state, fixed)
        return (
            {"loss": float(results["loss"])}
            if workload.kind == "sgd"
            else jax.block_until_ready(results)
        )

    return call
