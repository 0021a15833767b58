"""Wrong compositions, arguments, losses and states: each is refused, and nothing is lost."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_same, dot, mse, on, t, values, weight

GRADS, SGD = sf.grad(dot), optim.sgd(1.0)
STEP = sf.optimize(GRADS, SGD)


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: sf.accumulate(STEP, 4), r"got a step \(optimize.*\nMove it inside"),
        (lambda: sf.precision(STEP, "bf16"), "Move it inside"),
        (lambda: sf.all_reduce(STEP), "Move it inside"),
        (lambda: sf.optimize(STEP, SGD), "chain"),
        (lambda: sf.optimize(dot, SGD), r"optimize\(grad\(loss_fn\)"),
        (lambda: sf.grad(GRADS), "as it is"),
        (lambda: sf.skip_nonfinite(GRADS), r"skip_nonfinite\(optimize\(grads"),
        (lambda: sf.compile(GRADS), r"compile\(optimize\(grads"),
        (lambda: sf.wrap(dot, print), r"grad\(loss_fn\)"),
        (lambda: sf.accumulate(sf.precision(sf.all_reduce(GRADS), "bf16")), "Swap them"),
        (lambda: sf.all_reduce(sf.all_reduce(GRADS)), "Keep one"),
        (lambda: sf.precision(sf.accumulate(sf.precision(GRADS, "bf16")), "fp32"), "Keep one"),
        (lambda: sf.skip_nonfinite(sf.compile(STEP)), "Compile last"),
        (lambda: sf.compile(sf.compile(STEP)), "Compile last"),
        (lambda: sf.eval_step(STEP), r"step\.grads"),
        (lambda: sf.skip_nonfinite(sf.eval_step(GRADS)), "Leave"),
        (lambda: sf.evaluate(STEP, STEP.init(weight()), []), r"eval_step\(grads\)"),
        (lambda: sf.optimize(sf.precision(GRADS, "fp16"), SGD).init(weight()), "skip_nonfinite"),
        (lambda: sf.optimize(GRADS, optim.clip_by_global_norm(1)), "Put an optimizer after"),
        (lambda: optim.chain(optim.adam(), SGD), "Keep one"),
    ],
)
def test_a_wrong_composition_is_refused_with_its_fix(build, fix):
    with pytest.raises(sf.CompositionError, match=fix):
        build()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: sf.grad(3), "loss_fn"),
        (lambda: sf.grad(lambda model: 0), "loss_fn"),
        (lambda: sf.accumulate(GRADS, 0), "microbatches"),
        (lambda: sf.accumulate(GRADS, 2.0), "microbatches"),
        (lambda: sf.precision(GRADS, "half"), "policy"),
        (lambda: sf.precision(GRADS, "fp16", loss_scale=0), "loss_scale"),
        (lambda: sf.all_reduce(GRADS, "world"), "group"),
        (lambda: sf.optimize(GRADS, torch.optim.AdamW), "optimizer"),
        (lambda: sf.optimize(GRADS, optim.adamw), "optimizer"),
        (lambda: sf.wrap(GRADS, None), "fn"),
        (lambda: sf.compile(STEP, "cuda"), "backend.*'cuda_graphs'"),
        (lambda: sf.compile(STEP, donate="no"), "donate"),
        (lambda: sf.make_step(dot, SGD, clip=0), "clip"),
        (lambda: sf.DynamicScale(init_scale=float("inf")), "init_scale"),
        (lambda: sf.DynamicScale(hysteresis=0), "hysteresis"),
        (lambda: sf.DynamicScale(init_scale=2, min_scale=4), "min_scale"),
        (lambda: sf.Microbatches(t(1, 2)), "Microbatches"),
        (lambda: sf.seeded(STEP.init(weight()), object()), "tag"),
        (lambda: STEP.init(weight(), seed=0.5), "seed"),
        (lambda: STEP.init(weight(), carry={"n": 0}), r"carry\['n'\]"),
        (lambda: STEP.init(weight()).replace(weights={}), "'weights'"),
        (lambda: STEP.init(weight()).with_extra("n", 0), r"extras\['n'\]"),
        (lambda: GRADS(GRADS.init(weight()), t(1)).replace(sums={"w": t(1, 2)}), r"sums\['w'\]"),
        (lambda: optim.sgd(-1), "lr"),
        (lambda: optim.sgd(nn.Linear(1, 1).parameters()), "lr"),
        (lambda: optim.sgd(nesterov=True), "nesterov"),
        (lambda: optim.adam(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: optim.adamw(weight_decay=float("nan")), "weight_decay"),
        (lambda: optim.adamw(mask="bias"), "mask"),
        (lambda: optim.cosine(1.0, 0), "updates"),
        (optim.chain, "chain"),
    ],
)
def test_a_bad_argument_is_named(build, name):
    with pytest.raises(sf.ArgumentError, match=name):
        build()


BAD_LOSSES = {
    "shape .2,.": lambda loss: loss.expand(2),
    "returned a tuple": lambda loss: (loss, {}),
    "returned a float": lambda loss: 1.0,
    "weight is -1": lambda loss: sf.Loss(loss, -1),
    "weight is -2": lambda loss: sf.Loss(loss, torch.tensor(-2)),
    "weight must be.*shape .2,.": lambda loss: sf.Loss.from_mean(loss, t(1, 1)),
    "weight requires grad": lambda loss: sf.Loss(loss, loss),
    "named 'lr'": lambda loss: sf.Loss(loss, 1, {"lr": loss}),
    "metric 'note'": lambda loss: sf.Loss(loss, 1, {"note": "text"}),
    "reaches none": lambda loss: loss.detach(),
    r"init\(model, carry": lambda loss: sf.Loss(loss, 1, carry=loss),
}


@pytest.mark.parametrize("message", BAD_LOSSES)
@on("eager", "aot_eager")
@pytest.mark.in_turn(3)
def test_a_bad_loss_leaves_a_donated_state_usable(message, backend):
    def loss_fn(model, batch):
        loss = (model["w"] * batch["x"]).mean()
        return BAD_LOSSES[message](loss) if "bad" in batch else loss

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0, momentum=0.5)), backend, donate=True)
    state = step.init(weight())
    before = values(state)
    with pytest.raises(sf.LossError, match=message):
        step(state, sf.Microbatches([{"x": t(1)}, {"x": t(1), "bad": True}]))
    assert_same(values(state), before)
    assert step(state, {"x": t(2)})[0].params["w"] == -2


@on("blind")
def test_a_negative_weight_that_cannot_be_read_is_a_skip(backend):
    step = sf.make_step(lambda m, x: sf.Loss(m["w"] * 1, x.sum()), SGD)
    state, metrics = step(step.init(weight()), sf.Microbatches([t(5), t(-1)]))
    assert metrics["skipped"] and state.params["w"] == 0


def test_a_constant_loss_of_weight_zero_is_an_empty_part():
    step = sf.make_step(lambda m, x: dot(m, x) if x[0] else sf.Loss(torch.zeros(()), 0), SGD)
    assert step(step.init(weight()), sf.Microbatches([t(0), t(2)]))[0].params["w"] == -2


def needs_slot(inner, state, batch):
    return inner(state.with_extra("n", state.extras["n"] + 1), batch)


def test_a_state_from_another_step_or_model_is_refused():
    model, batch = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)), (torch.eye(2), t(1, 2))
    plain, adam = sf.make_step(mse, SGD), sf.make_step(mse, optim.adam())
    half = sf.make_step(mse, SGD, precision="fp16")
    slotted = sf.wrap(plain, needs_slot, lambda state: state.with_extra("n", torch.zeros(())))
    state, other = plain.init(model), adam.init(nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)))
    for step, given, message in [
        (adam, state, r"opt_state\['step'\]\['0.weight'\] is missing"),
        (plain, adam.init(model), r"opt_state\['step'\].* is not expected"),
        (adam, adam.init(model).replace(opt_state=other.opt_state), r"\['exp_avg'\].*\(1, 3\)"),
        (plain, plain.grads.init(model), "opt_state"),
        (plain, state.replace(params=other.params), r"params\['0.weight'\].*\(1, 3\)"),
        (plain, state.replace(buffers={}), r"buffers\['1.running_mean'\] is missing"),
        (half, state, "scaler"),
        (plain, half.init(model), "scaler"),
        (slotted, state, r"extras\['n'\]"),
        (plain, model, r"step\.init\(model\)"),
    ]:
        with pytest.raises(sf.StateError, match=message):
            sf.compile(step, "eager", donate=True)(given, batch)
    assert plain(state, batch)[0].counters.updates == 1


@pytest.mark.parametrize("inner", [GRADS, STEP])
def test_a_wrap_must_return_what_its_inner_layer_does(inner):
    wrapped = sf.wrap(inner, lambda inner, state, batch: state)
    with pytest.raises(sf.CompositionError, match=r"returned a TrainState.\nReturn"):
        wrapped(wrapped.init(weight()), t(1))


@pytest.mark.parametrize(
    "edit", [lambda sums: sums["w"].zero_(), lambda sums: sums.update(w=t(0)[0])]
)
def test_an_edit_of_the_sums_is_not_lost_in_silence(edit):
    def fn(inner, state, batch):
        edit((grads := inner(state, batch)).sums)
        return grads.replace(sums=grads.sums) if batch[0] > 1 else grads

    wrapped = sf.wrap(GRADS, fn)
    assert wrapped(wrapped.init(weight()), t(2)).sums == {"w": 0}
    with pytest.raises(sf.CompositionError, match=r"replace\(sums"):
        wrapped(wrapped.init(weight()), t(1))


def test_a_schedule_that_is_not_finite_is_refused():
    step = sf.make_step(dot, optim.sgd(lambda count: count**-0.5))
    with pytest.raises(sf.ArgumentError, match=r"lr gives.*inf"):
        step(step.init(weight()), t(1))


def test_a_launcher_without_a_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sf.RankError, match="init_process_group"):
        sf.all_reduce(GRADS).init(weight())


def test_every_error_is_a_stepfn_error():
    errors = [getattr(sf, name) for name in sf.__all__ if name.endswith("Error")]
    assert len(errors) > 5 and all(issubclass(error, sf.StepfnError) for error in errors)
