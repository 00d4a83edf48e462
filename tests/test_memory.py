"""All memory is counted, held to the limit, and returned."""

import itertools
import random

import numpy as np
import pytest

from callers import Crowd
from conftest import PLUGIN, SABOTAGE
from helpers import assert_close, noise, plugin, refused
from tenport.client import Client

MIB = 1 << 20


@pytest.fixture
def limited(engine):
    device, env = engine
    with Client(device, env=env, options=["--memory-limit", str(40 * MIB)]) as started:
        yield started


def live(client):
    return client.request("memory")["live_bytes"]


def release_all(client):
    client.request("release_range", 0, client.ids())


def test_a_constant_is_folded_once_for_every_shape(limited):
    op, weights = limited.op, noise(1024, 1024)
    w = limited.tensor(weights)
    for batch in range(1, 13):
        x = limited.tensor(noise(batch, 1024))
        # The CPU would keep a packed copy too, of a weight that lay by rows.
        function = limited.compile(
            lambda x: [op("linear", x, op("transpose", op("multiply", w, 0.25)))], x
        )
        (y,) = function(x)
        assert_close(limited.read(y), noise(batch, 1024) @ weights.T.astype(float) * 0.25)
        limited.request("free", [x.id, y.id])
        assert live(limited) == 8 * MIB
    release_all(limited)
    assert live(limited) == 0


def test_folded_constants_are_told_apart(client):
    x = client.tensor(noise(3, 40))
    for seed, factor in [(0, 0.0), (0, -0.0), (0, 2.0), (1, 2.0), (2, 2.0)] * 2:
        w = client.tensor(noise(3, 40, seed=seed))

        def body(x, w=w, factor=factor):
            return [client.op("atan2", client.op("multiply", w, factor), x)]

        (y,) = client.compile(body, x)(x)
        assert_close(client.read(y), np.arctan2(noise(3, 40, seed=seed) * factor, noise(3, 40)))
        client.request("free", [w.id])


def test_history_is_counted_and_held_to_the_limit(limited):
    op = limited.op
    (w,) = limited.make("parameter", 1, limited.tensor(np.float32(2)).id)
    total = op("multiply", w, 0.0)
    with refused("out_of_memory", "memory limit"):
        for step in range(1, 30):
            x = op("ones", shape=[MIB])
            y = op("multiply", x, w)
            total = op("add", total, op("sum", y))
            limited.request("free", [x.id, y.id])
            assert live(limited) // MIB == 4 * step
    assert step > 5
    release_all(limited)
    assert live(limited) == 0


@pytest.mark.parametrize("use", ["gradient", "pipeline"])
def test_no_cache_holds_what_a_dropped_function_captured(limited, use):
    w, x = limited.tensor(noise(512, 512)), limited.tensor(noise(2, 512))
    function = limited.compile(lambda x: [limited.op("matmul", x, w)], x)
    if use == "gradient":
        got = limited.value_and_grad(lambda x: limited.op("sum", function(x)[0]), x)[1]
        want = np.tile(noise(512, 512).astype(float).sum(1), (2, 1))
    else:
        got, command = limited.tensor(noise(2, 512), "buffer"), limited.ids()
        limited.request("submit", command, [function.id, [got.id], [got.id], {}])
        limited.request("wait", command)
        want = noise(2, 512).astype(float) @ noise(512, 512)
    assert_close(limited.read(got), want)
    release_all(limited)
    assert live(limited) == 0


def test_shared_data_counts_once(limited):
    x = limited.op("ones", shape=[6 * MIB])
    limited.op("reshape", x, shape=[2, -1])
    limited.make("parameter", 1, x.id)
    assert live(limited) == 24 * MIB


def test_idle_memory_gives_way_to_tensors(limited):
    op = limited.op
    x, w = op("ones", shape=[1024, 2048]), op("ones", shape=[2048, 64])
    function = limited.compile(lambda x: [op("sum", op("matmul", op("exp", x), w))], x)
    function(x)
    for _ in range(3):
        op("ones", shape=[2 * MIB])
        figures = limited.request("memory")
        assert figures["live_bytes"] + figures["pooled_bytes"] <= 40 * MIB


def random_work(client, rng):
    op, tensors, functions = client.op, [], []

    def fresh():
        return op("ones", shape=[rng.choice([128, 256]), 512])

    def compile_(x):
        w = client.tensor(noise(512, 512) / 32)

        def body(x):
            return [op("tanh", op("matmul", op("matmul", x, op("multiply", w, 0.5)), w))]

        functions.append((x.shape, client.compile(body, x, donated=[0])))
        client.request("free", [w.id])

    def run(x):
        for shape, function in functions[-2:]:
            if shape == x.shape:
                tensors.remove(x)
                return function(x)[0]

    def fail(x):
        with refused("invalid_argument"):
            op("take", x, client.tensor([1 << 20]))

    def backward(x):
        (w,) = client.make("parameter", 1, x.id)
        client.request("backward", op("sum", op("multiply", w, x)).id)
        return w

    def drop(x):
        tensors.remove(x)
        client.request("free", [x.id])

    moves = [compile_, run, run, fail, backward, drop, drop]
    moves += [lambda _: fresh(), lambda x: op("exp", x), lambda x: op("cumulative_sum", x)]
    moves += [lambda x: op("reshape", x, shape=x.shape)]
    for _ in range(60):
        tensors += [] if tensors else [fresh()]
        if made := rng.choice(moves)(rng.choice(tensors)):
            tensors.append(made)
        yield


@pytest.mark.parametrize("seed", range(2))
def test_memory_adds_up_after_random_work(engine, seed):
    device, env = engine
    with Client(device, [PLUGIN, SABOTAGE], env) as client:
        client.request("synchronize", device)
        start, most = plugin(client, "held", device), 0

        def verify():
            figures = client.request("memory")
            counted = figures["live_bytes"] + figures["pooled_bytes"]
            # Programs hold small tables of their own. The smallest tensor is larger than this.
            assert plugin(client, "held", device) - start == pytest.approx(counted, abs=128 << 10)
            return figures

        for step, _ in enumerate(random_work(client, random.Random(seed))):
            if step % 10 == 9:
                most = max(most, verify()["live_bytes"])
        release_all(client)
        assert live(client) == 0 < most
        client.request("trim")
        assert verify()["pooled_bytes"] == 0


def test_memory_adds_up_after_callers_at_once_who_leave_work_behind(engine):
    device, env = engine

    def work(caller, seed):
        for _ in itertools.islice(random_work(caller, random.Random(seed)), 25):
            pass
        caller.ask("read", caller.cast_op("tanh", caller.tensor(noise(seed + 1, 512))).id, None)
        caller.abandon()
        caller.send(None, "release_range", caller.number << 32, caller.ids())

    with Crowd(device, [SABOTAGE], env) as crowd:
        (last,) = crowd.callers(1)
        last.request("synchronize", device)
        start = plugin(last, "held", device)
        crowd.together(4, work)
        last.request("submit", marker := last.ids(), "marker")
        last.request("wait", marker)
        last.request("trim")
        figures = last.request("memory")
        assert [figures[key] for key in ("live_handles", "live_bytes", "pooled_bytes")] == [1, 0, 0]
        assert plugin(last, "held", device) - start == pytest.approx(0, abs=128 << 10)
