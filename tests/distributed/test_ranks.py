"""The checks in `*_checks.py`, on real processes that talk over loopback."""

import pytest

import bridge_checks
import compose_checks
import mesh_checks
import rank_checks
import shard_checks
import trial_checks
from processes import torchrun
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
    (bridge_checks, 2),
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


LATE_THREAD = """
import sys, time, torch, torch.distributed as dist, stepfn as sf
from stepfn import loop

loop.join("cpu")
grads = sf.shard(sf.grad(lambda model, x: model(x).mean()), "params")
state = grads.init(torch.nn.Linear(2, 3))
grads(state, torch.ones(1, 2))
print("trained")

time.sleep(0.2 * dist.get_rank())  # The first rank drops its tensor before gloo does.
sys.setswitchinterval(100)  # No other thread gets the GIL, unless this one gives it up.
dist.all_reduce(torch.ones(1), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


def test_ranks_exit_cleanly_while_gloo_still_holds_a_tensor(tmp_path):
    (script := tmp_path / "script.py").write_text(LATE_THREAD)
    assert torchrun(script).count("trained") == 2
