"""Requests and their replies, one file a family. Importing this package registers them all."""

from tenport.handlers import (  # noqa: F401
    autograd,
    callers,
    calls,
    control,
    custom,
    device,
    files,
    functions,
    generation,
    onnx,
    pipeline,
    plugins,
    pretrained,
    summary,
    tensor,
    transfer,
)
