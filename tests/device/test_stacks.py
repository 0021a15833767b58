"""Every combinator and optimizer on the device: the CPU's numbers, and no wait once it is warm."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import padded
import players
import stepfn as sf
import strategies
from simulated import DEVICE, LEDGER, to_device, to_host
from simulated_graphs import REPLAYS
from stepfn import optim
from stepfn.trial import compare
from strategies import GRAD_LAYERS, OPTIMIZERS, STEP_LAYERS, Stack
from support import assert_near, assert_same, if_exhaustive, mse, plain_loop, run
from towers import contrast, couples, embed, towers
from zoo import mlp, pairs


def stack(grad_layers=(), step_layers=(), optimizer="sgd", policy="fp32"):
    grads = [name for name in GRAD_LAYERS if name in {*grad_layers, "precision", "accumulate"}]
    steps = ["skip_nonfinite", *step_layers]
    return Stack(grads, steps, optimizer, "warmup", 0.5, policy, None, 2, True, False).build()


def masked():
    x, y = torch.randn(2, 4, 4, 3)
    return {"x": x, "y": y, "mask": torch.rand(4, 4) < 0.8}


def layered(*layers, **options):
    model = strategies.Net(3, ["layer_norm"], frozen=True, tied=True)
    return stack(*layers, **options), model, masked


def game():
    critic, generator = players.parts()
    step = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
    return step, players.players(), players.samples


def teacher():
    model = nn.ModuleDict({"student": mlp(nn.BatchNorm1d(5))})
    model["teacher"] = copy.deepcopy(model["student"]).requires_grad_(False)
    step = sf.make_step(lambda m, b: mse(m["student"], b), optim.sgd(torch.tensor(0.1)))
    return sf.track(step, "student", "teacher", 0.5, every=2), model, pairs


def scanned():
    step = sf.scan(sf.make_step(mse, optim.sgd(0.1)))
    return step, mlp(), lambda: (torch.randn(2, 6, 4), torch.randn(2, 6, 2))


def marked_unused():
    def unused(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(used={name: "bias" not in name for name in grads.sums})

    return sf.optimize(sf.wrap(sf.grad(mse), unused), optim.sgd(0.1)), mlp(), pairs


def fused():
    step = sf.make_step(padded.loss_fn, optim.master_weights(optim.sgd(rates(), 0.9)), head="head")
    return step, padded.Model(), lambda: padded.tokens(5, 2, 4)


def per_token():
    step = sf.make_step(padded.policy_loss, optim.sgd(0.1), head="head")
    return step, padded.Model(), lambda: padded.tokens(5, 2, 4)


def rates():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], 0.1), 2, 0.5)
    return optim.from_scheduler(scheduler, 5)


CASES = {
    "fused_head": fused,
    "per_token": per_token,
    "dropping": lambda: layered(["wrap", "drop_nonfinite", "split_on_oom", "all_reduce"]),
    "per_example": lambda: layered(["clip_per_example", "with_totals"]),
    "windows": lambda: layered([], ["accumulate_calls", "wrap", "derive", "skip_if", "ema"]),
    "weights": lambda: layered([], ["project", "prune", "report_norms", "skip_spikes"]),
    **{name: lambda name=name: layered(optimizer=name) for name in OPTIMIZERS},
    "game": game,
    "teacher": teacher,
    "scan": scanned,
    "marked_unused": marked_unused,
}
# One of each kind of update is compiled. The arithmetic of the others is the same uncompiled.
UNCOMPILED = {*OPTIMIZERS, "marked_unused"} - {
    "adamw",
    "muon",
    *if_exhaustive("adafactor", "groups"),
}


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
    run(
        plain, plain.init(model, seed=0), batches
    )  # The layouts make their constants, and keep them.
    for compiled in [False] if name in UNCOMPILED else [False, True]:
        gc.collect()
        step, before = sf.compile(plain, donate=True) if compiled else plain, LEDGER.bytes
        state, _ = run(step, step.init(model, seed=0), batches[:warm])
        # Each call of the game is several steps, so its bare loss would be due for a later trial.
        with LEDGER.no_waits(), compare.suspended() if name == "game" else nullcontext():
            state, _ = run(step, state, batches[warm:])
        assert_near(to_host(state), expected, rtol=1e-3, atol=2e-3 if name == "muon" else 1e-5)
        del state, step, _
        gc.collect()
        assert LEDGER.bytes - before < 2048  # a few more, for a captured step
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
def test_uncompiled_adamw_takes_little_more_memory_than_the_plain_loop(microbatches, monkeypatch):
    monkeypatch.setattr("stepfn.optim._in_place._LEAST_BYTES", 2**16)  # as for a larger model
    monkeypatch.setattr("stepfn.execution.passes._LARGE_BYTES", 2**20)
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)]).to(DEVICE)
    batch, size = to_device((torch.randn(8, 512), torch.randn(8, 512))), 8 * 2**20
    step = sf.make_step(mse, optim.adamw(eps=1e-4), microbatches=microbatches, clip=1.0)
    step = sf.compile(step, "eager", donate=True)
    state = [step(step.init(model), batch)[0]]
    extra = LEDGER.peak_during(lambda: state.append(step(state.pop(), batch)[0]))
    # A fused AdamW holds the parameters, two moments and the gradient.
    assert 3 * size + extra < 1.1 * 4 * size
    expected, _ = plain_loop(
        model.cpu(), mse, [to_host(batch)] * 2, lambda p: torch.optim.AdamW(p, eps=1e-4), clip=1.0
    )
    assert_near(to_host(state[0].params), dict(expected.named_parameters()))
