"""A model's tokenizer, with the limit, padding and inputs that its other files state."""

import hashlib
import shlex
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenport import limits
from tenport.errors import invalid, show, too_large
from tenport.formats.contents import naming, opened, read_json
from tenport.pretrained.packages import required

Text = str | tuple[str, str]
Array = NDArray[np.int32]

_SOURCE_BYTES = 256 << 20
# transformers writes a huge number where a model has no limit.
_NO_LIMIT = 1 << 30
_WORD_PIECE = ("bert", "distilbert", "electra", "mobilebert")
FIELDS = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "offsets")


class Packed(NamedTuple):
    """All that a client keeps, so that it needs neither the folder nor this process again."""

    digest: str
    source: bytes
    max_length: int | None
    vocab_size: int
    pad_id: int
    pad_side: str
    bos_id: int | None
    eos_id: int | None
    fields: Sequence[str]


class Framing(NamedTuple):
    """How the rows of a batch are cut and padded."""

    special_tokens: bool
    max_length: int | None
    truncate: str | None
    buckets: Sequence[int]
    pad_id: int
    pad_side: str


def read(path: Path) -> tuple[Packed, Any]:
    """`path` is a model's folder, or a `tokenizer.json`."""
    folder = path if path.is_dir() else path.parent
    model, settings = optional(folder / "config.json"), settings_of(folder)
    file = folder / "tokenizer.json" if path.is_dir() else path
    if path.is_dir() and not file.exists():
        tokenizer = _from_vocabulary(folder, model, settings)
    else:
        with naming(file), opened(file) as (stream, size):
            if size > _SOURCE_BYTES:
                raise too_large(f"its {size} bytes are past the limit of {_SOURCE_BYTES}")
            tokenizer = _parse(stream.read())
    padding = tokenizer.padding or {}
    # A file keeps the padding and truncation of whichever call came last before it was saved.
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def special(name: str) -> int | None:
        token = settings.get(f"{name}_token")
        token = token.get("content") if isinstance(token, dict) else token
        found = tokenizer.token_to_id(token) if isinstance(token, str) else None
        stated = padding.get(f"{name}_id", model.get(f"{name}_token_id"))
        ids = (found, *(stated if isinstance(stated, list) else [stated]))
        return next((n for n in ids if type(n) is int and n >= 0), None)

    lengths = (settings.get("model_max_length"), model.get("max_position_embeddings"))
    added = sorted(n for n, x in tokenizer.get_added_tokens_decoder().items() if x.special)
    source = tokenizer.to_str().encode()
    packed = Packed(
        digest=hashlib.sha256(source).hexdigest(),
        source=zlib.compress(source, 1),
        max_length=next((n for n in lengths if type(n) is int and 0 < n < _NO_LIMIT), None),
        vocab_size=tokenizer.get_vocab_size(),
        pad_id=next(n for n in (special("pad"), special("eos"), *added, 0) if n is not None),
        pad_side="left" if settings.get("padding_side") == "left" else "right",
        bos_id=special("bos"),
        eos_id=special("eos"),
        fields=FIELDS[: 3 if _takes_type_ids(tokenizer, model, settings) else 2],
    )
    return packed, tokenizer


def settings_of(folder: Path) -> dict[str, Any]:
    stated = optional(folder / "tokenizer_config.json").items()
    return optional(folder / "special_tokens_map.json") | {k: v for k, v in stated if v is not None}


def unpack(digest: str, source: bytes) -> Any:
    try:
        text = zlib.decompressobj().decompress(source, _SOURCE_BYTES)
    except zlib.error as error:
        raise invalid(f"the tokenizer is damaged: {error}") from None
    if hashlib.sha256(text).hexdigest() != digest:
        raise invalid("the tokenizer is damaged: its digest is another's")
    return _parse(text)


def _parse(text: bytes) -> Any:
    library = required("tokenizers")
    try:
        return library.Tokenizer.from_str(text.decode("utf-8-sig"))
    except Exception as error:
        raise invalid(f"it is truncated, or is not a tokenizer.json: {error}") from None


def optional(path: Path) -> dict[str, Any]:
    found = read_json(path) if path.exists() else {}
    if not isinstance(found, dict):
        raise invalid(f"{path}: it must hold a JSON object, got {show(found)}")
    return found


def _from_vocabulary(folder: Path, model: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Many BERT models are older than tokenizer.json."""
    kind = str(settings.get("tokenizer_class") or model.get("model_type")).lower()
    vocabulary = folder / "vocab.txt"
    if kind.partition("tokenizer")[0] not in _WORD_PIECE or not vocabulary.exists():
        convert = (
            'python -c "import sys, transformers; transformers.AutoTokenizer'
            '.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])" '
        ) + shlex.quote(str(folder))
        raise invalid(
            f"{folder} has no tokenizer.json. Fetch that file too; or, if the model has only"
            f" an older tokenizer, this converts it:\n\n    {convert}"
        )
    library = required("tokenizers")
    try:
        with naming(vocabulary), opened(vocabulary) as (stream, _):
            words = stream.read().decode("utf-8-sig").removesuffix("\n").split("\n")
        built = library.BertWordPieceTokenizer(
            {word.removesuffix("\r"): n for n, word in enumerate(words)},
            lowercase=bool(settings.get("do_lower_case", True)),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        )
    except (TypeError, UnicodeDecodeError) as error:
        raise invalid(f"{vocabulary}: it is not a BERT vocabulary: {error}") from None
    return library.Tokenizer.from_str(built.to_str())


def _takes_type_ids(tokenizer: Any, model: dict[str, Any], settings: dict[str, Any]) -> bool:
    if isinstance(names := settings.get("model_input_names"), list):
        return "token_type_ids" in names
    if model:
        return type(kinds := model.get("type_vocab_size")) is int and kinds > 1
    return any(tokenizer.encode("", "").type_ids)


def checked_texts(texts: Sequence[Any]) -> list[Text]:
    for at, text in enumerate(texts):
        parts = text if type(text) is tuple and len(text) == 2 else (text,)
        if any(type(part) is not str for part in parts):
            raise invalid(f"text {at} must be a UTF-8 string or a pair of them, got {show(text)}")
    return list(texts)


def _encodings(tokenizer: Any, texts: list[Text], special: bool, offsets: bool = False) -> Any:
    try:
        if offsets:
            return tokenizer.encode_batch(texts, add_special_tokens=special)
        return tokenizer.encode_batch_fast(texts, add_special_tokens=special)
    except Exception as error:
        raise invalid(f"the tokenizer cannot encode this text: {error}") from None


def ids(tokenizer: Any, texts: list[Text], special_tokens: bool) -> list[list[int]]:
    return [row.ids for row in _encodings(tokenizer, texts, special_tokens)]


def encode(
    tokenizer: Any, texts: list[Text], fields: Sequence[str], layout: Framing
) -> dict[str, Array]:
    rows = _encodings(tokenizer, texts, layout.special_tokens, "offsets" in fields)
    kept = [_kept(at, row, layout) for at, row in enumerate(rows)]
    lengths = [len(row) if keep is None else len(keep) for row, keep in zip(rows, kept)]
    longest = max(lengths, default=0)
    width = min((n for n in layout.buckets if n >= longest), default=longest)
    if len(rows) * width > limits.FRAME_BYTES:
        raise too_large(f"{len(rows)} rows of {width} are past {limits.FRAME_BYTES} tokens")
    batch = {}
    for field in fields:
        shape = (len(rows), width, 2) if field == "offsets" else (len(rows), width)
        padding = {"input_ids": layout.pad_id, "special_tokens_mask": 1}.get(field, 0)
        batch[field] = array = np.full(shape, padding, np.int32)
        for line, row, text, keep, n in zip(array, rows, texts, kept, lengths):
            if n:
                values = _values(field, row, text)
                start = width - n if layout.pad_side == "left" else 0
                line[start : start + n] = values if keep is None else np.asarray(values)[keep]
    return batch


def _values(field: str, row: Any, text: Text) -> Any:
    if field == "offsets":
        return _byte_offsets(row, (text,) if isinstance(text, str) else text)
    return getattr(row, {"input_ids": "ids", "token_type_ids": "type_ids"}.get(field, field))


def _byte_offsets(row: Any, parts: Sequence[str]) -> list[Any]:
    """The library counts code points, and `binary_part` takes bytes."""
    starts = [np.cumsum([0, *(len(c.encode()) for c in part)]) for part in parts]
    return [starts[part or 0][list(span)] for part, span in zip(row.sequence_ids, row.offsets)]


def _kept(at: int, row: Any, layout: Framing) -> NDArray[np.intp] | None:
    """The positions that stay, or None for all.

    The library truncates by a setting of the tokenizer, which concurrent requests could not share.
    """
    most = layout.max_length
    if most is None or len(row) <= most:
        return None
    if layout.truncate is None:
        raise too_large(
            f"text {at} has {len(row)} tokens, past the limit of {most};"
            " pass truncate: true to cut it"
        )
    owners = np.array([-1 if part is None else part for part in row.sequence_ids])
    special, first, second = (np.flatnonzero(owners == part) for part in (-1, 0, 1))
    room = most - len(special)
    if layout.truncate == "longest":
        shorter = min(len(first), len(second), room // 2)
        of_first = shorter if len(first) <= len(second) else room - shorter
    else:
        of_first = room - len(second) if layout.truncate == "first" else len(first)
    cut = {"longest": room, "first": of_first, "second": room - of_first}[layout.truncate]
    if cut < 1:
        raise too_large(
            f"text {at} has {len(row)} tokens, and what may not be cut leaves no room in {most}"
        )
    return np.sort(np.concatenate([special, first[:of_first], second[: room - of_first]]))


def decode(tokenizer: Any, rows: Sequence[Any], special_tokens: bool) -> list[str]:
    for row in rows:
        if type(row) is not tuple:
            raise invalid(f"a row must be a list of token ids, got {show(row)}")
        for n in row:
            # The library would leave it out, and say nothing.
            if type(n) is not int or not 0 <= n < 1 << 32 or tokenizer.id_to_token(n) is None:
                size = tokenizer.get_vocab_size()
                raise invalid(f"{show(n)} is not an id in this vocabulary of {size}")
    return [tokenizer.decode(list(row), skip_special_tokens=not special_tokens) for row in rows]
