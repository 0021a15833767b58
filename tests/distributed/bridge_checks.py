"""`as_loss` on several ranks: under DDP and the hosts that use it, and with `all_reduce`."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import hosts
import padded
import stepfn as sf
from ranks import assert_agree, check, gather, main, mine
from support import assert_near, mse


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def rows(count):
    return torch.randn(count, 3), torch.randn(count, 2)


def under_ddp(rank, **options):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    if options.get("find_unused_parameters"):
        model.register_parameter("unused", nn.Parameter(torch.ones(2)))
    model.register_buffer("constant", torch.ones(2))
    plain, bridged = (DDP(copy.deepcopy(model), **options) for _ in range(2))
    loss_fn = sf.as_loss(sf.accumulate(sf.grad(mse), 2 + rank))  # Ranks differ in their passes.
    torch.manual_seed(rank)
    for number in range(4):
        batch, waits = rows(5), number == 2
        for own, loss in (plain, mse), (bridged, lambda *args: loss_fn(*args)[0]):
            with own.no_sync() if waits else nullcontext():
                loss(own, batch).backward()
        assert_near(gradients(bridged), gradients(plain))
    assert_agree(gradients(bridged))


@check
def ddp_reduces_as_it_does_a_plain_loss(rank, size):
    under_ddp(rank)
    under_ddp(rank, gradient_as_bucket_view=True)
    under_ddp(rank, find_unused_parameters=True)
    under_ddp(rank, static_graph=True)


@check
def ddp_does_not_wait_for_a_rank_without_labels(rank, size):
    model, batch = padded.Model(), padded.tokens(5, 7)
    loss = padded.loss_fn(model, batch)
    expected = torch.autograd.grad(loss.total / loss.weight / size, model.parameters())
    batch["labels"].masked_fill_(torch.tensor(rank > 0), -100)
    sf.as_loss(sf.grad(padded.loss_fn))(wrapped := DDP(model), batch)[0].backward()
    assert_near([p.grad for p in wrapped.parameters()], [*expected])


@check
def all_reduce_serves_in_place_of_ddp(rank, size):
    model, batch = nn.Linear(3, 2), rows(7)
    loss_fn = sf.as_loss(sf.all_reduce(sf.grad(mse)))
    expected = torch.autograd.grad(mse(model, batch), model.parameters())
    for parts in [[x[:2] for x in batch], [x[2:] for x in batch]], [batch]:
        loss = loss_fn(model, mine(rank, *parts))[0]
        assert_near(torch.autograd.grad(loss, model.parameters()), expected)
    torch.manual_seed(rank)
    with pytest.raises(sf.RankError, match="same seed on all ranks"):
        loss_fn(nn.Linear(3, 2), batch)


@check
def all_reduce_sends_buckets_and_averages_statistics(rank, size):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    grads = sf.all_reduce(sf.accumulate(sf.grad(mse), 2), bucket_mb=1e-6)
    batch = [rows(4 + 2 * other) for other in range(size)][rank]
    found = grads(grads.init(model), batch)
    sf.as_loss(grads)(model, batch)[0].backward()
    assert_near([gradients(model), dict(model.named_buffers())], [found.mean(), found.buffers])
    with torch.no_grad():
        assert_agree(sf.as_loss(grads)(model.eval(), batch))


@check
def forward_gathers_sharded_parameters(rank, size):
    model, (x, _) = nn.Linear(3, 2), rows(2)
    state, plain = sf.shard(sf.grad(mse), "params").init(model), sf.forward(nn.Module.__call__)
    assert_near([plain(state, x), sf.compile(plain, "eager")(state, x)], [model(x)] * 2)


@check
def all_reduce_inside_ddp_is_refused(rank, size):
    loss_fn = sf.as_loss(sf.all_reduce(sf.grad(mse)))

    class AsInLightning(nn.Sequential):
        def forward(self, batch):
            return loss_fn(self[0], batch)

    with pytest.raises(sf.CompositionError, match=r"Leave all_reduce\(\) out"):
        loss_fn(DDP(nn.Linear(3, 2)), rows(2))
    with pytest.raises(sf.CompositionError, match=r"Leave all_reduce\(\) out"):
        DDP(AsInLightning(nn.Linear(3, 2)))(rows(2))


@check
def fsdp_is_refused(rank, size):
    mesh = torch.distributed.init_device_mesh("cpu", (size,))
    inner = nn.Sequential(nn.Linear(3, 2))
    fully_shard(inner[0], mesh=mesh)
    first = FullyShardedDataParallel(nn.Linear(3, 2), device_id=torch.device("cpu"))
    for model in fully_shard(nn.Linear(3, 2), mesh=mesh), inner, first, first.module:
        with pytest.raises(sf.ModelError, match=r"FSDP.*shard\(\)"):
            sf.as_loss(sf.grad(mse))(model, rows(2))


def in_a_host(rank, size, host, shares, **options):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # unused, as the group is there already
    os.environ.update({name: str(value) for name, value in names.items()})
    model, _, loss_fn = padded.pretrained_kind("gpt2")
    batches = hosts.text_batches()

    def train(own, bridge):
        wrapped = host(batches[rank::size] if shares else batches, own, bridge, **options)
        assert isinstance(wrapped, DDP) or "strategy" in options  # Lightning takes it off again.
        assert len(set(gather(own.lm_head.weight.sum().item()))) == 1

    hosts.assert_same_training(train, model, loss_fn)


@check
def in_accelerate(rank, size):
    in_a_host(rank, size, hosts.by_accelerate, shares=True)


@check
def in_the_trainer(rank, size):
    in_a_host(rank, size, hosts.by_trainer, shares=False)
    in_a_host(rank, size, hosts.by_trainer, shares=False, average_tokens_across_devices=False)


@check
def in_lightning(rank, size):
    in_a_host(rank, size, hosts.by_lightning, shares=True, strategy="ddp", devices=size)
    in_a_host(rank, size, hosts.by_fabric, shares=True, strategy="ddp", devices=size)


if __name__ == "__main__":
    main()
