"""Plans that CUDA runs with one launch. NumPy is the oracle."""

import numpy as np
import pytest

from helpers import TOLERANCE, assert_close, noise, refused, typed, upload
from rewriting import rewritten
from tenport.backends.codegen import tiling
from tenport.backends.cuda import one_block
from tenport.compiler.passes import make_plan
from tenport.compiler.plan import Target

GPU = Target(lambda _: False, lambda *_: True, tiling.split)
# Around a warp, a block, and the longest row that a warp takes.
SHAPES = [(2, 2), (3, 31), (33, 5), (32, 64), (7, 1024), (1024, 6), (65, 129), (1000, 3)]


def kernels_of(body, *arrays):
    return [step.kernel for step in make_plan(rewritten(body, arrays), GPU, frozenset()).steps]


def balance(client, x):
    """Each step needs all of the one before it."""
    x = client.op("softmax", x)
    x = client.op("divide", x, client.op("sum", x, axes=[0], keep_axes=True))
    return [x, client.op("reduce_max", client.op("sum", x, axes=[1]))]


def balance_in_numpy(x):
    x = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    x /= x.sum(0)
    return [x, x.sum(1).max()]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_kernels_share_a_block(shape):
    kernels = kernels_of(balance, noise(*shape))
    assert len(kernels) > 1
    assert one_block.render(kernels).blocks == 1


@pytest.mark.parametrize("shape", [(3, 1025), (1025, 3), (512, 512)], ids=str)
def test_long_rows_and_much_work_stay_apart(shape):
    assert one_block.render(kernels_of(balance, noise(*shape))) is None


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_step_sees_all_of_the_last(client, shape, dtype):
    arrays = [noise(*shape, seed=seed, dtype=dtype) for seed in range(3)]
    given = upload(client, arrays)
    function = client.compile(lambda x: balance(client, x), given[0], donated=[0])
    for array, results in zip(arrays, [function(x) for x in given]):
        for got, want in zip(results, balance_in_numpy(typed(array, "f64")), strict=True):
            assert_close(client.read(got), want, 2 * TOLERANCE[dtype])


def pick(client, x, index, scale=0.5, shift=1):
    sums = client.op("sum", client.op("multiply", x, scale), axes=[0])
    return [client.op("add", client.op("take", sums, index), shift)]


def test_numbers_and_checks_reach_their_own_steps(client):
    x, index = noise(40, 50), np.int32([49, 0, 7])
    kernels = kernels_of(pick, x, index)
    assert len(kernels) > 1
    assert one_block.render(kernels)
    tensors = upload(client, [x, index])
    function = client.compile(lambda *inputs: pick(client, *inputs), *tensors, 0.5, 1)
    for scale, shift in ((0.5, 1), (-3.0, -2)):
        with refused("invalid_argument", "index 50"):
            function(tensors[0], client.tensor(index + 1), scale, shift)
        want = (typed(x, "f64") * scale).sum(0)[index] + shift
        assert_close(client.read(function(*tensors, scale, shift)[0]), want)


@pytest.mark.parametrize("dtype", ["u8", "bf16", "s32", "s64"])
def test_a_scalar_reads_the_same_whatever_has_run_since(client, dtype):
    def body(x):
        columns = client.op("reduce_max", x, axes=[0])
        return [client.op("reduce_min", client.op("add", columns, i)) for i in range(6)]

    arrays = [typed(noise(9, 11, seed=seed, low=0, high=50).round(), dtype) for seed in range(3)]
    wanted = [[int(x.max(0).min()) + i for i in range(6)] for x in arrays]
    given = upload(client, arrays)
    function = client.compile(body, given[0])
    first = function(given[0])
    assert [client.read(x) for x in first] == wanted[0]
    second, third = function(given[1]), function(given[2])
    assert [[client.read(x) for x in own] for own in (first, second, third)] == wanted
    double = client.compile(lambda x: [client.op("add", x, x)], first[0], donated=[0])
    (doubled,) = double(function(given[0])[0])
    assert client.read(doubled) == 2 * wanted[0][0]


def test_a_large_kernel_is_right_in_both_directions(client):
    x = noise(2051, 1027)
    given, wide = client.tensor(x), typed(x, "f64")
    for name, want in (("negate", -wide), ("softmax", np.exp(wide) / np.exp(wide).sum(1)[:, None])):
        for result in [client.op(name, given) for _ in range(2)]:
            assert_close(client.read(result), want)
