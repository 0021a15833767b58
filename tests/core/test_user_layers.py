"""Combinators that users write from public names. The four examples are those in the docs."""

import copy
import dataclasses
import re
import sys
from types import ModuleType, SimpleNamespace

import attrs
import pytest
import torch
from torch import nn

import stepfn as sf
from processes import ROOT
from stepfn import optim, testing
from support import assert_holds, assert_near, assert_same, dot, mse, on, plain_loop, run, t, weight
from zoo import mlp, pairs

SGD = optim.sgd(1.0)
STEP = sf.optimize(sf.grad(dot), SGD)


@pytest.fixture(scope="module")
def docs():
    # Dynamo looks a function's globals up by the name of its module.
    module = sys.modules["extending_page"] = ModuleType("extending_page")
    page, names = (ROOT / "docs/extending.md").read_text("utf-8"), vars(module)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    return SimpleNamespace(**names)


def counted(model, batch):
    errors = (model(batch[0]) - batch[1]).square().mean(1)
    metrics = {"worst": sf.Max(errors.max()), "each": sf.Concat(errors), "first": errors[0]}
    return sf.Loss(errors.sum(), len(errors), metrics)


def with_nan(batch):
    return batch[0] * torch.nan, batch[1]


@pytest.mark.parametrize("parts", [1, 3, 50])
@on("eager", "blind")
def test_accumulate_is_the_built_in_one(docs, parts, backend):
    model, batches = mlp(nn.Tanh()), [pairs(), None, sf.Microbatches([pairs(), None, pairs()])]
    steps = [
        sf.compile(sf.optimize(layer(sf.grad(counted), parts), optim.adam(0.1)), backend, True)
        for layer in (docs.Accumulate, sf.accumulate)
    ]
    assert_near(*(run(step, step.init(model, seed=0), batches) for step in steps))


def test_accumulate_hands_on_buffers_and_the_carry(docs):
    def loss_fn(model, batch, context):
        return sf.Loss.from_mean(mse(model, batch) * context.carry, 1, carry=context.carry + 1)

    model, (x, y) = mlp(nn.BatchNorm1d(5)), pairs()
    grads = docs.Accumulate(sf.grad(loss_fn), 2)
    found = grads(grads.init(model, carry=torch.ones(())), (x, y))
    halves = zip(x.tensor_split(2), y.tensor_split(2), strict=True)
    sum(factor * mse(model, half) for factor, half in enumerate(halves, 1)).backward()
    assert_near(found.sums, {name: p.grad for name, p in model.named_parameters()})
    assert_near(found.buffers, dict(model.named_buffers()))
    assert found.carry == 3


def test_ema_is_torchs(docs, backend):
    model, batches = mlp(), [pairs(), with_nan(pairs()), pairs(), pairs()]
    step = sf.compile(docs.Ema(sf.make_step(mse, optim.sgd(0.1)), 0.9), backend, donate=True)
    state, _ = run(step, step.init(model), batches)
    utils = torch.optim.swa_utils
    average = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    for batch in batches[:1] + batches[2:]:
        model, _ = plain_loop(model, mse, [batch], lambda p: torch.optim.SGD(p, 0.1))
        average.update_parameters(model)
    assert_holds(state, model)
    assert_near(state.extras["average"], dict(average.module.named_parameters()))


@on("eager", "blind", "aot_eager", "recorded")
def test_the_spike_filter_is_a_plain_loop_that_continues(docs, backend):
    model, batches = mlp(), [pairs() for _ in range(7)]
    for index in (1, 5):
        batches[index] = batches[index][0], batches[index][1] * 30
    step = docs.SkipJumps(sf.optimize(sf.grad(mse), optim.adam(0.01)), 20.0)
    step = sf.compile(step, backend, donate=True)
    state, first = run(step, step.init(model), batches[:1])
    state, second = run(step, state, batches[1:3])
    with testing.assert_no_compilation():
        state, rest = run(step, state, batches[3:])
    kept = [batch for index, batch in enumerate(batches) if index not in (1, 5)]
    assert_holds(state, plain_loop(model, mse, kept, lambda p: torch.optim.Adam(p, 0.01))[0])
    assert [i for i, metrics in enumerate(first + second + rest) if metrics["skipped"]] == [1, 5]


@on("eager", "blind", "aot_eager", "recorded")
def test_the_gradient_filter_is_grokfast(docs, backend):
    model, batches = mlp(), [pairs() for _ in range(5)]
    grads = docs.BoostSlow(sf.accumulate(sf.grad(mse), 2), 0.8, 2.0)
    step = sf.compile(sf.skip_nonfinite(sf.optimize(grads, optim.sgd(0.05))), backend, donate=True)
    state, _ = run(step, step.init(model), [*batches[:3], with_nan(pairs()), *batches[3:]])
    slow = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for batch in batches:
        model.zero_grad()
        mse(model, batch).backward()
        for name, param in model.named_parameters():
            slow[name] = 0.8 * slow[name] + 0.2 * param.grad
            param.data -= 0.05 * (param.grad + 2.0 * slow[name])
    assert_holds(state, model)
    assert_near(state.extras["slow"], slow)


STACKS = {
    "accumulate": lambda d, grads, finish: finish(d.Accumulate(grads, 3)),
    "both": lambda d, grads, finish: finish(d.BoostSlow(d.Accumulate(grads, 3), 0.9, 2.0)),
    "ema": lambda d, grads, finish: d.Ema(finish(grads), 0.9),
    "spikes": lambda d, grads, finish: d.SkipJumps(finish(grads), 2.0),
    "filter": lambda d, grads, finish: finish(d.BoostSlow(sf.accumulate(grads, 2), 0.9, 2.0)),
}


def finish(grads):
    return sf.skip_nonfinite(sf.optimize(grads, optim.adamw(0.01)))


@pytest.mark.parametrize(
    ("backend", "name"),
    [*(("eager", name) for name in STACKS), ("aot_eager", "both")],
    indirect=["backend"],
)
@pytest.mark.slow
def test_each_obeys_every_law(docs, name, backend):
    step, model = STACKS[name](docs, sf.grad(mse), finish), mlp(nn.Dropout(0.5))
    left_out = testing.check_step(step, model, [pairs()], backend=backend)
    assert set(left_out) == ({"backends_agree"} if backend == "eager" else set())


@pytest.mark.parametrize("name", STACKS)
def test_each_can_be_mapped_evaluated_and_explained(docs, name):
    step, batch = STACKS[name](docs, sf.grad(mse), finish), pairs()
    models = [mlp(), mlp()]
    states = [step.init(model) for model in models]
    mapped, _ = sf.vmap(step)(sf.stack(states), batch)
    for found, state in zip(sf.unstack(mapped), states, strict=True):
        assert_near(found, step(state, batch)[0])
    scores = sf.evaluate(sf.eval_step(step.grads), states[0], [batch])
    assert scores["loss"] == pytest.approx(mse(models[0], batch).item())
    assert sf.explain(step, states[0], with_nan(batch)).cause == "input"


def test_fit_gives_windows_to_a_users_accumulate(docs):
    step = sf.optimize(docs.Accumulate(sf.grad(dot), 1), SGD)
    state, _ = sf.fit(step, step.init(weight()), [t(4), t(0, 0, 0)], window=2, max_epochs=1)
    assert state.params["w"] == -1


# Subclassing


@attrs.frozen
class Scaled(sf.GradFn):
    inner: sf.GradFn
    name: str = "scaled"
    rules: float = 1.0  # Attribute names are the user's to choose.

    def __call__(self, state, batch):
        return self.inner(state, batch * self.rules)


def test_a_subclass_prints_and_composes():
    step = sf.make_step(dot, SGD)
    assert repr(Scaled(sf.grad(dot))) == "Scaled(grad(dot))"
    assert repr(Scaled(sf.grad(dot), rules=3.0)) == "Scaled(grad(dot), rules=3.0)"
    step = sf.accumulate_calls(sf.optimize(sf.accumulate(Scaled(sf.grad(dot), "", 3.0), 2), SGD), 2)
    assert run(step, step.init(weight()), [t(1, 2), t(3)])[0].params["w"] == -6


def test_a_subclass_of_a_subclass_can_call_super():
    @attrs.frozen
    class Twice(Scaled):
        def __call__(self, state, batch):
            return super().__call__(state, 2 * batch)

    grads = Twice(sf.grad(dot), rules=3.0)
    assert grads(grads.init(weight()), t(1)).mean()["w"] == 6


def test_a_dataclass_or_a_plain_class_will_do():
    @dataclasses.dataclass(frozen=True)
    class Doubled(sf.Step):
        inner: sf.Step

        def __call__(self, state, batch):
            return self.inner(state, 2 * batch)

    class Shifted(sf.Step):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, state, batch):
            return self.inner(state, batch + 1)

    step = sf.accumulate_calls(Shifted(Doubled(STEP)), 2)
    assert run(step, step.init(weight()), [t(0), t(2)])[0].params["w"] == -4


@attrs.frozen
class Returning(sf.Step):
    inner: sf.Step
    result: object = None

    def __call__(self, state, batch):
        return self.result


def test_the_incoming_state_outlives_a_donated_update():
    class Mixin:
        def __call__(self, state, batch):
            new, metrics = self.inner(state, batch)
            return new, {**metrics, "moved": new.params["w"] - state.params["w"]}

    @attrs.frozen
    class Moved(Mixin, sf.Step):
        inner: sf.Step

    step = sf.compile(Moved(sf.optimize(sf.grad(dot), optim.adam(0.5))), "eager", donate=True)
    assert step(step.init(weight()), t(3))[1]["moved"] == pytest.approx(-0.5)


def test_a_skip_takes_back_what_a_subclass_did():
    @attrs.frozen
    class Halved(sf.Step):
        inner: sf.Step

        def __call__(self, state, batch):
            state, metrics = self.inner(state, batch)
            return state.replace(params={"w": state.params["w"] / 2}), metrics

    step = sf.skip_if(Halved(STEP), lambda metrics: metrics["grad_norm"] > 5)
    assert run(step, step.init(weight(8.0)), [t(9), t(2), t(9)])[0].params["w"] == 3


@attrs.frozen
class NoInner(sf.Step):
    step: sf.Step


@attrs.frozen
class NoCall(sf.Step):
    inner: sf.Step


@attrs.frozen
class NoState(sf.Step):
    inner: sf.Step

    def init_slots(self, state):
        state.with_extra("forgotten", torch.zeros(()))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: Scaled(STEP), r"got a step.*\nMove it inside"),
        (lambda: Scaled(dot), r"grad\(loss_fn\)"),
        (lambda: Returning(sf.compile(STEP)), "Compile last"),
        (lambda: sf.accumulate(Scaled(sf.all_reduce(sf.grad(dot)))), "Swap them"),
        (lambda: Returning(sf.grad(dot)), r"outside optimize\(\)"),
        (lambda: NoInner(STEP), "no field named inner"),
        (lambda: NoCall(STEP)(STEP.init(weight()), t(1)), "Define __call__"),
        (lambda: NoState(STEP).init(weight()), r"NoState.init_slots\(\) returned None"),
        (lambda: Returning(STEP)(STEP.init(weight()), t(1)), r"Returning.__call__\(\) returned"),
    ],
)
def test_a_wrong_subclass_is_refused_with_its_fix(work, message):
    with pytest.raises(sf.CompositionError, match=message):
        work()


def test_two_layers_cannot_share_a_slot(docs):
    with pytest.raises(sf.CompositionError, match=r"Ema.init_slots.*'average'"):
        docs.Ema(docs.Ema(STEP, 0.5), 0.9).init(weight())


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_the_state_is_still_guarded(copied):
    step = sf.skip_nonfinite(sf.wrap(STEP, lambda inner, state, x: inner(copied(state), x)))
    assert step(step.init(weight()), t(torch.nan))[0].params["w"] == 0


def test_explain_numbers_a_users_microbatches_by_their_tags(docs):
    step = sf.optimize(docs.Accumulate(sf.grad(dot), 2), SGD)
    assert sf.explain(step, step.init(weight()), t(1, torch.nan)).microbatch == 1


def test_a_state_without_the_slot_is_named(docs):
    with pytest.raises(sf.StateError, match="'average'"):
        docs.Ema(STEP, 0.5)(STEP.init(weight()), t(1))


# Autocast


def in_bf16(inner, state, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return inner(state, batch)


@pytest.mark.parametrize("level", ["grads", "step"])
@on("eager", "aot_eager")
def test_an_autocast_in_a_wrap_is_that_of_precision(level, backend):
    model, batches = nn.Linear(4, 2, bias=False), [pairs(), pairs()]
    optimizer = optim.adafactor(0.1)  # whose matrix product an autocast would round
    wrapped = {
        "grads": sf.optimize(sf.wrap(sf.grad(mse), in_bf16), optimizer),
        "step": sf.wrap(sf.make_step(mse, optimizer), in_bf16),
    }[level]
    step = sf.compile(wrapped, backend)
    state, history = run(step, step.init(model), batches)
    expected, losses = plain_loop(
        model, mse, batches, lambda p: torch.optim.Adafactor(p, 0.1), autocast=torch.bfloat16
    )
    assert_holds(state, expected)
    assert [metrics["loss"].item() for metrics in history] == pytest.approx(losses, rel=1e-6)
    assert losses[0] != pytest.approx(mse(model, batches[0]).item(), rel=1e-6)


def test_an_autocast_around_the_whole_step_is_kept_out():
    model, batch = mlp(), pairs()
    step = sf.wrap(sf.make_step(mse, SGD), lambda inner, state, batch: inner(state, batch))
    with torch.autocast("cpu", torch.bfloat16):
        found = step(step.init(model, seed=0), batch)
    assert_same(found, step(step.init(copy.deepcopy(model), seed=0), batch))


def by_hand(inner, state, batch):
    first, second = (inner(state, part) for part in sf.split(batch, 2))
    return first.replace(sums={"w": first.sums["w"] + second.sums["w"]})


def twice(inner, state, batch):
    return inner(state.fold_in(0), batch).merge(inner(state.fold_in(1), batch))


WHOLE_BATCH = {
    "with_totals": lambda: sf.with_totals(sf.grad(dot), lambda x: {"rows": len(x)}),
    "add_noise": lambda: sf.add_noise(sf.grad(dot), 0.0),
    "cached_grad": lambda: sf.cached_grad(lambda m, x: m["w"] * x, lambda m, rows: rows.mean()),
}


@pytest.mark.parametrize("name", WHOLE_BATCH)
def test_a_users_accumulation_is_held_to_the_order_of_ours(docs, name):
    inner = WHOLE_BATCH[name]()
    state, batch = inner.init(weight()), t(1, 2, 6)
    for grads in (docs.Accumulate(inner, 2), sf.wrap(sf.precision(inner, "fp32"), by_hand)):
        with pytest.raises(sf.CompositionError, match=rf"Split the batch inside {name}"):
            grads(state, batch)
    assert sf.wrap(inner, twice)(state, batch).mean()["w"] == 3
