"""`explain`, and the compile report."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import loop, optim, testing
from stepfn_backends.tracing import dynamo
from support import assert_same, dot, mse, on, run, t, values, weight
from zoo import mlp, pairs


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def net(fn):
    model = nn.Sequential(
        nn.Linear(1, 1, bias=False), nn.Sequential(nn.ReLU(True), Apply(fn)), nn.Tanh()
    )
    nn.init.ones_(model[0].weight)
    return model


def mean(model, x):
    return model(x[:, None]).float().mean()


STEP = sf.make_step(mean, optim.sgd(0.1), microbatches=3)


@pytest.mark.parametrize(
    ("step", "fn", "batch", "expected"),
    [
        (STEP, lambda x: (x - 2).sqrt(), t(3, 4, 1), ("forward", 2, "1.1")),
        (STEP, lambda x: (x - 2).sqrt(), t(3, 2, 4), ("backward", 1, "1.1")),
        (STEP, torch.exp, t(1, torch.nan, 1), ("input", 1, None)),
        (
            sf.make_step(lambda m, x: mean(m, x).log(), optim.sgd()),
            torch.neg,
            t(1),
            ("forward", 0, None),
        ),
        (
            sf.make_step(lambda m, x: mean(m, x).sqrt(), optim.sgd()),
            torch.abs,
            t(0),
            ("backward", 0, None),
        ),
        (
            sf.make_step(mean, optim.sgd(), precision="fp16"),
            torch.abs,
            t(0.5),
            ("loss_scale", 0, None),
        ),
        (
            sf.make_step(mean, optim.sgd(), precision="fp16"),
            lambda x: (x - 1).sqrt() * 1e-3,
            t(1),
            ("backward", 0, None),
        ),
        (sf.skip_spikes(STEP, limit=0.1), torch.abs, t(1), ("spike", None, None)),
        (STEP, torch.abs, None, ("empty", None, None)),
        (STEP, torch.abs, t(1), (None, None, None)),
    ],
)
def test_the_cause_the_microbatch_and_the_module(step, fn, batch, expected):
    state = step.init(net(fn))
    before = values(state)
    found = sf.explain(sf.compile(step, donate=True), state, batch)
    assert (found.cause, found.microbatch, found.module) == expected
    assert_same(values(state), before)
    assert not torch.is_anomaly_enabled()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in sf.to_module(state).modules())


def test_masks_and_padding_are_not_blamed():
    def loss_fn(model, batch):
        x = model(batch["x"][:, None]) + batch["mask"].exp()
        return sf.Loss(x.sum(), batch["real"].sum())

    step = sf.make_step(loss_fn, optim.sgd(), microbatches=2)
    batch = {"x": t(torch.nan, 1), "mask": t(0, -torch.inf), "real": t(0, 1)}
    found = sf.explain(step, step.init(net(lambda x: (x - 2).sqrt())), batch)
    assert str(found).startswith("In microbatch 1, the first") and "'1.1' (Apply)" in str(found)
    state = step.init(net(torch.abs)).replace(params={"0.weight": t(torch.nan)[None]})
    assert "state.params['0.weight']" in str(sf.explain(step, state, batch))


def test_only_a_value_that_reaches_the_loss_is_blamed():
    def masked(model, batch):
        x, y = batch
        return torch.where(y.isnan(), 0, model(x[:, None])[:, 0] - y.nan_to_num()).square().mean()

    def leaky(model, batch):  # The loss is finite, but its gradient is 0 * NaN.
        x, y = batch
        return torch.where(y.isnan(), 0, (model(x[:, None])[:, 0] - y).square()).mean()

    def penalty(model, batch):
        x = batch[0][:, None].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    def found(loss_fn, *layers):
        model = nn.Sequential(net(torch.clone)[0], *map(Apply, layers))
        model.register_buffer("best", t(torch.inf))
        step = sf.make_step(loss_fn, optim.sgd())
        why = sf.explain(step, step.init(model), (t(1, 2), t(0, torch.nan)))
        return why.cause, why.module

    def hide(x):
        return x.masked_fill(x > 0, -torch.inf)

    assert found(masked, torch.neg, torch.sqrt) == ("forward", "2")
    assert found(masked, lambda x: (x - 1).log(), lambda x: x * 0) == ("forward", "1")
    assert found(masked, hide, torch.exp, torch.log, torch.neg) == ("forward", "3")
    assert found(masked, hide, lambda x: x.softmax(1)) == ("forward", "2")
    assert found(leaky) == ("input", None)
    assert found(penalty, lambda x: (x - 1).sqrt()) == ("backward", "1")


def test_the_replay_draws_what_the_step_drew():
    state, seen = STEP.init(net(lambda x: x + (torch.rand(()) - 0.2).log())), set()
    for _ in range(12):
        found = sf.explain(STEP, state, t(1, 1, 1))
        state, metrics = STEP(state, t(1, 1, 1))
        assert (found.cause == "forward") == bool(metrics["skipped"])
        seen.add(found.microbatch)
    assert len(seen) > 2


def test_fit_saves_the_first_skip_and_explains_the_last(tmp_path):
    step = sf.compile(STEP, "eager", donate=True)
    first, data = step.init(net(lambda x: (x - 2).sqrt())), [t(9), t(9, 1), t(9), *[t(1)] * 4]
    options = {"max_skips": 3, "save_first_skip": tmp_path, "progress": False, "window": 1}
    with pytest.raises(
        sf.SkipError, match=r"last of them: In microbatch 0.*forward pass of '1\.1'"
    ):
        sf.fit(step, first, data, max_epochs=1, **options)
    state, batch = sf.load(tmp_path, first), loop.read_info(tmp_path)["batch"]
    assert_same(state, STEP(first, t(9))[0])
    assert sf.explain(step, state, batch).microbatch == 1


@on("aot_eager")
def test_the_report_names_breaks_and_recompilations(backend):
    def loss_fn(model, batch):
        loss = dot(model, batch["x"]).total * len(batch["name"])
        print(end="")
        return loss * 2

    step = sf.compile(sf.make_step(loss_fn, optim.sgd()), backend)
    assert sf.compile_report(step).backend is None
    state, _ = run(step, step.init(weight()), [{"x": t(1, 2), "name": "a"}] * 2)
    first = sf.compile_report(step)
    assert first.backend == "inductor" and first.graphs >= 3 and not first.recompilations
    assert any("test_explain.py" in cause for cause in first.graph_breaks)

    with testing.assert_no_compilation():
        step(state, {"x": t(3, 4), "name": "a"})
    with (
        pytest.raises(AssertionError, match=r"compiled again.*name"),
        testing.assert_no_compilation(),
    ):
        step(state, {"x": t(3, 4), "name": "ab"})
    step(state, {"x": t(1, 2, 3), "name": "a"})
    assert "shapes of its inputs are new" in str(sf.compile_report(step))


def test_the_report_names_a_fallback(monkeypatch):
    monkeypatch.setattr(dynamo, "missing_compiler", lambda device: "no compiler")
    step = sf.compile(sf.make_step(mse, optim.sgd()))
    with pytest.warns(sf.StepfnWarning):
        step(step.init(mlp()), pairs())
    report = sf.compile_report(step)
    assert (report.backend, report.graphs) == ("eager", 0) and "no compiler" in report.fallbacks[0]
