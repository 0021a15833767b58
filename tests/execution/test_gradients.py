"""Gradients of steps, and gradients of single examples."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import stepfn as sf
from stepfn import optim
from stepfn.tensors import ops, running_sum
from stepfn.tensors.flat import layout_of
from support import (
    assert_holds,
    assert_near,
    assert_same,
    dot,
    mse,
    on,
    plain_loop,
    run,
    running_on,
    t,
    weight,
)
from zoo import mlp, pairs

F64 = torch.float64


def fit_line(model, batch):
    """The gradient of `dead` is exactly zero, and `unused` has none."""
    return ((batch @ model["w"]).tanh() - 1).square().mean() + 0 * model["dead"].square().sum()


def meta_loss(make_optimizer, clip):
    def after_three_steps(w, rate, scale, batch):
        step = sf.make_step(fit_line, make_optimizer(rate), microbatches=2, clip=clip)
        step = sf.compile(sf.ema(step, 0.5), "eager")
        start = {"w": w, "dead": w * 0, "unused": w * 1}
        state = step.init({name: x.detach() for name, x in start.items()})
        state, history = run(step, state.replace(params=start).with_lr_scale(scale), [batch] * 3)
        final = sum(
            x.square().sum() for x in (*state.params.values(), state.extras["ema"]["w"] * 0)
        )
        return final + history[-1]["loss"]

    return after_three_steps


def meta_inputs():
    numbers = torch.randn(2), torch.tensor(0.1), torch.tensor(0.7), torch.randn(3, 2)
    return [x.to(F64).requires_grad_() for x in numbers]


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize(
    "make_optimizer",
    [lambda lr: optim.sgd(lr, 0.9), lambda lr: optim.adamw(lr, eps=1e-4), optim.rmsprop],
    ids=["sgd", "adamw", "rmsprop"],
)
@pytest.mark.slow
def test_gradcheck_through_steps(make_optimizer, clip):
    assert torch.autograd.gradcheck(meta_loss(make_optimizer, clip), meta_inputs())


def test_torch_func_gives_the_same_meta_gradient():
    function, inputs = meta_loss(optim.adam, 0.05), meta_inputs()
    expected = torch.autograd.grad(function(*inputs), inputs)
    assert_near(torch.func.grad(function, (0, 1, 2, 3))(*[x.detach() for x in inputs]), expected)


def test_no_nan_where_the_whole_gradient_is_zero():
    w, rate = torch.zeros(2, requires_grad=True), torch.tensor(0.1, requires_grad=True)
    step = sf.make_step(lambda w, x: (w * x).square().mean(), optim.adam(rate), clip=1.0)
    state, _ = run(step, step.init(w.detach()).replace(params=w), [torch.zeros(1, 2)] * 2)
    assert_same(torch.autograd.grad(state.params.sum(), (w, rate)), (t(1, 1), t(0)[0]))


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("bad", [t(torch.nan), t(0), "dropped", "masked"], ids=str)
def test_what_is_left_out_leaves_the_meta_gradient_too(bad, transform):
    def loss_fn(w, x):
        return sf.Loss.from_mean((w * x).square().sum() / (x != 0).sum(), (x != 0).sum())

    grads = sf.drop_nonfinite(sf.grad(loss_fn)) if str(bad) == "dropped" else sf.grad(loss_fn)
    step = sf.skip_nonfinite(sf.optimize(sf.accumulate(grads), optim.sgd(1.0)))
    if isinstance(bad, str):
        batches = [t(1), sf.Microbatches([t(torch.nan if bad == "dropped" else 0), t(1)])]
    else:
        batches = [t(1), bad, t(1)]

    def final(rate):
        return run(step, step.init(torch.ones(())).with_lr_scale(rate), batches)[0].params

    rate = torch.tensor(0.1, requires_grad=True)
    slope = torch.func.grad(final)(rate) if transform else torch.autograd.grad(final(rate), rate)[0]
    assert slope.item() == pytest.approx(-4 * (1 - 2 * 0.1))  # w = (1 - 2 * rate) ** 2


def test_a_closure_is_followed_beside_a_learned_rate():
    rate, pull = (torch.tensor(x, requires_grad=True) for x in (0.1, 2.0))
    step = sf.make_step(lambda w, x: pull * (w * x).square().mean(), optim.sgd(rate))
    state, _ = run(step, step.init(torch.ones(())), [t(1)] * 2)
    expected = torch.autograd.grad((1 - 2 * rate * pull) ** 2, (rate, pull))
    assert_near(torch.autograd.grad(state.params, (rate, pull)), expected)


def test_a_modules_own_parameters_can_be_the_first_weights():
    model, step = nn.Linear(1, 1, bias=False), sf.make_step(mse, optim.sgd(0.25))
    state = step.init(model).replace(params=dict(model.named_parameters()))
    run(step, state, [(t(1), t(0))] * 2)[0].params["weight"].sum().backward()
    assert model.weight.grad == 0.25


def clipped_by_hand(model, batch, limit):
    sums = {name: torch.zeros_like(param) for name, param in model.named_parameters()}
    for example in zip(*[x.split(1) for x in batch], strict=True):
        model.zero_grad(), mse(model, example).backward()
        norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
        for name, param in model.named_parameters():
            sums[name] += param.grad * min(1, limit / norm)
    return sums


@on("eager", "blind", "aot_eager", "recorded")
@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.in_turn(2)
def test_each_example_is_clipped_alone(backend, vectorize):
    model, batch = mlp(nn.Tanh()), pairs()
    grads = sf.precision(sf.grad(mse), "fp32", loss_scale=64)
    grads = sf.accumulate(sf.clip_per_example(grads, 2.0, vectorize=vectorize), 2)
    step = sf.compile(sf.optimize(grads, optim.sgd(1.0)), backend)
    state = step.init(model)
    new, metrics = [step(state, batch) for _ in range(4)][-1]
    sums, count = clipped_by_hand(model, batch, 2.0), len(batch[0])
    assert_near(new.params, {n: p - sums[n] / count for n, p in model.named_parameters()})
    assert_near(metrics["loss"], mse(model, batch))


@pytest.mark.parametrize("vectorize", [True, False])
def test_padding_bad_examples_and_metrics(vectorize):
    def loss_fn(model, batch):
        x = batch["x"] * batch["gain"] * batch["shared"].sum()
        return sf.Loss(
            dot(model, x).total, batch["real"].sum(), {"x": sf.Concat(x), "mean": x.mean()}
        )

    batch = {"x": t(0.5, torch.nan, 30, torch.inf), "real": torch.tensor([1, 0, 1, 1])}
    batch.update(gain=torch.tensor(1.0), shared=sf.Shared(t(0.5, 0.5)))
    grads = sf.clip_per_example(sf.drop_nonfinite(sf.grad(loss_fn)), 2, vectorize=vectorize)
    result = grads(grads.init(weight(1.0)), batch)
    assert (result.sums["w"], result.weight, result.metrics["dropped"]) == (2.5, 2, 1)
    assert_same((result.metrics["x"], result.metrics["mean"]), (t(0.5, torch.nan, 30), t(15.25)[0]))
    kept = sf.clip_per_example(sf.grad(loss_fn), 2, vectorize=vectorize)
    assert not kept(kept.init(weight(1.0)), batch).sums["w"].isfinite()


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_single_example_of_several_tokens(vectorize):
    grads = sf.grad(lambda model, x: sf.Loss((model["w"] * x).sum(), x.numel()))
    grads = sf.clip_per_example(grads, 100, vectorize=vectorize)
    assert grads(grads.init(weight()), t(2, 4)[None]).sums["w"] == 6


def test_noise_has_its_deviation_once_per_step_on_every_parameter():
    grads = sf.add_noise(sf.accumulate(sf.clip_per_example(sf.grad(dot), 1.0), 4), std=3.0)
    step = sf.optimize(grads, optim.sgd(1.0))
    state = step.init({**weight(), "unused": torch.zeros(40_001)})
    first, _ = step(state, t(1, 1, 1, 1))
    second, metrics = step(first, t(1, 1, 1, 1))
    draws = first.params["unused"], second.params["unused"] - first.params["unused"]
    assert [draw.std().item() for draw in draws] == pytest.approx([0.75, 0.75], rel=0.02)
    assert torch.corrcoef(torch.stack(draws))[0, 1].abs() < 0.02
    assert_same(step(state, t(1, 1, 1, 1))[0], first)
    moved = torch.cat(
        [(second.params[name] - first.params[name]).flatten() for name in first.params]
    )
    assert metrics["grad_norm"].item() == pytest.approx(moved.norm().item(), rel=1e-5)


CLIPPED = sf.clip_per_example(sf.grad(lambda m, b: dot(m, b["x"])), 1.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CLIPPED.init(mlp(nn.BatchNorm1d(5))), "BatchNorm '1' couples"),
        (
            lambda: CLIPPED(CLIPPED.init(weight()), {"x": t(1, 2), "id": ["a", "b"]}),
            "vectorize=False",
        ),
        (lambda: sf.clip_per_example(sf.accumulate(sf.grad(dot)), 1), "Swap them"),
        (lambda: sf.accumulate(sf.add_noise(CLIPPED, 1)), r"add_noise\(accumulate"),
        (lambda: sf.all_reduce(sf.add_noise(CLIPPED, 1)), r"add_noise\(all_reduce"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(sf.StepfnError, match=message):
        build()


@pytest.mark.parametrize("source", ["batch", "named_parameters"])
def test_a_donated_state_does_not_stay_attached(source):
    model, x = torch.nn.Linear(2, 2), torch.randn(3, 2)
    loss_fn = lambda m, x: sf.Loss(m(x).square().sum(), 3, {"rows": sf.Sum(3)})  # noqa: E731
    step = sf.compile(sf.make_step(loss_fn, optim.adam(0.1)), "eager", donate=True)
    state = step.init(model)
    batch = sf.to_module(state)(x) if source == "batch" else x
    if source == "named_parameters":
        state = state.replace(params=dict(model.named_parameters()))
    expected, _ = plain_loop(model, loss_fn, [batch.detach()], lambda p: torch.optim.Adam(p, 0.1))
    state, metrics = step(state, batch)
    assert_holds(state, expected)
    assert not any(leaf.requires_grad for leaf in tree_leaves((state, metrics)))


def test_a_meta_gradient_is_refused_under_donation():
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), "eager", donate=True)
    state = step.init(weight()).with_lr_scale(torch.tensor(0.5, requires_grad=True))
    with pytest.raises(sf.StateError, match="leave donate out"):
        step(state, t(2))
    assert step(state.with_lr_scale(0.5), t(2))[0].params["w"] == -1


@pytest.mark.parametrize("together", [0, 60, 2**26])
@pytest.mark.parametrize("factor", [2, 0])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_device_adds_gradients_many_at_a_time(together, factor, is_known, monkeypatch):
    """A factor of zero leaves out even a NaN."""
    monkeypatch.setattr(running_sum, "_TOGETHER_BYTES", together)
    params = [torch.randn(3, 4).T, torch.randn(5).bfloat16(), torch.randn(()), torch.randn(300)]
    total = running_sum.RunningSum(layout_of(params), device := torch.device("cpu"))
    with running_on("blind"):
        second = ops.constant(factor, torch.float32, device) if is_known else t(factor)[0]
        for scale, own in (1, t(3)[0]), (1 if factor else torch.nan, second):
            for index in (3, 2, 1, 0, 2):
                total.take(index, params[index] * scale, own)
        expected = [(3 + factor) * (1 + (i == 2)) * x.float() for i, x in enumerate(params)]
        assert_near(total.sums.leaves(), expected)
