"""Losses that `torch.compile` alone gets wrong, against plain PyTorch and arithmetic."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break

import stepfn as sf
from stepfn import optim
from stepfn_backends.tracing import dynamo
from support import (
    assert_holds,
    assert_near,
    assert_same,
    if_exhaustive,
    mse,
    on,
    plain_loop,
    run,
    t,
    weight,
)
from zoo import Net, mlp, pairs

pytestmark = pytest.mark.compile


def compiled(loss_fn, backend, optimizer=None):
    return sf.compile(sf.make_step(loss_fn, optimizer or optim.sgd(0.0)), backend)


def losses(step, state, count):
    return [metrics["loss"].item() for metrics in run(step, state, [t(1, 1)] * count)[1]]


def assert_trains_like_torch(backend, model, loss_fn=mse):
    """With weight decay, which shows a gradient of zero where there should be none."""
    batches = [pairs() for _ in range(3)]
    settings = {"eps": 1e-3, "weight_decay": 0.5}
    expected, _ = plain_loop(
        model, loss_fn, batches, lambda params: torch.optim.AdamW(params, 0.1, **settings)
    )
    step = compiled(loss_fn, backend, optim.adamw(0.1, mask=lambda name: True, **settings))
    assert_holds(run(step, step.init(model), batches)[0], expected, rtol=1e-4, atol=1e-5)
    return sf.compile_report(step)


# Random numbers on the host

DRAWS = {
    "uniform": lambda: random.uniform(0.8, 1.2),
    "randint": lambda: random.randint(1, 1000),
    "gauss": lambda: random.gauss(0, 1),
    "choice": lambda: random.choice([1.0, 2.0, 3.0]),
    "branch": lambda: 2 if max(random.random(), 0.2) < 0.5 else 3,
    "seeded": lambda: random.Random(3).random(),
    "numpy": lambda: np.random.uniform(0.8, 1.2),
    "numpy_array": lambda: torch.from_numpy(np.random.rand(2)).float(),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [("inductor", "uniform"), *(("aot_eager", name) for name in DRAWS)],
    indirect=["backend"],
)
@pytest.mark.in_turn(2)
def test_random_numbers_from_python_and_numpy(backend, name):
    torch.compiler.reset()  # or on torch 2.9 the cases would share one limit on recompilations
    draw = DRAWS[name]
    plain = sf.make_step(lambda m, x: (m["w"] * (x * draw())).mean(), optim.sgd(0.0))
    step, state = sf.compile(plain, backend), plain.init(weight(1.0))
    assert losses(step, state, 12) == pytest.approx(losses(plain, state, 12))
    assert sf.compile_report(step).fallbacks == ()


@on("aot_eager")
def test_the_users_own_generator_advances(backend):
    own, twin = random.Random(0), random.Random(0)
    step = compiled(lambda m, x: (m["w"] * x * own.random()).mean(), backend)
    expected = [twin.random() for _ in range(4)]
    assert losses(step, step.init(weight(1.0)), 4) == pytest.approx(expected)


# Values that are stored, logged or ignored


def stores(self, x):
    self.last = self.aux(x)
    return self.head(x)


def stores_before_a_break(self, x):
    self.last, out = self.aux(x), self.head(x)
    graph_break()
    return out * 2


def ignores_across_two_breaks(self, x):
    aux, out = self.aux(x), self.head(x)
    graph_break()
    aux, out = aux.tanh(), out.tanh()
    graph_break()
    return out * 2


def ignores_an_infinite_slope(self, x):
    out = self.head(x)
    self.last = (out - out).sqrt() + self.aux(x)
    graph_break()
    return out * 2


def ignores_beside_views(self, x):
    hidden = self.head(x).tanh()
    left, right, self.last = hidden[:, :1], hidden[:, 1:], self.aux(x)
    graph_break()
    return torch.cat([right, left], 1)


def ignores_beside_a_write(self, x):
    out = self.head(x)
    graph_break()
    self.last = self.aux(x)
    out.relu_()
    graph_break()
    return out * 2


UNUSED = [
    stores,
    stores_before_a_break,
    ignores_across_two_breaks,
    ignores_an_infinite_slope,
    ignores_beside_views,
    ignores_beside_a_write,
]


@pytest.mark.parametrize(
    ("backend", "forward"),
    [
        ("inductor", ignores_beside_views),
        *if_exhaustive(("inductor", stores)),
        *(("aot_eager", f) for f in UNUSED),
    ],
    indirect=["backend"],
)
def test_an_unused_value_gets_no_gradient(backend, forward):
    model = Net(forward, head=nn.Linear(4, 2), aux=nn.Linear(4, 2))
    report = assert_trains_like_torch(backend, model)
    assert bool(report.fallbacks) == (forward is ignores_beside_a_write)


# Buffers that are written after they are read


def moco(self, x):
    z = self.encoder(x)
    logits = z @ self.queue.clone().detach().t()
    at = int(self.at)
    self.queue[at : at + 1] = z.detach()[:1]
    self.at[0] = (at + 1) % 2
    return logits


@torch.compiler.disable
def overwrite(buffer, value):
    buffer.data.copy_(value)


def centres_then_writes_uncompiled(self, x):
    z = self.encoder(x)
    out = (z - self.queue[0]).square()
    overwrite(self.queue, z[:2])
    return out


def writes_through_data(self, x):
    z = self.encoder(x)
    logits = z @ self.queue.clone().t()
    self.queue[0].data.copy_(z[0])
    return logits


def assigns_to_data(self, x):
    z = self.encoder(x)
    logits = z @ self.queue.clone().t()
    self.queue.data = z.detach()[:2].clone()
    return logits


@on("inductor")
@pytest.mark.parametrize(
    "forward",
    [moco, writes_through_data, *if_exhaustive(centres_then_writes_uncompiled, assigns_to_data)],
)
def test_a_buffer_that_is_written_after_it_is_read(backend, forward):
    model = Net(forward, encoder=nn.Linear(4, 2))
    model.register_buffer("queue", torch.randn(2, 2))
    model.register_buffer("at", torch.zeros(1, dtype=torch.long))
    assert assert_trains_like_torch(backend, model).fallbacks == ()


# Side effects happen once


def penalty(model, batch):
    x = batch[0].requires_grad_()
    score = model(x).square().sum()
    graph_break()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + slope.square().sum()


@on("aot_eager")
def test_a_gradient_penalty_across_a_break_runs_once(backend):
    calls = []
    model = mlp(nn.BatchNorm1d(5), nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)))
    with pytest.warns(sf.StepfnWarning, match="takes a gradient across a graph break"):
        assert_trains_like_torch(backend, model, lambda m, b: calls.append(1) or penalty(m, b))
    assert len(calls) == 3 + 3


@on("inductor")
def test_a_gradient_penalty_across_a_break_sees_the_same_dropout(backend):
    plain, batch = sf.make_step(penalty, optim.sgd(0.1)), pairs()
    step, state = sf.compile(plain, backend), plain.init(mlp(nn.Dropout()))
    with pytest.warns(sf.StepfnWarning, match="takes a gradient across a graph break"):
        first = step(state, batch)
    assert_near(first, plain(state, batch))
    assert_same(step(state, batch), first)


@on("aot_eager")
def test_a_later_piece_that_fails_to_compile_repeats_nothing(backend, monkeypatch):
    compile_graph, weights = dynamo.compile_graph, itertools.count(1)

    def fail_on_cos(compiler, graph, *args):
        if graph.graph.find_nodes(op="call_method", target="cos"):
            raise NotImplementedError("no such kernel")
        return compile_graph(compiler, graph, *args)

    def loss_fn(model, x):
        y = model["w"] * x * next(weights)
        graph_break()
        return (y * (x - 1).cos()).mean()

    monkeypatch.setattr(dynamo, "compile_graph", fail_on_cos)
    step = compiled(loss_fn, "auto")
    with pytest.warns(sf.StepfnWarning, match="no such kernel"):
        assert losses(step, step.init(weight(1.0)), 3) == [1, 2, 3]


@on("aot_eager")
@pytest.mark.parametrize("breaks", [False, True])
def test_a_fallback_says_whether_side_effects_were_repeated(backend, breaks):
    calls = []

    def loss_fn(model, x):
        calls.append(1)
        y = model["w"] * x
        if breaks:
            graph_break()
        return (y @ torch.ones(3) if torch.compiler.is_compiling() else y).mean()

    step = compiled(loss_fn, backend)
    with pytest.warns(sf.StepfnWarning, match="runs uncompiled") as caught:
        assert losses(step, step.init(weight(1.0)), 3) == [1, 1, 1]
    assert len(calls) == 3 + breaks
    assert any("happened twice" in str(w.message) for w in caught) == breaks


# Guards


@on("aot_eager")
def test_the_users_names_may_be_like_stepfns(backend):
    settings = params = SimpleNamespace(layout=1)

    def loss_fn(model, x):
        y = (model["w"] * x).mean()
        graph_break()
        return y * settings.layout * params.layout

    step = compiled(loss_fn, backend)
    state = step.init(weight(1.0))
    for settings.layout in (1, 2, 1):
        assert losses(step, state, 1) == [settings.layout**2]


@on("aot_eager", "staged")
def test_a_numpy_array_is_compiled_and_followed(backend):
    scales = np.ones(2, dtype="float32")
    step = compiled(lambda m, x: (m["w"] * x * torch.from_numpy(scales)).mean(), backend)
    state = step.init(weight(1.0))
    assert losses(step, state, 1) == [1]
    scales[0] = 3
    assert losses(step, state, 1) == [2]
    assert sf.compile_report(step).fallbacks == ()


@on("aot_eager", "staged", "recorded")
@pytest.mark.parametrize("kind", ["forward", "pre", "global"])
@pytest.mark.in_turn(3)
def test_a_hook_that_is_added_or_removed_later(backend, kind):
    teacher = nn.Sequential(nn.ReLU())
    step = compiled(lambda m, x: (m["w"] * teacher(x)).mean(), backend)
    state = step.init(weight(1.0))
    register = {
        "forward": lambda: teacher[0].register_forward_hook(lambda m, x, y: 2 * y),
        "pre": lambda: teacher.register_forward_pre_hook(lambda m, x: 2 * x[0]),
        "global": lambda: nn.modules.module.register_module_forward_hook(
            lambda m, x, y: 2 * y if m is teacher else y
        ),
    }[kind]
    assert losses(step, state, 5) == [1] * 5
    with register():
        assert losses(step, state, 1) == [2]
    assert losses(step, state, 1) == [1]


@on("aot_eager", "staged")
def test_a_model_with_a_hook_does_not_share_the_graph_of_one_without(backend):
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    step = compiled(lambda m, x: m(x).mean(), backend)
    assert losses(step, step.init(model), 1) == [2]
    model.register_forward_hook(lambda m, x, y: 3 * y)
    assert losses(step, step.init(model), 1) == [6]


@on("aot_eager")
@pytest.mark.parametrize("breaks", [False, True])
def test_the_limit_on_recompilations_is_reported(backend, breaks):
    config = {}

    def loss_fn(model, x):
        logits = model["w"] * x
        if breaks:
            graph_break()
        return F.cross_entropy(logits, x.argmax(1), label_smoothing=config["smoothing"])

    step = compiled(loss_fn, backend)
    state = step.init(weight(1.0))
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        pytest.warns(sf.StepfnWarning, match="limit on recompilations"),
    ):
        for config["smoothing"] in torch.linspace(0.1, 0.9, 7).tolist():
            step(state, torch.eye(2))
    assert len(sf.compile_report(step).fallbacks) == 1


@on("aot_eager")
def test_dynamos_settings_are_put_back(backend):
    step = compiled(lambda m, x: (m["w"] * x * random.random()).mean(), backend)
    losses(step, step.init(weight()), 1)
    assert torch._dynamo.config.skip_nnmodule_hook_guards
    assert not torch._dynamo.config.use_numpy_random_stream
    torch.compile(lambda x: x * random.randint(1, 2), backend="eager", fullgraph=True)(t(1))


@pytest.mark.compile
def test_a_write_to_a_tensor_that_starts_inside_its_storage_is_seen():
    def written(tensor, write):
        def note(graph, inputs):
            found.extend(map(dynamo.traced_is_written, graph.graph.find_nodes(op="placeholder")))
            return graph.forward

        found = []
        torch.compile(lambda x: x.add_(1) if write else x + 1, backend=note)(tensor)
        return found

    for tensor in (torch.ones(9)[4:].detach(), torch.ones(9)[4:], torch.ones(5)):
        assert (written(tensor, False), written(tensor, True)) == ([False], [True])
