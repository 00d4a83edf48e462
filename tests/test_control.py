"""Loops and branches, against Python's own."""

import numpy as np
import pytest

from helpers import assert_close, noise, refused, typed, upload


@pytest.fixture(params=["eager", "compiled"])
def call(request, client):
    """Calls a function on arrays, and reads its results. A compiled one is called three times."""

    def run(body, *arrays):
        operands = upload(client, arrays)
        if request.param == "eager":
            return list(map(client.read, body(*operands)))
        function = client.compile(body, *operands)
        runs = [function(*operands), function(*operands), function(*upload(client, arrays))]
        first, *later = ([client.read(y) for y in results] for results in runs)
        for results in later:
            for got, want in zip(results, first):
                assert_close(got, want)
        for x, array in zip(operands, arrays):
            if not isinstance(x, int | float):
                np.testing.assert_array_equal(client.read(x), array)
        return first

    return run


@pytest.mark.parametrize("turns", [0, 1, 8, 21])
def test_a_counted_loop(client, call, turns):
    op = client.op

    def body(x, w, n):
        def turn(i, x, y):
            return [op("add", i, 1), op("tanh", op("add", op("matmul", x, w), y)), x]

        return client.while_loop([0, x, op("cos", x)], lambda i, *_: op("less", i, n), turn)

    x, w = noise(64, 48), noise(48, 48) / 6
    want = x.astype(float), np.cos(x)
    for _ in range(turns):
        want = np.tanh(want[0] @ w + want[1]), want[0]
    count, *got = call(body, x, w, np.int32(turns))
    assert count == turns
    for mine, theirs in zip(got, want):
        assert_close(mine, theirs, 1e-4)


@pytest.mark.parametrize(
    ("dtype", "start", "bound", "step"),
    [("u8", 250, 255, 1), ("s8", -120, 120, 3), ("u8", 0, 200, 50), ("s32", 5, 29, 3)],
)
def test_a_counter_near_the_end_of_its_range(client, call, dtype, start, bound, step):
    op = client.op

    def body():
        first = op("full", start, shape=[], dtype=dtype)
        return client.while_loop(
            [first, 0],
            lambda i, _: op("less", i, bound),
            lambda i, n: [op("add", i, step), op("add", n, 1)],
        )[1:]

    assert call(body) == [len(range(start, bound, step))]


def test_nested_loops_and_branches(client, call):
    op = client.op

    def steps_of(n):
        def turn(n, count):
            (n,) = client.branch(
                op("remainder", n, 2),
                lambda: [op("add", op("multiply", n, 3), 1)],
                lambda: [op("quotient", n, 2)],
            )
            return [n, op("add", count, 1)]

        return client.while_loop([n, 0], lambda n, _: op("greater", n, 1), turn)[1]

    def in_python(n):
        return 0 if n == 1 else 1 + in_python(3 * n + 1 if n % 2 else n // 2)

    def body(numbers):
        return client.scan([0], [numbers], lambda total, n: [op("add", total, k := steps_of(n)), k])

    total, counts = call(body, np.int32([1, 6, 7, 2]))
    assert counts.tolist() == [in_python(n) for n in (1, 6, 7, 2)]
    assert total == counts.sum()


def test_state_that_swaps_repeats_or_never_changes(client, call):
    op = client.op

    def body(a, b, empty):
        def turn(i, a, b, c, same, fixed, empty):
            return [
                op("add", i, 1),
                b,
                op("put_slice", a, i, op("reshape", op("sum", b), shape=[1])),
                b,
                same,
                b0,
                empty,
            ]

        b0 = op("negate", b)
        return client.while_loop([0, a, b, a, a, a, empty], lambda i, *_: op("less", i, 3), turn)[
            1:
        ]

    a0, b0 = noise(5), noise(5, seed=1)
    a, b = a0.copy(), b0.copy()
    for i in range(3):
        a[i] = b.sum()
        a, b = b, a
    for got, want in zip(
        call(body, a0, b0, noise(0, 3)), (a, b, a, a0, -b0, noise(0, 3)), strict=True
    ):
        assert_close(got, want)


def test_the_side_that_is_not_taken_cannot_fail(client, call):
    op = client.op

    def body(x, i, at):
        def risky():
            return [
                op("add", op("take", x, i), op("quotient", 7, i)),
                op("slice", x, at, lengths=[1]),
            ]

        return client.branch(
            op("less", i, 3), risky, lambda: [-1, op("zeros", shape=[1], dtype="s32")]
        )

    x = np.int32([4, 5, 6])
    assert [y.tolist() for y in call(body, x, np.int32(2), np.int32(1))] == [9, [5]]
    assert [y.tolist() for y in call(body, x, np.int32(3), np.int32(9))] == [-1, [0]]
    with refused("invalid_argument", "division by 0"):
        call(body, x, np.int32(0), np.int32(0))


def test_a_number_that_starts_a_slice_is_checked_only_where_it_is_used(client):
    def body(x, test, at):
        return client.branch(
            test,
            lambda: [client.op("slice", x, at, lengths=[2])],
            lambda: [client.op("ones", shape=[2])],
        )

    x, yes, no = upload(client, [noise(4), np.uint8(1), np.uint8(0)])
    function = client.compile(body, x, yes, 0)
    assert_close(client.read(function(x, yes, -2)[0]), noise(4)[2:])
    assert client.read(function(x, no, 3)[0]).tolist() == [1, 1]
    with refused("invalid_argument", "start 3"):
        function(x, yes, 3)


def test_a_failed_check_ends_an_endless_loop_and_keeps_the_state(client):
    op = client.op

    def body(cache, table, step):
        def turn(i, cache):
            row = op("new_axis", op("take", table, i), axis=0)
            return [op("add", i, step), op("put_slice", cache, i, 0, row)]

        cache = op("put_slice", cache, 9, 0, op("ones", shape=[1, 8]))
        return client.while_loop([0, cache], lambda i, _: op("not_equal", i, 4), turn)[1:]

    cache, table, two, three = upload(client, [noise(10, 8), noise(7, 8), np.int32(2), np.int32(3)])
    function, want = client.compile(body, cache, table, two, donated=[0]), noise(10, 8)
    for _ in range(3):
        with refused("invalid_argument", "take", "index 9"):
            function(cache, table, three)
        np.testing.assert_array_equal(client.read(cache), want)
        (cache,) = function(cache, table, two)
        want[[0, 2]], want[9] = noise(7, 8)[[0, 2]], 1
    np.testing.assert_array_equal(client.read(cache), want)


def test_an_endless_loop_can_be_cancelled(client):
    def body(x):
        test = lambda x: client.op("greater", client.op("sum", x), 0)  # noqa: E731
        return client.while_loop([x], test, lambda x: [client.op("abs", client.op("cos", x))])

    buffer, command = client.tensor(np.float32([1, 2]), "buffer"), client.ids()
    function = client.compile(body, buffer)
    function(client.tensor([-1.0, 0.0]))
    client.request("submit", command, [function.id, [buffer.id], [buffer.id], {}])
    while client.request("poll", command) == "pending":
        pass
    client.request("cancel", command)
    with refused("cancelled"):
        client.request("wait", command)
    assert client.read(buffer).tolist() == [1, 2]
    assert client.read(function(client.tensor([-1.0, 0.0]))[0]).tolist() == [-1, 0]


def test_a_loop_with_steps_that_libraries_run(client, call):
    op = client.op

    def body(x):
        def turn(i, x):
            return [op("add", i, 1), op("sin", op("cumulative_sum", op("sort", x)))]

        return client.while_loop([0, x], lambda i, _: op("less", i, 3), turn)[1:]

    want = noise(9).astype(float)
    for _ in range(3):
        want = np.sin(np.sort(want).cumsum())
    assert_close(call(body, noise(9))[0], want, 1e-4)


def test_a_profile_has_the_steps_inside_loops_and_branches(client):
    op = client.op

    def body(x, table, turns):
        def turn(i, x):
            (x,) = client.branch(
                op("less", i, 100), lambda: [op("sin", op("sort", x))], lambda: [op("cos", x)]
            )
            return [op("add", i, 1), op("add", x, op("take", table, i))]

        return client.while_loop([0, x], lambda i, _: op("less", i, turns), turn)[1:]

    def profile(turns):
        operands = [x.id for x in (*arrays, client.tensor(np.int32(turns)))]
        return client.request("profile", function.id, operands, 2)

    arrays = upload(client, [noise(64, 9), noise(7)])
    function = client.compile(body, *arrays, client.tensor(np.int32(0)))
    for turns in (0, 2, 7):
        inside = [step for step in profile(turns) if step["name"].startswith("while: ")]
        assert {"cond:", "else:"} < {step["name"].split()[1] for step in inside}
        for step in inside:
            assert (step["seconds"] > 0) == (turns > 0 and "else:" not in step["name"]), step
    # The turns that are not sampled run too.
    with refused("invalid_argument", "out of"):
        profile(8)


def recurrent(client, h, xs, w):
    op = client.op

    def turn(h, count, x):
        h = op("tanh", op("add", op("matmul", h, w), x))
        return [h, op("add", count, 1), op("multiply", h, x)]

    h, _, ys = client.scan([h, 0], [xs], turn)
    return op("add", op("sum", op("sin", ys)), op("sum", h))


def recurrent_in_numpy(h, xs, w):
    total = 0
    for x in xs:
        h = np.tanh(h @ w + x)
        total += np.sin(h * x).sum()
    return total + h.sum()


def slope(function, points, along):
    ahead, behind = (function(*(x + s * d for x, d in zip(points, along))) for s in (1e-6, -1e-6))
    return (ahead - behind) / 2e-6


@pytest.mark.parametrize(("length", "width"), [(0, 3), (3, 3), (11, 64)])
def test_the_gradient_of_a_scan(client, call, length, width):
    arrays = [noise(40, width), noise(length, 40, width), noise(width, width) / width**0.5]
    value, *grads = call(
        lambda *xs: client.value_and_grad(lambda *ws: recurrent(client, *ws), *xs), *arrays
    )
    points = [typed(x, "f64") for x in arrays]
    assert value == pytest.approx(recurrent_in_numpy(*points), rel=1e-4)
    for i, g in enumerate(grads):
        along = [np.sign(x) * (i == j) for j, x in enumerate(points)]
        want = slope(recurrent_in_numpy, points, along)
        assert (g * along[i]).sum() == pytest.approx(want, abs=1e-4 * float(np.abs(g).sum()) + 1e-9)


def test_a_scan_has_the_gradients_of_its_unrolled_form(client, call):
    op = client.op

    def turn(w, u, h, c, x):
        gate = op("sigmoid", op("add", op("linear", x, w), op("matmul", op("detach", c), u)))
        c = op("add", op("multiply", gate, c), op("tanh", op("matmul", h, op("transpose", u))))
        return [op("exp", op("negate", op("abs", c))), c, gate, op("multiply", h, 2)]

    def scanned(w, h, xs):
        u = op("multiply", w, w)
        h, _, gates, _ = client.scan([h, h], [xs], lambda *given: turn(w, u, *given))
        return op("add", op("sum", h), op("sum", op("sin", gates)))

    def unrolled(w, h, xs):
        u, c, total = op("multiply", w, w), h, 0
        for t in range(xs.shape[0]):
            h, c, gate, _ = turn(w, u, h, c, op("squeeze", op("slice_along_axis", xs, t, length=1)))
            total = op("add", total, op("sum", op("sin", gate)))
        return op("add", op("sum", h), total)

    def twice(loss):
        def norm(w, *rest):
            grads = client.value_and_grad(loss, w, *rest)[1:]
            kept.extend(grads)
            return op("sum", op("multiply", grads[0], grads[0]))

        kept = []
        return lambda *xs: [*client.value_and_grad(norm, *xs), *kept[-3:]]

    arrays = noise(6, 6) / 2, noise(2, 6), noise(3, 2, 6)
    for got, want in zip(call(twice(scanned), *arrays), twice(unrolled)(*upload(client, arrays))):
        assert_close(got, client.read(want), 1e-4)


def test_the_second_gradient_of_a_scan(client, call):
    def power(x):
        return client.scan(
            [1.0], [client.op("ones", shape=[5])], lambda p, _: [client.op("multiply", p, x)]
        )[0]

    def body(x):
        return client.value_and_grad(lambda x: client.value_and_grad(power, x)[1], x)

    assert call(body, np.float32(2)) == [5 * 2**4, 20 * 2**3]


@pytest.mark.parametrize("x", [4.0, -3.0])
def test_the_gradient_of_a_branch_ignores_the_other_side(client, call, x):
    op = client.op

    def function(x, y):
        sides = lambda: [op("sqrt", x)], lambda: [op("multiply", x, y)]
        return client.branch(op("greater", x, 0), *sides)[0]

    found = call(lambda *xs: client.value_and_grad(function, *xs), np.float32(x), np.float32(5))
    assert found == ([2, 0.25, 0] if x > 0 else [-15, 5, -3])


def test_remat_gives_the_same_gradient_in_less_memory(client):
    op = client.op

    def gradient(wrap):
        def loss(x, w):
            for _ in range(6):
                (x,) = wrap(
                    lambda x=x: [op("matmul", op("tanh", op("matmul", x, w)), op("transpose", w))]
                )
            return op("sum", x)

        function = client.compile(lambda *xs: client.value_and_grad(loss, *xs), *operands)
        return function(*operands), client.request("explain", function.id)["arena_bytes"]

    operands = upload(client, [noise(256, 16), noise(16, 512) / 12])
    (want, whole), (got, less) = gradient(lambda body: body()), gradient(client.remat)
    for mine, theirs in zip(got, want):
        assert_close(client.read(mine), client.read(theirs))
    assert less < 0.7 * whole


def test_a_row_of_the_state_costs_what_it_writes(client):
    def body(xs):
        return client.scan([], [xs], lambda x: [client.op("exp", x)])

    function = client.compile(body, client.tensor(noise(600, 128)))
    (loop,) = [
        s for s in client.request("explain", function.id)["steps"] if "while" in s["name"]
    ] or [None]
    if loop is None:
        pytest.skip("the interpreter has no plan")
    assert loop["bytes"] < 20 * 128 * 4 * 2


def test_what_does_not_fit_is_refused(client):
    op, x = client.op, client.tensor(noise(3))
    with refused("shape_mismatch", "while_loop", "f32[2]", "f32[3]"):
        client.while_loop([x], lambda x: 1, lambda x: [op("slice", x, 0, lengths=[2])])
    with refused("invalid_argument", "f32[]", "s32[]"):
        client.while_loop([0], lambda x: 1, lambda x: [op("add", x, 0.5)])
    with refused("shape_mismatch", "the test", "[3]"):
        client.while_loop([x], lambda x: x, lambda x: [x])
    with refused("shape_mismatch", "[3], [4]"):
        client.scan([], [x, client.tensor(noise(4))], lambda a, b: [a])
    with refused("unsupported", "while_loop has no gradient"):
        client.value_and_grad(
            lambda x: op("sum", client.while_loop([x], lambda x: 0, lambda x: [op("exp", x)])[0]), x
        )
