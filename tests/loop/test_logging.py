"""Records, sinks and timings. Time here is a scripted clock's."""

import io
import json
import math
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import loop, optim
from stepfn.loop import _logger, _timer
from support import dot, mse, on, run, t, weight
from zoo import mlp, pairs

NAN = t(torch.nan)


def loss_fn(model, x):
    metrics = {"n": sf.Sum(len(x)), "max": sf.Max(x.max()), "rows": sf.Concat(x), "x": x.mean()}
    return sf.Loss(dot(model, x).total, len(x), metrics)


def logged(batches, step=None, every=99, sinks=()):
    step, records = step or sf.make_step(loss_fn, optim.sgd(0.0)), []
    state = step.init(weight(1.0))
    with loop.Logger([records.append, *sinks], every) as log:
        for batch in batches:
            state, metrics = step(state, batch)
            log(state, metrics, examples=2)
    return records


@on("eager", "blind")
def test_an_interval_is_merged_by_weights_and_the_rest_is_flushed(backend):
    first, rest = logged([t(4), t(0, 0, 0), NAN, None, t(7)], every=4)
    expected = {"step": 4, "updates": 2, "loss": 1, "x": 1, "weight": 5, "n": 5, "max": 4}
    expected.update({"grad_norm": 1, "skipped": 2, "skipped/nonfinite": 1, "skipped/empty": 1})
    assert first.items() >= expected.items() and "rows" not in first
    assert (rest["loss"], rest["step"], rest["skipped"]) == (7, 5, 0)
    assert first["peak_host_bytes"] > 2**20


def test_windows_over_calls_count_once_and_derived_values_are_of_the_interval():
    step = sf.accumulate_calls(sf.make_step(loss_fn, optim.sgd(0.0)), 2)
    step = sf.derive(step, lambda metrics: {"square": metrics["loss"] ** 2})
    (record,) = logged([t(6), t(0, 0), t(2), t(2)], step)
    assert [record[key] for key in ("loss", "weight", "x", "n", "square")] == [2, 5, 2, 5, 4]


def test_rates_are_of_real_examples_and_tokens():
    def counting(model, x):
        return sf.Loss(dot(model, x).total, 1, {"tokens": sf.Sum(len(x))})

    assert not any("tokens" in name for name in logged([t(1, 1, 1)])[0])
    clock = mock.Mock(perf_counter=iter([0, 1, 5]).__next__)
    with mock.patch.object(_logger, "time", clock):
        step = sf.make_step(counting, optim.sgd(0.0))
        first, second = logged([t(1, 1, 1), t(1, 1, 1, 1)], step, every=1)
    assert (first["tokens_per_second"], first["examples_per_second"]) == (3, 2)
    assert second["tokens_per_second"] == pytest.approx(0.6 * 3 + 0.4 * 1)
    assert second["tokens_per_second_overall"] == 7 / 5


def test_json_lines_are_valid_for_nan_and_after_a_torn_line(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"torn": ')
    records = logged([NAN, t(2)], every=1, sinks=[loop.JsonLines(path)])
    lines = [
        json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()[1:]
    ]
    assert math.isnan(records[0]["loss"]) and [line["loss"] for line in lines] == [None, 2]


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged([t(2), t(3)], every=1, sinks=[loop.TensorBoard(tmp_path)])
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 2), (2, 3)]


def test_each_member_of_a_stack_reaches_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    step, options = sf.make_step(dot, optim.sgd(1.0)), {"validation": [t(1)], "progress": False}
    state = sf.stack([step.init(weight(w)) for w in (3.0, 7.0)])
    sf.fit(sf.vmap(step), state, [t(1)], max_updates=1, log=loop.TensorBoard(tmp_path), **options)
    events = EventAccumulator(str(tmp_path)).Reload()
    tags = "loss/0", "loss/1", "validation/loss/0", "validation/loss/1"
    assert [events.Scalars(tag)[0].value for tag in tags] == [3, 7, 2, 6]


def test_a_text_metric_is_named_at_the_first_step():
    def talk(inner, state, batch):
        state, metrics = inner(state, batch)
        return state, {**metrics, "completion": "hello"}

    step = sf.wrap(sf.make_step(dot, optim.sgd()), talk)
    with pytest.raises(sf.CompositionError, match="'completion' is a str") as caught:
        sf.fit(step, step.init(weight()), [t(1)], max_updates=99, progress=False)
    assert caught.value.history.updates == 1


def test_a_logger_says_that_it_needs_the_weight_as_a_tensor():
    step = sf.make_step(torch.mul, optim.sgd())
    state, metrics = step(step.init(torch.ones(())), torch.ones(()))
    with pytest.raises(sf.CompositionError, match="the tensor 'weight'"):
        loop.Logger(print)(state, {name: value.item() for name, value in metrics.items()})


def test_metric_names_stay_text(capsys):
    names, step = ["cost_$_per_$", "_aux", "\x1b[2Jx", "é{x}"], sf.make_step(dot, optim.sgd())
    validation = loop.Validation(lambda state: dict.fromkeys(["loss", *names], 1.0))
    figure = sf.fit(step, step.init(weight()), [t(1)], max_updates=1, validation=validation)[
        1
    ].plot()
    figure.savefig(io.BytesIO())
    names[2], err = r"\x1b[2Jx", capsys.readouterr().err
    assert [text.get_text() for text in figure.axes[-1].get_legend().get_texts()] == names
    assert all(name in err for name in names) and "\x1b" not in err


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("screen", [io.StringIO, Terminal])
def test_the_banner_and_the_progress(screen, capsys):
    model, step = mlp(), sf.make_step(mse, optim.sgd(0.125))
    model[0].requires_grad_(False)
    with mock.patch.object(sys, "stderr", screen()) as stream:
        sf.fit(
            step, step.init(model), [pairs()] * 2, max_epochs=2, log_every=1, validation=[pairs()]
        )
    text, trained = stream.getvalue(), sum(p.numel() for p in model[-1].parameters())
    assert all(part in text for part in ("4/4", "loss", "lr 0.125", "<00:00", "validation after 2"))
    assert ("\r" in text) == (screen is Terminal)
    banner = capsys.readouterr().out
    assert (
        repr(step) in banner and f"{trained} trained parameters in 2 tensors, 20 frozen" in banner
    )


@on("eager", "aot_eager", "recorded")
def test_every_section_is_timed_and_profiled(backend):
    def augment(inner, state, batch):
        with loop.section("augment"):
            return inner(state, batch)

    step = sf.optimize(sf.wrap(sf.accumulate(sf.grad(mse), 2), augment), optim.sgd())
    step = sf.compile(step, backend)
    state, options = step.init(mlp(nn.Tanh())), {"timing": True, "progress": False, "log_every": 4}
    _, history = sf.fit(step, state, [pairs()] * 4, max_epochs=2, **options)
    names = {"load", "forward", "backward", "optimizer", "augment", "step"}
    assert {name: times["count"] for name, times in history.timings.items()} == dict.fromkeys(
        names, 5
    )
    assert [times["step"]["count"] for times in history.epoch_timings] == [1, 4]
    assert history[-1]["time/forward"] > 0
    with torch.profiler.profile() as profile, loop.Timer():
        run(step, state, [pairs()])
    assert {event.name for event in profile.events()} >= names - {"load"}


def test_each_time_has_its_own_label_and_the_warm_up_stands_apart():
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def loss_fn(model, x):
        spend(x.item())
        (out := model["w"] * 1).register_hook(lambda _: spend(1000))
        return out

    step, timer = sf.make_step(loss_fn, optim.sgd(), microbatches=2), loop.Timer(warmup=1)
    state = step.init(weight())
    with mock.patch.object(_timer, "time", mock.Mock(perf_counter=lambda: now[0])):
        for seconds in [500, *range(101)]:
            with timer:
                step(state, t(seconds, 0))
    times = timer.summary()
    assert times["forward"] == {"median": 50, "p90": 90, "p99": 99, "count": 101, "warmup": 500}
    assert [times[name]["median"] for name in ("backward", "optimizer", "step")] == [2000, 0, 2050]


def test_names_and_intervals_that_could_mislead():
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, len(x), {"tokens": sf.Sum(len(x)), "step": 99})

    step = sf.accumulate_calls(sf.make_step(loss_fn, optim.sgd(0.0)), 4)
    first, second = logged([t(3, 3)] * 4, step, every=2)
    assert (first["loss"], first["step"]) == (3, 2)
    assert second["tokens_per_second_overall"] * second["seconds"] == pytest.approx(8)


def test_the_rate_and_the_time_left_leave_out_compiling(capsys):
    progress = loop.Progress(600)
    for updates in range(20, 401, 20):  # 25 a second, after 45 seconds of compiling
        pause = 3 if updates == 400 else 0
        progress({"updates": updates, "seconds": 45 + updates / 25 + pause, "loss": 1.0})
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "20/600 [00:45, loss 1]"
    assert lines[-1].replace("00:07", "00:08") == "400/600 [01:04<00:08, 25.00update/s, loss 1]"


def test_a_history_is_plotted(tmp_path):
    step = sf.make_step(lambda w, x: (w * x).mean(), optim.sgd(optim.linear(1.0, 0.0, 4)))
    validation = loop.Validation(lambda state: {"loss": state.params.item(), "f1": 0.5}, every=2)
    options = {"max_updates": 4, "log_every": 1, "validation": validation, "progress": False}
    figure = sf.fit(step, step.init(torch.zeros(())), [torch.ones(1)], **options)[1].plot()
    lines = {x.get_label(): x.get_xydata().tolist() for axes in figure.axes for x in axes.lines}
    assert lines == {
        "loss": [[1, 0], [2, -1], [3, -1.75], [4, -2.25]],
        "validation/loss": [[2, -1.75], [4, -2.5]],
        "lr": [[1, 1], [2, 0.75], [3, 0.5], [4, 0.25]],
        "f1": [[2, 0.5], [4, 0.5]],
    }
    figure.savefig(tmp_path / "run.png")
