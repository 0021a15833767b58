"""These run in processes of their own, which tests/test_stub.py starts."""

import pytest

from counts import counted
from stepfn.trial import compare
from stepfn_backends.inductor import Inductor


@pytest.fixture(autouse=True)
def _without_trials():
    """One could tell nothing from zeros, and would be made again and again."""
    with compare.suspended():
        yield


@pytest.fixture(autouse=True)
def dangling():
    """No test may replay a graph on freed memory."""
    with counted() as counts:
        counts.expected = 0
        yield counts
    assert counts.dangling == counts.expected


@pytest.fixture
def without_triton(monkeypatch):
    """To save time, where it does not matter which kernels a graph has."""
    monkeypatch.setattr(Inductor, "compiler", "aot_eager")
