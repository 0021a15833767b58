"""`cached_grad`, against one plain backward pass over the whole batch."""

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import assert_holds, assert_near, on, plain_loop, run, t
from towers import contrast, couples, embed, towers, whole_loss


def gradient(model, loss):
    (loss.total / loss.weight).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def used(grads):
    return {name: mean for name, mean in grads.mean().items() if grads.used[name]}


@pytest.mark.parametrize("microbatches", [1, 3, 9])
@on("eager", "blind", "aot_eager")
@pytest.mark.in_turn(3)
def test_training_is_the_plain_loops(microbatches, backend):
    model, batches = towers(), [couples(6) for _ in range(3)]
    grads = sf.all_reduce(sf.cached_grad(embed, contrast, microbatches))
    step = sf.compile(sf.optimize(grads, optim.adamw(0.01, eps=1e-3)), backend, donate=True)
    state, history = run(step, step.init(model), [*batches, None])
    expected, losses = plain_loop(
        model, whole_loss, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3)
    )
    assert_holds(state, expected)
    assert [m["loss"].item() for m in history] == pytest.approx([*losses, 0])
    assert history[0]["id"].tolist() == batches[0]["id"].tolist() and history[0]["weight"] == 6


@on("eager", "aot_eager", seldom=["inductor"])
def test_both_passes_have_the_same_dropout(backend):
    """The gradient of w is the sum of the rows, over w, only if the masks agree."""

    def dropped(model, x):
        return nn.functional.dropout(model["w"] * x, 0.5)

    def loss_fn(model, rows):
        return sf.Loss(rows.sum().square() / 2, 1, {"rows": sf.Concat(rows)})

    step = sf.compile(sf.optimize(sf.cached_grad(dropped, loss_fn, 2), optim.sgd(1.0)), backend)
    state, metrics = step(step.init({"w": torch.ones(())}), torch.rand(64) + 1)
    assert state.params["w"].item() == pytest.approx(1 - metrics["rows"].sum().item() ** 2)
    assert not torch.equal(*(metrics["rows"] == 0).view(2, -1))


def test_buffers_move_once_for_each_microbatch():
    model, batch = towers(nn.BatchNorm1d(6)), couples(8)
    grads = sf.cached_grad(embed, contrast)
    halves = sf.split(batch, 2)
    found = grads(grads.init(model), sf.Microbatches([halves[0], None, halves[1]]))
    rows = [embed(model, half) for half in halves]
    loss = contrast(model, {key: torch.cat([x[key] for x in rows]) for key in rows[0]})
    assert_near(used(found), gradient(model, loss))
    assert_near(found.buffers, dict(model.named_buffers()))


@pytest.mark.parametrize("wrt", ["scale", "left.*"])
def test_either_half_may_have_nothing_to_train(wrt):
    model, batch = towers(), couples()
    grads = sf.precision(sf.cached_grad(embed, contrast, 3, wrt=wrt), "fp32", loss_scale=64)
    found, expected = grads(grads.init(model), batch), gradient(model, whole_loss(model, batch))
    assert_near(used(found), {n: x for n, x in expected.items() if n.startswith(wrt.strip("*"))})


def test_an_overflow_in_the_loss_lowers_the_scale():
    grads = sf.cached_grad(lambda w, x: (w * x).half(), lambda w, rows: rows.float().sum(), 2)
    step = sf.skip_nonfinite(sf.optimize(sf.precision(grads, "fp16"), optim.sgd(1.0)))
    state, history = run(step, step.init(torch.ones(())), [t(1, 2)] * 2)
    assert [bool(m["applied"]) for m in history] == [False, True] and state.params == -2


def test_evaluation_transforms_and_explain():
    model, batch = towers(), couples()
    step = sf.optimize(sf.cached_grad(embed, contrast, 3), optim.sgd(0.1))
    state = step.init(model)
    scores = sf.evaluate(sf.eval_step(step.grads), state, [batch])
    assert scores["loss"] == pytest.approx(whole_loss(model, batch).total.item() / 7)
    expected, _ = plain_loop(model, whole_loss, [batch], lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(sf.unstack(sf.vmap(step)(sf.stack([state] * 2), batch)[0])[1], expected)
    assert sf.explain(step, state, {**batch, "a": batch["a"] * torch.nan}).cause == "input"


OWN = torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    ("embed_fn", "message"),
    [
        (lambda w, x: w * x * torch.rand(len(x), generator=OWN), "different rows"),
        (lambda w, x: (w * x).sum(), "a row for each"),
        (lambda w, x: (w * x, "text"), "a str"),
        (lambda w, x: (w * x)[:, None].expand(-1, len(x)), "Pool or pad"),
    ],
)
def test_bad_rows_are_refused(embed_fn, message):
    grads = sf.cached_grad(embed_fn, lambda w, rows: rows.var(), 2)
    with pytest.raises(sf.LossError, match=message):
        grads(grads.init(torch.ones(())), t(1, 2, 3))


@pytest.mark.parametrize(
    "outer",
    [
        sf.accumulate,
        sf.drop_nonfinite,
        sf.split_on_oom,
        lambda grads: sf.clip_per_example(grads, 1.0),
        lambda grads: sf.with_totals(grads, len),
        lambda grads: sf.accumulate_calls(sf.optimize(grads, optim.sgd()), 2),
    ],
)
def test_what_would_cut_its_batch_is_refused(outer):
    with pytest.raises(sf.CompositionError, match=r"cached_grad\(\)"):
        outer(sf.cached_grad(embed, contrast))
