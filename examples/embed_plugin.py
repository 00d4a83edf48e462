"""Fetches a model's files and tokenizes text. The model itself runs from Elixir."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def _file(model: str, name: str) -> str:
    return str(Path(model, name)) if Path(model).is_dir() else str(hf_hub_download(model, name))


def fetch(model: str) -> dict[str, Any]:
    """`model` is a name on the Hugging Face Hub, or a folder."""
    config = json.loads(Path(_file(model, "config.json")).read_bytes())
    return {"config": config, "weights": _file(model, "model.safetensors")}


def tokenize(model: str, sentences: list[str], most: int) -> dict[str, Any]:
    """Token ids, padded to the longest sentence, and a mask that is 0 on the padding."""
    tokenizer = Tokenizer.from_file(_file(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    rows = [list(tokenizer.encode(sentence).ids) for sentence in sentences]
    longest = max(map(len, rows))
    if longest > most:
        raise ValueError(f"a sentence has {longest} tokens, and the model takes at most {most}")
    return {
        "ids": np.array([row + [0] * (longest - len(row)) for row in rows], np.int32),
        "mask": np.array([np.arange(longest) < len(row) for row in rows]),
    }
