"""Trials on several ranks, which must decide alike and never wait for each other in vain."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from padded import MASKS, Model, loss_fn, tokens
from ranks import assert_agree, check, main, mine
from stepfn import optim
from support import assert_holds, assert_near, miscompiling, mse, plain_loop, run, running_on, t
from zoo import mlp, pairs

REDUCTIONS = sf.all_reduce, lambda x: sf.shard(x, "optimizer"), lambda x: sf.shard(x, "params")


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def assert_trained(state, expected):
    assert_near(sf.to_module(state).state_dict(), expected.state_dict())


def bare(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"])
    return F.cross_entropy(logits.mT, batch["labels"])


@check
def a_bare_loss_counts_by_its_labels(rank, size):
    model, batches = Model(), [tokens(9, 2, 90, 5, 3, 70, 0) for _ in range(2)]
    expected, _ = plain_loop(model, bare, batches, sgd)
    for reduce in REDUCTIONS:
        for grads in sf.accumulate(sf.grad(bare), 2), sf.trim_padding(sf.grad(bare), MASKS):
            step = sf.optimize(reduce(grads), optim.sgd(0.1))
            parts = [mine(rank, *sf.split(batch, 2)) for batch in batches]
            assert_trained(run(step, step.init(model), parts)[0], expected)


@check
def a_mask_that_differs_only_between_ranks_is_refused_on_all(rank, size):
    step = sf.make_step(lambda w, b: (w * b[0] * b[1]).sum() / b[1].sum(), optim.sgd(1.0))
    batch = mine(rank, (t(1, 1, 1)[None], t(1, 1, 1)[None]), (t(9, 0, 0)[None], t(1, 0, 0)[None]))
    with pytest.raises(sf.LossError, match="from_mean"):
        step(step.init(torch.ones(())), batch)


@check
def a_sum_is_refused_on_all(rank, size):
    for reduce in REDUCTIONS:
        step = sf.optimize(reduce(sf.grad(lambda m, b: m(b[0]).square().sum())), optim.sgd(0.1))
        with pytest.raises(sf.LossError):
            step(step.init(mlp()), mine(rank, pairs(), pairs()))
        assert step(step.init(mlp()), mine(rank, pairs()))[1]["applied"]  # with nothing to merge


@check
def a_collective_in_the_loss_is_left_out_of_trials(rank, size):
    def loss(w, x):
        dist.all_reduce(scale := torch.ones(()))
        return (w * x * scale).mean()

    step = sf.make_step(loss, optim.sgd(1.0))
    state, _ = run(step, step.init(torch.zeros(())), [torch.ones(rank + 1)] * 2)
    assert state.params == -2 * size


@check
def all_stop_trimming_if_one_has_to(rank, size):
    model, batch = Model(), tokens(90, 5, 90, 4, 90, 3)
    batch["labels"][1, 10:20] = 7  # which only the first rank has
    step = sf.make_step(loss_fn, optim.sgd(0.1), trim=MASKS)
    with pytest.warns(sf.StepfnWarning, match="leaves the padding in") as caught:
        state, _ = run(step, step.init(model), [sf.split(batch, size)[rank]] * 2)
    assert len(caught) == 1
    assert_holds(state, plain_loop(model, loss_fn, [batch] * 2, sgd)[0])


@check
def all_go_on_without_a_graph_that_is_wrong_on_one(rank, size):
    def loss(model, batch):
        factor = 2 if rank == 1 and torch.compiler.is_compiling() else 1
        return sf.Loss.from_mean(factor * mse(model, batch), len(batch[0]))

    model, batches = mlp(), [pairs(6) for _ in range(2)]
    with running_on("aot_eager"), pytest.warns(sf.StepfnWarning, match="compiled and uncompiled"):
        step = sf.compile(sf.make_step(loss, optim.sgd(0.1)), donate=True)
        state, _ = run(step, step.init(model), [sf.split(x, size)[rank] for x in batches])
    assert_holds(state, plain_loop(model, mse, batches, sgd)[0])
    assert_agree(state)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


@check
def a_sharded_block_is_tried(rank, size):
    model = nn.Sequential(Block(), Block(), Block(), nn.Linear(4, 2))
    step, batch = sf.optimize(sf.shard(sf.grad(mse), "params"), optim.sgd(0.1)), pairs(6)
    warns = pytest.warns(sf.StepfnWarning, match="A block gives different results")
    with running_on("aot_eager"), miscompiling(), warns:
        state, _ = sf.compile(step)(step.init(model), sf.split(batch, size)[rank])
    assert_trained(state, plain_loop(model, mse, [batch], sgd)[0])


if __name__ == "__main__":
    warnings.simplefilter("error", sf.StepfnWarning)
    main()
