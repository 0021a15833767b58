"""These run in processes of their own, which tests/test_device.py starts."""

import pytest

import simulated_graphs

simulated_graphs.install()


@pytest.fixture(autouse=True)
def _no_graphs_yet():
    simulated_graphs.REPLAYS.clear()
