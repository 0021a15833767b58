"""Each file of tests/device, in a process of its own, since the simulated device changes torch."""

import pytest

from processes import ROOT, python

pytestmark = pytest.mark.device


@pytest.mark.parametrize("name", sorted(x.name for x in (ROOT / "tests/device").glob("test_*.py")))
def test_on_the_simulated_device(name):
    python("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", f"tests/device/{name}", cwd=ROOT)
