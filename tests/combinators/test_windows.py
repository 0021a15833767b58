"""What passes from call to call: pending gradients, and the carry."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, dot, mse, on, run, t, weight
from zoo import mlp, pairs


def trained(state):
    return state.params, state.opt_state, state.buffers, state.scaler, state.extras["ema"]


@on("eager", "blind", "aot_eager", seldom=["recorded"])
def test_accumulating_over_calls_equals_accumulate(backend):
    optimizer = optim.adamw(optim.linear(0.1, 0, 5), eps=1e-3)
    grads = sf.accumulate(sf.precision(sf.grad(mse), "fp32", sf.DynamicScale(8, 2)))
    whole = sf.ema(sf.skip_nonfinite(sf.optimize(grads, optimizer)), 0.5)
    single = sf.compile(sf.accumulate_calls(whole, 3), backend, donate=True)
    model, (x, y) = mlp(nn.BatchNorm1d(5)), pairs()
    windows = [[pairs(), (x[:2], y[:2]), pairs()], [pairs(), (x / 0, y), pairs()]]
    windows += [[pairs(), None, None], [pairs(), pairs(), pairs()]]

    expected, state = whole.init(model), single.init(model)
    for window in windows:
        expected, wanted = whole(expected, sf.Microbatches(window))
        state, (*waiting, last) = run(single, state, window)
        assert_near(trained(state), trained(expected))
        assert_near(last, wanted, check_dtype=False, equal_nan=True)
        assert not any(m["applied"] or m["skipped"] for m in waiting)
    assert [int(n) for n in state.counters] == [12, 3, 1]


def test_a_wrap_inside_sees_every_call_and_a_skip_empties_the_window():
    def double(inner, state, batch):
        return inner(state, 2 * batch)

    step = sf.skip_nonfinite(sf.wrap(sf.optimize(sf.grad(dot), optim.sgd(1.0)), double))
    step = sf.accumulate_calls(step, 2)
    state, _ = run(step, step.init(weight()), [t(torch.nan), t(1), t(4), t(0, 0, 0)])
    assert state.params["w"] == -2
    assert repr(step).startswith("skip_nonfinite(wrap(accumulate_calls(optimize(")


def test_an_overflow_early_in_the_window_lowers_the_scale_once():
    model = nn.Linear(1, 1, bias=False)
    grads = sf.precision(sf.grad(lambda m, x: m(x[:, None]).mean()), "fp16", sf.DynamicScale(1024))
    step = sf.skip_nonfinite(sf.optimize(sf.drop_nonfinite(grads), optim.sgd(1.0)))
    step = sf.accumulate_calls(step, 3)
    state, history = run(step, step.init(model), [t(100), t(1), t(3)])
    assert [m["loss_scale"] for m in history] == [1024] * 3 and state.scaler.scale == 512
    assert_near(state.params["weight"], model.weight - 2)


@on("eager", "blind", "aot_eager", "recorded")
def test_a_carry_is_truncated_backpropagation(backend):
    model, batches = nn.GRUCell(2, 3), list(torch.randn(5, 8, 2))

    def loss_fn(model, x, context):
        memory = model(x, context.carry)
        return sf.Loss(memory.square().sum(), len(x), carry=memory)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1), microbatches=2), backend, donate=True)
    state, _ = run(step, step.init(model, carry=torch.zeros(4, 3)), batches)

    optimizer, memory = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(4, 3)
    for batch in batches:
        optimizer.zero_grad()
        for x in batch.chunk(2):
            memory = model(x, memory.detach())
            (memory.square().sum() / 8).backward()
        optimizer.step()
    assert_holds(state, model)
    assert_near(state.carry, memory)


@pytest.mark.parametrize(("values", "carry"), [((1, torch.nan, 2), 12), ((1, 2, torch.inf), 10)])
def test_a_dropped_microbatch_resets_the_carry(values, carry):
    def loss_fn(model, x, context):
        return sf.Loss(dot(model, x).total, 1, carry=context.carry + x.sum())

    step = sf.optimize(sf.accumulate(sf.drop_nonfinite(sf.grad(loss_fn)), 3), optim.sgd(1.0))
    state, _ = step(step.init(weight(), carry=torch.tensor(10.0)), t(*values))
    assert (state.carry, state.params["w"]) == (carry, -1.5)
