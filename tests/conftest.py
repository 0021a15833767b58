import gc
import os
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import COMPILING_BACKENDS, CPU_BACKENDS, EXHAUSTIVE, running_on

collect_ignore = ["sitecustomize.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Tests that start processes find their helpers there too."""
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def taking_turns(items):
    """Under `in_turn(n)` each compiling backend keeps every nth case, and starts at another."""
    cases = defaultdict(Counter)  # by test, and then by backend
    for item in items:
        marker = item.get_closest_marker("in_turn")
        if marker and (backend := item.callspec.params["backend"]) in COMPILING_BACKENDS:
            seen = cases[item.function]
            seen[backend] += 1
            if (seen[backend] - 1) % marker.args[0] != list(seen).index(backend):
                continue
        yield item


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(items):
    if not EXHAUSTIVE:
        items[:] = taking_turns(items)
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params.values()
        if any(isinstance(x, str) and x in COMPILING_BACKENDS for x in parameters or ()):
            item.add_marker(pytest.mark.compile)
        if not any(map(item.get_closest_marker, ("compile", "ranks", "device", "stub", "slow"))):
            item.add_marker(pytest.mark.quick)


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through the libraries again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if torch.__version__ < "2.13" and item.get_closest_marker("new_dynamo"):
        pytest.skip("this torch's Dynamo cannot trace it")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_grad_mode_on():
    """Or the later tests of this process would fail in its place."""
    yield
    is_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert is_on


@pytest.fixture(params=CPU_BACKENDS)
def backend(request):
    """A name for `compile`. Tests narrow the choice with `support.on`."""
    with running_on(request.param) as name:
        yield name
