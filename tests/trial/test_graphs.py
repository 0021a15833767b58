"""Compiled graphs are tried against the uncompiled step. The faults here are planted."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from stepfn import optim
from support import (
    assert_holds,
    assert_near,
    assert_same,
    miscompiling,
    mse,
    on,
    plain_loop,
    run,
    t,
)
from zoo import mlp, pairs

COMPILED = on("recorded", "aot_eager", "staged")


def if_compiled(wrong, right):
    return wrong if torch.compiler.is_compiling() else right


def cut(model, batch):
    """The first layer gets a gradient of zero, as under inductor's fault with a UNet."""
    hidden = model[:-1](batch[0])
    return F.mse_loss(model[-1](if_compiled(hidden.detach() + 0 * hidden, hidden)), batch[1])


def slightly(model, batch):
    return mse(model, batch) + if_compiled(1.01, 1.0) * model[0].weight.square().sum()


def sgd(params):
    return torch.optim.SGD(params, 0.1)


def mismatch(names):
    return pytest.warns(sf.StepfnWarning, match=f"compiled and uncompiled.*{names}")


@COMPILED
@pytest.mark.parametrize("loss_fn", [cut, slightly])
def test_auto_gives_the_uncompiled_result_and_names_the_tensors(backend, loss_fn):
    model, batches = mlp(), [pairs() for _ in range(3)]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True)
    with mismatch(r"params\['0\.") as caught:
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, loss_fn, batches, sgd)[0])
    ours = [x for x in caught if x.category is sf.StepfnWarning]  # torch warns as it is imported
    assert len(ours) == 1 and "uncompiled" in sf.compile_report(step).fallbacks[0]


@COMPILED
def test_a_named_backend_raises_each_time_and_consumes_nothing(backend):
    step = sf.compile(sf.make_step(cut, optim.sgd(0.1)), backend, donate=True)
    before = (state := step.init(mlp())).clone()
    for _ in range(2):
        with pytest.raises(sf.BackendError, match=r"params\['0\.weight'\]"):
            step(state, pairs())
    assert_same(state, before)


@on("recorded", "aot_eager")
def test_verify_false_leaves_the_trial_out(backend):
    step = sf.compile(sf.make_step(cut, optim.sgd(0.1)), backend, verify=False)
    state = step.init(mlp())
    assert_same(step(state, pairs())[0].params["0.weight"], state.params["0.weight"])


@on("recorded", "aot_eager")
@pytest.mark.parametrize("start", [1, 10])
def test_a_fault_that_the_first_step_hides_is_found_later(backend, start):
    def loss_fn(model, batch, context):
        return mse(model, batch) * (1 + if_compiled(context.updates >= start, 0))

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(optim.linear(0.0, 0.1, 4))))
    state, _ = step(step.init(mlp()), pairs())
    with mismatch("weight"):
        run(step, state, [pairs()] * 20)


@on("recorded", "aot_eager")
def test_a_start_from_zero_is_tried_again_in_the_next_step(backend):
    model, batches = mlp(), [pairs() for _ in range(3)]
    nn.init.zeros_(model[-1].weight)  # as LoRA does, so that the first layer has no gradient yet
    step = sf.compile(sf.make_step(cut, optim.sgd(0.1)))
    with mismatch(r"params\['0\."):
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, cut, batches, sgd)[0])


@on("recorded", "aot_eager")
def test_the_graph_for_another_shape_is_tried_too(backend):
    def loss_fn(model, batch):
        return (cut if len(batch[0]) == 3 else mse)(model, batch)

    model, batches = mlp(), [pairs(6), pairs(6), pairs(3)]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True)
    with mismatch(""):
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, loss_fn, batches, sgd)[0])


@on("aot_eager")
def test_buffers_and_evaluation_are_tried(backend):
    def loss_fn(model, batch):
        model.sums.add_(batch[0].sum(0), alpha=if_compiled(1.0, 0.1))
        return mse(model, batch) + if_compiled(0 if model.training else 1, 0)

    (model := mlp()).register_buffer("sums", torch.zeros(4))
    step, batch = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1))), pairs()
    with mismatch(r"buffers\['sums'\]"):
        state, _ = step(step.init(model), batch)
    assert_near(state.buffers["sums"], batch[0].sum(0) / 10)
    with mismatch("loss"):
        found = sf.evaluate(sf.compile(sf.eval_step(step.grads)), step.init(model), [batch])
    assert found["loss"] == pytest.approx(mse(model, batch).item())


@on("aot_eager")
@pytest.mark.parametrize("breaks", [False, True])
def test_a_loss_with_side_effects_is_tried_without_repeating_them(backend, breaks):
    def loss_fn(model, batch):
        hidden = model[:-1](batch[0])
        log.append(hidden.detach())
        if breaks:
            torch._dynamo.graph_break()
        return F.mse_loss(model[-1](hidden), batch[1])

    log, model, batches = [], mlp(), [pairs(), pairs()]
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True)
    with miscompiling(), mismatch("gradient.*0.*weight"):
        state, _ = run(step, step.init(model), batches)
    assert len(log) == 2
    assert_holds(state, plain_loop(model, mse, batches, sgd)[0])


class Descend:
    def init(self, params):
        return {}

    def update(self, grads, state, params, count):
        return {name: if_compiled(-0.2, -0.1) * x for name, x in grads.items()}, state


@on("aot_eager")
def test_the_update_is_tried(backend):
    model, batches = mlp(), [pairs(), pairs()]
    step = sf.compile(sf.make_step(mse, Descend()), donate=True)
    with mismatch(r"state\.params"):
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, mse, batches, sgd)[0])


@on("aot_eager")
def test_a_mapped_step_is_tried(backend):
    plain, model, batch = sf.make_step(cut, optim.sgd(0.1)), mlp(), pairs()
    with mismatch(r"0\.weight"):
        both, _ = sf.compile(sf.vmap(plain))(sf.stack([plain.init(model)] * 2), batch)
    assert_holds(sf.unstack(both)[0], plain_loop(model, cut, [batch], sgd)[0])


@pytest.mark.compile
def test_dropout_does_not_hide_a_lost_gradient_from_inductor():
    step = sf.compile(sf.make_step(cut, optim.adam()), "inductor")
    with pytest.raises(sf.BackendError, match=r"\['0\.weight'\]"):
        step(step.init(mlp(nn.Dropout(0.2))), pairs(32))


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.a = mlp().requires_grad_(False), nn.Linear(4, 2, bias=False)
        self.b = nn.Parameter(torch.zeros(2, self.base[-1].out_features))

    def forward(self, x):
        return self.base(x) + self.a(x) @ self.b


def other_draws(model, batch):
    """Compiled, it has other random numbers, as under inductor."""
    noise = torch.randn(2, *batch[0].shape)[if_compiled(1, 0)]
    return mse(model, (batch[0] + noise, batch[1])) * torch.rand(2)[if_compiled(1, 0)]


def other_rounding(model, batch):
    return mse(model, (if_compiled(batch[0] * 3 / 3, batch[0]), batch[1]))


SOUND = {
    "noise": (mlp, other_draws, {}),
    "a bias before a norm": (
        lambda: mlp(nn.Linear(5, 5), nn.BatchNorm1d(5)),
        other_rounding,
        {"microbatches": 2},
    ),
    "lora in bf16": (Lora, other_rounding, {"precision": "bf16"}),
    "fp16": (lambda: mlp(nn.Dropout()), mse, {"precision": "fp16"}),
}


@on("recorded", "aot_eager")
@pytest.mark.in_turn(2)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_step_passes_and_the_trial_changes_nothing(backend, name):
    build, loss_fn, options = SOUND[name]
    plain = sf.make_step(loss_fn, optim.adamw(optim.linear(0.0, 0.01, 5)), **options)
    model, batches = build(), [pairs(8) for _ in range(24)]
    tried, untried = (sf.compile(plain, backend, True, verify=x) for x in (True, False))
    before = torch.get_rng_state()
    found = run(tried, tried.init(model, seed=0), batches)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(found, run(untried, untried.init(model, seed=0), batches))


@on("aot_eager")
@pytest.mark.parametrize("optimizer", [optim.adamw(0.1), optim.muon(0.1)])
def test_a_large_state_is_tried_in_part_and_put_back(backend, optimizer, monkeypatch):
    monkeypatch.setattr("stepfn.execution.staged.LARGE_BYTES", 2000)
    model = nn.Sequential(*[nn.Linear(*sizes, bias=False) for sizes in [(4, 8), (8, 90), (90, 1)]])
    plain, batches = (
        sf.make_step(lambda m, x: m(x).square().mean(), optimizer),
        torch.randn(3, 5, 4),
    )
    tried, untried = (sf.compile(plain, backend, True, verify=x) for x in (True, False))
    assert_same(*[run(step, step.init(model, seed=0), batches) for step in (tried, untried)])


@on("aot_eager")
def test_a_compiled_run_that_is_tried_puts_back_what_the_loss_closes_over(backend):
    queue = torch.zeros(())

    def loss_fn(w, x):
        queue.add_(1)
        return (w * x).mean() * queue.clone()

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), backend)
    state, _ = run(step, step.init(torch.zeros(())), [t(1)] * 3)
    assert (queue, state.params) == (3, -6)


@pytest.mark.compile
def test_what_inductor_gets_wrong_comes_out_right():
    """Inductor 2.13 drops this `alpha`. Where that is mended, there is nothing to warn of."""

    def loss_fn(model, batch):
        model.sums.mul_(0.9).add_(batch[0].T @ batch[1], alpha=0.1)
        return mse(model, batch)

    model, batch = mlp(), pairs(64)
    model.register_buffer("sums", torch.ones(4, batch[1].shape[1]))
    step, wanted = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1))), copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*compiled and uncompiled")
        state, _ = step(step.init(model), batch)
    loss_fn(wanted, batch)
    assert_near(state.buffers["sums"], wanted.sums)
