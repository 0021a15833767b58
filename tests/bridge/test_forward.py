"""`forward`, against the module that `to_module` gives."""

import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import padded
import stepfn as sf
from hosts import with_lora
from stepfn import optim
from stepfn_backends.inductor import recorded_forward
from support import assert_near, assert_same, miscompiling, mse, on, t, values

EVERYWHERE = on("eager", "aot_eager", "staged", "recorded", "inductor")
CHEAPLY = on("eager", "aot_eager", "recorded")


def net():
    model = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2)
    )
    model[0].bias.requires_grad_(False)
    return model


def rows(count=5):
    return torch.randn(count, 3), torch.randn(count, 2)


def call(model, x):
    return model(x)


def first_state(model):
    return sf.grad(mse).init(model)


@EVERYWHERE
def test_it_follows_the_state_through_training(backend):
    step = sf.compile(sf.ema(sf.make_step(mse, optim.adam(0.1)), 0.5), backend, donate=True)
    predict, state = sf.compile(sf.forward(call), backend), step.init(net())
    for number in range(4):
        x, was_packed = torch.randn(4, 3), state._packed is not None
        found = [predict(state, x), sf.forward(call)(state, x)]
        assert (state._packed is not None) is was_packed  # or its next step would be slow
        if number == 1:
            graphs = sf.compile_report(predict).graphs
        assert_near(found, [sf.to_module(state).eval()(x)] * 2)
        assert not found[0].requires_grad
        average = sf.averaged(state)
        assert_near(predict(average, x), sf.to_module(average).eval()(x))
        state, _ = step(state, rows())
    assert sf.compile_report(predict).graphs == graphs
    assert not sf.compile_report(predict).fallbacks + sf.compile_report(predict).staged


@CHEAPLY
def test_in_training_mode_it_has_dropout_and_moves_no_buffer(backend):
    state, x = first_state(net()), torch.randn(64, 3)
    before, predict = values(state), sf.compile(sf.forward(call, training=True), backend)
    torch.manual_seed(1)
    found = [predict(state, x), predict(state, x)]
    torch.manual_seed(1)
    assert_near(found, [sf.to_module(state)(x), sf.to_module(state)(x)])
    assert_same(values(state), before)


def act(model, x):
    mean = model(x)
    return {"move": Normal(mean, 1.0).sample(), "pick": Categorical(logits=mean).sample(), "n": 2}


@on("eager", "recorded", "inductor")
def test_it_samples_as_the_module_does(backend):
    state, x = first_state(net()), torch.randn(16, 3)
    policy, module, found = sf.compile(sf.forward(act), backend), sf.to_module(state).eval(), []
    for run in (lambda: policy(state, x)), (lambda: act(module, x)):
        torch.manual_seed(1)
        found.append([run(), run()])
    assert_near(*found)
    assert not torch.equal(found[0][0]["move"], found[0][1]["move"]) and found[0][0]["n"] == 2


@on("eager", "aot_eager", "recorded", seldom=("inductor",))
def test_inside_seeded_it_repeats_from_the_first_call_on(backend):
    state, x = first_state(net()), torch.randn(16, 3)
    policy, found = sf.compile(sf.forward(act), backend), []
    for tag in "a", "a", "b":
        with sf.seeded(state, tag):
            found.append(policy(state, x)["move"])
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


def test_it_copies_no_weight():
    state = first_state(net())
    where = sf.forward(lambda model, _: [p.data_ptr() for p in model[0].parameters()])
    assert where(state, None) == [
        state.params["0.weight"].data_ptr(),
        state.buffers["0.bias"].data_ptr(),
    ]


@on("eager", "aot_eager", "recorded", seldom=("inductor",))
def test_a_result_outlives_a_donation(backend):
    step = sf.compile(sf.make_step(mse, optim.sgd(1.0)), "eager", donate=True)
    state = step.init(model := net())
    policy = sf.compile(sf.forward(lambda m, _: (m[4].bias, Normal(m[4].weight[0], 1.0))), backend)
    bias, normal = policy(state, None)
    step(state, rows())
    assert_same([bias, normal.loc], [model[4].bias, model[4].weight[0]])
    with pytest.raises(sf.DonatedStateError):
        policy(state, None)


@CHEAPLY
def test_it_follows_python_values_shapes_and_the_callers_modes(backend):
    settings, state = {"temperature": 1.0}, first_state(model := net())
    model.eval()
    predict = sf.compile(sf.forward(lambda m, x: m(x) / settings["temperature"]), backend)
    with torch.autocast("cpu", torch.bfloat16):
        assert predict(state, torch.ones(1, 3)).dtype == torch.bfloat16
    with torch.inference_mode():
        assert_near(predict(state, torch.ones(1, 3)), model(torch.ones(1, 3)))
    for count in (1, 1, 2, 3, 4, 5, 6):
        settings["temperature"] = min(settings["temperature"] * 2, 4)
        x = torch.randn(count, 3)
        assert_near(predict(state, x), model(x) / settings["temperature"])


@CHEAPLY
def test_a_function_may_read_values_and_take_numpy(backend):
    state = first_state(model := nn.Linear(3, 2))
    pick = sf.forward(lambda m, x: int(m(torch.as_tensor(x)).argmax()))
    compiled = sf.compile(pick, backend)
    for x in torch.randn(6, 3):
        assert compiled(state, x.numpy()) == model(x).argmax()


@on("recorded")
@pytest.mark.new_dynamo
@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_a_graph_that_fails_half_way_leaves_no_mode_behind(mode, backend):
    def pick(model, x):
        with mode():
            return int(model(x).argmax())

    predict = sf.compile(sf.forward(pick), backend)
    assert predict(first_state(nn.Linear(3, 1)), torch.ones(3)) == 0
    assert sf.compile_report(predict).staged
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert not torch.is_inference_mode_enabled()


@CHEAPLY
def test_a_write_to_a_parameter_is_refused_before_it_is_made(backend):
    state = first_state(nn.Linear(3, 2))
    before, clear = (
        values(state),
        sf.compile(sf.forward(lambda m, x: m.weight.zero_() @ x), backend),
    )
    with pytest.raises(sf.ModelError, match="wrote to"):
        clear(state, torch.ones(3))
    assert_same(values(state), before)


class Remembering(nn.Linear):
    hidden = 0.0

    def forward(self, x):
        self.hidden = self.hidden + super().forward(x)
        return self.hidden


@CHEAPLY
def test_a_memory_in_the_module_is_refused(backend):
    predict, state = sf.compile(sf.forward(call), backend), first_state(Remembering(3, 2))
    with pytest.raises(sf.ModelError, match="'hidden'"):
        for _ in range(2):  # The second is the first that would be wrong.
            predict(state, torch.ones(3))


@CHEAPLY
def test_inside_a_step(backend):
    teacher = sf.forward(call)

    def self_taught(inner, state, x):
        return inner(state, (x, teacher(state, x) + 1))

    step = sf.compile(sf.wrap(sf.make_step(mse, optim.sgd(0.25)), self_taught), backend)
    state, metrics = step(step.init(model := nn.Linear(1, 1)), t(0)[None])
    assert_near([metrics["loss"], state.params["bias"]], [torch.tensor(1.0), model.bias + 0.5])
    assert not sf.compile_report(step).staged


@pytest.mark.slow
def test_generating_with_and_without_an_adapter():
    model = padded.pretrained_kind("llama")[0]
    for param in model.parameters():
        nn.init.normal_(param)
    state, ids = first_state(model := with_lora(model)), torch.tensor([[3, 4, 5], [6, 7, 8]])

    def generate(model, ids):
        return model.generate(ids, max_new_tokens=6, do_sample=True, use_cache=True)

    def reference(model, ids):
        with model.disable_adapter():
            return model(ids).logits

    for fn in generate, reference, generate:
        torch.manual_seed(1)
        found = sf.forward(fn)(state, ids)
        torch.manual_seed(1)
        assert_near(found, fn(model.eval(), ids))


@on("recorded")
@pytest.mark.new_dynamo
def test_a_wrong_graph_is_found(backend):
    def wrong(compiler, graph, real=recorded_forward.lowered):
        run = real(compiler, graph)
        return lambda tensors: [x * 1.01 for x in run(tensors)]

    state, x = first_state(model := nn.Linear(3, 2)), torch.ones(3)
    with mock.patch.object(recorded_forward, "lowered", wrong):
        with pytest.raises(sf.BackendError, match="different results"):
            sf.compile(sf.forward(call), backend)(state, x)
        with pytest.warns(sf.StepfnWarning, match="different results"):
            assert_near(sf.compile(sf.forward(call))(state, x), model(x))
        assert_near(sf.compile(sf.forward(call), verify=False)(state, x), model(x) * 1.01)


@on("aot_eager")
def test_a_wrong_stage_is_found(backend):
    predict = sf.compile(sf.forward(lambda model, x: model(x).tanh()), backend)
    refusal = pytest.raises(sf.BackendError, match="different results")
    with miscompiling(), mock.patch("support.flat_tanh", torch.sigmoid), refusal:
        predict(first_state(nn.Linear(3, 2)), torch.ones(3))


def test_it_prints_pickles_and_checks_its_arguments():
    predict = pickle.loads(pickle.dumps(sf.compile(sf.forward(call, True), "eager")))
    assert repr(predict) == "compile(forward(call, training=True), backend='eager')"
    with pytest.raises(sf.StateError, match="Expected a TrainState"):
        predict(nn.Linear(1, 1), t(1))
    with pytest.raises(sf.StateError, match="unstack"):
        predict(sf.stack([first_state(nn.Linear(1, 1))] * 2), t(1))
    with pytest.raises(sf.ArgumentError, match="fn"):
        sf.forward(None)
