"""`fit` on steps that are made of steps."""

import pytest
import torch

import stepfn as sf
from players import critic_loss, parts, plain_game, players, samples, without_real
from stepfn import loop, optim
from support import assert_holds, assert_same, dot, t, weight

STEP = sf.make_step(dot, optim.sgd(1.0))


def game():
    critic, generator = parts()
    step = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
    return sf.compile(step, "eager", donate=True)


def test_a_game_is_logged_validated_and_resumed(tmp_path, capsys):
    step, model, batches = game(), players(), [samples() for _ in range(4)]
    batches[1] = without_real(batches[1])
    options = {"validation": [batches[0]], "checkpoint_dir": tmp_path, "log_every": 4}
    _, history = sf.fit(step, step.init(model), batches, max_epochs=1, **options)
    trained, losses = plain_game(model, batches, 2, 2)
    record, scores = history.records[0], history.validations[0]
    assert record["critic/loss"] == pytest.approx(sum(losses["critic"]) / 6)
    assert record["generator/loss"] == pytest.approx(sum(losses["generator"]) / 2)
    assert (record["critic/applied"], record["generator/applied"], record["applied"]) == (3, 2, 4)
    assert record["critic/skipped/nonfinite"] == 1 and record["generator/lr"] == 0.01
    assert history.skips == {"critic/nonfinite": 1} and "generator/loss" in capsys.readouterr().err
    assert scores["critic/loss"] == pytest.approx(critic_loss(trained, batches[0]).total.item() / 6)
    state, _ = sf.fit(step, step.init(model), batches, max_updates=7, **options)
    assert_holds(state, plain_game(model, batches + batches[:3], 2, 2)[0])


def test_the_best_state_goes_by_a_parts_metric():
    step = sf.sequence(a=STEP, b=STEP)
    validation = loop.Validation([t(-1)], monitor="a/loss", patience=2)
    state, history = sf.fit(
        step, step.init(weight()), [t(1)], validation=validation, progress=False
    )
    assert state.params["w"] == -2 and history.stopped == "patience"
    with pytest.raises(sf.ArgumentError, match="a/loss"):
        sf.fit(step, state, [t(1)], validation=loop.Validation([t(1)], patience=2), progress=False)


def test_one_part_that_keeps_skipping_ends_the_run(tmp_path):
    step, model, batch = game(), players(), without_real(samples())
    options = {"max_skips": 3, "save_first_skip": tmp_path / "skip", "progress": False}
    with pytest.raises(sf.SkipError, match=r"(?s)3 steps of the part 'critic'.*batch\['real'\]"):
        sf.fit(step, step.init(model), [samples(), batch, batch, batch], max_epochs=9, **options)
    assert sf.load(tmp_path / "skip", step.init(model)).counters.steps == 1


def test_scan_stops_at_the_first_call_that_reaches_the_limit():
    data = [torch.tensor([[1.0, 1.0], [torch.nan, 0.0], [2.0, 4.0]])]
    options = {"max_updates": 5, "log_every": 3, "validation": [t(1)], "progress": False}
    state, history = sf.fit(sf.scan(STEP), STEP.init(weight()), data, **options)
    assert (state.params["w"], history.updates, history.skips) == (-12, 6, {"nonfinite": 3})
    assert [(r["applied"], r["grad_norm"]) for r in history if "applied" in r] == [(2, 2)] * 3
    assert history.validations[-1]["loss"] == -12
    with pytest.raises(sf.CompositionError, match="window=1"):
        sf.fit(sf.scan(STEP), state, data, window=2)


def test_the_short_window_of_a_part_is_closed():
    step = sf.sequence(a=sf.accumulate_calls(STEP, 2))
    state, _ = sf.fit(step, step.init(weight()), [t(1), t(3), t(5)], max_epochs=1, progress=False)
    assert state.params["w"] == -7


def test_a_stack_of_games_and_idle_calls():
    step = sf.every(sf.sequence(a=STEP, b=STEP), 3)
    options = {"max_updates": 2, "log_every": 2, "validation": [t(1)], "progress": False}
    one, history = sf.fit(step, step.init(weight()), [t(1)], **options)
    assert one.params["w"] == -4 and sum(record.get("b/applied", 0) for record in history) == 2
    many, _ = sf.fit(sf.vmap(step), sf.stack([step.init(weight())] * 2), [t(1)], **options)
    assert_same(sf.unstack(many)[0].params, one.params)


def test_an_epochs_end_gives_the_other_parts_no_empty_batches():
    step = sf.sequence(a=STEP, b=sf.accumulate_calls(STEP, 16))
    options = {"max_epochs": 8, "max_skips": 3, "progress": False}
    state, history = sf.fit(step, step.init(weight()), [t(1)] * 2, **options)
    assert state.params["w"] == -17 and history.skips == {}


def test_a_part_that_has_not_run_logs_no_loss():
    step = sf.sequence(a=STEP, b=sf.every(STEP, 2))
    _, history = sf.fit(step, step.init(weight(5.0)), [t(1)], max_updates=3, log_every=1)
    assert [record.get("b/loss") for record in history] == [None, 3, None]


def test_skips_inside_a_repeat_are_in_the_history():
    step = sf.repeat(sf.skip_if(STEP, lambda metrics: metrics["loss"] < 0), 3)
    state, history = sf.fit(step, step.init(weight()), [t(1)], max_updates=1, progress=False)
    assert state.params["w"] == -1 and history.skips == {"repeat": 1}


def test_cached_grad_takes_a_window():
    grads = sf.cached_grad(lambda model, x: model["w"] * x, lambda _, rows: rows.sum().square())
    step = sf.optimize(grads, optim.sgd(0.5))
    state, _ = sf.fit(step, step.init(weight(1.0)), [t(1), t(2)], window=2, max_updates=1)
    assert state.params["w"] == 1 - 0.5 * 2 * 3**2
