"""`all_reduce` on two and three real processes, which meet in a file and talk over loopback."""

import json
import os
import subprocess
import sys

import pytest

import rank_checks

pytestmark = pytest.mark.xdist_group("ranks")  # or each worker would start them

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module", params=[2, 3])
def results(request, tmp_path_factory):
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    command, env = [sys.executable, rank_checks.__file__], {**os.environ, **LOOPBACK}
    ranks = [subprocess.Popen([*command, str(r), str(size), folder], env=env) for r in range(size)]
    try:
        codes = [rank.wait(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return codes, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("name", rank_checks.CHECKS)
def test_on_every_rank(results, name):
    for rank, outcomes in enumerate(results[1]):
        failure = outcomes.get(name, "the rank ended before this check")
        assert failure is None, f"rank {rank}: {failure}"


def test_the_ranks_end_cleanly(results):
    assert set(results[0]) == {0}
