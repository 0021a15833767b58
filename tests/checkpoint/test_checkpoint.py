"""Checkpoints: what they hold, what they refuse, and what a fault leaves of them."""

import json
import os
import resource
import shutil
import signal
import threading
from collections import Counter, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import stepfn as sf
from stepfn import loop, optim
from stepfn.checkpoint import writer
from support import assert_near, assert_same, dot, mse, run, t, values, weight
from zoo import ZOO, mlp, pairs

STEP = sf.make_step(dot, optim.sgd(1.0))


def after(steps):
    return run(STEP, STEP.init(weight()), [t(1)] * steps)[0]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ZOO)
def test_every_model_comes_back_whole(name, tmp_path):
    model, loss_fn, make_batch = ZOO[name]()
    batch = make_batch()
    step = sf.make_step(loss_fn, optim.adam())
    state, _ = step(step.init(model, seed=3), batch)
    with mock.patch.object(writer, "FILE_BYTES", 256):
        sf.save(state, tmp_path / "a" / "b")
    assert_same(step(sf.load(tmp_path / "a" / "b", step.init(model)), batch), step(state, batch))


def test_odd_tensors_and_info(tmp_path):
    row = torch.arange(4.0)
    odd = [row, row, row[1:], row.expand(2, 4), row[:0], row.bfloat16(), row > 1, (row * 1j).conj()]
    odd.append((row[1] * 1j).conj().imag)  # whose sign is only a flag
    state = after(1).with_extra("odd", odd).with_lr_scale(0.5).with_extra("sparse", row.to_sparse())
    info = {"a": (1, [2.5, None]), 3: b"x", "$": {float("inf")}, "t": row, "n": np.arange(2)}
    info.update(recent=deque([1], 2), seen=Counter("aab"), lazy=(row * 1j + 1).conj())
    sf.save(state, tmp_path, info=info)
    like = after(0).with_extra("odd", [x * 0 if x.dtype != torch.bool else ~x for x in odd])
    assert_same(sf.load(tmp_path, like.with_extra("sparse", row.to_sparse() * 0)), state)
    assert repr(loop.read_info(tmp_path)) == repr(info)
    with pytest.raises(sf.CheckpointError, match="cannot hold a function"):
        sf.save(state, tmp_path, info=lambda: 0)


def first_release():
    """The state that `checkpoint_v1` holds is this one, after three steps on `t(1, 3)`."""

    def loss_fn(model, x, context):
        return sf.Loss(model(x[:, None]).sum(), len(x), carry=context.carry + 1)

    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.Linear(1, 1))
    nn.init.constant_(model[1].weight, 2), nn.init.zeros_(model[1].bias)
    model[0].weight.requires_grad_(False)
    grads = sf.precision(sf.grad(loss_fn), "fp32", sf.DynamicScale(4, growth_interval=2))
    optimizer = optim.groups({"1.bias": optim.sgd(0.5, 0.5)}, default=optim.adam(0.0))
    step = sf.skip_spikes(sf.skip_nonfinite(sf.optimize(grads, optimizer)), sigmas=3)
    step = sf.accumulate_calls(sf.ema(sf.prune(step, 0.0), 0.5), 2)
    return step, step.init(model, seed=7, carry=torch.zeros(()))


def test_a_checkpoint_of_format_1_opens_and_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint_v1", tmp_path / "run")
    step, like = first_release()
    state = sf.load(tmp_path / "run" / "step-00000003", like)
    assert (state.params["1.bias"], state.extras["ema"]["1.bias"], state.carry) == (-0.5, -0.25, 3)
    assert (state.buffers["0.running_mean"], state.rng.tolist()) == (1.5, [7, 3])
    assert_near(state, run(step, like, [t(1, 3)] * 3)[0])

    module = sf.load(tmp_path / "run" / "step-00000003", sf.to_module(like))
    assert (module[1].bias, module[0].running_mean) == (-0.5, 1.5)

    options = {"max_epochs": 1, "checkpoint_dir": tmp_path / "run", "progress": False}
    state, _ = sf.fit(step, like, [t(9, 9)] * 2 + [t(1, 3)] * 2, **options)
    assert (state.params["1.bias"], state.scaler.scale, state.counters.steps) == (-1.25, 8, 4)


def test_any_changed_byte_is_noticed_or_harmless(tmp_path):
    state = after(2)
    sf.save(state, tmp_path)
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        for index in range(0, len(data), 7):
            file.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
            with pytest.raises(sf.CheckpointError, match=file.name):
                sf.load(tmp_path, state)
        for damage in (lambda: file.write_bytes(data[:-9]), file.unlink):  # noqa: B023
            damage()
            with pytest.raises(sf.CheckpointError, match=file.name):
                sf.load(tmp_path, state)
        file.write_bytes(data)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    text = json.dumps(manifest, indent=4, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "manifest.json").write_text(text, "utf-8-sig")
    assert_same(sf.load(tmp_path, state), state)
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "version": 3}))
    with pytest.raises(sf.CheckpointError, match=r"version 3.*upgrade"):
        sf.load(tmp_path, state)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: STEP.init({"w": t(0, 0)}), r"'params/w' is float32 of shape \[\], not .*\[2\]"),
        (lambda: STEP.init({"w": torch.zeros(()).double()}), "not float64"),
        (lambda: STEP.init({"v": torch.zeros(())}), "no leaf 'params/v'"),
        (lambda: sf.ema(STEP, 0.5).init(weight()), "no leaf 'extras/ema/w'"),
        (lambda: STEP.init(weight()), "no place for its leaf 'extras/x'"),
    ],
)
def test_another_form_is_refused_by_the_leafs_name(like, message, tmp_path):
    sf.save(after(1).with_extra("x", t(1)), tmp_path)
    with pytest.raises(sf.CheckpointError, match=message):
        sf.load(tmp_path, like())


def test_saving_replaces_a_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(sf.CheckpointError, match=r"other files|is a file"):
            sf.save(after(1), path)
    sf.save(after(1), path := tmp_path / "run")
    (tmp_path / "notes.txt").rename(path / "notes.txt")
    sf.save(after(2), path)
    assert names(path) == ["g1-r0-000.safetensors", "manifest.json", "notes.txt"]
    assert sf.load(path, after(0)).params["w"] == -2


def test_a_loaded_state_owns_its_memory(tmp_path):
    sf.save(after(1), tmp_path / "run")
    like = after(0)
    state = sf.load(tmp_path / "run", like)
    shutil.rmtree(tmp_path / "run")
    assert sf.compile(STEP, "eager", donate=True)(state, t(1))[0].params["w"] == -2
    assert STEP(like, t(1))[0].params["w"] == -1


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_leaves_earlier_checkpoints_whole(background, tmp_path):
    state = STEP.init({"w": torch.zeros(50_000)})
    checkpoints = loop.Checkpoints(tmp_path, keep=1, background=background)
    checkpoints.save(state), checkpoints.wait()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for later in (STEP(state, t(1))[0], state.replace(params={"w": torch.ones(50_000)})):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.raises(sf.CheckpointError, match="Cannot write"), checkpoints:
                checkpoints.save(later)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == ["step-00000000"]
    assert_same(checkpoints.resume(state)[0], state)


def test_all_is_synced_before_the_rename(tmp_path):
    synced, sync = [], os.fsync

    def spy(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "run").exists()))
        sync(descriptor)

    with mock.patch.object(os, "fsync", spy):
        sf.save(after(1), tmp_path / "run")
    written = [tmp_path / "run", *(tmp_path / "run").iterdir()]
    assert set(synced) == {(p.stat().st_ino, False) for p in written} | {
        (tmp_path.stat().st_ino, True)
    }


def test_a_background_save_is_of_the_state_as_it_was(tmp_path):
    go, write = threading.Event(), writer.write
    late = mock.patch.object(writer, "write", lambda *args: go.wait(60) and write(*args))
    with late, loop.Checkpoints(tmp_path, background=True) as checkpoints:
        path = checkpoints.save(state := after(1))
        sf.compile(STEP, "eager", donate=True)(state, t(5))
        assert not path.exists()
        go.set()
    assert sf.load(path, after(0)).params["w"] == -1


def test_the_last_few_and_the_best_are_kept_and_only_its_own_are_deleted(tmp_path):
    checkpoints = loop.Checkpoints(tmp_path, keep=2)
    sf.save(after(0), tmp_path / "step-00000000")
    (tmp_path / "step-00000099").mkdir()
    for steps in range(1, 8):
        path = checkpoints.save(after(steps), info=steps, best=steps in (1, 3))
        if steps == 2:
            (path / "notes.txt").write_text("mine")
    assert [int(name[5:]) for name in names(tmp_path)] == [0, 2, 3, 6, 7, 99]
    assert names(tmp_path / "step-00000002") == ["notes.txt"]
    assert checkpoints.best(after(0)).params["w"] == -3
    assert checkpoints.resume(after(0))[1] == 7


def test_resuming_falls_back_and_never_starts_anew_in_silence(tmp_path):
    checkpoints = loop.Checkpoints(tmp_path)
    assert checkpoints.resume(after(0)) is None
    first, second = checkpoints.save(after(1)), checkpoints.save(after(2))
    next(second.glob("*.safetensors")).write_bytes(b"")
    with pytest.warns(sf.StepfnWarning, match="is damaged.*resumes from step-00000001"):
        assert checkpoints.resume(after(0))[0].params["w"] == -1
    (first / "manifest.json").unlink()
    with pytest.raises(sf.CheckpointError, match="No other checkpoint"):
        checkpoints.resume(after(0))
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize(
    ("name", "read"), [("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)]
)
def test_exported_weights_load_strictly(name, read, tmp_path):
    def build():
        tied = nn.Linear(5, 5)
        return mlp(tied, nn.BatchNorm1d(5), tied)

    step = sf.make_step(mse, optim.sgd(0.1))
    state, _ = step(step.init(build()), pairs())
    loop.export_weights(state, tmp_path / name)
    (model := build()).load_state_dict(read(tmp_path / name))
    assert_same(values(model.state_dict()), values(sf.to_module(state).state_dict()))
    assert names(tmp_path) == [name]


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    twice = STEP.grads.init({"a.b": t(1), "a": {"b": t(2)}})
    with pytest.raises(sf.ArgumentError, match=r"the name 'a\.b'"):
        loop.export_weights(twice, tmp_path / "w.pt")
    wide = t(1).to(torch.complex128)
    with pytest.raises(sf.ArgumentError, match="cannot hold 'w'"):
        loop.export_weights(STEP.grads.init({"w": wide}), tmp_path / "w.safetensors")
    with pytest.raises(sf.CheckpointError, match="complex128"):
        sf.save(after(1), tmp_path / "saved", info=wide)
    assert not names(tmp_path)


class Rotary(nn.Linear):
    def __init__(self, base, length=2):
        super().__init__(1, 1)
        self.register_buffer("table", torch.full((length,), base), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("stored", torch.tensor(base))

    def forward(self, x):
        self.calls += 1
        return super().forward(x).sum() * self.table[0]


@pytest.mark.parametrize("length", [2, 3])
def test_non_persistent_buffers_are_the_new_models_unless_training_moved_them(length, tmp_path):
    step = sf.make_step(lambda model, x: model(x), optim.sgd())
    old, _ = run(step, step.init(Rotary(1.0)), [t(1)] * 2)
    path, like = loop.Checkpoints(tmp_path).save(old), step.init(Rotary(5.0, length))
    for state in (sf.load(path, like), sf.transfer(old, like)):
        found = {name: x.tolist() for name, x in state.buffers.items()}
        assert found == {"table": [5] * length, "calls": 2, "stored": 1}
    # A resume is the same run, whose buffer may have been drawn at random.
    assert_same(loop.Checkpoints(tmp_path).resume(step.init(Rotary(5.0)))[0], old)


class Trace:
    """Momentum, in a tuple of its own."""

    def __init__(self, decay):
        self.decay = decay

    def init(self, params):
        return ({name: torch.zeros_like(param) for name, param in params.items()},)

    def update(self, grads, opt_state, params, count):
        sums = {name: self.decay * opt_state[0][name] + grad for name, grad in grads.items()}
        return sums, (sums,)


CLIP, ADAM, SGD = optim.clip_by_value(1e9), optim.adam(0.1), optim.sgd(0.1)
FAST, SLOW, chain, groups = Trace(0.1), Trace(0.9), optim.chain, optim.groups


def trained(optimizer):
    step = sf.make_step(lambda m, x: (m["0"] * x + m["a/1"]).square().mean(), optimizer)
    like = step.init({"0": t(1), "a/1": t(2)}, seed=0)
    return step, like, run(step, like, [t(1), t(3)])[0]


@pytest.mark.parametrize(
    "equals",
    [
        [ADAM, chain(CLIP, ADAM), chain(chain(groups({"0": CLIP}, CLIP), CLIP), chain(ADAM), CLIP)],
        [
            chain(FAST, SLOW, SGD),
            chain(CLIP, FAST, SLOW, SGD),
            chain(*[CLIP] * 9, FAST, chain(CLIP, SLOW), SGD),
        ],
        [
            groups({"0": ADAM, "a/*": ADAM}),
            chain(CLIP, groups({"0": chain(CLIP, ADAM), "a/*": ADAM})),
            chain(groups({"0": chain(ADAM, CLIP), "a/*": chain(CLIP, ADAM)}), CLIP),
        ],
    ],
)
def test_transforms_without_state_may_come_and_go(equals, tmp_path):
    runs = [trained(optimizer) for optimizer in equals]
    for _, _, saved in runs:
        sf.save(saved, tmp_path)
        for step, like, unbroken in runs:
            assert_near(step(sf.load(tmp_path, like), t(2))[0], step(unbroken, t(2))[0])


@pytest.mark.parametrize(
    "pair",
    [
        (chain(CLIP, ADAM), SGD),
        (chain(FAST, SLOW, SGD), chain(CLIP, SLOW, SGD)),
        (chain(FAST, ADAM), chain(CLIP, ADAM, FAST)),
        (groups({"0": ADAM}, SGD), chain(CLIP, groups({"0": SGD}, ADAM))),
    ],
)
def test_state_is_never_dropped_made_up_or_misplaced(pair, tmp_path):
    for saved, other in (pair, pair[::-1]):
        sf.save(trained(saved)[2], tmp_path)
        with pytest.raises(sf.CheckpointError, match="leaf 'opt_state/"):
            sf.load(tmp_path, trained(other)[1])


@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag])
def test_an_export_has_the_sign_that_is_only_a_flag(lazy, tmp_path):
    model = nn.Linear(1, 1)
    model.phase = nn.Parameter(lazy(torch.tensor([2j])), requires_grad=False)
    state = sf.grad(torch.mul).init(model, share_frozen=True)
    loop.export_weights(state, path := tmp_path / "weights.safetensors")
    assert safetensors.torch.load_file(path)["phase"].item() == lazy(torch.tensor([2j])).item()
