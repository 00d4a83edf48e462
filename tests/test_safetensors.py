"""Checked against the format's own library."""

import json

import numpy as np
import pytest
from safetensors import numpy as library

from helpers import ALL, noise, refused, typed
from tenport.client import Remote

ARRAYS = {name: typed(noise(3, 5) * 50 + 50, name) for name in ALL} | {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 4), np.int16),
    "large.é": noise(400_000),
}


def load(client, path):
    first = client.ids(100)
    names, types = client.request("load", first, str(path), client.device)
    return {name: client.read(Remote(first + i, *types[i])) for i, name in enumerate(names)}


def contents(arrays):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


def test_load(client, tmp_path):
    path = tmp_path / "a b.safetensors"
    library.save_file(ARRAYS | {"mask": np.array([True, False])}, path, {"format": "pt"})
    assert contents(load(client, path)) == contents(ARRAYS | {"mask": np.uint8([1, 0])})


def test_save(client, tmp_path):
    path = tmp_path / "out.safetensors"
    client.request("save", str(path), {name: client.tensor(x).id for name, x in ARRAYS.items()})
    assert contents(load(client, path)) == contents(ARRAYS)
    with library.safe_open(path, "np") as file:
        assert contents({name: file.get_tensor(name) for name in ARRAYS}) == contents(ARRAYS)


def test_a_failed_save_keeps_the_old_file(reference, tmp_path):
    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with refused("freed"):
        reference.request("save", str(path), {"a": reference.tensor([1]).id, "b": reference.ids()})
    with refused("file_error", "missing", "No such file"):
        reference.request("save", str(tmp_path / "missing" / "file"), {})
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("kept", b"old")]


def framed(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


WHOLE = library.save({"w": noise(4)})
ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (WHOLE[:-1], "invalid_argument", "truncated"),
        (WHOLE[:20], "invalid_argument", "truncated"),
        (b"", "invalid_argument", "0 bytes"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "invalid_argument",
            "Git LFS",
        ),
        (b"PK\x03\x04" + bytes(40), "invalid_argument", "not a safetensors file"),
        (framed({"w": ENTRY | {"shape": [2]}}, bytes(8)), "invalid_argument", "needs 8 bytes"),
        (framed({"w": ENTRY | {"dtype": "F8_E4M3"}}, bytes(4)), "unsupported", "F8_E4M3"),
        (framed({"w": ENTRY, "v": ENTRY}, bytes(4)), "invalid_argument", "overlap"),
        (framed({"w": 3}), "invalid_argument", "malformed"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(reference, tmp_path, content, code, words):
    path = tmp_path / "weights"
    path.write_bytes(content)
    with refused(code, str(path), words):
        load(reference, path)
