"""Compiled functions, donation and eager autograd."""

import numpy as np
import pytest

import oracles
from helpers import assert_close, noise, refused, upload
from tenport.client import on_wire
from tenport.wire import frames


def two_layers(client):
    def body(x, w, scale):
        hidden = client.op("tanh", client.op("multiply", client.op("matmul", x, w), scale))
        y = client.op("matmul", client.op("softmax", client.op("matmul", hidden, w)), w)
        return [y, client.op("sum", hidden, axes=[1])]

    return body


def test_a_replay_follows_new_arguments_and_overwrites_no_result(client, reference):
    w = noise(96, 96) / 8
    weights = client.tensor(w)
    function = client.compile(two_layers(client), client.tensor(noise(64, 96)), weights, 1.0)
    calls = [(noise(64, 96, seed=i), 0.5 + i // 2) for i in range(7)]
    held = [function(client.tensor(x), weights, scale) for x, scale in calls]
    client.request("trim")
    held.append(function(client.tensor(calls[0][0]), client.tensor(w), calls[0][1]))
    for results, (x, scale) in zip(held, [*calls, calls[0]]):
        for got, want in zip(results, two_layers(reference)(*upload(reference, [x, w]), scale)):
            assert_close(client.read(got), reference.read(want))


def test_results_that_are_arguments_constants_or_numbers(client):
    x, fixed = client.tensor([1.0, 2.0]), client.tensor([5])
    function = client.compile(lambda x, n: [x, x, fixed, n, client.op("ones", shape=[1])], x, 1)
    for n in (3, 4):
        assert [client.read(y).tolist() for y in function(x, n)] == [[1, 2], [1, 2], [5], n, [1]]


def adam_step(client):
    def body(w, m, v, x, step):
        def loss(w):
            return client.op("mse", client.op("matmul", x, w), 1.0)

        return client.op("adamw_step", w, client.value_and_grad(loss, w)[1], m, v, step, 0.01)

    return body


def test_a_donated_step_updates_in_place_and_spares_what_shares_its_data(client):
    x, w = noise(80, 64), noise(64, 48)
    batch, state = client.tensor(x), upload(client, [w, 0 * w, 0 * w])
    alias = client.op("reshape", state[0], shape=[-1])
    function = client.compile(adam_step(client), *state, batch, 1, donated=[0, 1, 2])
    want = [w.astype(np.float64), 0, 0]
    for step in range(1, 7):
        old, state = state, function(*state, batch, step)
        g = x.T @ (2 * (x @ want[0] - 1) / (80 * 48))
        want = oracles.adamw(want[0], g, *want[1:], step, 0.01)
        with refused("freed"):
            client.read(old[0])
    for got, expected in zip(state, want):
        assert_close(client.read(got), expected, 1e-4)
    np.testing.assert_array_equal(client.read(alias), w.ravel())


def test_donation_spares_a_repeated_argument_and_a_plugin_s_view(client):
    def body(a, b):
        return [client.op("add", client.op("reverse", b), a)]

    values = np.arange(5000, dtype=np.float32)
    x = client.tensor(values)
    function = client.compile(body, x, x, donated=[0])
    assert (client.read(function(x, x)[0]) == 4999).all()

    x = client.tensor(values)
    client.request("call", client.ids(), "keep", [frames.reference(x.id)])
    function(x, client.tensor(values))
    first = client.ids()
    client.request("call", first, "recall", [])
    np.testing.assert_array_equal(client.read(x._replace(id=first)), values)


def test_a_donated_step_that_fails_loses_nothing(client):
    def body(w, x, labels):
        def loss(w):
            return client.op("cross_entropy", client.op("matmul", x, w), labels)

        return [client.op("sgd_step", w, client.value_and_grad(loss, w)[1], 0.5)]

    w, x, labels = upload(client, [noise(300, 10), noise(2, 300), np.int32([1, 9])])
    function = client.compile(body, w, x, labels, donated=[0])
    for _ in range(3):
        before = client.read(w)
        with refused("invalid_argument", "index 10"):
            function(w, x, client.tensor([1, 10]))
        np.testing.assert_array_equal(client.read(w), before)
        (w,) = function(w, x, labels)


def test_put_slice_on_a_donated_cache_writes_only_the_slice(client):
    def body(cache, row, at):
        cache = client.op("put_slice", cache, 0, at, 0, client.op("tanh", row))
        return [cache, client.op("sum", client.op("exp", cache), axes=[1])]

    want = noise(2, 4096, 264)
    cache, row = upload(client, [want, noise(2, 1, 264)])
    original = client.op("detach", cache)
    function = client.compile(body, cache, row, 0, donated=[0])
    for at in (7, 0, 4095, 9):
        cache, total = function(cache, row, at)
        want[:, at] = np.tanh(noise(2, 1, 264)[:, 0])
        assert_close(client.read(total), np.exp(want.astype(float)).sum(1))
    assert_close(client.read(cache), want)
    np.testing.assert_array_equal(client.read(original), noise(2, 4096, 264))
    moved = {
        step["name"]: step["bytes"] for step in client.request("explain", function.id)["steps"]
    }
    assert moved["put_slice, in place"] < 5000


def test_a_function_refuses_other_operands(client):
    x = client.tensor([1.0])
    function = client.compile(lambda x: [client.op("exp", x)], x)
    with refused("shape_mismatch", "f32[1]", "f32[2]"):
        function(client.tensor([1.0, 2.0]))
    with refused("invalid_argument", "1 operands, got 2"):
        function(x, x)


def test_a_traced_tensor_has_no_value(client):
    with refused("invalid_argument", "inside jit"):
        client.compile(lambda x: [client.read(client.op("exp", x))], client.tensor([1.0]))


def test_an_index_out_of_range_fails_that_call_alone(client):
    table, good = client.tensor(noise(4, 300)), client.tensor([3, 0])

    def body(table, indices):
        rows = client.op("softmax", client.op("take", table, indices))
        return [client.op("sum", rows, axes=[0]), client.op("transpose", rows)]

    function = client.compile(body, table, good)
    for _ in range(3):
        assert client.read(function(table, good)[0]).sum() == pytest.approx(2)
        with refused("invalid_argument", "take", "index 4", "[4, 300]"):
            function(table, client.tensor([1, 4]))


def test_profile_times_each_step_and_changes_nothing(client):
    state = upload(client, [noise(64, 48), np.zeros((64, 48), "f4"), np.zeros((64, 48), "f4")])
    operands = [*state, client.tensor(noise(80, 64)), 1]
    function = client.compile(adam_step(client), *operands, donated=[0, 1, 2])
    steps = client.request("profile", function.id, on_wire(operands), 2)
    assert [s["name"] for s in steps] == [
        s["name"] for s in client.request("explain", function.id)["steps"]
    ]
    assert all(step["seconds"] > 0 for step in steps)
    np.testing.assert_array_equal(client.read(state[0]), noise(64, 48))


def parameter(client, values):
    return client.make("parameter", 1, client.tensor(values).id)[0]


def grad(client, x):
    return client.read(client.make("grad", 1, x.id)[0]).tolist()


def test_gradients_add_up_on_the_parameter(client):
    w, unused = parameter(client, [1.0, 2.0]), parameter(client, [1.0])
    with refused("invalid_argument", "no gradient"):
        grad(client, w)
    for _ in range(2):
        stopped = client.op("multiply", client.op("detach", w), client.op("detach", unused))
        client.request("backward", client.op("sum", client.op("multiply", w, stopped)).id)
    assert grad(client, w) == [2, 4]
    with refused("invalid_argument", "no gradient"):
        grad(client, unused)


def test_backward_passes_through_a_compiled_function_and_what_it_captured(client):
    w, x = parameter(client, [2.0, 3.0]), parameter(client, [5.0, 7.0])
    function = client.compile(lambda x: [client.op("dot", x, w)], x)
    client.request("backward", function(x)[0].id)
    assert (grad(client, w), grad(client, x)) == ([5, 7], [2, 3])


def test_an_outer_gradient_passes_through_an_inner_one_s_extra_value(client):
    def outer(x):
        def inner(y):
            extras.append(client.op("multiply", y, y))
            return client.op("sin", y)

        extras = []
        client.value_and_grad(inner, x)
        return client.make("unwatch", 1, [extras[0].id])[0]

    x = client.tensor(3.0)
    assert client.read(client.value_and_grad(outer, x)[1]) == 6
    assert client.read(client.compile(lambda x: client.value_and_grad(outer, x), x)(x)[1]) == 6
    with refused("invalid_argument", "no parameter"):
        client.request("backward", outer(x).id)


def test_a_chain_of_100_000_ops_differentiates(reference):
    w, first = parameter(reference, 1.0), reference.ids(100_000)
    for i in range(first, first + 100_000):
        reference.send(
            None, "op", i, 1, "add", {}, [i - 1 if i > first else w.id, w.id], None, False
        )
    reference.request("backward", first + 99_999)
    reference.request("release_range", first, first + 100_000)
    assert grad(reference, w) == 100_001


def test_a_freed_intermediate_does_not_break_backward(client):
    w = parameter(client, [3.0])
    square = client.op("multiply", w, w)
    loss = client.op("sum", square)
    client.request("free", [square.id])
    client.request("backward", loss.id)
    assert grad(client, w) == [6]


def test_backward_needs_a_scalar_that_depends_on_a_parameter(client):
    w = parameter(client, [1.0, 2.0])
    with refused("shape_mismatch", "backward", "f32[2]"):
        client.request("backward", client.op("exp", w).id)
    with refused("invalid_argument", "no parameter"):
        client.request("backward", client.op("sum", client.op("sgd_step", w, w, 0.1)).id)
    with refused("invalid_argument", "floats", "s32[1]"):
        parameter(client, [1])


def test_moving_between_devices(client):
    if client.device == "cpu":
        pytest.skip("needs a second device")
    values = noise(700, 900)
    here, there = client.tensor(values), client.tensor(values, device="cpu")
    with refused("device_mismatch", "add", client.device, "cpu"):
        client.op("add", here, there)
    np.testing.assert_array_equal(
        client.read(client.make("move", 1, there.id, client.device)[0]), values
    )
    tracked = client.op("exp", parameter(client, [1.0]))
    with refused("unsupported", "cross devices"):
        client.request(
            "backward", client.op("sum", client.make("move", 1, tracked.id, "cpu")[0]).id
        )


def test_queued_calls_with_no_reply_each_keep_their_own_failure(client):
    table = client.tensor(np.float32([10, 20, 30]))
    pick = client.compile(lambda i: [client.op("take", table, i)], client.tensor(np.int32(0)))
    double = client.compile(lambda x: [client.op("add", x, x)], client.tensor(np.float32(0)))
    indices = [(7 * turn) % 5 for turn in range(40)]
    given, first = [client.tensor(np.int32(i)) for i in indices], client.ids(80)
    for at, index in enumerate(given):
        client.send(None, "run", first + at, 1, pick.id, [index.id])
    # A handle that is used again does not inherit the old one's failure.
    client.send(None, "release", [first + 39])
    client.send(None, "run", first + 39, 1, pick.id, [given[0].id])
    for at in range(40):
        client.send(None, "run", first + 40 + at, 1, double.id, [first + at])
    for at, index in enumerate([*indices[:-1], 0]):
        result = table._replace(id=first + 40 + at, shape=())
        if index < 3:
            assert client.read(result) == 20 * (index + 1)
        else:
            with refused("invalid_argument", f"index {index} "):
                client.read(result)
