"""The command line."""

import argparse
import contextlib
import gc
import logging
import os
import sys

from tenport import watchdog


def _descriptors(stdio: bool) -> tuple[int, int]:
    """The protocol's two ends, moved out of reach of `print` and of child processes."""
    ends = (0, 1) if stdio else (3, 4)
    try:
        for end in ends:
            os.fstat(end)
    except OSError:
        sys.exit("tenport: descriptors 3 and 4 are not open; pass --stdio to use stdin and stdout")
    reader, writer = map(os.dup, ends)
    if stdio:
        os.dup2(2, 1)
    else:
        os.closerange(3, 5)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return reader, writer


def serve(stdio: bool, plugin_names: list[str], memory_limit: int | None) -> None:
    reader, writer = _descriptors(stdio)
    # Before NumPy is imported, so that the fork is small and has no threads.
    watchdog.start(reader, writer)

    # OpenBLAS's idle threads would otherwise spin on the cores that fused kernels need next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    import numpy as np

    from tenport.channel import Channel
    from tenport.handlers import plugins
    from tenport.handlers.session import Session
    from tenport.server import Server
    from tenport.wire import frames

    np.seterr(all="ignore")
    channel = Channel(reader, writer)
    session = Session(memory_limit)
    server = Server(channel, session)
    logging.basicConfig(
        level=logging.WARNING, format="%(message)s", handlers=[server.log_handler()]
    )
    logging.captureWarnings(True)
    try:
        session.plugins = plugins.load(plugin_names)
    except Exception as error:
        channel.send(
            frames.encode([None, "error", "plugin_error", plugins.blame("a plugin", error)])
        )
        sys.exit(1)

    # Compiling makes many small objects and few cycles, so look for cycles less often.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    with contextlib.suppress(BrokenPipeError, EOFError):
        server.serve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tenport")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve", help="answer requests on descriptors 3 and 4"
    )
    command.add_argument("--stdio", action="store_true", help="use stdin and stdout instead")
    command.add_argument(
        "--plugin", action="append", default=[], help="a module or .py file that `call` may use"
    )
    command.add_argument("--memory-limit", type=int, help="the most bytes that tensors may take")
    arguments = parser.parse_args()
    serve(arguments.stdio, arguments.plugin, arguments.memory_limit)


if __name__ == "__main__":
    main()
