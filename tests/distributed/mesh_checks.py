"""A model cut by `parallelize_module`, on a mesh of 2 data ranks by 2 model ranks."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import stepfn as sf
from optim_support import Several
from ranks import assert_agree, check, main, shared_folder
from shard_checks import gathered
from stepfn import loop, optim
from support import assert_near, assert_same, if_exhaustive, mse, plain_loop, run, running_on
from zoo import Net, pairs

MODES = ["all_reduce", "optimizer", "params"]


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))


def plain(*last):
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2), *last)


def cut(model):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh()["model"], plan)


def stepper(mode, loss_fn=mse, optimizer=None):
    grads = sf.accumulate(sf.grad(loss_fn), 2)
    if mode != "alone":
        grads = (
            sf.all_reduce(grads, mesh()["data"])
            if mode == "all_reduce"
            else sf.shard(grads, mode, mesh())
        )
    optimizer = optim.chain(
        optim.clip_by_global_norm(0.5), optimizer or optim.adamw(0.01, eps=1e-3)
    )
    return sf.report_norms(sf.skip_nonfinite(sf.optimize(grads, optimizer)))


def own(batch):
    """Four examples and two."""
    return tuple(x.tensor_split([4])[mesh().get_local_rank("data")] for x in batch)


@check
def each_mode_is_the_plain_loop(rank, size):
    for mode, name in [
        *((mode, "eager") for mode in MODES),
        *if_exhaustive(("all_reduce", "aot_eager")),
    ]:
        model, batches = plain(), [pairs() for _ in range(3)]
        with running_on(name) as backend:
            step = sf.compile(stepper(mode), backend, donate=True)
            state, history = run(step, step.init(cut(model)), map(own, batches))
        expected, _ = plain_loop(
            model, mse, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), clip=0.5
        )
        assert_near(gathered(state.params), dict(expected.named_parameters()))
        assert_near(history, run(stepper("alone"), stepper("alone").init(model), batches)[1])
        assert_near(sf.to_module(state)(batches[0][0]), expected(batches[0][0]))
        assert_agree(history), loop.check_replicas(state)


@check
def muon_and_adafactor_are_the_plain_loop(rank, size):
    def both(params):
        matrices, vectors = ([p for p in params if p.ndim == ndim] for ndim in (2, 1))
        return Several(torch.optim.Muon(matrices, 0.1), torch.optim.Adafactor(vectors, 0.1))

    cases = [
        (optim.groups({"[13].weight": optim.muon(0.1)}, optim.adafactor(0.1)), both),
        (optim.adafactor(0.1), lambda params: torch.optim.Adafactor(params, 0.1)),
    ]
    for ours, theirs in cases:
        model, batches = plain().double(), [[x.double() for x in pairs()] for _ in range(3)]
        expected, _ = plain_loop(model, mse, batches, theirs, clip=0.5)
        for mode in MODES:
            step = stepper(mode, optimizer=ours)
            state, _ = run(step, step.init(cut(model)), map(own, batches))
            assert_near(gathered(state.params), dict(expected.named_parameters()))
            loop.check_replicas(state)
            sf.save(state, path := shared_folder("factored"))
            alone = sf.load(path, stepper("alone", optimizer=ours).init(model))
            assert_same(alone, gathered(state))


@check
def an_infinity_in_one_ranks_part_is_a_skip_on_all(rank, size):
    def loss_fn(model, batch):
        hidden = model[:2](batch[0])
        model[1].bias.register_hook(lambda grad: grad * (torch.inf if rank == 3 else 1))
        return (model[2:](hidden) - batch[1]).square().mean()

    for mode in MODES:
        step, model = stepper(mode, loss_fn), plain()
        state, metrics = step(step.init(cut(model)), own(pairs()))
        assert metrics["skipped"]
        assert_same(gathered(state.params), dict(model.named_parameters()))


@check
def what_is_not_cut_starts_equal_and_draws_alike(rank, size):
    model = cut(plain(nn.Dropout()))
    nn.init.constant_(model[0].bias, rank)
    step = stepper("all_reduce")
    state = step.init(model, seed=rank)
    assert state.params["0.bias"].tolist() == [0] * 4
    loop.check_replicas(step(state, own(pairs()))[0])


@check
def the_wrong_axis_or_batch_is_refused(rank, size):
    with pytest.raises(sf.RankError, match="Name the data axis"):
        sf.make_step(mse, optim.sgd()).init(cut(plain()))
    with pytest.raises(sf.ArgumentError, match="the whole mesh"):
        sf.shard(sf.grad(mse), "params", mesh()["data"]).init(cut(plain()))
    step, model = stepper("all_reduce"), plain()
    model[2] = nn.PReLU()
    with pytest.raises(sf.RankError, match="a sharded activation"):
        step(step.init(cut(model)), pairs())
    with pytest.raises(sf.RankError, match="need the same batch"):
        step(step.init(cut(plain())), (torch.ones(2, 4), torch.full((2, 2), float(rank))))


@check
def fit_resumes_on_the_mesh_and_its_checkpoint_opens_in_one_process(rank, size):
    model, dataset, step = plain(), TensorDataset(*pairs(10)), stepper("params")

    def train(updates, **options):
        sampler = loop.Sampler(dataset, 4, rank=mesh().get_local_rank("data"), ranks=2)
        data = DataLoader(dataset, batch_sampler=sampler)
        return sf.fit(
            step,
            step.init(cut(model), seed=0),
            data,
            max_updates=updates,
            progress=False,
            **options,
        )

    train(2, checkpoint_dir=shared_folder("run"))
    state, history = train(5, checkpoint_dir=shared_folder("run"))
    assert_same(gathered(state), gathered(train(5)[0]))
    assert history[0]["examples_per_second_overall"] * history[0]["seconds"] == pytest.approx(10)
    alone = sf.load(shared_folder("run") / "step-00000005", stepper("alone").init(model, seed=0))
    assert_same(alone, gathered(state))


@check
def each_part_of_a_sharded_activation_has_its_own_dropout(rank, size):
    def dropping(middle, **output):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 128), middle, nn.Linear(128, 1))
        plan = {"1": ColwiseParallel(**output), "3": RowwiseParallel()}
        return parallelize_module(model, mesh()["model"], plan)

    for output in ({}, {"use_local_output": False}):
        grads = sf.all_reduce(sf.grad(lambda m, x: m(x).mean()), mesh()["data"])
        state = grads.init(dropping(nn.Dropout(0.5), **output))
        batch = torch.ones(1, 32) if mesh().get_local_rank("data") == 0 else None
        dropped = grads(state, batch).mean()["3.weight"].full_tensor()[0] == 0
        assert 16 <= (dropped[:64] == dropped[64:]).sum() <= 48 and 40 <= dropped.sum() <= 88
        assert "forward" not in vars(sf.to_module(state)[2])
    grads = sf.grad(lambda m, x: m(x).mean())
    with pytest.raises(sf.ModelError, match=r"mesh_checks.py:\d+ for a sharded activation"):
        grads(grads.init(dropping(Net(lambda _, x: F.dropout(x)))), torch.ones(1, 32))


if __name__ == "__main__":
    warnings.simplefilter("error", sf.StepfnWarning)
    main()
