"""`skip_if`, against a plain loop that leaves those batches out."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, dot, mse, on, plain_loop, run, t, weight
from zoo import mlp, pairs

STEP = sf.optimize(sf.accumulate(sf.grad(dot), 2), optim.sgd(1.0))


def with_peak(model, x):
    return sf.Loss((model["w"] * x).sum(), len(x), {"peak": sf.Max(x.max())})


PEAKS = sf.optimize(sf.accumulate(sf.grad(with_peak), 2), optim.sgd(1.0))


@on("eager", "blind", "aot_eager", "recorded", seldom=["inductor"])
def test_it_is_a_plain_loop_without_those_batches(backend):
    def loss_fn(model, batch):
        return sf.Loss.from_mean(mse(model, batch), 1, {"target": batch[1].abs().max()})

    model, batches = mlp(nn.BatchNorm1d(5)).double(), [pairs() for _ in range(6)]
    batches = [
        (x.double(), y.double() * (99 if i in (1, 4) else 1)) for i, (x, y) in enumerate(batches)
    ]
    step = sf.ema(sf.make_step(loss_fn, optim.adamw(0.01, eps=1e-3)), 0.5)
    step = sf.compile(sf.skip_if(step, lambda m: m["target"] > 20), backend, donate=True)
    state, history = run(step, step.init(model), batches)
    kept = [batches[index] for index in (0, 2, 3, 5)]
    expected, _ = plain_loop(model, mse, kept, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3))
    assert_holds(state, expected)
    assert [bool(m["skipped"]) for m in history] == [False, True, False, False, True, False]
    assert [int(n) for n in state.counters] == [6, 4, 2]
    report = sf.compile_report(step)
    assert not (report.graph_breaks or report.recompilations or report.fallbacks)


def test_it_sees_merged_metrics_and_takes_an_empty_batch(backend):
    step = sf.compile(sf.skip_if(PEAKS, lambda m: m["peak"] > 5), backend)
    state, history = run(step, step.init(weight()), [t(9, 1), None, t(1, 3)])
    assert state.params["w"] == -2 and [m["applied"] for m in history] == [False, False, True]


def test_guards_add_up_and_each_skip_has_its_cause():
    step = sf.skip_if(
        sf.skip_spikes(sf.skip_nonfinite(PEAKS), "grad_norm", limit=50), lambda m: m["peak"] == 7
    )
    batches = [t(7, 1), t(99, 99), t(torch.nan, 1), t(1, 3), t(1, 7)]
    state, history = sf.fit(step, step.init(weight()), batches, max_epochs=1, progress=False)
    assert state.params["w"] == -2
    assert history.skips == {"predicate": 2, "spike": 1, "nonfinite": 1}
    assert sf.explain(step, state, t(7, 1)).cause == "predicate"


def test_each_member_of_a_stack_decides_alone():
    step = sf.skip_if(STEP, lambda m: m["loss"] > 0)
    state, _ = sf.vmap(step)(sf.stack([step.init(weight(w)) for w in (1.0, -1.0)]), t(2, 2))
    assert state.params["w"].tolist() == [1, -3]


def test_a_predicate_cannot_change_the_metrics():
    step = sf.skip_if(STEP, lambda m: m["grad_norm"].mul_(0) > 0)
    assert step(step.init(weight()), t(3))[1]["grad_norm"] == 3


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        (lambda m: m["typo"] > 0, "reads 'typo'"),
        (lambda m: m["loss"], "float32 tensor"),
        (lambda m: None, "returned None"),
    ],
)
@on("eager", "aot_eager")
def test_a_bad_predicate_costs_no_state(predicate, message, backend):
    step = sf.compile(sf.skip_if(STEP, predicate), backend, donate=True)
    state = step.init(weight())
    with pytest.raises(sf.CompositionError, match=message):
        step(state, t(1, 2))
    assert state.params["w"] == 0
