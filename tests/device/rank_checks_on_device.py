"""Two ranks on the simulated device, by the branches that NCCL would take, over gloo."""

import functools

import torch
from torch import nn

import simulated
import simulated_graphs
import stepfn as sf
from ranks import check, main
from simulated import DEVICE, LEDGER, to_device, to_host
from stepfn import optim
from support import assert_near, mse, plain_loop, run


def _on_the_host(operator, *args, **kwargs):
    """A collective, which is over when it returns."""
    views = torch.utils._pytree.tree_map_only(torch.Tensor, simulated.host_view, args)
    *_, work = result = operator(*views, **kwargs)
    torch.distributed.Work.unbox(work).wait()
    return args[0], result[-1]


def _trains_as_one_process(rank, reduce, backend):
    model = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 2))
    batches = [(torch.randn(6, 4), torch.randn(6, 2)) for _ in range(4)]
    expected, _ = plain_loop(model, mse, batches, lambda p: torch.optim.SGD(p, 0.01, 0.9))
    own = to_device([[x.split([4, 2])[rank] for x in batch] for batch in batches])
    step = sf.optimize(reduce(sf.accumulate(sf.grad(mse), 2)), optim.sgd(0.01, 0.9))
    step = sf.compile(step, backend)
    state, _ = run(step, step.init(model.to(DEVICE)), own[:2])
    with LEDGER.no_waits():
        state, _ = run(step, state, own[2:])
    found = dict(sf.to_module(state).named_parameters())
    assert_near(to_host(found), dict(expected.named_parameters()))


@check
def all_reduce(rank, size):
    _trains_as_one_process(rank, functools.partial(sf.all_reduce, bucket_mb=0.5), "auto")


@check
def shard_optimizer(rank, size):
    _trains_as_one_process(rank, lambda grads: sf.shard(grads, "optimizer"), "eager")


@check
def shard_params(rank, size):
    _trains_as_one_process(rank, lambda grads: sf.shard(grads, "params"), "eager")


if __name__ == "__main__":
    simulated_graphs.install()
    library = torch.library.Library("c10d", "IMPL")
    for name in ("allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_"):
        kernel = functools.partial(_on_the_host, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "PrivateUse1")
    main("cpu:gloo,sim:gloo")
