"""The laws on XLA, one graph for a step, and the loop. Counts are torch_xla's own."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_xla
from torch import nn
from torch.utils._pytree import tree_map
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.debug import metrics as counters

import stepfn as sf
from stepfn import loop, optim, testing
from support import assert_near, assert_same, dot, mse, run, t, values, weight
from zoo import mlp, pairs


def build(rate=0.01, backend="xla", **options):
    step = sf.make_step(mse, optim.adamw(rate), microbatches=2, clip=1.0, **options)
    return sf.compile(step, backend, donate=True)


def python(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "XLA_USE_SPMD"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def counted(work):
    xla_model.wait_device_ops()
    counters.clear_all()
    result = work()
    xla_model.wait_device_ops()
    names = {"compiled": "CompileTime", "ran": "ExecuteTime", "read": "TransferFromDeviceTime"}
    if runtime.is_spmd():
        names["ran"] = "ExecuteReplicatedTime"
    counts = {key: (counters.metric_data(name) or [0])[0] for key, name in names.items()}
    return result, {**counts, "barriers": counters.counter_value("MarkStep")}


def test_the_backend_passes_its_check():
    testing.check_backend("xla")


def test_init_puts_the_state_on_the_device_and_leaves_the_model():
    model = mlp(nn.BatchNorm1d(5))
    state = build(precision="fp16").init(model)
    found = {name: leaf.device.type for name, leaf in values(state).items()}
    assert found.pop(".rng") == "cpu" and set(found.values()) == {"xla"}
    assert all(param.is_cpu for param in model.parameters())


def from_python():
    rates = itertools.cycle([0.5, 0.0, 1.0, 0.9, 0.0, 1.0])
    return lambda count: next(rates)


RATES = {"on the device": lambda: optim.linear(1.0, 0.0, 4), "from Python": from_python}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("rate", RATES)
def test_a_step_is_one_graph_that_is_compiled_once(rate, precision):
    step = build(RATES[rate](), precision=precision)
    state, _ = step(step.init(mlp(nn.BatchNorm1d(5), nn.Dropout())), pairs())
    spoilt = (torch.full((6, 4), torch.inf), pairs()[1])  # NaN, as padding, would bring on a trial.
    for scale, batch in [
        (None, pairs()),
        (None, spoilt),
        (1, pairs()),
        (0, pairs()),
        (0.3, pairs()),
    ]:
        given = state if scale is None else state.with_lr_scale(scale)
        (state, _), counts = counted(lambda: step(given, batch))  # noqa: B023
        assert counts == {"compiled": 0, "ran": 1, "read": 0, "barriers": 1}
    assert not sf.compile_report(step).recompilations


def test_work_between_steps_does_not_change_the_graph():
    step = build()
    state, _ = step(step.init(mlp()), pairs())
    copy, module, before = state.clone(), sf.to_module(state), values(state._fetched())
    with testing.assert_no_compilation():
        run(step, state, [pairs()] * 3)
    assert_same(values(copy._fetched()), before)
    assert module[0].weight.cpu().equal(before[".params['0.weight']"])


def test_what_was_cloned_and_read_outlives_a_donation():
    step = build()
    state, _ = step(step.init(mlp()), pairs())
    kept = state.clone(), tree_map(torch.clone, state.opt_state)
    before = tree_map(torch.Tensor.cpu, (kept[0]._fetched(), kept[1]))
    run(step, state, [pairs()] * 2)
    assert_same(tree_map(torch.Tensor.cpu, (kept[0]._fetched(), kept[1])), before)


def test_bf16_is_in_the_graph():
    seen = []

    def loss_fn(model, batch):
        seen.append(model(batch[0]).dtype)
        return mse(model, batch)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(), precision="bf16"), "xla")
    state, _ = step(step.init(mlp()), pairs())
    assert seen == [torch.bfloat16] and state.params["0.weight"].dtype == torch.float32


def test_dropout_differs_by_seed_step_and_microbatch():
    def draws(model, slot):
        return sf.Loss(torch.dropout(model * slot.T, 0.5, True).sum(), 1)

    def drawn(seed):
        state, rows = step.init(torch.zeros(2, 64), seed), []
        for _ in range(3):
            before, (state, _) = state.params.cpu(), step(state, torch.eye(2))
            rows += (state.params.cpu() - before).tolist()
        return rows

    step = sf.compile(sf.make_step(draws, optim.sgd(1.0), microbatches=2), "xla")
    rows = drawn(0)
    torch_xla.manual_seed(5)
    assert drawn(0) == rows and xla_model.get_rng_state() == 5
    assert len({tuple(row) for row in rows + drawn(1)}) == 12


def test_each_device_gets_its_rows():
    seen = []

    def note(inner, state, batch):
        seen.append(torch_xla._XLAC._get_xla_sharding_spec(batch))
        return inner(state, batch)

    step = sf.compile(sf.wrap(sf.make_step(dot, optim.sgd(1.0)), note), "xla")
    state = step.init(weight())
    for batch in (t(1, 2, 3, 6), t(1, 2, 3, 6).to(state.params["w"].device)):
        assert step(state, batch)[0].params["w"].item() == -3
    count = runtime.global_runtime_device_count()
    assert [f"devices=[{count}]" in spec for spec in seen] == [count > 1] * 2


def test_a_read_on_the_host_warns_once_and_is_right():
    step = sf.compile(sf.make_step(lambda m, x: dot(m, x * x.max().item()), optim.sgd(1.0)), "xla")
    with pytest.warns(sf.StepfnWarning, match="more than one graph") as caught:
        state, _ = run(step, step.init(weight()), [t(1, 3), t(2, 2)])
    assert state.params["w"].item() == -10 and len(caught) == 1
    assert sf.compile_report(step).graph_breaks


def test_a_model_on_the_device_and_auto():
    model, batch, plain = mlp(), pairs(), sf.make_step(mse, optim.sgd(0.1))
    expected, _ = plain(plain.init(model, seed=0), batch)
    device = build().init(model).params["0.weight"].device
    step = sf.compile(plain)
    state, _ = step(step.init(model.to(device), seed=0), batch)
    assert sf.compile_report(step).backend == "xla"
    assert_near(state._fetched(), expected)


def test_a_model_that_was_moved_before_spmd_could_be_turned_on():
    source = """
import torch, torch_xla, stepfn as sf
model = {"w": torch.zeros(()).to("xla")}
step = sf.compile(sf.make_step(lambda m, x: (m["w"] * x).mean(), sf.optim.sgd(1.0)))
print(step(step.init(model), torch.tensor([1.0, 3.0]))[0].params["w"].item())
"""
    done = python("-c", source)
    assert done.stdout.split() == ["-2.0"], done.stderr
    assert ("use_spmd()" in done.stderr) == (runtime.global_runtime_device_count() > 1)


def test_a_state_on_the_host_follows_too():
    step = sf.compile(plain := sf.make_step(dot, optim.sgd(1.0)), "xla")
    state, _ = step(plain.init(weight()), t(1, 3))
    assert state.params["w"].device.type == "xla" and state.params["w"].item() == -2


def test_a_donated_state_gives_up_its_memory():
    step = build()
    state, _ = step(step.init(mlp()), pairs())
    buffer = state._params.buffers[0]
    step(state, pairs())
    assert torch_xla._XLAC._get_buffer_donation(buffer)
    with pytest.raises(sf.DonatedStateError):
        step(state, pairs())


@pytest.mark.parametrize("copy", [lambda x: x, torch.detach, torch.clone])
def test_a_state_that_a_wrap_hands_back_is_not_given_up(copy):
    def trial(inner, state, batch):
        return tree_map(copy, state), inner(state, batch)[1]

    step = sf.compile(sf.wrap(sf.make_step(dot, optim.adam()), trial), "xla", donate=True)
    state, history = run(step, step.init(weight(2.0)), [t(1), t(2), t(3)])
    assert [m["loss"].item() for m in history] == [2, 4, 6] and state.params["w"].item() == 2


def test_a_checkpoint_moves_between_xla_and_native_torch(tmp_path):
    model, batches = mlp(nn.BatchNorm1d(5)), [pairs() for _ in range(6)]
    xla, native = build(), build(backend="eager")
    state, _ = run(native, native.init(model, seed=0), batches[:2])
    sf.save(state, tmp_path / "native")
    state, _ = run(xla, sf.load(tmp_path / "native", xla.init(model)), batches[2:4])
    _, counts = counted(lambda: sf.save(state, tmp_path / "xla"))
    back = sf.load(tmp_path / "xla", native.init(model))
    assert_same(back, state._fetched())
    assert counts["compiled"] == 0
    expected, _ = run(native, native.init(model, seed=0), batches)
    assert_near(run(native, back, batches[4:])[0], expected, rtol=1e-3, atol=1e-5)


def test_evaluate_merges_a_pass():
    model, batches, step = mlp(), [pairs(6), pairs(6), pairs(3)], build()
    x, y = map(torch.cat, zip(*batches, strict=True))
    result = sf.evaluate(sf.eval_step(step.grads), step.init(model), batches)
    assert result == pytest.approx({"loss": mse(model, (x, y)).item(), "weight": 15})


def test_fit_logs_validates_and_resumes_to_the_same_bits(tmp_path):
    model, data, step = mlp(nn.Dropout()), [pairs() for _ in range(4)], build()

    def train(updates, name):
        return sf.fit(
            step,
            step.init(model, seed=0),
            data,
            max_updates=updates,
            validation=loop.Validation(data[:2], every=3),
            checkpoint_dir=tmp_path / name,
            log=loop.JsonLines(tmp_path / f"{name}.jsonl"),
            log_every=2,
            progress=False,
            timing=True,
        )

    unbroken, history = train(9, "whole")
    train(5, "parts")
    (resumed, _), counts = counted(lambda: train(9, "parts"))
    assert_same(resumed._fetched(), unbroken._fetched())
    assert counts["compiled"] == 0 and len(history.validations) == 3
    records = map(json.loads, (tmp_path / "whole.jsonl").read_text().splitlines())
    assert sum(record.get("applied", 0) for record in records) == 9

    loop.export_weights(resumed, tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert_same(dict(model.named_parameters()), resumed._fetched().params)


def test_records_have_the_peak_memory_that_the_runtime_reports():
    def record():
        step = build()
        return sf.fit(step, step.init(mlp()), [pairs()], max_updates=1, progress=False)[1][-1]

    if runtime.device_type() == "CPU":
        assert "peak_device_bytes" not in record()
    info = {"bytes_used": 1, "bytes_limit": 9, "peak_bytes_used": 5}
    with mock.patch.object(xla_model, "get_memory_info", return_value=info):
        assert record()["peak_device_bytes"] == 5


def test_skips_are_explained():
    step, spoilt = build(), (torch.full((6, 4), torch.nan), pairs()[1])
    with pytest.raises(sf.SkipError, match=r"the input held.*batch\[0\]"):
        sf.fit(step, step.init(mlp()), [spoilt] * 3, max_epochs=1, max_skips=2, progress=False)


def test_the_demo():
    done = python("-m", "stepfn", "demo", "--backend", "xla", "--updates", "60")
    assert float(re.search(r"validation bits per byte: (.*)", done.stdout)[1]) < 5
    assert "StepfnWarning" not in done.stderr


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/xla.md").read_text("utf-8")
    source = re.search(r"```py\n(.*?)```", page, re.S)[1]
    assert "assert" in source
    python("-c", source)
