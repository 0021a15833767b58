"""A whole step as one graph on the CPU: when it is one, and that no law bends for it."""

import copy
import gc
import pickle
import random
import re
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import players
import stepfn as sf
import test_arithmetic
from stepfn import optim
from stepfn_backends.inductor import Inductor
from stepfn_backends.recording import cache
from stepfn_backends.tracing import dynamo
from support import assert_holds, assert_near, assert_same, dot, mse, on, plain_loop, run, t, weight
from zoo import mlp, pairs

pytestmark = pytest.mark.new_dynamo
recorded = on("recorded")
SGD = optim.sgd(1.0)


def compiled(loss_fn=dot, optimizer=SGD, **options):
    return sf.compile(sf.make_step(loss_fn, optimizer, **options), donate=True)


def assert_one_graph(step):
    report = sf.compile_report(step)
    assert (report.graphs, report.staged, report.fallbacks) == (1, (), ())


@on("inductor")
def test_kernels_give_the_plain_loops_numbers_through_a_skip(backend):
    model, batches = mlp(nn.BatchNorm1d(5)), [pairs() for _ in range(5)]
    spoilt = (batches[0][0] * torch.nan, batches[0][1])
    step = compiled(mse, optim.adamw(0.01, eps=1e-3), clip=0.5)
    state, history = run(step, step.init(model, seed=0), [*batches[:2], spoilt, *batches[2:]])
    expected, losses = plain_loop(
        model, mse, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), clip=0.5
    )
    assert_holds(state, expected)
    assert [m["loss"].item() for m in history if m["applied"]] == pytest.approx(losses)
    assert [int(n) for n in state.counters] == [6, 5, 1] and state.rng.tolist() == [0, 6]
    assert_one_graph(step)


@pytest.mark.parametrize(
    "known_answer",
    [
        test_arithmetic.test_bf16_gradients_are_summed_in_fp32,
        test_arithmetic.test_clipping_sees_unscaled_gradients,
    ],
)
@on("inductor")
def test_kernels_keep_half_precision_right(known_answer, backend):
    known_answer(backend)


@on("inductor")
def test_dropout_is_that_of_the_stages_and_of_scan(backend, monkeypatch):
    def loss_fn(model, x):
        return sf.Loss((model * F.dropout(x, 0.5)).sum(), 1)

    plain = sf.make_step(loss_fn, optim.sgd(optim.linear(1.0, 0.5, 2)), microbatches=2)
    step, first = sf.compile(plain), plain.init(torch.zeros(2, 64)[0])
    batches, before = torch.tensor([[[1.0], [4.0]]] * 2).expand(2, 2, 64), torch.get_rng_state()
    state, _ = run(step, first, batches)
    assert_one_graph(step)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(state.params.unique()) > 8  # of 16, if all four masks differ
    assert_same(sf.compile(sf.scan(plain))(first, batches)[0], state)
    monkeypatch.setattr(Inductor, "records", False)
    assert_same(run(sf.compile(plain), first, batches)[0], state)


@recorded
def test_a_sequence_is_one_graph(backend):
    critic, generator = players.parts(microbatches=1)
    step = sf.compile(sf.sequence(critic=critic, generator=generator), donate=True)
    model, batches = players.players(), [players.samples() for _ in range(3)]
    assert_holds(run(step, step.init(model), batches)[0], players.plain_game(model, batches)[0])
    assert_one_graph(step)


@recorded
def test_a_packed_state_is_a_state_like_any_other(backend, tmp_path):
    plain = sf.ema(sf.make_step(mse, optim.adam(0.1, eps=1e-3), precision="fp16"), 0.5)
    step, batch = sf.compile(plain), pairs()
    first = step.init(mlp(nn.BatchNorm1d(5)))
    expected = step(first, batch)[0].clone()

    def saved(state):
        sf.save(state, tmp_path / "state")
        return sf.load(tmp_path / "state", first)

    def fresh():
        state, _ = step(first, batch)
        assert state._packed is not None
        return state

    def traced(state):
        return torch.compile(lambda s: s.replace(carry=None), backend="eager", fullgraph=True)(
            state
        )

    pickled = pickle.loads(pickle.dumps(fresh()))
    for state in (copy.copy(fresh()), copy.deepcopy(fresh()), pickled, saved(fresh())):
        assert_same(state, expected)
    assert_same(traced(fresh()), expected)
    assert_same(step(fresh(), batch), step(expected, batch))
    assert step(fresh().with_lr_scale(0), batch)[1]["lr"] == 0


@recorded
def test_donation_is_loud_and_old_metrics_stay(backend):
    step = compiled()
    old, first = step(step.init(weight()), t(1))
    sharer = old.replace(carry=None)
    new, _ = step(old, t(1))
    newest, _ = step(new, t(1))
    for state in (old, sharer, new):
        with pytest.raises(sf.DonatedStateError):
            step(state, t(1))
    assert (first["loss"], newest.params["w"]) == (0, -3)


@recorded
def test_an_evaluated_state_shares_the_fate_of_its_parameters(backend):
    step = compiled()
    evaluation, state = sf.compile(sf.eval_step(step.grads)), step.init(weight(2.0))
    evaluated, metrics = evaluation(state, t(3))
    step(state, t(1))
    with pytest.raises(sf.DonatedStateError):
        evaluation(evaluated, t(3))
    assert metrics["loss"] == 6
    assert_one_graph(evaluation)


@recorded
def test_python_values_and_outside_tensors_are_followed(backend):
    config = SimpleNamespace(gain=1, shift=t(0))
    step = compiled(lambda m, b: dot(m, config.gain * b["x"] + config.shift))
    state = step.init(weight())
    for config.gain, config.shift, path in [(1, t(0), "a"), (1, t(10), "b"), (100, t(0), "c")]:
        state, _ = step(state, {"x": t(1), "path": path})
    assert state.params["w"] == -112
    assert len(causes := sf.compile_report(step).recompilations) == 1, causes


@recorded
def test_equal_models_share_a_recording_and_others_do_not(backend):
    step, batch = compiled(mse), pairs()
    for slope in (0.1, 0.1, 0.5):
        model = mlp(nn.LeakyReLU(slope))
        expected, _ = plain_loop(model, mse, [batch] * 2, lambda p: torch.optim.SGD(p, 1.0))
        assert_holds(run(step, step.init(model), [batch] * 2)[0], expected)
    assert sf.compile_report(step).graphs == 2


@recorded
def test_a_third_shape_runs_in_stages(backend):
    step = compiled()
    state, _ = run(step, step.init(weight()), [torch.ones(n) for n in (2, 3, 4, 2)])
    assert state.params["w"] == -4
    assert "more than two shapes" in sf.compile_report(step).staged[0]


@recorded
def test_a_value_that_keeps_changing_ends_in_stages(backend, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ALIKE", 1)
    gain = [1.0]
    step = compiled(lambda m, x: dot(m, gain[0] * x))
    state = step.init(weight())
    for gain[0] in (1.0, 2.0, 4.0):
        state, _ = step(state, t(1))
    assert state.params["w"] == -7 and "traced 1 times" in sf.compile_report(step).staged[0]


@recorded
def test_a_failed_check_raises_its_own_error_and_consumes_nothing(backend):
    step = compiled(
        lambda m, x: sf.Loss(m["w"] * x.sum(), x.sum()), optim.sgd(lambda n: 2.0 - 2 * n)
    )
    state, _ = step(step.init(weight()), t(1))
    with pytest.raises(sf.LossError, match="must not be negative"):
        step(state, t(-1))
    state, _ = step(state, t(1))
    with pytest.raises(sf.ArgumentError, match="lr gives"):
        step(state, t(1))
    assert state.params["w"] == -2 and state.counters.steps == 2


@recorded
def test_a_bare_mean_counts_by_its_labels(backend):
    step = compiled(lambda m, b: F.cross_entropy(m(b[0]), b[1]), microbatches=2)
    x, labels = torch.randn(4, 4), torch.tensor([0, 1, 1, 0])
    state, _ = step(step.init(mlp()), (x, labels))
    labels[1] = -100
    wanted = F.cross_entropy(sf.to_module(state)(x), labels)
    metrics = step(state, (x, labels))[1]
    assert metrics["weight"] == 3
    torch.testing.assert_close(metrics["loss"], wanted)
    assert_one_graph(step)


@recorded
def test_a_write_to_a_parameter_in_a_later_part_is_refused(backend):
    def writes(model, x):
        with torch.no_grad():
            model["w"].clamp_(min=0)
        return dot(model, x)

    step = sf.compile(sf.sequence(a=sf.make_step(dot, SGD), b=sf.make_step(writes, SGD)))
    with pytest.raises(sf.ModelError, match="wrote to"):
        step(step.init(weight()), t(1))


LOG = []
PLAIN = sf.make_step(dot, SGD)


def logs(inner, state, batch):
    LOG.append(1)
    return inner(state, batch)


def branches(inner, state, batch):
    return inner(state, batch if batch.sum() > 0 else -batch)


@recorded
@pytest.mark.parametrize(
    ("plain", "cause"),
    [
        (sf.wrap(PLAIN, logs), "changes .*LOG"),
        (sf.wrap(PLAIN, branches), r"test_recording.py:\d+"),
        (sf.wrap(PLAIN, lambda f, s, x: f(s, x + 0 * random.random())), r"test_recording.py:\d+"),
        (sf.make_step(lambda m, x: dot(m, x.bernoulli()), SGD), "own generator"),
        (sf.make_step(dot, SGD, microbatches=9), "all its passes"),
        (sf.optimize(sf.split_on_oom(sf.grad(dot)), SGD), r"split_on_oom\(\) needs Python"),
    ],
)
def test_what_is_more_than_tensor_work_runs_in_stages(backend, plain, cause):
    LOG.clear()
    step = sf.compile(plain, donate=True)
    assert run(step, step.init(weight()), [torch.ones(9)] * 3)[0].params["w"] == -3
    (why,) = sf.compile_report(step).staged
    assert re.search(cause, why), why
    assert len(LOG) == (3 if "LOG" in cause else 0)


@recorded
def test_a_torch_that_refuses_every_step_is_told_of(backend, monkeypatch, request):
    monkeypatch.setattr(dynamo, "_is_put_back", lambda *_: False)
    cache._why_none_is_traced.cache_clear()
    request.addfinalizer(cache._why_none_is_traced.cache_clear)
    step = compiled()
    with pytest.warns(sf.StepfnWarning, match="not as stepfn expects.*in stages"):
        assert run(step, step.init(weight()), [t(1)] * 2)[0].params["w"] == -2


@recorded
def test_a_torch_whose_private_parts_differ_gets_the_stages(backend, monkeypatch):
    monkeypatch.delattr("torch._dynamo.convert_frame.DynamoOutput.build_guards", raising=True)
    monkeypatch.setattr(Inductor, "fuse", lambda *args, otherwise: otherwise())
    monkeypatch.setattr(
        Inductor, "run", lambda self, stage, key, work, shapes=(), bucket_bytes=0: work(stage)
    )
    step = compiled()
    with pytest.warns(sf.StepfnWarning, match="build_guards"):
        assert run(step, step.init(weight()), [t(1)] * 2)[0].params["w"] == -2


@on("inductor")
def test_a_memory_budget_keeps_fewer_activations(backend):
    def saved_bytes(**options):
        step = sf.compile(sf.make_step(mse, optim.sgd(0.1)), options=options)
        saved = []
        step(step.init(model), batch)  # with the trial, whose uncompiled pass keeps everything
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            state, _ = step(step.init(model), batch)
        assert_near(state.params, dict(expected.named_parameters()))
        return sum(x.nbytes for x in saved)

    model, batch = mlp(nn.Linear(5, 5), nn.Linear(5, 5)), pairs(64)
    expected, _ = plain_loop(model, mse, [batch], lambda p: torch.optim.SGD(p, 0.1))
    assert saved_bytes(activation_memory_budget=0.0) < saved_bytes(activation_memory_budget=1.0) / 2


def test_options_that_no_compiler_takes_are_refused():
    with pytest.raises(sf.ArgumentError, match="'max_autotun'"):
        sf.compile(PLAIN, "inductor", options={"max_autotun": True}).init(weight())
    with pytest.raises(sf.ArgumentError, match="eager backend takes no options"):
        sf.compile(PLAIN, "eager", options={"max_autotune": True}).init(weight())


@on("recorded")
def test_fp64_scalars_in_the_state_compile_nothing_more(backend):
    step = sf.compile(sf.accumulate_calls(sf.make_step(dot, optim.sgd(1.0)), 2), backend, True)
    state = step.init(weight())
    for scale in (0.5, 0.25):
        state, _ = run(step, state.with_lr_scale(scale), [t(2), t(6)])
    assert state.params["w"] == -4 * (0.5 + 0.25) and sf.compile_report(step).graphs == 1


@on("recorded")
def test_the_state_that_was_traced_is_not_kept_alive(backend):
    step = sf.compile(sf.make_step(dot, optim.adam()), backend)
    state = step.init(weight())
    first = weakref.ref(state.params["w"].untyped_storage())
    state, _ = run(step, state, [t(1)] * 2)
    gc.collect()
    assert first() is None and sf.compile_report(step).staged == ()


@on("recorded")
def test_an_import_in_another_thread_does_not_spoil_a_trace(backend, monkeypatch):
    errors, usual = [RuntimeError("dictionary changed size during iteration")], cache.Trace

    def racing(*args):
        if errors:
            raise errors.pop()
        return usual(*args)

    monkeypatch.setattr(cache, "Trace", racing)
    step = compiled()
    assert step(step.init(weight()), t(1))[0].params["w"] == -1
    assert_one_graph(step)
