"""Tokenizers, and a model's JSON files.

A tokenizer has no handle. The client keeps its source and names it by a digest, so it outlives this
process. A request for one that is not here gets nil, and the client then adds it.
"""

from pathlib import Path
from typing import Any

from tenport import dtypes
from tenport.errors import invalid, show
from tenport.formats import contents
from tenport.handlers.registry import Items, request
from tenport.handlers.session import Session
from tenport.lru import Lru
from tenport.ops.table import choice
from tenport.pretrained import tokenizer as tokenizers
from tenport.runtime.values import filled

_LOADED: Lru[Any] = Lru(8)


def path_of(path: str) -> Path:
    if "\0" in path:
        raise invalid(f"the path {show(path)} holds a NUL")
    return Path(path)


def _fitted(value: Any) -> Any:
    """An integer past 64 bits becomes a float. transformers writes 10**30 for "no limit"."""
    if isinstance(value, dict):
        return {key: _fitted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_fitted(item) for item in value]
    return float(str(value)) if type(value) is int and not -(2**63) <= value < 2**64 else value


@request
def read_json(session: Session, path: str) -> Any:
    return _fitted(contents.read_json(path_of(path)))


@request
def load_tokenizer(session: Session, path: str) -> Any:
    packed, tokenizer = tokenizers.read(path_of(path))
    _LOADED.put(packed.digest, tokenizer)
    return packed._asdict()


@request
def add_tokenizer(session: Session, digest: str, source: memoryview) -> None:
    if _LOADED.get(digest) is None:
        _LOADED.put(digest, tokenizers.unpack(digest, bytes(source)))


@request
def tokenize(session: Session, digest: str, texts: Items, special_tokens: bool) -> Any:
    if (tokenizer := _LOADED.get(digest)) is None:
        return None
    return tokenizers.ids(tokenizer, tokenizers.checked_texts(texts), special_tokens)


@request
def encode(
    session: Session,
    first: int,
    digest: str,
    texts: Items,
    fields: Items,
    special_tokens: bool,
    max_length: int | None,
    truncate: str | None,
    buckets: Items,
    pad_id: int,
    pad_side: str,
    dtype: str,
    device: str,
) -> Any:
    if (tokenizer := _LOADED.get(digest)) is None:
        return None
    for field in fields:
        choice("a field", field, *tokenizers.FIELDS)
    for n in (*buckets, *(() if max_length is None else (max_length,))):
        if type(n) is not int or not 0 < n < 2**31:
            raise invalid(f"a length must be a positive integer, got {show(n)}")
    if not 0 <= pad_id < 2**31:
        raise invalid(f"pad_id must be a token's id, got {pad_id}")
    if truncate is not None:
        choice("truncate", truncate, "longest", "first", "second")
    choice("pad_side", pad_side, "right", "left")
    kind = dtypes.named(choice("dtype", dtype, "s32", "s64", "u32", "u64"))
    backend = session.devices.get(device)
    layout = tokenizers.Framing(special_tokens, max_length, truncate, buckets, pad_id, pad_side)
    batch = tokenizers.encode(tokenizer, tokenizers.checked_texts(texts), fields, layout)
    arrays = [batch[field].astype(f"<i{kind.size}") for field in fields]
    return session.give(first, [filled(x.shape, kind, backend, [x.tobytes()]) for x in arrays])


@request
def decode(session: Session, digest: str, rows: Items, special_tokens: bool) -> Any:
    if (tokenizer := _LOADED.get(digest)) is None:
        return None
    return tokenizers.decode(tokenizer, rows, special_tokens)


@request
def look_up_tokens(session: Session, digest: str, keys: Items) -> Any:
    """The id of each string, and the string of each id."""
    if (tokenizer := _LOADED.get(digest)) is None:
        return None
    for key in keys:
        if type(key) is not str and not (type(key) is int and 0 <= key < 2**32):
            raise invalid(f"expected a token or its id, got {show(key)}")
    return [(tokenizer.token_to_id if type(k) is str else tokenizer.id_to_token)(k) for k in keys]
