"""`as_loss` and `forward` on the device."""

import copy

import pytest
import torch
from torch import nn

import padded
import stepfn as sf
from simulated import DEVICE, to_device, to_host
from simulated_graphs import REPLAYS
from stepfn import optim
from support import assert_near, mse
from zoo import mlp, pairs


@pytest.mark.parametrize("policy", ["fp32", "fp16"])
def test_as_loss_gives_the_gradient_of_the_host(policy):
    model, batch = padded.Model(tied=True), padded.tokens(9, 3, 5)
    grads = sf.precision(sf.fuse_head(sf.grad(padded.loss_fn), "head"), policy)
    loss_fn, there = sf.as_loss(sf.trim_padding(grads, padded.MASKS, 12)), copy.deepcopy(model)
    loss_fn(there.to(DEVICE), to_device(batch))[0].backward()
    loss = padded.loss_fn(model, batch)
    expected = [*torch.autograd.grad(loss.total / loss.weight, model.parameters())]
    eps = 1e-6 if policy == "fp32" else torch.finfo(torch.float16).eps
    assert_near(to_host([p.grad for p in there.parameters()]), expected, rtol=eps, atol=eps)


def test_forward_runs_between_replays():
    step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), donate=True)
    plain = sf.forward(lambda model, x: model(x))
    state, compiled = step.init(mlp(nn.BatchNorm1d(5)).to(DEVICE)), sf.compile(plain)
    for batch in to_device([pairs() for _ in range(5)]):
        state, _ = step(state, batch)
        found = [plain(state, batch[0]), compiled(state, batch[0])]
        assert_near(to_host(found), to_host([sf.to_module(state).eval()(batch[0])] * 2))
    assert REPLAYS == [3] and sf.compile_report(compiled).graphs == 1
