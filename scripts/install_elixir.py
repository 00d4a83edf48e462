"""Installs conda-forge's Elixir and Erlang under a folder, with launchers in its bin/."""

import asyncio
import shlex
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

# Not 1.19, whose `Mix.install` downloads Hex on a second run even if no dependency needs it.
PACKAGES = ["elixir >=1.18.4,<1.19", "erlang >=27,<28"]
PROGRAMS = ["elixir", "elixirc", "iex", "mix", "erl", "erlc", "escript", "epmd"]


async def main(tools: Path) -> None:
    prefix = tools / "beam"
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())

    # Launchers, not links: `elixir` finds `erl` through PATH.
    folder = shlex.quote(str(prefix / "bin"))
    (tools / "bin").mkdir(exist_ok=True)
    for name in PROGRAMS:
        launcher = tools / "bin" / name
        launcher.write_text(f'#!/bin/sh\nPATH={folder}:"$PATH" exec {folder}/{name} "$@"\n')
        launcher.chmod(0o755)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
