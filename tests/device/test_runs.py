"""Other people's models, the loop and the check, on the device."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import heads
import padded
import stepfn as sf
from simulated import DEVICE, LEDGER, to_device, to_host
from simulated_graphs import REPLAYS
from stepfn import loop, optim, testing
from stepfn.core.batch import for_step
from stepfn.demo.cli import main
from stepfn.testing._on_device import device_checks
from stepfn_backends.cuda_graphs import captures
from stepfn_backends.cuda_graphs.graph import Graph
from support import assert_near, assert_same, if_exhaustive, mse, plain_loop, run
from zoo import mlp, pairs

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


@pytest.mark.parametrize(
    "config",
    [GPT2Config(**SIZES, **NO_DROPOUT), LlamaConfig(**SIZES, intermediate_size=8)],
    ids=type,
)
def test_stock_language_models_are_captured(config):
    def loss_fn(model, ids):
        return model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss

    model, batches = AutoModelForCausalLM.from_config(config), list(torch.randint(20, (4, 2, 6)))
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1)), donate=True)
    state, _ = run(step, step.init(model.to(DEVICE)), to_device(batches))
    assert_near(to_host(state.params), dict(expected.named_parameters()), rtol=1e-4, atol=1e-5)
    assert REPLAYS == [2]


def test_evaluate_moves_batches():
    model, batches, evaluation = mlp(), [pairs(), pairs()], sf.eval_step(sf.grad(mse))
    expected = (mse(model, batches[0]) + mse(model, batches[1])).item() / 2
    scores = sf.evaluate(evaluation, evaluation.init(model.to(DEVICE)), batches)
    assert scores["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("lr", [0.1, lambda count: 0.1 if count < 99 else 0.0])
def test_fit_resumes_to_the_same_bits_whether_or_not_it_is_captured(lr, tmp_path):
    model, data = mlp(nn.Dropout(0.3)).to(DEVICE), [pairs() for _ in range(4)]

    def fitted(updates, **options):
        step = sf.compile(sf.make_step(mse, optim.adam(lr), microbatches=2), donate=True)
        validation = loop.Validation(data[:2], every=4, lr_patience=None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The step cannot be captured")
            return sf.fit(
                step,
                step.init(model, seed=0),
                data,
                max_updates=updates,
                validation=validation,
                **options,
            )

    unbroken, history = fitted(9, log_every=3)
    fitted(5, checkpoint_dir=tmp_path, background=True)
    assert_same(to_host(fitted(9, checkpoint_dir=tmp_path)[0]), to_host(unbroken))
    assert history[-1]["updates"] == 9 and history[0]["peak_device_bytes"] > 0
    assert (7 in REPLAYS) == (lr == 0.1)


def test_fit_does_not_wait_in_each_step():
    step, data = sf.compile(sf.make_step(mse, optim.sgd(0.1))), to_device([pairs()] * 80)
    state, _ = run(step, step.init(mlp().to(DEVICE)), data[:20])  # past its trials

    def waits(updates):
        before = len(LEDGER.waits)
        sf.fit(step, state, data, max_updates=updates, max_skips=None, progress=False)
        return len(LEDGER.waits) - before

    assert waits(100) == waits(30)


def test_fit_trims_padding_without_waiting_for_the_lengths():
    model, data = padded.Model(), [padded.tokens(9, 3, 8, 2) for _ in range(12)]
    expected, _ = plain_loop(model, padded.loss_fn, data, lambda p: torch.optim.SGD(p, 0.1))
    grads = sf.trim_padding(sf.fuse_head(sf.grad(padded.loss_fn), "head"), padded.MASKS, 18)
    step, waits = sf.optimize(grads, optim.sgd(0.1)), []
    first = step.init(model.to(DEVICE))
    for updates in (1, 3, 12):
        before = len(LEDGER.waits)
        state, _ = sf.fit(step, first, data, max_updates=updates, max_skips=None, progress=False)
        waits.append(len(LEDGER.waits) - before - 3 * updates)  # but for sending three tensors
    assert waits[1] == waits[2]
    assert_near(to_host(state.params), dict(expected.named_parameters()))


def test_a_trimmed_step_is_compiled_and_says_why_it_is_not_captured():
    step = sf.compile(sf.make_step(padded.loss_fn, optim.sgd(0.1), trim=padded.MASKS))
    state, _ = run(step, step.init(padded.Model().to(DEVICE)), to_device([padded.tokens(4, 2)] * 4))
    assert state.counters.updates == 4 and "trim_padding()" in str(sf.compile_report(step))


def test_timing_and_explain():
    step, model = sf.compile(sf.make_step(mse, optim.sgd(0.1))), mlp()
    state = step.init(copy.deepcopy(model).to(DEVICE))
    timings = sf.fit(step, state, [pairs()] * 4, max_epochs=1, timing=True)[1].timings
    assert timings["backward"]["median"] > 0 and REPLAYS == []
    x, y = to_device(pairs())
    assert sf.explain(step, state, (x * torch.nan, y)).cause == "input"


def test_the_check_passes_with_capture(capsys, monkeypatch):
    monkeypatch.setattr(
        "stepfn.testing._machine._BACKENDS", [*if_exhaustive("eager", "inductor"), "cuda_graphs"]
    )
    assert main(["check", "--device", "sim"]) == 0, capsys.readouterr().out
    assert "ok      cuda_graphs: Donation is loud" in capsys.readouterr().out and REPLAYS


def failed_checks():
    failed = []
    for name, check in device_checks(DEVICE):
        try:
            check()
        except (testing.LawError, NotImplementedError):
            failed.append(name)
    return failed


def test_the_check_catches_a_stale_teacher(monkeypatch):
    monkeypatch.setattr(captures.Captures, "place", lambda *_: None)
    monkeypatch.setattr(Graph, "is_due", lambda *_: False)
    assert failed_checks() == ["cuda_graphs: Follows a teacher that changes"]


def test_the_check_catches_a_width_for_each_length(monkeypatch):
    monkeypatch.setattr("stepfn.padding._rounded_up", lambda lengths: lengths)
    assert failed_checks() == ["Trimmed microbatches have few shapes"]


@pytest.mark.parametrize("kind", ["llama", "distilbert"])
def test_a_fused_head_leaves_out_the_rows_that_the_host_knows_to_have_no_label(kind):
    model, head, loss_fn = padded.pretrained_kind(kind)
    batches = [padded.tokens(40, 9, 20) for _ in range(2)]
    expected, _ = plain_loop(model, loss_fn, batches, lambda p: torch.optim.SGD(p, 0.1))
    step = sf.make_step(loss_fn, optim.sgd(0.1), trim=padded.MASKS, max_tokens=64, head=head)
    state, _ = step(step.init(model.to(DEVICE)), to_device(batches[0]))
    with heads.head_products() as rows:
        state, _ = step(state, to_device(batches[1]))
    assert sum(rows) == (batches[1]["labels"] != -100).sum()
    assert_near(to_host(state.params), dict(expected.named_parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "where", ["before the step", "on the host", "in the loss", "in a view", "data"]
)
def test_labels_that_are_written_to_are_not_taken_from_the_host(where):
    def loss_fn(model, batch):
        if where == "in the loss":
            batch["labels"].clamp_(min=0)
        elif where == "data":
            batch["labels"].data.clamp_(min=0)
        elif where == "in a view":
            batch["labels"].view(-1).clamp_(min=0)
        return padded.loss_fn(model, batch)

    model, batch = padded.Model(), padded.tokens(7, 3, 5)
    written = {**batch, "labels": batch["labels"].clamp(min=0)}
    plain, sent = sf.grad(padded.loss_fn), for_step(batch, DEVICE)
    expected = plain(plain.init(model), batch if where == "on the host" else written).sums
    if where == "before the step":
        sent["labels"].clamp_(min=0)
    elif where == "on the host":
        batch["labels"].numpy()[:, 3:] = -100
    grads = sf.fuse_head(sf.grad(loss_fn), "head")
    assert_near(to_host(grads(grads.init(model.to(DEVICE)), sent).sums), expected)


def test_a_write_that_the_host_cannot_know_of_spoils_the_loss():
    sent, grads = (
        for_step(padded.tokens(7, 3), DEVICE),
        sf.fuse_head(sf.grad(padded.loss_fn), "head"),
    )
    sent["labels"].data.clamp_(min=0)
    assert grads(grads.init(padded.Model().to(DEVICE)), sent).total.isnan()


USES = {
    "deepcopy": copy.deepcopy,
    "format": lambda y: (f"{y[0, 0]:d}", y)[1],
    "compiled": torch.compile(lambda y: F.pad(y, (1, 0))[:, 1:], fullgraph=True, backend="eager"),
    "traced": torch.compile(lambda y: torch.where(y > -1, y, -100), backend="aot_eager"),
    "stacked": lambda y: torch.stack(list(y)),
}


@pytest.mark.parametrize("name", USES)
def test_followed_labels_serve_as_any_tensor(name):
    kinds = []

    def loss_fn(model, batch):
        kinds.append(type(batch["labels"]))
        return padded.loss_fn(model, {**batch, "labels": USES[name](batch["labels"])})

    model, batch, plain = padded.Model(), padded.tokens(7, 3, 5), sf.grad(padded.loss_fn)
    expected, grads = plain(plain.init(model), batch).sums, sf.fuse_head(sf.grad(loss_fn), "head")
    found = grads(grads.init(model.to(DEVICE)), for_step(batch, DEVICE)).sums
    assert_near(to_host(found), expected)
    assert kinds[0] is not torch.Tensor and (len(kinds) == 1 or name in ("compiled", "traced"))


def test_a_fault_of_a_loss_with_followed_labels_raises_as_itself():
    grads = sf.fuse_head(sf.grad(lambda model, batch: batch["absent"]), "head")
    with pytest.raises(KeyError, match="absent"):
        grads(grads.init(padded.Model().to(DEVICE)), for_step(padded.tokens(7, 3), DEVICE))


@pytest.mark.parametrize("count", [np.int64(1), np.float32(1), True])
def test_a_weight_may_be_any_kind_of_number(count):
    step = sf.make_step(lambda w, x: sf.Loss(w * x[0], count), optim.adam(0.5), microbatches=2)
    state, metrics = step(step.init(torch.zeros((), device=DEVICE)), torch.ones(2, device=DEVICE))
    assert state.params.item() == pytest.approx(-0.5) and metrics["weight"] == 2


def test_rounded_widths_keep_within_max_tokens():
    shapes = []

    def loss_fn(model, batch):
        shapes.append(batch["labels"].shape)
        return padded.loss_fn(model, batch)

    model, batch = padded.Model(), padded.tokens(100, 3, 20, 70, 50, width=150)
    plain, grads = sf.grad(padded.loss_fn), sf.trim_padding(sf.grad(loss_fn), padded.MASKS, 110)
    expected, state = plain(plain.init(model), batch).sums, grads.init(model.to(DEVICE))
    grads(state, to_device(batch))
    shapes.clear()
    assert_near(to_host(grads(state, to_device(batch)).sums), expected, rtol=1e-4, atol=1e-5)
    assert shapes == [(1, 100), (1, 70), (1, 64), (2, 32)]
