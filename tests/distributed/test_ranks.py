"""The checks in `*_checks.py`, on real processes that talk over loopback."""

import pytest

import compose_checks
import mesh_checks
import rank_checks
import shard_checks
import trial_checks
from ranks import CHECKS, launch
from support import if_exhaustive

pytestmark = pytest.mark.ranks

WORLDS = [
    *if_exhaustive((rank_checks, 2)),
    (rank_checks, 3),
    (shard_checks, 3),
    (compose_checks, 3),
    (trial_checks, 3),
    (mesh_checks, 4),
]
CASES = [
    pytest.param(
        module,
        size,
        name,
        id=f"{size}-{name}",
        marks=pytest.mark.xdist_group(f"{module.__name__}{size}"),  # or each worker would start it
    )
    for module, size in WORLDS
    for name in CHECKS[module.__name__]
]
_results = {}


@pytest.mark.parametrize(("module", "size", "name"), CASES)
def test_on_every_rank(module, size, name, tmp_path):
    if (module, size) not in _results:
        _results[module, size] = None  # If it fails, it is not tried again for each check.
        _results[module, size] = launch(module, size, tmp_path)
    codes, results = _results[module, size]
    for rank, outcomes in enumerate(results):
        failure = outcomes.get(name, "the rank ended before this check")
        assert failure is None, f"rank {rank}: {failure}"
    assert set(codes) == {0}
