"""Plain definitions, written with loops and NumPy, that share no code with the server."""

import itertools

import numpy as np
from scipy import special


def layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def gelu(x):
    return x * special.ndtr(x)


def attention(q, k, v, mask=None, heads=1, kv_heads=None, causal=False, scale=None):
    kv_heads = kv_heads or heads

    def split(x, count):
        x = np.swapaxes(x.reshape(*x.shape[:-1], count, -1), -2, -3).astype(np.float64)
        return np.repeat(x, heads // count, axis=-3)

    q, k, v = split(q, heads), split(k, kv_heads), split(v, kv_heads)
    scores = q @ np.swapaxes(k, -1, -2) * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype.kind in "iu" else mask)
    if causal:
        tokens, keys = scores.shape[-2:]
        scores = np.where(np.tri(tokens, keys, keys - tokens), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        out = np.swapaxes(np.nan_to_num(special.softmax(scores, -1)) @ v, -2, -3)
    return out.reshape(*out.shape[:-2], -1)


def rope_3d(x, grid, heads, base=10000.0):
    out, dim = x.astype(np.float64), x.shape[-1] // heads
    g = 2 * (dim // 6)
    for token, place in enumerate(np.ndindex(*grid)):
        for head, axis, c in itertools.product(range(heads), range(3), range(g // 2)):
            i = head * dim + axis * g + c
            turned = (x[..., token, i] + 1j * x[..., token, i + g // 2]) * np.exp(
                1j * place[axis] * base ** (-2 * c / g)
            )
            out[..., token, i], out[..., token, i + g // 2] = turned.real, turned.imag
    return out


def rotate(x, cos, sin, heads):
    a, b = np.split(x.reshape(*x.shape[:-1], heads, -1), 2, -1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def conv(x, w, bias=None, strides=1, padding=0, dilation=1, groups=1):
    count = x.ndim - 2
    strides, dilation = (np.broadcast_to(v, count) for v in (strides, dilation))
    x = np.pad(x.astype(np.float64), [(0, 0)] * 2 + list(np.broadcast_to(padding, (count, 2))))
    spans = (np.array(w.shape[2:]) - 1) * dilation + 1
    out = np.zeros((len(x), len(w), *((np.array(x.shape[2:]) - spans) // strides + 1)))
    for channel, place in itertools.product(range(len(w)), np.ndindex(*out.shape[2:])):
        first = channel // (len(w) // groups) * w.shape[1]
        box = [slice(p * s, p * s + n, d) for p, s, n, d in zip(place, strides, spans, dilation)]
        seen = x[:, first : first + w.shape[1], *box] * w[channel].astype(np.float64)
        out[:, channel, *place] = seen.reshape(len(x), -1).sum(1)
    return out if bias is None else out + bias.reshape(-1, *[1] * count)


def pool(fold, x, sizes, strides, padding=0, fill=0.0):
    x = np.pad(x, padding, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, sizes)
    return fold(windows[tuple(slice(None, None, s) for s in strides)], tuple(range(-x.ndim, 0)))


def pad(x, value, config):
    for axis, (before, after, between) in enumerate(config):
        rows = list(np.moveaxis(x, axis, 0))
        blank = np.full_like(rows[0], value)
        rows = [item for row in rows for item in (row, *[blank] * between)]
        rows = [blank] * before + rows[: len(rows) - between] + [blank] * after
        x = np.stack(rows[max(-before, 0) : len(rows) + min(after, 0)], axis)
    return x


def updated(x, place, value, add=False):
    x = x.copy()
    if add:
        np.add.at(x, place, value)
    else:
        x[place] = value
    return x


def adamw(w, g, m, v, step, rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01):
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    change = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return [w - rate * (change + weight_decay * w), m, v]
