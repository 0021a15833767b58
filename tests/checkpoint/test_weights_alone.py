"""Loading a checkpoint without its optimizer: into an evaluation state, or into a module."""

import copy

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_near, assert_same, library, mse, run

EVALUATION = sf.eval_step(sf.grad(mse))


def net(width=4):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
    model.register_buffer("table", torch.rand(2), persistent=False)
    model.register_buffer("graph", torch.rand(2, 2).to_sparse())
    model.register_buffer("phase", torch.rand(2, dtype=torch.complex64))
    return model


def trained(model, optimizer=None):
    step = sf.ema(sf.make_step(mse, optimizer or optim.adamw(0.1), precision="fp16"), 0.5)
    batches = [(torch.randn(5, 3) / 99, torch.zeros(5, 3)) for _ in range(9)]
    state, _ = run(step, step.init(model), batches)
    assert state.counters.updates > 0
    return state


def weights(model):
    return {name: x.to_dense() for name, x in model.state_dict().items()}


def into_state(path, model):
    return sf.to_module(sf.load(path, like=EVALUATION.init(model)))


def into_module(path, model):
    tensors = [*map(id, model.parameters())]
    assert sf.load(path, like=model) is model and [*map(id, model.parameters())] == tensors
    return model


BOTH = pytest.mark.parametrize("load", [into_state, into_module])


@BOTH
def test_the_weights_load_whichever_were_frozen(load, tmp_path):
    model, other = net(), net()
    model[0].requires_grad_(False)
    other[2].requires_grad_(False)
    sf.save(state := trained(model), tmp_path)
    table, loaded = other.table.clone(), load(tmp_path, other)
    assert_same(weights(loaded), weights(sf.to_module(state)))
    assert_same(loaded.table, table)


@BOTH
def test_they_are_rounded_for_a_model_in_half_precision(load, tmp_path):
    sf.save(state := trained(net()), tmp_path)
    loaded = load(tmp_path, net().bfloat16())
    assert_same(weights(loaded), weights(sf.to_module(state).bfloat16()))


@BOTH
def test_an_adapter_needs_its_own_base(load, tmp_path):
    (model := net())[0].requires_grad_(False)
    sf.save(state := trained(model), tmp_path, frozen=False)
    assert_same(weights(load(tmp_path, copy.deepcopy(model))), weights(sf.to_module(state)))
    (other := net())[0].requires_grad_(False)
    with pytest.raises(sf.CheckpointError, match="differs"):
        load(tmp_path, other)


@BOTH
def test_a_schedule_free_optimizer_gives_the_weights_to_evaluate(load, tmp_path):
    optimizer = optim.from_torch(library("schedulefree").AdamWScheduleFree, lr=0.1)
    step = sf.make_step(mse, optimizer, clip=1.0)
    state, _ = run(step, step.init(net()), torch.randn(4, 2, 5, 3))
    sf.save(state, tmp_path)
    assert_same(weights(load(tmp_path, net())), weights(sf.to_module(sf.averaged(state))))


@BOTH
@pytest.mark.parametrize("other", [lambda: net(5), lambda: net()[:2], lambda: net().append(net())])
def test_another_model_is_refused_and_left_as_it_was(load, other, tmp_path):
    sf.save(trained(net()), tmp_path)
    before = copy.deepcopy(weights(model := other()))
    with pytest.raises(sf.CheckpointError, match="does not fit"):
        load(tmp_path, model)
    assert_same(weights(model), before)


def test_a_damaged_file_leaves_the_module_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr("stepfn.checkpoint.writer.FILE_BYTES", 16)
    sf.save(trained(net()), tmp_path)
    file = next(x for x in tmp_path.iterdir() if b"params/2.bias" in x.read_bytes()[:200])
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    before = copy.deepcopy(weights(model := net()))
    with pytest.raises(sf.CheckpointError, match="altered"):
        sf.load(tmp_path, like=model)
    assert_same(weights(model), before)


def test_a_module_without_memory_is_refused(tmp_path):
    sf.save(EVALUATION.init(nn.Linear(1, 1)), tmp_path)
    with pytest.raises(sf.CheckpointError, match="real device"):
        sf.load(tmp_path, like=nn.Linear(1, 1, device="meta"))


def test_a_state_reads_the_slots_that_it_has(tmp_path):
    sf.save(state := trained(net()), tmp_path)
    loaded = sf.load(
        tmp_path,
        like=sf.ema(sf.optimize(sf.grad(mse), optim.sgd()), 0.5)
        .init(net())
        .replace(opt_state=None),
    )
    assert_same(sf.averaged(loaded).params, sf.averaged(state).params)
    assert loaded.counters.updates == state.counters.updates


@pytest.mark.parametrize(
    "later",
    [
        sf.ema(sf.make_step(mse, optim.adam(0.1)), 0.5),
        sf.make_step(mse, optim.adam(0.1), precision="fp16"),
        sf.make_step(mse, optim.adam(0.1, amsgrad=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:transfer")
def test_a_state_that_lacks_something_is_pointed_to_transfer(later, tmp_path):
    step, model, batch = sf.make_step(mse, optim.adam(0.1)), nn.Linear(3, 3), torch.ones(2, 4, 3)
    state, _ = step(step.init(model), batch)
    with pytest.raises(sf.StateError, match=r"transfer\(state, like=step.init\(model\)\)"):
        later(state, batch)
    sf.save(state, tmp_path)
    with pytest.raises(sf.CheckpointError, match=r"transfer\(\)"):
        sf.load(tmp_path, like=later.init(model))
    converted = sf.transfer(state, like=later.init(model))
    assert_near(converted.params, state.params)
    assert later(converted, batch)[0].counters.steps == 2
