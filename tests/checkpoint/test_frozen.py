"""A frozen base that is held once, and saved by its checksums."""

import copy
import gc
import hashlib
import json
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import stepfn as sf
from processes import ROOT
from stepfn import loop, optim
from stepfn.model import frozen
from support import assert_holds, assert_near, assert_same, library, mse, on, plain_loop, run, t


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(256, 256).requires_grad_(False)
        self.down, self.up = nn.Linear(256, 32), nn.Linear(32, 256)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def batches(count):
    return [(torch.randn(4, 256), torch.randn(4, 256)) for _ in range(count)]


def size(path):
    return sum(file.stat().st_size for file in path.iterdir())


def address(state):
    return state.buffers["base.weight"].data_ptr()


STEP = sf.make_step(mse, optim.adamw(0.01))
QUIET = {"progress": False, "save_frozen": False}


@on("eager", "blind", "recorded")
def test_the_base_is_held_once_through_a_run_and_its_resume(backend, tmp_path):
    model, data, step = Adapted(), batches(4), sf.compile(STEP, backend, donate=True)
    before, options = copy.deepcopy(model), {"checkpoint_dir": tmp_path, **QUIET}
    for updates in (2, 4):
        first = step.init(model, share_frozen=True)
        state, _ = sf.fit(step, first, data, max_updates=updates, **options)
        assert address(state) == model.base.weight.data_ptr()
    trained = sf.to_module(state, share_frozen=True)
    assert trained.base.weight.data_ptr() == address(state)
    assert not trained.base.weight.requires_grad
    assert_holds(
        state,
        plain_loop(model, mse, data, lambda p: torch.optim.AdamW(p, 0.01))[0],
        atol=1e-4,
        rtol=0,
    )
    assert_same(model.state_dict(), before.state_dict())
    adapter = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert size(tmp_path / "step-00000004") < 4 * adapter


def test_by_default_everything_is_copied_and_saved(tmp_path):
    state = STEP.init(model := Adapted())
    assert (
        model.base.weight.data_ptr() != address(state) != sf.to_module(state).base.weight.data_ptr()
    )
    sf.save(state, tmp_path / "whole")
    assert_same(sf.load(tmp_path / "whole", STEP.init(Adapted())), state)
    assert json.loads((tmp_path / "whole/manifest.json").read_text())["version"] == 1


def test_another_base_is_refused_and_nothing_is_lost(tmp_path):
    model = Adapted()
    sf.fit(STEP, STEP.init(model), batches(1), max_updates=1, checkpoint_dir=tmp_path, **QUIET)
    like, path = STEP.init(model, share_frozen=True), tmp_path / "step-00000001"
    assert sf.load(path, like).counters.updates == 1
    model.base.weight[3, 5] += 1e-6
    with pytest.raises(sf.CheckpointError, match=r"'base\.weight' differs"):
        sf.fit(STEP, like, batches(1), max_updates=2, checkpoint_dir=tmp_path, **QUIET)
    with pytest.raises(sf.CheckpointError, match="is not frozen there"):
        sf.load(path, STEP.init(model.requires_grad_(True)))
    assert path.is_dir()


@on("eager", "recorded")
def test_the_base_is_read_once_a_run(backend, tmp_path):
    step = sf.compile(STEP, backend, donate=True)
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, **QUIET}
    with mock.patch.object(frozen, "hashlib", wraps=hashlib) as hashes:
        sf.fit(step, step.init(Adapted()), batches(1), max_updates=4, **options)
    assert sum(b"(256, 256)" in call.args[0] for call in hashes.sha256.call_args_list) == 1


def test_frozen_weights_that_a_run_changes_are_saved(tmp_path):
    def shrink(inner, state, batch):
        state, metrics = inner(state, batch)
        changed = {"base.bias": state.buffers["base.bias"] / 2}
        return state.replace(buffers={**state.buffers, **changed}), metrics

    step, model = sf.wrap(STEP, shrink), Adapted()
    state, _ = sf.fit(
        step, step.init(model), batches(1), max_updates=2, checkpoint_dir=tmp_path, **QUIET
    )
    assert_same(sf.load(tmp_path / "step-00000002", step.init(model)), state)


@pytest.mark.parametrize("how", ["replace", "load"])
def test_values_that_the_model_does_not_have_are_never_left_out(how, tmp_path):
    model = Adapted()
    state = STEP.init(model)
    state = state.replace(buffers={**state.buffers, "base.bias": torch.ones(256)})
    if how == "load":
        sf.save(state, tmp_path / "whole")
        state = sf.load(tmp_path / "whole", STEP.init(model))
    state, _ = sf.fit(STEP, state, batches(1), max_updates=1, checkpoint_dir=tmp_path, **QUIET)
    sf.save(state.clone(), tmp_path / "saved", frozen=False)
    for name in ("step-00000001", "saved"):
        assert_same(sf.load(tmp_path / name, STEP.init(model)), state)
        manifest = json.loads((tmp_path / name / "manifest.json").read_text())
        assert list(manifest["frozen"]) == ["base.weight"]
    loop.export_weights(state, tmp_path / "w.pt", frozen=False)
    assert set(torch.load(tmp_path / "w.pt")) == {*state.params, "base.bias"}


@on("eager", "recorded")
def test_the_base_is_known_after_the_model_and_the_first_state_are_gone(backend, tmp_path):
    step = sf.compile(STEP, backend, donate=True)
    state, _ = run(step, step.init(Adapted()), batches(3))
    gc.collect()
    sf.save(state, tmp_path, frozen=False)
    assert len(json.loads((tmp_path / "manifest.json").read_text())["frozen"]) == 2


def test_a_write_through_data_is_noticed(tmp_path):
    state = STEP.init(model := Adapted(), share_frozen=True)
    sf.save(state, tmp_path / "before", frozen=False)
    original = copy.deepcopy(model)
    model.base.weight.data[200, 7] += 1e-6
    with pytest.raises(sf.CheckpointError, match="differs"):
        sf.load(tmp_path / "before", STEP.init(model, share_frozen=True))
    sf.save(state, tmp_path / "after", frozen=False)
    assert_same(sf.load(tmp_path / "after", STEP.init(original)), state)


def test_a_checksum_takes_any_strides():
    values = torch.arange(4000.0)  # A small NF4 weight has a part like the first.
    for view in (values[::256][:1], values[1:], values[:0], values.view(40, 100).T):
        assert frozen.checksum(view) == frozen.checksum(torch.tensor(view.tolist()))


def test_a_tracked_target_is_copied_and_saved(tmp_path):
    model = nn.ModuleDict({"online": nn.Linear(256, 256), "target": nn.Linear(256, 256)})
    model["target"].requires_grad_(False)
    step = sf.make_step(lambda m, b: mse(m["online"], b), optim.sgd(0.1))
    step = sf.track(step, "online", "target", 0.5)
    first = step.init(model, share_frozen=True)
    assert first.buffers["target.weight"].data_ptr() != model["target"].weight.data_ptr()
    state, _ = run(step, first, batches(2))
    sf.save(state, tmp_path / "saved", frozen=False)
    assert_same(sf.load(tmp_path / "saved", first), state)


def test_the_trained_weights_can_be_exported_alone(tmp_path):
    state = STEP.init(Adapted())
    loop.export_weights(state, tmp_path / "adapter.safetensors", frozen=False)
    assert_same(safetensors.torch.load_file(tmp_path / "adapter.safetensors"), state.params)


def test_copying_or_saving_a_large_base_warns_once(tmp_path):
    model = Adapted()
    with mock.patch.multiple(frozen, LARGE_BYTES=2**16, _warned=set()):
        state = STEP.init(model, share_frozen=True)
        sf.save(state, tmp_path / "saved", frozen=False)
        for work, remedy in [
            (lambda: STEP.init(model), "share_frozen=True"),
            (lambda: sf.to_module(state), "share_frozen=True"),
            (lambda: sf.save(state, tmp_path / "saved"), "frozen=False"),
        ]:
            with pytest.warns(sf.StepfnWarning, match=remedy):
                work()
            work()


class OverNf4(nn.Module):
    def __init__(self, layer):
        to_nf4 = library("torchao.quantization").to_nf4
        super().__init__()
        self.weight = nn.Parameter(to_nf4(layer.weight), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def quantized(kind, seed=0):
    ao = library("torchao.quantization")
    torch.manual_seed(seed)
    model = Adapted()
    if kind == "int8":
        ao.quantize_(model.base, ao.Int8WeightOnlyConfig())
    else:
        model.base = OverNf4(model.base)
    return nn.Sequential(nn.Linear(256, 256), model)


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@on("eager", "blind", "recorded")
def test_a_quantized_base_trains_as_in_the_plain_loop_and_resumes(kind, backend, tmp_path):
    model, data, losses = quantized(kind), batches(3), []
    step = sf.compile(sf.make_step(mse, optim.sgd(1.0), microbatches=2), backend, donate=True)
    state, history = run(step, step.init(model), data[:2])
    assert state.buffers["1.base.weight"] is model[1].base.weight
    assert state.clone().buffers["1.base.weight"] is sf.to_module(state)[1].base.weight
    sf.save(state, tmp_path / "whole")
    sf.save(state, tmp_path / "adapter", frozen=False)
    with pytest.raises(sf.CheckpointError, match="differs"):
        sf.load(tmp_path / "adapter", step.init(quantized(kind, 1)))
    for path, seed in [("whole", 1), ("adapter", 0)]:
        resumed = sf.load(tmp_path / path, step.init(quantized(kind, seed)))
        history.append(step(resumed, data[2])[1])

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    for batch in data:
        optimizer.zero_grad()
        losses.append(mse(model, batch))
        losses[-1].backward()
        optimizer.step()
    assert_near([m["loss"] for m in history], [*losses, losses[-1]])


def test_a_checkpoint_of_version_2_opens():
    """It is of one update on ones, over a frozen layer whose outputs were then 2 and 7."""
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    model[0].load_state_dict({"weight": t(0, 1, 2, 3).view(2, 2), "bias": t(1, 2)})
    step = sf.make_step(lambda model, x: model(x).sum(), optim.sgd(0.5, momentum=0.5))
    state = sf.load(ROOT / "tests/checkpoint_v2", step.init(model))
    assert_same(state.params, {"1.weight": t(2 - 1, 3 - 3.5)[None], "1.bias": t(3 - 0.5)})
    assert_same(state.opt_state["momentum_buffer"], {"1.weight": t(2, 7)[None], "1.bias": t(1)})
    assert_same(state.buffers, dict(model[0].named_parameters("0")))
