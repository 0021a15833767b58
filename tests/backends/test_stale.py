"""A compiled graph must not outlive what it was traced with."""

import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from stepfn import optim
from stepfn_backends.inductor import Inductor
from stepfn_backends.tracing import dynamo
from support import dot, graphs_compiled, on, run, t, weight

pytestmark = pytest.mark.new_dynamo
STILL = optim.sgd(0.0)
X = t(1, 2)


class Defaults:
    inherited = 1.0


class Config(Defaults):
    own = twin = 1.0

    def method(self, x):
        return x


class Other:
    twin = Config.twin


class Shared(dict):
    def __deepcopy__(self, memo):
        return self


class SharedLayer(nn.Identity):
    gain = 1.0

    def __deepcopy__(self, memo):
        return self


class Base(nn.Module):
    def method(self, x):
        return x


class Net(Base):
    gain = 1.0

    def __init__(self, table, layer):
        super().__init__()
        self.w, self.activation = nn.Parameter(t(1)), nn.Softsign()
        self.config, self.other, self.table, self.layer = Config(), Other(), table, layer

    def forward(self, x):
        config = self.config
        x = self.layer(self.activation(self.method(config.method(x * self.w))))
        gain = self.gain * config.own * config.inherited * config.twin * self.other.twin
        return x * gain * self.table["gain"] * self.layer.gain


def triple(self, x):
    return 3 * x


def follows(step, state, plain_loss):
    """It returns a check, for after a change, which must have moved the loss."""
    losses = []

    def check():
        losses.append(plain_loss().item())
        assert losses[-2:-1] != losses[-1:]
        assert step(state, X)[1]["loss"].item() == pytest.approx(losses[-1])

    check()
    return check


CHANGES = {
    "classes": lambda net: [
        (Config, "own", 2.0),
        (Config, "inherited", 2.0),
        (Other, "twin", 2.0),
        (Net, "gain", 2.0),
    ],
    "methods": lambda net: [
        (Config, "method", triple),
        (Net, "method", triple),
        (nn.Softsign, "forward", triple),
        (SharedLayer, "__call__", triple),
    ],
    "shared": lambda net: [
        (net.layer, "gain", 2.0),
        (net.layer, "forward", lambda x: 3 * x),
    ],
}


@pytest.mark.parametrize("kind", CHANGES)
@on("recorded", seldom=["aot_eager", "staged"])
def test_what_the_states_model_shares_with_the_user_is_followed(kind, backend, monkeypatch):
    net = Net(Shared(gain=1.0), SharedLayer())
    step = sf.compile(sf.make_step(lambda m, x: m(x).sum(), STILL), backend)
    check = follows(step, step.init(net), lambda: net(X).sum())
    for change in CHANGES[kind](net):
        monkeypatch.setattr(*change, raising=False)
        check()
    if kind == "shared":
        net.table["gain"] = 2.0
        check()
    assert not sf.compile_report(step).staged


@on("aot_eager")
def test_a_stage_follows_a_late_hook_and_a_patched_method(backend, monkeypatch):
    net = Net(Shared(gain=1.0), SharedLayer())
    step = sf.compile(sf.make_step(lambda m, x: m(x).sum(), STILL), backend)
    check = follows(step, step.init(net), lambda: net(X).sum())
    net.layer.register_forward_hook(lambda module, args, output: 2 * output)
    check()
    monkeypatch.setattr(nn.Softsign, "forward", triple)
    check()


@on("recorded")
def test_a_modules_name_does_not_make_it_fixed(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "typing_speed", module := ModuleType("typing_speed"))
    exec("BETA = 1.0\ndef loss(w, x):\n    return BETA * (w * x).sum()", vars(module))
    step = sf.compile(sf.make_step(module.loss, STILL), backend)
    check = follows(step, step.init(t(1)), lambda: module.BETA * X.sum())
    module.BETA = 5.0
    check()


@on("recorded")
def test_a_module_that_stepfn_imports_too_is_followed(backend, monkeypatch):
    step = sf.compile(sf.make_step(lambda w, x: torch.sinh(w * x).sum(), STILL), backend)
    check = follows(step, step.init(t(1)), lambda: torch.sinh(X).sum())
    monkeypatch.setattr(torch, "sinh", torch.cosh)
    check()


class Gain(NamedTuple):
    value: torch.Tensor

    def times(self, x):
        return self.value * x


@on("recorded")
def test_a_class_in_the_state_is_followed(backend, monkeypatch):
    plain = sf.wrap(
        sf.make_step(lambda w, x: (w * x).sum(), STILL),
        lambda inner, state, x: inner(state, state.extras["gain"].times(x)),
        init=lambda state: state.with_extra("gain", Gain(t(2))),
    )
    step = sf.compile(plain, backend)
    check = follows(step, step.init(t(1)), lambda: Gain(t(2)).times(X).sum())
    monkeypatch.setattr(Gain, "times", triple)
    check()
    assert sf.compile_report(step).graphs == 2


@on("recorded")
def test_a_state_with_frozen_values_of_its_own_gets_its_inputs_in_order(backend):
    def net():
        return nn.Sequential(nn.Embedding(600, 8).requires_grad_(False), nn.Linear(8, 1))

    plain = sf.make_step(lambda m, x: m(x).square().mean(), STILL)
    step, x, model = sf.compile(plain, backend), torch.arange(4), net()
    step(step.init(net()), x)
    state = sf.transfer(plain.init(model), like=step.init(net()))
    assert step(state, x)[1]["loss"].item() == pytest.approx(model(x).square().mean().item())


WIDTHS = (1.0, 0.7, 0.4)


def huber(w, x, width):
    """One operator can take the float as a tensor, and the other cannot."""
    return F.huber_loss(w * x * width, 3 * x, delta=width + 0.01)


@pytest.mark.parametrize("fused", [True, False])
@on("inductor")
def test_an_annealed_float_is_followed_in_the_loss_stage(fused, backend, monkeypatch):
    monkeypatch.setattr(dynamo, "CAN_TRACE_AUTOGRAD", fused)
    width = [1.0]
    plain = sf.make_step(lambda w, x: huber(w, x, width[0]), STILL)
    monkeypatch.setattr(Inductor, "records", False)
    step = sf.compile(plain, backend)
    state = step.init(t(1))
    for width[0] in WIDTHS:
        assert step(state, X)[1]["loss"].item() == pytest.approx(huber(1, X, width[0]).item())


@on("inductor")
def test_an_annealed_float_is_followed_in_the_update_stage(backend, monkeypatch):
    monkeypatch.setattr(Inductor, "records", False)
    width = [1.0]

    def update(grads, opt_state, params, count):
        return {"w": -huber(1, grads["w"], width[0])}, opt_state

    optimizer = SimpleNamespace(init=lambda _: (), update=update)
    step = sf.compile(sf.make_step(dot, optimizer), backend)
    state = step.init(weight())
    for width[0] in WIDTHS:
        moved = step(state, t(1))[0].params["w"]
        assert moved.item() == pytest.approx(-huber(1, t(1), width[0]).item())


@on("aot_eager")
def test_schedules_do_not_compile_again(backend):
    optimizer = optim.adamw(optim.cosine(0.1, 10), weight_decay=0.1)
    step = sf.compile(sf.ema(sf.make_step(dot, optimizer), lambda n: 0.5 + n / 100), backend)
    state, _ = step(step.init(weight()), X)
    graphs = graphs_compiled()
    run(step, state, [X] * 4)
    assert graphs_compiled() == graphs
