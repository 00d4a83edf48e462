"""CUDA's recording and replay, against a stand-in for the driver. NumPy is the oracle."""

import contextlib
import itertools
import random

import numpy as np
import pytest

import fake_cuda
from helpers import assert_close, noise, refused
from tenport import control
from tenport.backends.budget import Budget
from tenport.backends.cuda import executable
from tenport.compiler.simplify import simplify
from tenport.dtypes import f32, s32
from tenport.graph import Graph, number, placeholder, weak_literal
from tenport.ops.table import OPS

N = 8


@pytest.fixture
def device():
    return fake_cuda.Device(Budget())


def op(name, *operands, **params):
    nodes = [weak_literal(x) if isinstance(x, int | float) else x for x in operands]
    return OPS[name].build(nodes, params)[0]


def layers(x, w, scale):
    for _ in range(3):
        x = op("tanh", op("multiply", op("matmul", x, w), scale))
    return [x]


def layers_in_numpy(x, w, scale):
    for _ in range(3):
        x = np.tanh(x @ w * scale)
    return x


def square():
    return placeholder((N, N), f32)


def build(device, body, inputs, donated=()):
    graph = simplify(Graph(inputs, body(*inputs)))
    return device.compile(graph, frozenset(donated))


def test_a_warm_call_is_one_replay(device):
    function, stream = build(device, layers, [square(), square(), number(True)]), device.stream
    x, w = (device.upload(noise(N, N, seed=i)) for i in range(2))
    for _ in range(2):
        function.run([x, w, 0.5])
    before = stream.launches
    held = [function.run([x, w, scale])[0] for scale in (0.25, 2.0, 0.0, -0.0)]
    assert (stream.launches, stream.recordings, stream.replays) == (before, 1, 5)
    for y, scale in zip(held, (0.25, 2.0, 0.0, -0.0)):
        want = layers_in_numpy(noise(N, N), noise(N, N, seed=1), scale)
        assert_close(device.read(y, square()), want)


def looped(x, w, scale):
    first, (i, h) = control.start(), (placeholder((), s32), square())
    after = [op("add", i, 1), op("tanh", op("multiply", op("matmul", h, w), scale))]
    return control.while_loop(first, [i, h], [weak_literal(0), x], op("less", i, 3), after)[1:]


@pytest.mark.parametrize("body", [layers, looped])
@pytest.mark.parametrize("staged", [0, 1 << 20], ids=["large", "small"])
def test_a_moved_tensor_leaves_a_library_call_out_only_while_it_moves(
    device, monkeypatch, body, staged
):
    for name in ("_STAGED_FOR_LIBRARY", "_STAGED_FOR_REGION"):
        monkeypatch.setattr(executable, name, staged)
    function, stream = build(device, body, [square(), square(), number(True)]), device.stream
    w, inputs = device.upload(noise(N, N)), [device.upload(noise(N, N, seed=i)) for i in range(9)]
    costs = []
    for seed in [*range(9), *[8] * 20]:
        before = stream.launches, stream.recordings
        (y,) = function.run([inputs[seed], w, 0.5])
        costs.append((stream.launches, stream.recordings) != before)
        assert_close(
            device.read(y, square()), layers_in_numpy(noise(N, N, seed=seed), noise(N, N), 0.5)
        )
        del y
    assert any(costs[3:9]) == (not staged and body is layers)
    assert not any(costs[-4:])


@pytest.mark.parametrize("order", [iter, reversed])
def test_queued_runs_each_report_their_own_checks(device, order):
    def body(x, index):
        return layers(op("add", x, op("take", x, index)), x, 0.5)

    function = build(device, body, [square(), placeholder((1,), s32)])
    x, indices = device.upload(noise(N, N)), [40, 1, 20, 2, 30]
    blocks = [device.upload(np.int32([i])) for i in indices]
    # Each record has served a run that passed.
    for _, completion in order([function.start([x, blocks[1]]) for _ in blocks]):
        completion.verify()
    started = [function.start([x, block]) for block in blocks]
    assert not any(completion.is_done() for _, completion in started)
    for index, ((y,), completion) in order([*zip(indices, started)]):
        if index >= N:
            with refused("invalid_argument", f"index {index}"):
                completion.verify()
        else:
            completion.verify()
            want = layers_in_numpy(noise(N, N) + noise(N, N)[index], noise(N, N), 0.5)
            assert_close(device.read(y, square()), want)


@pytest.mark.parametrize("body", [layers, looped])
@pytest.mark.parametrize("seed", range(20))
def test_replays_follow_whatever_moves(device, monkeypatch, seed, body):
    rng = random.Random(seed)
    for name in ("_STAGED_FOR_LIBRARY", "_STAGED_FOR_REGION"):
        monkeypatch.setattr(executable, name, rng.choice([0, 1 << 20]))
    function = build(device, body, [square(), square(), number(True)])
    arrays = [noise(N, N, seed=i) for i in range(4)]
    blocks, chosen, held, old_arenas = list(map(device.upload, arrays)), [0, 1], [], []
    for _ in range(25):
        if rng.random() < 0.15:
            chosen[rng.randrange(2)] = rng.randrange(4)
        if rng.random() < 0.15:
            old_arenas.append(device.drop_arena())
        scale = rng.choice([0.5, 1.5])
        device.stream.countdown = rng.choice([None, None, None, 0, 1, 2])
        try:
            (y,) = function.run([*(blocks[i] for i in chosen), scale])
        except MemoryError:
            continue
        held.append((y, layers_in_numpy(*(arrays[i] for i in chosen), scale)))
        if rng.random() < 0.5:
            y, want = held.pop(rng.randrange(len(held)))
            assert_close(device.read(y, square()), want)
    for y, want in held:
        assert_close(device.read(y, square()), want)
    assert all((arena == 0xFF).all() for arena in old_arenas)


class Training:
    """Writes a row in place, checks an index, and ends in products that overwrite the weights."""

    def __init__(self, device):
        self.device, self.want, self.turn = device, [noise(N, N), noise(N, N, seed=1)], 0
        self.state = list(map(device.upload, self.want))
        inputs = [square(), square(), placeholder((1,), s32), number(False)]
        self.function = build(device, self.body, inputs, donated=[0, 1])

    @staticmethod
    def body(w, cache, index, at):
        cache = op("put_slice", cache, at, 0, op("cos", op("slice_along_axis", w, 0, length=1)))
        x = op("add", op("take", op("cumulative_sum", cache, axis=1), index), w)
        for _ in range(3):
            x = op("matmul", op("tanh", x), cache)
        return [x, cache]

    def call(self, index=1):
        block, at = self.device.upload(np.int32([index])), self.turn % N
        self.device.stream.countdown, self.countdown = self.countdown, None
        try:
            self.state = self.function.run([*self.state, block, at])
        finally:
            self.device.stream.countdown = None
        w, cache = (x.copy() for x in self.want)
        cache[at] = np.cos(w[0])
        x = cache.cumsum(1)[index] + w
        for _ in range(3):
            x = np.tanh(x) @ cache
        self.want, self.turn = [x, cache], self.turn + 1

    countdown = None

    def verify(self):
        found = [self.device.read(block, square()) for block in self.state]
        for got, want in zip(found, self.want):
            assert_close(got, want, 1e-4)
        self.want = found


@pytest.mark.parametrize("earlier", range(4))
def test_a_failed_check_is_undone_and_later_calls_replay(device, earlier):
    training = Training(device)
    addresses = [block.ptr for block in training.state]
    for _ in range(earlier):
        training.call()
    with refused("invalid_argument", f"index {N}"):
        training.call(index=N)
    for _ in range(4):
        training.verify()
        training.call()
    assert device.stream.replays
    assert [block.ptr for block in training.state] == addresses


@pytest.mark.parametrize("index", [1, N], ids=["good", "and a failed check"])
@pytest.mark.parametrize("earlier", range(4))
def test_out_of_memory_anywhere_is_undone(device, earlier, index):
    for place in itertools.count():
        training = Training(device)
        for _ in range(earlier):
            training.call()
        training.countdown = place
        try:
            with refused("invalid_argument") if index == N else contextlib.nullcontext():
                training.call(index)
            break
        except MemoryError:
            pass
        finally:
            for _ in range(3):
                training.verify()
                training.call()
    assert place > 0


def test_the_head_of_a_heavy_plan_is_launched_first(device, monkeypatch):
    for name, value in (("HEAVY_WORK", 0), ("_MANY_STEPS", 6), ("_HEAD", 2)):
        monkeypatch.setattr(executable, name, value)
    function, stream = build(device, layers, [square(), square(), number(True)]), device.stream
    x, w = (device.upload(noise(N, N, seed=i)) for i in range(2))
    for scale in (0.5, 0.25, 2.0):
        want = layers_in_numpy(noise(N, N), noise(N, N, seed=1), scale)
        assert_close(device.read(function.run([x, w, scale])[0], square()), want)
    assert (stream.recordings, stream.replays) == (2, 4)


def test_a_call_with_many_results_starts_before_it_has_memory_for_all(device, monkeypatch):
    def body(x, w):
        chain = itertools.accumulate(
            range(8), lambda h, _: op("sin", op("matmul", h, w)), initial=x
        )
        return list(chain)[1:]

    monkeypatch.setattr(executable, "_MANY_RESULTS", 8)
    monkeypatch.setattr(executable, "_RUN", 5)
    function, w = build(device, body, [square(), square()]), device.upload(noise(N, N))
    held, interrupted = [], 0
    for turn in range(24):
        want = noise(N, N, seed=turn)
        x, device.stream.countdown = device.upload(want), turn // 2 if turn % 2 else None
        try:
            held.append(function.run([x, w]))
        except MemoryError:
            interrupted += device.stream.replays > 3 * (len(held) - 1) + interrupted
            continue
        finally:
            device.stream.countdown = None
        for y in held[-1]:
            assert_close(device.read(y, square()), want := np.sin(want @ noise(N, N)), 1e-3)
    assert interrupted
