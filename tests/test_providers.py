"""The table of kernels, the choices that are kept on disk, and the cards that are refused."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import assert_close, compute, noise, typed
from tenport import dtypes
from tenport.backends import Devices
from tenport.backends.budget import Budget
from tenport.backends.cuda import support
from tenport.backends.providers import Provider, Providers
from tenport.backends.tuning import Choices
from tenport.client import Client
from tenport.compiler.plan import LibraryStep, View
from tenport.compiler.simplify import simplify
from tenport.graph import Graph, Node, placeholder
from tenport.ops.table import OPS

MIB = 1 << 20


@pytest.fixture
def cuda(engine):
    if engine[0] != "cuda":
        pytest.skip("only CUDA times its kernels")


def test_the_first_suiting_row_chooses_layouts_and_the_others_must_read_them():
    def scan(size):
        return Node("cumsum", [placeholder((size,), dtypes.f32)], (size,), dtypes.f32)

    def names(node, stride):
        view = View(node.inputs[0], 0, node.shape, (stride,))
        return [row.name for row in table.candidates(LibraryStep(node, (view,), (node,)))]

    table = Providers(
        [
            Provider("short", ["cumsum"], None, lambda n: n.size < 8, reads=lambda *_: True),
            Provider("long", ["cumsum"], None, lambda n: 4 < n.size < 99, allocates=True),
        ]
    )
    assert [names(scan(6), 1), names(scan(6), 2)] == [["short", "long"], ["short"]]
    assert [table.reads(scan(n), 0, View(scan(n), 0, (n,), (2,))) for n in (6, 9)] == [True, False]
    assert [table.allocates(scan(n)) for n in (3, 6)] == [False, True]
    table.decline(scan(6))
    assert [table.keeps(scan(n)) for n in (6, 7, 99)] == [False, True, False]


def test_a_choice_counts_only_for_its_problem_machine_and_rivals(tmp_path, monkeypatch):
    monkeypatch.setenv("TENPORT_CACHE_DIR", str(tmp_path))
    choices, rivals = Choices("T4"), ["a", "b"]
    choices.keep((1, 2), rivals, "b", on_disk=True)
    choices.keep((1, 3), rivals, "b", on_disk=False)
    assert Choices("T4").recall((1, 2), rivals) == choices.recall((1, 3), rivals) == "b"
    assert Choices("T4").recall((1, 3), rivals) is None
    assert Choices("A100").recall((1, 2), rivals) is None
    assert Choices("T4").recall((1, 2), ["b", "c"]) is None


def test_a_damaged_or_foreign_choice_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("TENPORT_CACHE_DIR", str(tmp_path))
    rivals = ["a", "b"]
    Choices("T4").keep(1, rivals, "a", on_disk=True)
    (own,) = (tmp_path / "kernels" / "tuning").iterdir()
    Choices("T4").keep(2, rivals, "b", on_disk=True)
    (other,) = set(own.parent.iterdir()) - {own}
    whole = own.read_bytes()
    for content in (b"", whole[:9], whole[:-1] + b"b", other.read_bytes()):
        own.write_bytes(content)
        assert Choices("T4").recall(1, rivals) is None
    Choices("T4").keep(1, rivals, "gone", on_disk=True)
    assert Choices("T4").recall(1, rivals) is None


def test_tuning_is_kept_between_servers(cuda, tmp_path):
    a, b, x = noise(512, 768, dtype="f16"), noise(768, 512, dtype="f16"), noise(200, 6000)

    def serve():
        with Client("cuda", env={"TENPORT_CACHE_DIR": str(tmp_path)}) as client:
            assert_close(compute(client, "matmul", a, b), typed(a, "f64") @ b)
            assert_close(compute(client, "cumulative_sum", x, axis=1), typed(x, "f64").cumsum(1))
        return {file: file.stat().st_ino for file in tmp_path.glob("kernels/tuning/*")}

    # A time that another process has upset is not kept.
    kept = next(found for found in (serve() for _ in range(5)) if len(found) == 2)
    assert serve() == kept
    first, second = kept
    shutil.copy(first, second)
    first.write_bytes(b"\xff" * 40)
    serve()


def test_libraries_load_with_no_room_to_time_them(cuda, tmp_path):
    env, limit = {"TENPORT_CACHE_DIR": str(tmp_path)}, ["--memory-limit", str(20 * MIB)]
    a, b = noise(2304, 1024), noise(1024, 256)
    image, kernel = noise(8, 64, 64, 32), noise(8, 64, 1, 1)
    with Client("cuda", env=env, options=limit) as client:
        x, w = client.tensor(a), client.tensor(b)
        assert_close(client.read(client.op("matmul", x, w)), typed(a, "f64") @ b)
        want = np.einsum("nchw,oc->nohw", typed(image, "f64"), kernel[..., 0, 0])
        assert_close(compute(client, "conv2d", image, kernel), want)
    assert not list(tmp_path.glob("kernels/tuning/*"))


def test_one_thread_compiles_while_another_records_and_runs(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("TENPORT_CACHE_DIR", str(tmp_path))
    backend = Devices(Budget()).get("cuda")

    def build(names, *arrays, **params):
        inputs = [placeholder(x.shape, dtypes.of_numpy(x.dtype)) for x in arrays]
        y = OPS[names[0]].build(inputs, params)[0]
        for name in names[1:]:
            y = OPS[name].build([y, *inputs[1:]] if name == "matmul" else [y], {})[0]
        executable = backend.compile(simplify(Graph(inputs, [y])), frozenset())

        def call():
            blocks = [backend.allocate(x.shape, x.dtype) for x in inputs]
            for block, array in zip(blocks, arrays):
                backend.write(block, 0, memoryview(array.tobytes()))
            raw = b"".join(map(bytes, backend.read(executable.run(blocks)[0], y.nbytes, MIB)))
            return np.frombuffer(raw, y.dtype.numpy).reshape(y.shape).copy()

        return call

    image, kernel, x = noise(2, 8, 9, 9), noise(4, 8, 1, 1), noise(130, 5000)
    square, w = noise(5, 5) + 4 * np.eye(5, dtype=np.float32), noise(64, 64)
    cases = [
        (["conv2d"], [image, kernel], {}, np.einsum("nchw,oc->nohw", image, kernel[..., 0, 0])),
        (["cumulative_sum"], [x], {"axis": 1}, typed(x, "f64").cumsum(1)),
        (["solve"], [square, w[:5]], {}, np.linalg.solve(square, w[:5])),
        *((["matmul"], [noise(n, 64), w], {}, noise(n, 64) @ w) for n in range(50, 500, 50)),
    ]
    with ThreadPoolExecutor(1) as compiler:
        jobs = [compiler.submit(build, names, *xs, **params) for names, xs, params, _ in cases]
        while not jobs[-1].done():
            # A function's second call is recorded.
            layers = build(["matmul", "tanh", "matmul", "sin"], w, w)
            for _ in range(3):
                assert_close(layers(), np.sin(np.tanh(typed(w, "f64") @ w) @ w), 1e-4)
            backend.budget.trim()
    for job, (*_, want) in zip(jobs, cases):
        assert_close(job.result()(), want)


@pytest.mark.parametrize(
    ("capability", "version", "toolkit", "advice"),
    [
        (52, 12090, 12, "Old GPU has compute capability 5.2"),
        (90, 12020, 12, "CUDA 12.2, and 12.4 is needed; install driver 550"),
        (70, 13000, 13, "Old GPU has compute capability 7.0, and CUDA 13 needs 7.5; install"),
        (90, 12080, 13, "needs driver 580"),
        (60, 12040, 12, None),
        (75, 13000, 13, None),
    ],
)
def test_old_cards_and_drivers_are_refused_by_name(capability, version, toolkit, advice):
    reason = support.refusal("Old GPU", capability, version, toolkit)
    assert advice in reason if advice else reason is None


@pytest.mark.parametrize(
    ("driver", "capability", "line"),
    [
        ("535.1", "8.0", "TOO OLD  NVIDIA driver 535"),
        ("580.1", "5.2", "TOO OLD  Old GPU has compute capability 5.2"),
        ("580.1", "7.0", "cupy-cuda12x"),
        ("550.1", "9.0", "cupy-cuda12x"),
        ("580.1", "7.5", "cupy-cuda13x"),
    ],
)
def test_the_doctor_goes_by_the_driver_and_the_card(tmp_path, driver, capability, line):
    answers = f"*driver*) echo {driver};; *cap) echo {capability};; *) echo Old GPU;;"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    program = "from tenport import doctor; doctor._check_cuda()"
    env = {"PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert line in subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
