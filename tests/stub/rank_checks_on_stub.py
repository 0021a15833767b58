"""Two ranks, each with a device, on torch's own NCCL process group."""

import os
from unittest import mock

import torch
from torch import nn

import stepfn as sf
from counts import allocated, counted, peak_during
from ranks import check, main
from stepfn import optim
from stepfn.testing import _machine
from stepfn.trial import compare
from support import run

BLOCKS, BYTES = 16, 16 * 2 * 2048 * 2048 * 4


@check
def the_check_gives_each_rank_its_own_device(rank, size):
    devices = []
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank)),
        mock.patch.object(_machine, "_of_backends", lambda device, _: devices.append(device) or []),
        mock.patch.multiple(_machine, device_checks=lambda _: [], _of_ranks=lambda _: []),
    ):
        _machine.check_machine("cuda")
    assert devices == [torch.device("cuda", rank)]


def warm_step(reduce):
    """The counts of one, and its peak with the state, in sizes of the model."""
    with torch.device("cuda"):
        layers = [(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048)) for _ in range(BLOCKS)]
        model, x = nn.Sequential(*[nn.Sequential(*own) for own in layers]), torch.zeros(8, 2048)
    grads = sf.grad(lambda model, x: sf.Loss(model(x).float().square().sum(), len(x)))
    grads = reduce(sf.accumulate(sf.precision(grads, "bf16"), 2))
    step = sf.compile(sf.skip_nonfinite(sf.optimize(grads, optim.adamw())), "eager", donate=True)
    before = allocated()
    with compare.suspended():
        state, _ = run(step, step.init(model), [x] * 2)
        held = allocated() - before
        with counted() as counts:
            peak = peak_during(lambda: step(state, x))
    assert counts.waits == 0
    return counts, (held + peak) / BYTES


@check
def sharding_lowers_the_peak(rank, size):
    reductions = sf.all_reduce, lambda x: sf.shard(x, "optimizer"), lambda x: sf.shard(x, "params")
    (_, replicated), (_, by_optimizer), (counts, by_params) = map(warm_step, reductions)
    # On two ranks the two moments shrink by one size of the model.
    assert by_optimizer < replicated - 0.85 and by_params < 0.55 * replicated
    # Half of each weight, in bf16, for the forward and the backward pass of two microbatches.
    assert 0.9 * BYTES < counts.gathered <= BYTES


if __name__ == "__main__":
    main("cpu:gloo,cuda:nccl")
