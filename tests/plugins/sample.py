import logging
import os
import time
from os import getcwd  # noqa: F401

import numpy as np

kept = []


def echo(*values):
    return values


def doubled(x):
    return {"twice": x * 2, "count": np.int64(x.size)}


def keep(x):
    kept.append(x)


def recall():
    return kept.pop()


def overwrite(x):
    x[...] = 0


def fail():
    raise ValueError("the plugin's own words")


def shout(text):
    print(text, flush=True)
    os.write(1, text.encode())
    logging.getLogger("sample").warning(text)


def sleep(seconds):
    time.sleep(seconds)


def hold_the_interpreter(marker):
    """Backtracks for ever in C, with the interpreter's lock held."""
    import re

    open(marker, "w").close()
    re.match(r"(a+)+b", "a" * 100)


def _private():
    return 1


def die():
    os.kill(os.getpid(), 9)


def stray_write(x):
    import cupy

    source = 'extern "C" __global__ void stray(float* x) { x[1LL << 40] = 1; }'
    cupy.RawKernel(source, "stray")((1,), (1,), (x,))
