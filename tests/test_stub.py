"""Each file of tests/stub, in a process of its own that has a stub for the CUDA driver."""

import pytest

from processes import ROOT, python
from stub import launch

pytestmark = [
    pytest.mark.stub,
    pytest.mark.skipif(not launch.is_possible(), reason="needs a CUDA 13 build of torch"),
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return launch.environment(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("name", sorted(x.name for x in launch.HERE.glob("test_*.py")))
def test_on_the_stub_driver(name, driver):
    options = "-q", "-n0", "-p", "no:cacheprovider"
    python("-m", "pytest", *options, launch.HERE / name, cwd=ROOT, **driver)
