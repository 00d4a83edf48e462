"""Writes everything that is derived from the op table. With --check, fails if any is stale."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tenport.client import Client, Remote
from tenport.dtypes import DType
from tenport.ops.table import OPS, Op, Parameter

ROOT = Path(__file__).parent.parent
NOTICE = "Generated from the op table by `make generate`. Do not edit."
FAMILIES = {
    "creation": "Creation",
    "sequences": "Sequences, one-hot rows, and tensors like another",
    "sampling": "Random samples",
    "initializers": "Initialisers",
    "elementwise": "Elementwise",
    "layout": "Layout",
    "indexing": "Indexing",
    "subscripts": "Indexing by several tensors",
    "reduction": "Reductions",
    "ordering": "Running totals and sorting",
    "products": "Products",
    "float8": "8-bit floats",
    "einsum": "Einstein summation",
    "similarity": "Lengths and similarity",
    "linalg": "Linear algebra",
    "fourier": "Fourier transforms of real signals",
    "windows": "Windows",
    "convolution": "Convolution",
    "transposed_convolution": "Transposed convolution",
    "resampling": "Resampling",
    "neural": "Layers",
    "activations": "Activations",
    "recurrent": "Recurrent layers",
    "normalization": "Normalisation",
    "channel_norms": "Norms by channel",
    "losses": "Losses and metrics",
    "attention": "Attention",
    "grid_attention": "Attention on a grid",
    "paged_attention": "Attention over a paged cache",
    "token_sampling": "Sampling tokens",
    "rope": "Rotary embeddings",
    "quantized": "Quantised weights",
    "block_quantized": "Weights in GGUF's block types",
    "optimizers": "Optimizer steps",
}


def elixir(value: Any, tensors: bool = False, nested: bool = False) -> str:
    if isinstance(value, list):
        text = f"[{', '.join(map(elixir, value))}]"
        return f"Tensor.new({text})" if tensors else text
    if isinstance(value, tuple):
        text = ", ".join(elixir(item, tensors, nested=True) for item in value)
        return f"{{{text}}}" if nested else f"[{text}]"
    if isinstance(value, str | DType) and str(value).isidentifier():
        return f":{value}"
    if isinstance(value, float) and not math.isfinite(value):
        return ":nan" if math.isnan(value) else ":infinity" if value > 0 else ":neg_infinity"
    if isinstance(value, float):
        return np.format_float_scientific(value, trim="0") if 0 < abs(value) < 1e-4 else repr(value)
    return "nil" if value is None else json.dumps(value)


def example(client: Client, op: Op) -> tuple[str, str]:
    """The call in Elixir, and its result to four places."""
    positional = [p.name for p in op.parameters if not p.keyword]
    given = dict(zip(positional, op.example.arguments)) | dict(op.example.options)
    operands: list[Any] = []
    for p in (p for p in op.parameters if p.is_operand):
        value = given.pop(p.name, None)
        operands += value if p.is_list else [value]
    found = client.op(
        op.name, *(client.tensor(x) if type(x) is list else x for x in operands), **given
    )
    results = [
        elixir(np.round(x.astype(float), 4).tolist() if x.dtype.kind == "f" else x.tolist())
        for x in map(client.read, [found] if isinstance(found, Remote) else found)
    ]
    arguments = [elixir(value, tensors=True) for value in op.example.arguments]
    arguments += [f"{key}: {elixir(value, True)}" for key, value in op.example.options.items()]
    result = results[0] if op.results == 1 else f"{{{', '.join(results)}}}"
    return f"{op.module}.{op.name}({', '.join(arguments)})", result


def kind(p: Parameter) -> str:
    return "operands" if p.is_list else "operand" if p.is_operand else "fixed"


def signature(op: Op) -> str:
    def shown(p: Parameter) -> str:
        if p.keyword:
            return f"{p.name}:" if p.required else f"{p.name}: {elixir(p.default)}"
        return p.name if p.required else f"{p.name} \\\\ {elixir(p.default)}"

    return f"{op.module}.{op.name}({', '.join(map(shown, op.parameters))})"


def protocol_list() -> str:
    def described(p: Parameter) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": p.name, "kind": kind(p), "required": p.required}
        default = p.default.name if isinstance(p.default, DType) else p.default
        return entry if p.is_operand else entry | {"types": p.kinds, "default": default}

    rows = [
        json.dumps(
            {"name": n, "results": op.results, "parameters": [*map(described, op.parameters)]}
        )
        for n, op in sorted(OPS.items())
    ]
    return "[\n" + ",\n".join(rows) + "\n]\n"


def elixir_table(examples: dict[str, tuple[str, str]]) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("#{", "\\#{")

    def entry(p: Parameter) -> str:
        types = ", ".join(f":{name.lower()}" for name in p.kinds if not p.is_operand)
        role = "option" if p.keyword else "argument"
        return f"{{:{p.name}, :{kind(p)}, :{role}, {elixir(p.required)}, [{types}]}}"

    rows = []
    for name, op in sorted(OPS.items()):
        parameters = ", ".join(map(entry, op.parameters))
        call, result = examples.get(name, ("", ""))
        rows.append(
            f"  %{{module: {quoted(op.module)}, name: :{name}, results: {op.results},"
            f" parameters: [{parameters}], signature: {quoted(signature(op))},"
            f" doc: {quoted(op.doc)}, example: {{{quoted(call)}, {quoted(result)}}}}}"
        )
    return f"# {NOTICE}\n[\n" + ",\n".join(rows) + "\n]\n"


def reference(examples: dict[str, tuple[str, str]]) -> str:
    lines = [
        f"<!-- {NOTICE} -->\n# Ops\n",
        "Modules are under `Tenport`. An option is shown with its default; one with none must be",
        "given, except `seed:`, which is drawn at random outside `jit`. Results are lists, to four",
        "places. [The API page](api.md#tensors) has the rules that all ops share.\n",
    ]
    public = [op for op in OPS.values() if op.module != "Nx"]
    assert {op.family for op in public} == set(FAMILIES)
    for family, title in FAMILIES.items():
        lines.append(f"## {title}\n")
        for op in (op for op in public if op.family == family):
            call, result = examples[op.name]
            lines.append(f"### {op.name}\n\n`{signature(op)}`\n\n{op.doc}\n")
            lines.append(f"```elixir\n{call}\n#=> {result}\n```\n")
    return "\n".join(lines)


def main() -> None:
    with Client() as client:
        examples = {name: example(client, op) for name, op in OPS.items() if op.module != "Nx"}
    files = {
        "protocol/ops.json": protocol_list(),
        "elixir_client/priv/ops.exs": elixir_table(examples),
        "docs/ops.md": reference(examples),
    }
    for name, text in files.items():
        if "--check" not in sys.argv:
            (ROOT / name).write_text(text, encoding="utf-8")
        elif (ROOT / name).read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is stale: run `make generate`")


if __name__ == "__main__":
    main()
