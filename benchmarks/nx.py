"""Times Bumblebee on Tenport: MiniLM at 64x128, and distilgpt2's greedy decoding.

The peers are the same model on Tenport's own API, JAX and transformers. Weights are random.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from run import check, timings

# isort: split
import jax
import torch
import transformers
from safetensors.torch import load_file, save_file

import jax_peer

NEW_TOKENS = 32


def bert_in_jax(lib: Any, w: dict[str, Any], ids: Any, mask: Any, attention: str) -> Any:
    def dense(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return lib.layer_norm(x, w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"])

    word, place, kind = (
        w[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    x = norm(word[ids] + place[: ids.shape[1]] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{i}" for i in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{n}").reshape(*ids.shape, 12, 32)
            for n in ("query", "key", "value")
        )
        seen = jax.numpy.broadcast_to(mask[:, None, None, :] > 0, (len(ids), 1, 128, 128))
        attended = jax.nn.dot_product_attention(q, k, v, mask=seen, implementation=attention)
        x = norm(
            x + dense(attended.reshape(x.shape), f"{layer}.attention.output.dense"),
            f"{layer}.attention.output",
        )
        x = norm(
            x + dense(lib.gelu(dense(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense"),
            f"{layer}.output",
        )
    return x


def median(call: Callable[[], object]) -> float:
    timings(call, 0.2)
    return statistics.median(timings(call, 1.0))


def main() -> None:
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    dtype, tolerance = ("f32", 1e-2) if device == "cpu" else ("bf16", 3e-2)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    bert = transformers.BertModel(transformers.BertConfig(**sizes, layer_norm_eps=1e-5)).eval()
    config = transformers.GPT2Config(n_layer=6, initializer_range=0.1, pad_token_id=50256)
    gpt = transformers.GPT2LMHeadModel(config).eval()
    ids, prompt = torch.randint(20000, (64, 128)).int(), torch.randint(20000, (1, 8))
    mask = (torch.arange(128) < torch.randint(64, 129, (64, 1))).int()

    with tempfile.TemporaryDirectory() as folder:
        bert.save_pretrained(f"{folder}/bert")
        gpt.save_pretrained(f"{folder}/gpt")
        save_file({"ids": ids, "mask": mask, "prompt": prompt}, f"{folder}/inputs.safetensors")
        command = ["elixir", str(Path(__file__).with_name("nx.exs")), folder, dtype]
        env = {"TENPORT_PYTHON": sys.executable, **os.environ, "TENPORT_DEVICE": device}
        lines = subprocess.check_output(command, env=env, text=True).splitlines()
        seconds = {line.split()[1]: float(line.split()[2]) for line in lines if line[:2] == "@ "}
        results = {name: load_file(f"{folder}/{name}.safetensors") for name in seconds}

    weights = {
        name: jax.numpy.asarray(x.numpy(), dtype.replace("f", "float"))
        for name, x in bert.state_dict().items()
    }
    reference = {"y": bert.to(device)(ids.to(device), mask.to(device)).last_hidden_state}
    for name in ("own", "bumblebee"):
        check(name, results[name], reference, tolerance)
    arguments, tries = jax.device_put((weights, ids.numpy(), mask.numpy())), []
    for kind in ["xla"] if device == "cpu" else ["xla", "cudnn"]:
        model = jax.jit(lambda *a, kind=kind: bert_in_jax(jax_peer.Library(kind), *a, kind))  # type: ignore[call-arg]
        check("JAX", {"y": model(*arguments)}, reference, tolerance)
        tries.append(median(lambda model=model: model(*arguments).block_until_ready()))  # type: ignore[misc]

    gpt, prompt = gpt.to(device), prompt.to(device)

    def generate() -> Any:
        return gpt.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[:, 8:].tolist()

    if results["generate"]["y"].tolist() != generate():
        raise SystemExit("Bumblebee and transformers generated different tokens")
    print("\n".join(line for line in lines if line[:2] != "@ "))
    print(
        f"MiniLM, 64x128, {dtype}: Bumblebee {seconds['bumblebee'] * 1e6:,.0f} µs,"
        f" Tenport's own API {seconds['own'] * 1e6:,.0f} µs, JAX {min(tries) * 1e6:,.0f} µs\n"
        f"distilgpt2, f32, tokens a second: Bumblebee {NEW_TOKENS / seconds['generate']:,.0f},"
        f" transformers {NEW_TOKENS / median(generate):,.0f}"
    )


if __name__ == "__main__":
    main()
