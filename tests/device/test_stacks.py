"""Every combinator and optimizer on the device: the CPU's numbers, and no wait once it is warm."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import stepfn as sf
import strategies
from every_stack import CASES, UNCOMPILED, masked, stack
from simulated import DEVICE, LEDGER, to_device, to_host
from simulated_graphs import REPLAYS
from stepfn import optim
from stepfn.trial import compare
from strategies import GRAD_LAYERS, STEP_LAYERS
from support import assert_near, assert_same, mse, plain_loop, run
from towers import contrast, couples, embed, towers
from zoo import mlp, pairs


def test_no_layer_is_left_out():
    printed = "".join(repr(make()[0]) for make in CASES.values())
    assert [name for name in {*GRAD_LAYERS, *STEP_LAYERS} if f"{name}(" not in printed] == [
        "add_noise"  # which has a test of its own
    ]


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_cpus_numbers_and_never_waits(name):
    plain, model, make_batch = CASES[name]()
    warm = 6 if name == "game" else 3  # calls for each phase of every()
    batches = [make_batch() for _ in range(warm + 3)]
    expected, _ = run(plain, plain.init(model, seed=0), batches)
    model, batches = model.to(DEVICE), to_device(batches)
    for compiled in [False] if name in UNCOMPILED else [False, True]:
        step = sf.compile(plain, donate=True) if compiled else plain
        state, _ = run(step, step.init(model, seed=0), batches[:warm])
        # Each call of the game is several steps, so its bare loss would be due for a later trial.
        with LEDGER.no_waits(), compare.suspended() if name == "game" else nullcontext():
            state, _ = run(step, state, batches[warm:])
        assert_near(to_host(state), expected, rtol=1e-3, atol=2e-3 if name == "muon" else 1e-5)
    assert name in UNCOMPILED or sum(REPLAYS) >= 4


@pytest.mark.parametrize("policy", ["bf16", "fp16"])
def test_random_numbers_and_a_skip_are_the_same_with_and_without_capture(policy, monkeypatch):
    plain = stack(["add_noise"], policy=policy)
    plain = sf.skip_nonfinite(sf.optimize(sf.add_noise(plain.grads, 0.1), optim.sgd(0.1)))
    model = strategies.Net(3, ["batch_norm", "dropout"], frozen=True, tied=True).to(DEVICE)
    batches = [masked() for _ in range(6)]
    batches[4] = strategies.poisoned(batches[4], torch.nan)
    step = sf.compile(plain, donate=True)
    captured = to_host(run(step, step.init(model, seed=0), to_device(batches)))
    step.chosen[DEVICE].backend._stop("this test compares the two")
    assert_same(to_host(run(step, step.init(model, seed=0), to_device(batches))), captured)
    assert REPLAYS == [4] and captured[1][4]["skipped"]


def test_an_ensemble():
    step, models = sf.make_step(mse, optim.adam(0.1, eps=1e-3)), [mlp(), mlp()]
    batches = [pairs() for _ in range(5)]
    expected = [run(step, step.init(model), batches)[0].params for model in models]
    batches = to_device(batches)
    for mapped in (sf.vmap(step), sf.compile(sf.vmap(step), donate=True)):
        states = sf.stack([step.init(model.to(DEVICE)) for model in models])
        states, _ = run(mapped, states, batches[:3])
        with LEDGER.no_waits():
            states, _ = run(mapped, states, batches[3:])
        assert_near([to_host(state.params) for state in sf.unstack(states)], expected)
    assert REPLAYS == [3]


IN_PYTHON = {
    "cached_grad": lambda: (
        sf.optimize(sf.cached_grad(embed, contrast, 2), optim.sgd(0.1)),
        towers(),
        couples,
    ),
    "lbfgs": lambda: (
        sf.make_step(mse, optim.lbfgs(max_iter=3)),
        mlp().double(),
        lambda: [x.double() for x in pairs()],
    ),
    "from_torch": lambda: (sf.make_step(mse, optim.from_torch(torch.optim.NAdam)), mlp(), pairs),
}


@pytest.mark.parametrize("name", IN_PYTHON)
def test_what_runs_in_python_gives_the_cpus_numbers(name):
    step, model, make_batch = IN_PYTHON[name]()
    batches = [make_batch() for _ in range(3)]
    expected, _ = run(step, step.init(model), batches)
    state, _ = run(step, step.init(model.to(DEVICE)), to_device(batches))
    assert_near(to_host(state.params), expected.params, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_gradients_that_are_packed_as_they_are_made_give_torchs_adamw(microbatches, monkeypatch):
    monkeypatch.setattr("stepfn.execution.passes._held_bytes", lambda _: 1)  # as if few activations
    model, batches = mlp(nn.Linear(5, 5)), [pairs() for _ in range(2)]
    expected, _ = plain_loop(
        model, mse, batches, lambda p: torch.optim.AdamW(p, eps=1e-4), clip=1.0
    )
    step = sf.make_step(mse, optim.adamw(eps=1e-4), microbatches=microbatches, clip=1.0)
    step = sf.compile(step, "eager", donate=True)
    state, _ = run(step, step.init(model.to(DEVICE)), to_device(batches))
    assert_near(to_host(state.params), dict(expected.named_parameters()))
