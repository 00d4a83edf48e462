"""The op table. Importing this package registers every family."""

from tenport.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    linalg,
    neural,
    optimizers,
    ordering,
    products,
    reduction,
    rope,
    windows,
)
