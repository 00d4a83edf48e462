"""Every test that takes `client` runs through a real server, once for each way of computing."""

import os
import runpy
from pathlib import Path

import pytest

from tenport.client import Client

PLUGIN = str(Path(__file__).parent / "plugins" / "sample.py")
SABOTAGE = str(Path(__file__).parent / "plugins" / "sabotage.py")
OWN_KERNELS = str(Path(__file__).parent / "plugins" / "own_kernels.py")
ENGINES = {
    "cpu": ("cpu", {}),
    "cpu-jit": ("cpu", {"TENPORT_CPU_JIT": "always"}),
    "cuda": ("cuda", {}),
    "webgpu": ("webgpu", {"TENPORT_WEBGPU_LIMITS": os.getenv("TENPORT_WEBGPU_LIMITS", "default")}),
}


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=60, help="how many random graphs to try")
    parser.addoption("--fuzz", type=int, default=1, help="how many times longer to fuzz")
    parser.addoption("--own-kernels", action="store_true", help="for racecheck, on CUDA")


def pytest_configure(config):
    if config.getoption("--own-kernels"):
        runpy.run_path(OWN_KERNELS)


@pytest.fixture
def effort(request):
    return request.config.getoption("--fuzz")


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    device, env = ENGINES[request.param]
    with Client(device, env=env) as probe:
        if device not in [info["device"] for info in probe.request("devices")]:
            pytest.skip(f"this machine has no {device} device")
    return device, env


@pytest.fixture(scope="session")
def server(engine, pytestconfig):
    device, env = engine
    plugins = [PLUGIN, OWN_KERNELS] if pytestconfig.getoption("--own-kernels") else [PLUGIN]
    with Client(device, plugins, env) as started:
        yield started


@pytest.fixture
def client(server):
    first = server.ids()
    yield server
    server.request("release", list(range(first, server.ids())))


@pytest.fixture
def fresh(engine):
    """A server of the test's own."""
    device, env = engine
    with Client(device, [PLUGIN], env) as started:
        yield started


@pytest.fixture(scope="module")
def saboteur(engine):
    """A server that can be made to run out of memory."""
    device, env = engine
    with Client(device, [PLUGIN, SABOTAGE], env) as started:
        started.request("call", started.ids(), "install", [device])
        yield started


@pytest.fixture(scope="session")
def reference():
    """The unfused NumPy run."""
    with Client(plugins=[PLUGIN], env={"TENPORT_CPU_JIT": "never"}) as started:
        yield started
