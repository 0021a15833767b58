"""When `fit` stops, and what it does on the way."""

import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import stepfn as sf
from stepfn import loop, optim
from stepfn.loop import _feed, _fit, _update_counter
from support import assert_same, dot, mse, on, run, t, weight
from zoo import mlp, pairs

STEP = sf.make_step(dot, optim.sgd(1.0))
NAN = t(torch.nan)
fit = partial(sf.fit, progress=False)


def train(data, step=STEP, **options):
    state, history = fit(step, step.init(weight()), data, **options)
    return state.params["w"].tolist(), history


@on("eager", "blind", "aot_eager", "recorded")
def test_it_is_the_bare_loop_and_consumes_nothing(backend):
    step = sf.compile(sf.make_step(mse, optim.adam(0.1)), backend, donate=True)
    first, data = step.init(mlp(nn.Dropout())), [pairs() for _ in range(3)]
    state, _ = fit(step, first, data, max_epochs=2)
    assert_same(state, run(step, first, data * 2)[0])


@pytest.mark.parametrize(
    ("limits", "w", "stopped"),
    [
        ({"max_updates": 10}, -10, "max_updates"),
        ({"max_updates": 0}, 0, "max_updates"),
        ({"max_updates": 10, "max_epochs": 2}, -6, "max_epochs"),
        ({"max_updates": 5, "max_epochs": 2}, -5, "max_updates"),
        ({"max_seconds": 0}, 0, "max_seconds"),
    ],
)
def test_the_first_limit_stops_it_exactly(limits, w, stopped):
    found, history = train([t(1), NAN, t(1), None, t(1)], **limits)
    assert (found, history.updates, history.stopped) == (w, -w, stopped)


def test_a_time_budget_and_no_batch_drawn_in_vain():
    data = iter([t(1)] * 9)
    clock = mock.Mock(monotonic=lambda: -data.__length_hint__())  # Each batch takes a second.
    with mock.patch.object(_fit, "time", clock):
        assert train(data, max_seconds=2.5)[0] == -3
    assert train(data, max_updates=2)[0] == -2 and len(list(data)) == 4


def test_windows_with_a_short_last_one():
    step = sf.make_step(dot, optim.sgd(0.1))
    assert train([t(1)] * 6, step, window=4, max_epochs=1)[0] == pytest.approx(-0.2)
    assert train([t(1)] * 6, sf.accumulate_calls(step, 4), max_epochs=1)[0] == pytest.approx(-0.2)


def test_triggers_fire_once_per_count_despite_skips(tmp_path):
    calls = []

    def note(name):
        return lambda state, metrics: calls.append((name, int(state.counters.updates)))

    hooks = [loop.every(when, note(when)) for when in (2, "epoch", "validation")]
    validation = loop.Validation([t(1)], every=3)
    data = [NAN, t(1), t(1), NAN, NAN, t(1), NAN]
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "keep": None}
    _, history = train(data, max_updates=7, hooks=hooks, validation=validation, **options)
    expected = [(2, 2), ("validation", 3), ("epoch", 3), (2, 4), (2, 6), ("validation", 6)]
    assert calls == [*expected, ("epoch", 6), ("validation", 7)]
    assert [v["loss"] for v in history.validations] == [-3, -6, -7]
    assert sorted(int(path.name[5:]) for path in tmp_path.iterdir()) == [6, 9, 13, 16]


def test_a_hook_can_stop_it():
    w, history = train([t(1)], hooks=lambda state, metrics: state.params["w"] < -2.5)
    assert (w, history.stopped) == (-3, "hook")


def test_the_device_is_read_only_when_a_decision_needs_it():
    with mock.patch.object(
        _update_counter.UpdateCounter,
        "read",
        autospec=True,
        side_effect=_update_counter.UpdateCounter.read,
    ) as spy:
        train([t(1)], max_updates=150)
    assert spy.call_count <= 3


def scripted(*scores, **options):
    return loop.Validation(
        lambda state: {"score": scores[int(state.counters.updates) - 1]},
        1,
        monitor="score",
        **{"maximize": False, **options},
    )


@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_it_stops_early_and_restores_the_best(saving, sign, tmp_path):
    scores = [sign * x for x in (torch.nan, 5, 3, 2.95, torch.nan, 4, 0)]
    validation = scripted(*scores, patience=3, min_delta=0.1, maximize=sign < 0)
    step, options = (
        sf.compile(STEP, "eager", donate=True),
        {"checkpoint_dir": tmp_path} if saving else {},
    )
    for _ in range(2):  # With checkpoints, the second call finds the run finished.
        w, history = train([t(1)], step, validation=validation, keep=1, **options)
        assert (w, history.updates, history.stopped) == (-3, 6, "patience")
        assert (history.best["updates"], history.best["score"]) == (3, 3 * sign)


def test_a_plateau_lowers_the_rate_across_a_resume(tmp_path):
    validation = scripted(*[1] * 8, lr_patience=2, lr_factor=0.5, min_lr_scale=0.2)
    rates = []
    for updates in (2, 4, 8):
        options = {"validation": validation, "checkpoint_dir": tmp_path, "log_every": 1}
        rates += [record["lr"] for record in train([t(1)], max_updates=updates, **options)[1]]
    assert rates == [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.2]


def test_validation_by_epoch_and_without_training():
    _, history = train([t(1)] * 2, max_epochs=2, validation=[t(1), t(3, 5)])
    assert [(v["epoch"], v["loss"]) for v in history.validations] == [(1, -6), (2, -12)]
    assert train([], max_updates=0, validation=[t(1)])[1].validations[0]["weight"] == 1


@pytest.mark.parametrize(
    ("step", "batch", "cause"),
    [
        (STEP, NAN, "in 4, the loss or the gradient was not finite"),
        (STEP, None, "weight of zero"),
        (sf.skip_spikes(STEP, "grad_norm", limit=5), t(9), "found a spike"),
        (sf.make_step(dot, optim.sgd(), precision="fp16"), t(1e37), "overflowed"),
        (sf.optimize(sf.drop_nonfinite(sf.grad(dot)), optim.sgd()), NAN, "was dropped"),
    ],
)
def test_too_many_skips_in_a_row_say_why(step, batch, cause, tmp_path):
    data = itertools.chain([batch] * 3, [t(1)], itertools.repeat(batch))
    with pytest.raises(sf.SkipError, match=f"after update 1: .*{cause}") as caught:
        train(data, step, max_updates=9, max_skips=4, checkpoint_dir=tmp_path)
    assert caught.value.state.counters.steps == 8 and sum(caught.value.history.skips.values()) == 7
    assert (tmp_path / "step-00000008").exists()


def test_a_run_without_an_update_warns():
    with pytest.warns(sf.StepfnWarning, match="applied no update"):
        train([NAN], max_epochs=2)


def test_a_dropped_microbatch_is_replaced_a_bounded_number_of_times():
    step = sf.optimize(sf.accumulate(sf.drop_nonfinite(sf.grad(dot))), optim.sgd(1.0))
    data = [t(2), NAN, NAN, t(4), t(10), NAN, NAN, NAN, t(100)]
    w, history = train(data, step, window=2, redraws=2, max_epochs=1)
    assert (w, history[0]["dropped"], history.updates) == (-3 - 10 - 100, 5, 3)


def test_set_epoch_reaches_the_sampler():
    seen, sampler = [], DistributedSampler(range(6), num_replicas=1, rank=0)
    data = DataLoader(range(6), 6, sampler=sampler, collate_fn=lambda x: seen.append(x) or t(1))
    train(data, max_epochs=2)
    sampler.set_epoch(1)
    assert seen[1] == list(sampler) != seen[0]


def test_a_later_call_shuffles_anew():
    seen, before = [], torch.get_rng_state()
    data = DataLoader(range(9), 9, True, collate_fn=lambda x: seen.append(x) or t(1))
    state, _ = fit(STEP, STEP.init(weight(), seed=0), data, max_epochs=2)
    fit(STEP, state, data, max_epochs=1)
    torch.set_rng_state(before)
    list(data), list(data)
    assert seen[:2] == seen[3:] and len(set(map(tuple, seen))) == 3


def test_each_pass_over_a_sampler_has_a_new_order_in_fit_and_out_of_it():
    seen, sampler = [], loop.Sampler(9, 9)
    data = DataLoader(range(9), batch_sampler=sampler, collate_fn=lambda x: seen.append(x) or t(1))
    list(data), train(data, max_epochs=2), train(data, max_updates=1), list(data)
    sampler.set_epoch(0)
    assert seen == [next(iter(sampler)) for _ in range(5)] and len(set(map(tuple, seen))) == 5


def test_two_runs_in_threads_give_the_bits_that_they_give_alone():
    def slowly(value):
        time.sleep(0.002)  # so that the other thread runs while this one has the generators
        return value

    def run_one(seed):
        drawn = DataLoader(
            range(3), collate_fn=lambda _: [torch.rand_like(slowly(x)) for x in batch]
        )
        data = DataLoader(range(6), batch_sampler=loop.Sampler(6, 2), collate_fn=lambda _: batch)
        state, history = fit(step, states[seed], data, max_updates=15, validation=drawn)
        return state.params, torch.tensor([x["loss"] for x in history.validations])

    step, batch = sf.make_step(lambda model, x: mse(model, slowly(x)), optim.adam()), pairs()
    states = [step.init(mlp(nn.Dropout()), seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run_one, range(2)))
    assert_same(together, [run_one(0), run_one(1)])


def test_data_may_wait_for_a_thread_that_runs_a_step_or_a_fit():
    def data(work):
        yield pool.submit(work).result()

    with ThreadPoolExecutor(1) as pool, mock.patch.object(_feed, "_MOST_SECONDS", 0.1):
        stepped = data(lambda: STEP(STEP.init(weight()), t(2))[0].params["w"][None])
        assert train(stepped, max_epochs=1)[0] == 2
        with pytest.warns(sf.StepfnWarning, match="stops waiting"):
            assert train(data(lambda: t(train([t(3)], max_epochs=1)[0])), max_epochs=1)[0] == 3


def test_a_stack_of_states():
    state = sf.stack([STEP.init(weight())] * 2).with_lr_scale([1, 2])
    state, history = sf.fit(sf.vmap(STEP), state, [t(1), NAN], max_updates=3, validation=[t(1)])
    assert state.params["w"].tolist() == history.validations[-1]["loss"] == [-3, -6]


def test_an_error_carries_the_state():
    with pytest.raises(sf.BatchError, match="generator, and is used up") as caught:
        train(iter([t(1)] * 2), max_updates=5)
    assert (caught.value.state.params["w"], caught.value.history.stopped) == (-2, "error")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "is empty"),
        ({"data": t(1, 2)}, r"pass \[batch\]"),
        ({"max_epochs": None}, "Nothing would stop"),
        ({"max_updates": 2.5}, "whole number"),
        ({"step": sf.eval_step(STEP.grads)}, "takes a training step"),
        ({"step": sf.optimize(sf.grad(dot), optim.sgd()), "window": 2}, "no accumulate"),
        ({"checkpoint_dir": Path(__file__, "run"), "data": [None]}, "Cannot write"),
        ({"redraws": 1}, "drop_nonfinite"),
        ({"validation": iter([t(1)])}, "one pass would use up"),
        ({"validation": loop.Validation([t(1)], monitor="acc", maximize=True)}, "monitor is 'acc'"),
        ({"log": "log.jsonl"}, "JsonLines"),
        ({"hooks": lambda state, metrics: state}, "returned a state"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sf.StepfnError, match=message):
        train(**{"data": [t(1)], "max_epochs": 1, **options})


def twice(inner, state, batch):
    return inner(inner(state, batch)[0], batch)


@on("eager", "blind")
def test_a_call_that_makes_several_updates_counts_them_all(backend, tmp_path):
    seen = []
    w, history = train(
        [t(1)],
        sf.wrap(STEP, twice),
        max_updates=12,
        hooks=loop.every(3, lambda state, _: seen.append(int(state.counters.updates))),
        validation=loop.Validation(lambda state: {"loss": 1}, 5),
        checkpoint_dir=tmp_path,
        checkpoint_every=7,
    )
    assert (w, history.updates, seen) == (-12, 12, [4, 6, 10, 12])
    assert [v["updates"] for v in history.validations] == [6, 10, 12]
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == [6, 8, 12]


UNGUARDED = sf.optimize(sf.grad(dot), optim.sgd(1.0))


def test_a_run_that_diverges_warns_and_keeps_its_last_finite_checkpoint(tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "keep": 1, "max_epochs": 1}
    with pytest.warns(sf.StepfnWarning) as said:
        train([t(1), t(1), NAN, t(1), t(1)], UNGUARDED, **options)
    assert ["skip_nonfinite" in str(w.message) for w in said] == [True, False]
    assert "last finite checkpoint" in str(said[1].message)
    assert train(iter([t(1)] * 5), UNGUARDED, **options)[0] == -5
    with pytest.warns(sf.StepfnWarning, match="skip_nonfinite"):
        train([NAN], UNGUARDED, max_epochs=1)


def test_an_infinite_first_value_and_a_diverged_member_are_still_saved(tmp_path):
    options = {"max_updates": 2, "checkpoint_dir": tmp_path / "mask"}
    fit(STEP, STEP.init({**weight(), "mask": t(-torch.inf)}), [t(1)], **options)
    assert (tmp_path / "mask" / "step-00000002").exists()
    state = sf.stack([STEP.init(weight())] * 2).with_lr_scale([1, 1e30])
    fit(sf.vmap(STEP), state, [t(1e15)], max_updates=2, checkpoint_dir=tmp_path / "sweep")
    assert (tmp_path / "sweep" / "step-00000002").exists()


def test_evaluation_starts_from_the_initial_carry():
    step = sf.make_step(
        lambda w, x, c: sf.Loss(w * 0 + c.carry.sum(), 1, carry=c.carry + 1), optim.sgd()
    )
    state, history = fit(
        step, step.init(t(0).sum(), carry=t(10)), [t(1)], max_updates=3, validation=[t(1)] * 2
    )
    evaluate = partial(sf.evaluate, sf.eval_step(step.grads), batches=[t(1)] * 2)
    assert (state.carry, history.best["loss"], evaluate(state)["loss"]) == (13, 10.5, 10.5)
    assert evaluate(state.replace(carry=t(1, 2)))["loss"] == 4


def test_no_metric_is_lost_by_its_name():
    names = ["step", "updates", "epoch", "seconds", "skipped/empty", "tokens_per_second"]
    values = {name: 70.0 + n for n, name in enumerate([*names, "metrics/step"])}
    step, log = sf.make_step(lambda m, x: sf.Loss(m["w"] * 1, 1, values), optim.sgd()), []
    validation = loop.Validation([t(1)], monitor="epoch", maximize=False, patience=1)
    _, history = train([t(1)], step, validation=validation, log=log.append)
    assert set(values.values()) <= set(log[0].values())
    assert (log[0]["step"], log[0]["epoch"], log[0]["metrics/epoch"]) == (1, 1, 72)
    assert {name: log[1][f"validation/{name}"] for name in values} == values
    assert (history.best["epoch"], history.best["metrics/epoch"]) == (1, 72)


def test_a_thread_that_prefetches_gets_no_number_twice():
    drawn = []

    def load():
        drawn.append(torch.rand((), dtype=torch.float64).item())
        return t(1)

    def prefetched():
        """It draws while fit waits for a batch, and in the hook while fit does not."""
        for _ in range(4):
            yield pool.submit(load).result()

    with ThreadPoolExecutor(1) as pool:
        train(prefetched(), max_epochs=1, hooks=lambda *_: pool.submit(load).result() is None)
    assert len(set(drawn)) == len(drawn) == 8


def test_the_core_does_not_import_the_loop():
    script = "import sys, stepfn; assert 'stepfn.loop' not in sys.modules; stepfn.fit"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
