"""Text generation through Tenport.LLM.stream, with sampling and decoding to text.

On a GPU the weights are random, and are written once under build/. On the CPU the model is
SmolLM2-135M-Instruct as GGUF, beside llama.cpp if `llama-bench` is on the PATH.
"""

import argparse
import functools
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import model_files as files

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = {
    **{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128_256, "rms_norm_eps": 1e-5},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500_000.0},
    **{"max_position_embeddings": 32_768, "tie_word_embeddings": False},
}
SHAPES = {
    "1b": _LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    "8b": _LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336},
}
# For each scenario: its model, the type of its GGUF file, and the generator's options.
SCENARIOS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "1b": ("1b", None, {"cache_tokens": 1024}),
    "1b_large_cache": ("1b", None, {"cache_tokens": 32_768}),
    "1b_crowd": ("1b", None, {"cache_tokens": 131_072, "context": 4096, "precompile": True}),
    "1b_q4_0": ("1b", "Q4_0", {"cache_tokens": 1024}),
    "8b": ("8b", None, {"cache_tokens": 1024}),
    "8b_q4_0": ("8b", "Q4_0", {"cache_tokens": 1024}),
    "smollm2_f16": ("smollm2", "F16", {"cache_tokens": 1024}),
    "smollm2_q8_0": ("smollm2", "Q8_0", {"cache_tokens": 1024}),
}


def _repeated(x: files.Array, to: Any) -> files.Array:
    """Random rows are all alike, so a few are quantised, and then repeated."""
    few = gguf.quantize(x[:509].astype(np.float32), to)
    return np.resize(few, (len(x), few.shape[1]))


def model(root: Path, name: str, kind: str | None) -> Path:
    folder, path = (
        root / name,
        root / (f"{name}-{kind}.gguf" if kind else f"{name}/model.safetensors"),
    )
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if name in SHAPES:
            files.write_text_side(folder, SHAPES[name])
            weights = files.random_weights(SHAPES[name])
            if kind:
                files.write_gguf(partial, folder, weights, kind, quantize=_repeated)
            else:
                files.save(partial, weights)
        else:
            from huggingface_hub import snapshot_download
            from safetensors.numpy import load_file

            folder = Path(
                snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
            )
            files.write_gguf(
                partial, folder, load_file(folder / "model.safetensors"), str(kind), "smollm"
            )
        partial.rename(path)
    return path if kind else folder


def bytes_read(path: Path) -> int:
    """For one token: all the weights, but for an embedding that is not also the head."""
    if path.is_dir():
        shapes = files.shapes(json.loads((path / "config.json").read_text()))
        return sum(2 * int(np.prod(shape)) for name, shape in shapes if "embed" not in name)
    from tenport.formats.gguf import header

    tensors, total = header(path).tensors, 0
    for name, x in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[x.kind.upper()]]
        if name != "token_embd.weight" or "output.weight" not in tensors:
            total += int(np.prod(x.shape)) // values * size
    return total


def chats(name: str, seed: int) -> list[dict[str, Any]]:
    lengths, ids = random.Random(0), random.Random(seed)
    sizes = [(16, 64) if "smollm2" in name else (128, 256)]
    if "crowd" in name:
        sizes = [(lengths.randint(32, 2048), lengths.randint(16, 512)) for _ in range(64)]
    return [{"prompt": ids.choices(range(300, 49_000), k=n), "answer": m} for n, m in sizes]


def ours(scenarios: list[dict[str, Any]], device: str) -> Iterator[dict[str, Any]]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as plan:
        json.dump(
            {"scenarios": scenarios, "copy_bytes": 1 << (27 if device == "cpu" else 30)}, plan
        )
        plan.flush()
        command, env = ["elixir", str(HERE / "llm.exs"), plan.name], {"TENPORT_DEVICE": device}
        with subprocess.Popen(
            command, env=os.environ | env, stdout=subprocess.PIPE, text=True
        ) as run:
            yield from (json.loads(line) for line in run.stdout or () if line.startswith("{"))
        if run.returncode:
            raise SystemExit(run.returncode)


def llama_cpp(path: Path, rounds: int) -> float:
    """Its best round of decoding. It does not sample."""
    options = ["-p", "0", "-d", "16", "-n", "64", "-r", str(rounds), "-o", "json"]
    command = ["llama-bench", "-m", str(path), "-t", str(os.cpu_count()), *options]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return float(max(json.loads(output)[0]["samples_ts"]))


def transformers_crowd(folder: Path, device: str) -> Iterator[tuple[str, float]]:
    """Useful tokens a second, in each of its ways. Each has a round to warm up."""
    import torch
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(
        device
    )
    settings = transformers.GenerationConfig(
        do_sample=True, temperature=0.8, top_k=0, eos_token_id=-1, pad_token_id=0
    )

    def padded(batch: list[dict[str, Any]], **cache: str) -> None:
        width, most = max(len(x["prompt"]) for x in batch), max(x["answer"] for x in batch)
        ids = torch.tensor(
            [[0] * (width - len(x["prompt"])) + x["prompt"] for x in batch], device=device
        )
        peer.generate(ids, settings, attention_mask=ids != 0, max_new_tokens=most, **cache).cpu()

    def continuous(batch: list[dict[str, Any]]) -> None:
        left = {manager.add_request(x["prompt"], max_new_tokens=x["answer"]) for x in batch}
        while left:
            result = manager.get_result(timeout=60)
            if result is None or result.error:
                raise RuntimeError(f"transformers' continuous batching failed: {result}")
            left -= {result.request_id} if result.is_finished() else set()

    def best(way: Callable[[list[dict[str, Any]]], None]) -> float:
        rates = []
        for batch in (chats("crowd", seed) for seed in range(2)):
            start = time.perf_counter()
            way(batch)
            rates.append(sum(x["answer"] for x in batch) / (time.perf_counter() - start))
        return float(max(rates))

    yield "one padded batch", best(padded)
    yield "a static cache, compiled", best(functools.partial(padded, cache_implementation="static"))
    with peer.continuous_batching_context_manager(generation_config=settings) as manager:
        yield "continuous batching", best(continuous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="|".join(SCENARIOS))
    parser.add_argument("--device", default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--models", type=Path, default=HERE.parent / "build" / "llm")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    names = args.scenarios or [x for x in SCENARIOS if ("smollm2" in x) == (args.device == "cpu")]
    paths = {name: model(args.models, *SCENARIOS[name][:2]) for name in names}
    scenarios = [
        {"name": name, "model": str(path), "options": SCENARIOS[name][2]}
        | {"rounds": [chats(name, seed) for seed in range(args.rounds + 1)]}
        for name, path in paths.items()
    ]
    print("| Scenario | Tokens/s | Bandwidth | First token, ms | Between, p50 | p99 | Start, s |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    rates = {}
    for found in ours(scenarios, args.device):
        if (name := found["name"]) == "copy":
            copy = found["bytes_per_second"]
            continue
        rates[name] = rate = found[
            "tokens_per_second" if "crowd" in name else "decoding_per_second"
        ]
        share = "" if "crowd" in name else f"{rate * bytes_read(paths[name]) / copy:.0%}"
        keys = "first_token_ms", "between_p50_ms", "between_p99_ms", "start_seconds"
        times = " | ".join(f"{found[key]:.2f}" for key in keys)
        print(f"| {name} | {rate:.0f} | {share} | {times} |", flush=True)
    print(f"\nThe device copies {copy / 1e9:.0f} GB/s, reads and writes together.")
    for name in () if args.no_peers else names:
        peers: Iterable[tuple[str, float]] = ()
        if "crowd" in name:
            ways = transformers_crowd(paths[name], args.device)
            peers = ((f"transformers with {way}", rate) for way, rate in ways)
        elif "smollm2" in name and shutil.which("llama-bench"):
            peers = [("llama.cpp", llama_cpp(paths[name], args.rounds))]
        for peer, rate in peers:
            ratio = f"Tenport {rates[name] / rate:.2f}× that"
            print(f"{name}: {peer} gives {rate:.0f} tokens/s, and {ratio}.", flush=True)


if __name__ == "__main__":
    main()
