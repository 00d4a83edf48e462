"""The specification and the golden frames hold for the real server."""

import re
import subprocess
import sys
from pathlib import Path

from tenport import bridge, limits
from tenport.handlers.registry import HANDLERS

ROOT = Path(__file__).parent.parent


def test_golden_frames():
    lines = re.findall(r"^([\w.]+) +(\w+)$", (ROOT / "protocol/golden.txt").read_text(), re.M)
    frames = {name: bytes.fromhex(text) for name, text in lines}
    command = [sys.executable, "-m", "tenport", "serve", "--stdio"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT / "python_port", **pipes) as server:
        for name, frame in frames.items():
            if name.endswith(".reply"):
                assert server.stdout.read(len(frame)) == frame
                continue
            # A byte at a time: frames may be cut anywhere.
            for byte in frame:
                server.stdin.write(bytes([byte]))
            if name == "hello":
                reply = server.stdout.read(int.from_bytes(server.stdout.read(4), "big"))
                assert reply.startswith(b"\x93\xc4\x01t\xa2ok")
        assert server.communicate()[0] == b""
    assert server.returncode == 0


def test_the_specification_has_every_request_and_limit():
    text = (ROOT / "protocol/README.md").read_text()
    for name, handler in HANDLERS.items():
        assert f"| `{' '.join([name, *handler.parameters])}` |" in text
    for name, value in limits.as_map().items():
        assert f"| `{name}` | {value:,} |" in text


def test_the_bridge_gives_the_golden_replies():
    lines = re.findall(r"^([\w.]+) +(\w+)$", (ROOT / "protocol/golden.txt").read_text(), re.M)
    bodies = [(name, bytes.fromhex(text)[4:]) for name, text in lines[1:]]
    got = [reply for name, body in bodies if ".reply" not in name for reply in bridge.request(body)]
    assert got == [body for name, body in bodies if ".reply" in name]
